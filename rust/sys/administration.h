/* SPDX-License-Identifier: GPL-2.0 */
/* Stand-ins for what netlink and sysfs need. */

#include <linux/netdevice.h>
#include <net/addrconf.h>
#include <net/rtnetlink.h>

static inline struct net_device *rs_alloc_netdev(int priv_size, const char *name,
						 unsigned char name_assign_type,
						 void (*setup)(struct net_device *))
{
	return alloc_netdev(priv_size, name, name_assign_type, setup);
}

static inline struct net_device *rs_to_net_dev(struct device *device)
{
	return to_net_dev(device);
}

/* Copies the message, since the module may be gone before the reply is sent. */
static inline void rs_set_extack(struct netlink_ext_ack *extack, const char *message)
{
	if (extack) {
		strscpy(extack->_msg_buf, message);
		extack->_msg = extack->_msg_buf;
	}
}

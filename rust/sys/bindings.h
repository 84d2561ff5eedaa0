/* SPDX-License-Identifier: GPL-2.0 */
/*
 * What bindgen reads. It cannot see function-like macros or constants that need
 * evaluating, so those get a stand-in here, named rs_* or RS_*.
 */

#include <linux/ethtool.h>
#include <linux/hrtimer.h>
#include <linux/icmpv6.h>
#include <linux/if_arp.h>
#include <linux/if_vlan.h>
#include <linux/igmp.h>
#include <linux/inet.h>
#include <linux/inetdevice.h>
#include <linux/netdevice.h>
#include <linux/rtnetlink.h>
#include <linux/sched/mm.h>
#include <linux/vmalloc.h>
#include <linux/workqueue.h>
#include <net/busy_poll.h>
#include <net/dst.h>
#include <net/dst_metadata.h>
#include <net/genetlink.h>
#include <net/gro.h>
#include <net/icmp.h>
#include <net/page_pool/helpers.h>
#include <net/pkt_sched.h>
#include <net/udp.h>
#include <rdma/ib_addr.h>
#include <rdma/ib_cache.h>
#include <rdma/ib_cm.h>
#include <rdma/ib_sa.h>
#include <rdma/ib_verbs.h>
#include <rdma/rdma_cm.h>

#include "administration.h"
#include "provider.h"

static const netdev_features_t RS_NETIF_F_OFFLOADS =
	NETIF_F_SG | NETIF_F_HW_CSUM | NETIF_F_RXCSUM | NETIF_F_GRO_HW |
	NETIF_F_TSO | NETIF_F_TSO6 | NETIF_F_TSO_ECN | NETIF_F_GSO_UDP_L4;
static const netdev_features_t RS_NETIF_F_GSO_MASK = NETIF_F_GSO_MASK;
static const netdev_features_t RS_NETIF_F_GRO = NETIF_F_GRO;
static const netdev_features_t RS_NETIF_F_GRO_HW = NETIF_F_GRO_HW;
static const netdev_features_t RS_NETIF_F_RXCSUM = NETIF_F_RXCSUM;
static const netdev_features_t RS_NETIF_F_HIGHDMA = NETIF_F_HIGHDMA;
static const netdev_features_t RS_NETIF_F_VLAN_CHALLENGED = NETIF_F_VLAN_CHALLENGED;
static const u32 RS_ETHTOOL_COALESCE_SUPPORTED =
	ETHTOOL_COALESCE_MAX_FRAMES | ETHTOOL_COALESCE_RX_USECS | ETHTOOL_COALESCE_USE_ADAPTIVE_RX;
static const size_t RS_SMP_CACHE_BYTES = SMP_CACHE_BYTES;
static const unsigned int RS_PP_FLAG_DMA_MAP = PP_FLAG_DMA_MAP;
static const unsigned int RS_PP_FLAG_DMA_SYNC_DEV = PP_FLAG_DMA_SYNC_DEV;

/* Which fields of a record count, in the CPU's byte order. */
static const u64 RS_SA_PATH_FIELDS =
	be64_to_cpu(IB_SA_PATH_REC_DGID | IB_SA_PATH_REC_SGID | IB_SA_PATH_REC_PKEY |
		    IB_SA_PATH_REC_TRAFFIC_CLASS | IB_SA_PATH_REC_NUMB_PATH);
static const u64 RS_SA_JOIN_FIELDS =
	be64_to_cpu(IB_SA_MCMEMBER_REC_MGID | IB_SA_MCMEMBER_REC_PORT_GID |
		    IB_SA_MCMEMBER_REC_PKEY | IB_SA_MCMEMBER_REC_JOIN_STATE);
static const u64 RS_SA_CREATE_FIELDS =
	be64_to_cpu(IB_SA_MCMEMBER_REC_QKEY | IB_SA_MCMEMBER_REC_SL |
		    IB_SA_MCMEMBER_REC_MTU | IB_SA_MCMEMBER_REC_MTU_SELECTOR |
		    IB_SA_MCMEMBER_REC_RATE | IB_SA_MCMEMBER_REC_RATE_SELECTOR |
		    IB_SA_MCMEMBER_REC_TRAFFIC_CLASS | IB_SA_MCMEMBER_REC_FLOW_LABEL |
		    IB_SA_MCMEMBER_REC_HOP_LIMIT);

static inline struct workqueue_struct *rs_alloc_ordered_workqueue(const char *name)
{
	return alloc_ordered_workqueue("%s", 0, name);
}

static inline void rs_init_delayed_work(struct delayed_work *work, work_func_t func,
					struct lock_class_key *class)
{
	INIT_DELAYED_WORK(work, func);
	lockdep_init_map(&work->work.lockdep_map, "(work_completion)worker", class, 0);
}

static inline void *rs_page_address(const struct page *page)
{
	return page_address(page);
}

static inline struct page_pool *rs_page_pool_of(struct page *page)
{
	return pp_page_to_nmdesc(page)->pp;
}

static inline unsigned long rs_get_free_pages(unsigned int order)
{
	return __get_free_pages(GFP_KERNEL, order);
}

static inline void *rs_alloc_zeroed_page(void)
{
	return (void *)get_zeroed_page(GFP_KERNEL);
}

static inline void *rs_vzalloc_or_fail(unsigned long size)
{
	return __vmalloc(size, GFP_KERNEL | __GFP_ZERO | __GFP_RETRY_MAYFAIL | __GFP_NOWARN);
}

static inline unsigned int *rs_sg_dma_len(struct scatterlist *sg)
{
	return &sg_dma_len(sg);
}

static inline bool rs_net_is_active(struct net *net)
{
	return ns_ref_active_read(net);
}

static inline bool rs_udp_gro_enabled(struct sock *sk)
{
	return udp_test_bit(GRO_ENABLED, sk);
}

static inline bool rs_udp_is_tunnel(struct sock *sk)
{
	return READ_ONCE(udp_sk(sk)->gro_receive);
}

static inline void rs_netdev_printk(const char *level, const struct net_device *dev,
				    const void *rust_arguments)
{
	_printk("%s%s: %pA\n", level, netdev_name(dev), rust_arguments);
}

/* SPDX-License-Identifier: GPL-2.0 */
/* What bindgen reads for the provider side of verbs. */

#include <linux/dma-mapping.h>
#include <linux/io.h>
#include <linux/irq_work.h>
#include <rdma/ib_mad.h>

static const u32 RS_RDMA_CORE_PORT_IBA_IB = RDMA_CORE_PORT_IBA_IB;

static inline void *rs_phys_to_virt(phys_addr_t address)
{
	return phys_to_virt(address);
}

static inline void rs_memcpy(void *to, const void *from, size_t size)
{
	memcpy(to, from, size);
}

static inline bool rs_in_hardirq(void)
{
	return in_hardirq();
}

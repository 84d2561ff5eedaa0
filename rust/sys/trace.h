/* SPDX-License-Identifier: GPL-2.0 */
/* The tracepoints of ipoib_rs. rust/netdev/trace.rs declares the same. */

#undef TRACE_SYSTEM
#define TRACE_SYSTEM ipoib_rs

#if !defined(_IPOIB_RS_TRACE_H) || defined(TRACE_HEADER_MULTI_READ)
#define _IPOIB_RS_TRACE_H

#include <linux/netdevice.h>
#include <linux/tracepoint.h>

DECLARE_EVENT_CLASS(ipoib_rs_requests,
	TP_PROTO(const struct net_device *dev, u32 qpn, u32 position, u32 count, bool flag),
	TP_ARGS(dev, qpn, position, count, flag),
	TP_STRUCT__entry(
		__string(dev, dev->name)
		__field(u32, qpn)
		__field(u32, position)
		__field(u32, count)
		__field(bool, flag)
	),
	TP_fast_assign(
		__assign_str(dev);
		__entry->qpn = qpn;
		__entry->position = position;
		__entry->count = count;
		__entry->flag = flag;
	),
	TP_printk("dev=%s qpn=%#x first=%u count=%u signaled=%d", __get_str(dev),
		  __entry->qpn, __entry->position, __entry->count, __entry->flag)
);

DEFINE_EVENT(ipoib_rs_requests, ipoib_rs_post,
	TP_PROTO(const struct net_device *dev, u32 qpn, u32 position, u32 count, bool flag),
	TP_ARGS(dev, qpn, position, count, flag)
);

DEFINE_EVENT_PRINT(ipoib_rs_requests, ipoib_rs_completion,
	TP_PROTO(const struct net_device *dev, u32 qpn, u32 position, u32 count, bool flag),
	TP_ARGS(dev, qpn, position, count, flag),
	TP_printk("dev=%s qpn=%#x last=%u retired=%u succeeded=%d", __get_str(dev),
		  __entry->qpn, __entry->position, __entry->count, __entry->flag)
);

DECLARE_EVENT_CLASS(ipoib_rs_queue,
	TP_PROTO(const struct net_device *dev),
	TP_ARGS(dev),
	TP_STRUCT__entry(__string(dev, dev->name)),
	TP_fast_assign(__assign_str(dev);),
	TP_printk("dev=%s", __get_str(dev))
);

DEFINE_EVENT(ipoib_rs_queue, ipoib_rs_stop, TP_PROTO(const struct net_device *dev), TP_ARGS(dev));
DEFINE_EVENT(ipoib_rs_queue, ipoib_rs_wake, TP_PROTO(const struct net_device *dev), TP_ARGS(dev));

#endif

#undef TRACE_INCLUDE_PATH
#define TRACE_INCLUDE_PATH .
#define TRACE_INCLUDE_FILE trace
#include <trace/define_trace.h>

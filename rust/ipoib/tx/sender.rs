// SPDX-License-Identifier: GPL-2.0

//! Putting a packet whose path is known on the send queue, whole or in segments.

use kernel::sync::Arc;
use netdev::{
    skb::{DropReason, SkBuff, Transport},
    Softirq,
};
use rdma::{
    ud::{Checksum, Destination, SendQueue},
    AddressHandle,
};

use crate::{
    segments::{Layout, Segment, Template},
    stats::TxStats,
};

pub(crate) struct Sender {
    pub(crate) queue: SendQueue,
    mtu: usize,
    adapter_checksums: bool,
    /// The headers and the next segment of the packet that the queue is in the middle of.
    template: Template,
    next: Segment,
    /// Its destination, while it waits for room in the ring.
    suspended: Option<(Arc<AddressHandle>, u32)>,
}

/// The layout and the segment size of a GSO packet that we can segment, whose datagram begins
/// `start` bytes in.
#[inline]
pub(crate) fn segmentation_of(packet: &SkBuff, start: usize) -> Option<(Layout, u16)> {
    let how = packet.segmentation()?;
    let datagram = packet.head().get(start..)?;
    let layout = Layout::with_transport(
        datagram,
        how.transport,
        how.transport_offset.checked_sub(start)?,
    )?;
    let has_payload = packet.len() > start + usize::from(layout.len);
    (layout.is_ipv6 == how.is_ipv6 && has_payload).then_some((layout, how.segment_len))
}

impl Sender {
    pub(crate) fn new(queue: SendQueue, mtu: usize) -> Self {
        Self {
            adapter_checksums: queue.pair().offloads_checksums(),
            queue,
            mtu,
            template: Template::new(),
            next: Segment {
                index: 0,
                offset: 0,
                len: 0,
                is_last: false,
            },
            suspended: None,
        }
    }

    #[inline]
    pub(crate) fn send(
        &mut self,
        stats: &TxStats,
        softirq: &Softirq,
        packet: SkBuff,
        to: Destination<'_>,
    ) {
        if packet.is_gso() {
            return self.send_segments(stats, softirq, packet, to);
        }
        let len = packet.len();
        if len > self.mtu {
            return stats.discard(packet, DropReason::TooBig);
        }
        let checksum = self.checksum_for(|| {
            let wanted = packet.checksum_request()?;
            let transport = Transport::with_checksum_at(wanted.offset)?;
            Layout::with_transport(packet.head(), transport, wanted.start)
        });
        match self.queue.stage(packet, to, checksum, softirq) {
            Ok(()) => stats.count_sent(1, len),
            Err(reason) => stats.count_drop(reason),
        }
    }

    #[inline]
    fn checksum_for(&self, layout: impl FnOnce() -> Option<Layout>) -> Checksum {
        if self.adapter_checksums && layout().is_some_and(|layout| !layout.is_ipv6) {
            Checksum::Adapter
        } else {
            Checksum::Software
        }
    }

    fn send_segments(
        &mut self,
        stats: &TxStats,
        softirq: &Softirq,
        packet: SkBuff,
        to: Destination<'_>,
    ) {
        if self.queue.is_stopped() {
            return stats.discard(packet, DropReason::NotReady);
        }
        let loaded = segmentation_of(&packet, 0).filter(|(layout, _)| {
            self.template
                .load_outgoing(packet.head(), *layout, packet.len())
                .is_some()
        });
        let Some((layout, len)) = loaded else {
            return stats.discard(packet, DropReason::Protocol);
        };
        if (usize::from(layout.len) + usize::from(len)).min(packet.len()) > self.mtu {
            return stats.discard(packet, DropReason::TooBig);
        }
        let checksum = self.checksum_for(|| Some(layout));
        if let Err(reason) = self
            .queue
            .begin_segments(packet, layout.len.into(), checksum)
        {
            return stats.count_drop(reason);
        }
        self.next = Segment {
            index: 0,
            offset: 0,
            len,
            is_last: false,
        };
        self.stage_segments(stats, softirq, to);
    }

    /// Goes on until the packet ends or the ring is full.
    fn stage_segments(&mut self, stats: &TxStats, softirq: &Softirq, to: Destination<'_>) {
        let header_len = self.template.layout().len;
        let (first, mut next) = (self.next, self.next);
        while let Some(remaining) = self.queue.segmentable() {
            let len = remaining.min(next.len.into());
            let segment = Segment {
                len: len as u16,
                is_last: len == remaining,
                ..next
            };
            let template = &mut self.template;
            if let Err(reason) = self
                .queue
                .stage_segment(to, header_len, len, softirq, |sum| {
                    template.headers(segment, sum)
                })
            {
                stats.count_drop(reason);
                break;
            }
            next.index = next.index.wrapping_add(1);
            next.offset = next.offset.wrapping_add(len as u32);
        }
        let count = usize::from(next.index.wrapping_sub(first.index));
        let payload = next.offset.wrapping_sub(first.offset) as usize;
        stats.count_sent(count, payload + count * usize::from(header_len));

        self.next = next;
        if self.queue.is_segmenting() {
            self.suspended = Some((to.handle.clone(), to.qpn));
        }
    }

    /// Goes on with a packet that filled the ring, if there is room now. Returns whether it did.
    #[inline]
    pub(crate) fn resume(&mut self, stats: &TxStats, softirq: &Softirq) -> bool {
        let Some((handle, qpn)) = self
            .suspended
            .take_if(|_| self.queue.segmentable().is_some())
        else {
            return false;
        };
        self.stage_segments(
            stats,
            softirq,
            Destination {
                handle: &handle,
                qpn,
            },
        );
        true
    }
}

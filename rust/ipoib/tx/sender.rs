// SPDX-License-Identifier: GPL-2.0

//! One send queue: putting a packet on it, whole or in segments, and hearing that it has gone.

use core::num::NonZeroU16;
use kernel::{prelude::*, sync::Arc};
use netdev::{
    checksum::Sum,
    skb::{DropReason, SkBuff, Transport},
    trace, Softirq, TxQueue,
};
use rdma::{
    send::{Checksum, Destination, Headers, SendQueue},
    AddressHandle,
};

use crate::{
    segments::{Layout, Segment, Template},
    stats::TxStats,
    wire::{HardwareAddress, LinkHeader},
};

pub(crate) struct Sender {
    pub(crate) queue: KBox<SendQueue>,
    /// The longest request.
    pub(super) mtu: usize,
    /// Whether any request has succeeded.
    pub(super) has_delivered: bool,
    /// Whether a completion event is on its way.
    armed: bool,
    adapter_checksums: bool,
    /// The packet that the queue is in the middle of.
    segmenter: Segmenter,
    /// Its destination, while it waits for room in the ring.
    suspended: Option<(Option<Arc<AddressHandle>>, u32)>,
}

struct Segmenter {
    template: Template,
    segment_len: NonZeroU16,
    /// How many segments have been made, and how much payload they have.
    count: u16,
    offset: u32,
}

impl Headers for Segmenter {
    #[inline]
    fn header_len(&self) -> u8 {
        self.template.layout().len
    }

    #[inline(always)]
    fn next(&mut self, len: u16, is_last: bool, sum: Option<Sum>) -> &[u8] {
        let (index, offset) = (self.count, self.offset);
        self.count = index.wrapping_add(1);
        self.offset = offset.wrapping_add(len.into());
        self.template.headers(
            Segment {
                index,
                offset,
                len,
                is_last,
            },
            sum,
        )
    }
}

/// The layout and the segment size of a GSO packet that we can segment, whose datagram begins
/// `start` bytes in.
#[inline]
fn segmentation_of(packet: &SkBuff, start: usize) -> Option<(Layout, NonZeroU16)> {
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

/// Whether we should segment a GSO packet that still has its link header.
#[inline]
pub(crate) fn can_segment(packet: &SkBuff) -> bool {
    // Pages that can change may all have to be copied to one place, and none so large can be had.
    let is_too_large =
        packet.len() > (1 << 16) + size_of::<LinkHeader>() && packet.has_shared_pages();
    !is_too_large && segmentation_of(packet, size_of::<HardwareAddress>()).is_some()
}

/// The longest request that `packet` makes.
#[inline]
fn longest_request(packet: &SkBuff, (layout, segment_len): (Layout, NonZeroU16)) -> usize {
    (usize::from(layout.len) + usize::from(segment_len.get())).min(packet.len())
}

impl Sender {
    pub(crate) fn new(queue: KBox<SendQueue>, mtu: usize, adapter_checksums: bool) -> Self {
        Self {
            has_delivered: false,
            armed: false,
            adapter_checksums,
            queue,
            mtu,
            segmenter: Segmenter {
                template: Template::new(),
                segment_len: NonZeroU16::MIN,
                count: 0,
                offset: 0,
            },
            suspended: None,
        }
    }

    /// Whether no request of `packet` would be too long.
    #[inline]
    pub(super) fn can_carry(&self, packet: &SkBuff) -> bool {
        let fits = |how| longest_request(packet, how) <= self.mtu;
        packet.len() <= self.mtu || (packet.is_gso() && segmentation_of(packet, 0).is_none_or(fits))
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
        if self.adapter_checksums && layout().is_some_and(|layout| layout.is_bare_ipv4()) {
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
            self.segmenter
                .template
                .load_outgoing(packet.head(), *layout, packet.len())
                .is_some()
        });
        let Some((layout, len)) = loaded else {
            return stats.discard(packet, DropReason::Protocol);
        };
        let longest = longest_request(&packet, (layout, len));
        if longest > self.mtu {
            return stats.discard(packet, DropReason::TooBig);
        }
        let checksum = self.checksum_for(|| Some(layout));
        if let Err(reason) = self
            .queue
            .begin_segments(packet, layout.len.into(), longest, checksum)
        {
            return stats.count_drop(reason);
        }
        let segmenter = &mut self.segmenter;
        (segmenter.segment_len, segmenter.count, segmenter.offset) = (len, 0, 0);
        self.stage_segments(stats, softirq, to);
    }

    /// Goes on until the packet ends or the ring is full.
    fn stage_segments(&mut self, stats: &TxStats, softirq: &Softirq, to: Destination<'_>) {
        let segmenter = &mut self.segmenter;
        let before = (segmenter.count, segmenter.offset);
        if let Err(reason) =
            self.queue
                .stage_segments(to, segmenter.segment_len, segmenter, softirq)
        {
            stats.count_drop(reason);
        }
        let count = usize::from(segmenter.count.wrapping_sub(before.0));
        let payload = segmenter.offset.wrapping_sub(before.1) as usize;
        stats.count_sent(count, payload + count * usize::from(segmenter.header_len()));

        if self.queue.is_segmenting() {
            self.suspended = Some((to.handle.cloned(), to.qpn));
        }
    }

    /// Goes on with a packet that filled the ring, if there is room now. Returns whether it did.
    #[inline]
    pub(crate) fn resume(&mut self, stats: &TxStats, softirq: &Softirq) -> bool {
        let Some((handle, qpn)) = self.suspended.take_if(|_| self.queue.can_segment()) else {
            return false;
        };
        self.stage_segments(
            stats,
            softirq,
            Destination {
                handle: handle.as_ref(),
                qpn,
            },
        );
        true
    }

    /// Rings the doorbell, and returns whether that posted a signaled request.
    #[inline]
    pub(crate) fn post(&mut self, stack: &TxQueue) -> bool {
        self.queue.post().is_some_and(|chain| {
            trace::post(
                stack,
                self.queue.number(),
                chain.first,
                chain.len,
                chain.is_signaled,
            );
            chain.is_signaled
        })
    }

    /// A new signal is the moment when the one before it has most likely completed.
    #[inline]
    pub(super) fn post_and_reap(&mut self, stack: &TxQueue) {
        if self.post(stack) {
            self.reap(stack);
        }
    }

    pub(crate) fn reap(&mut self, stack: &TxQueue) {
        let qpn = self.queue.number();
        self.queue.reap(stack, |it| {
            trace::completion(stack, qpn, it.position, it.retired, it.succeeded);
            self.has_delivered |= it.succeeded;
        });
    }

    /// Asks for a completion event if somebody waits, or nothing else would reap. Returns whether
    /// it tried, which may have reaped instead.
    #[inline]
    pub(super) fn watch(&mut self, stack: &TxQueue, is_unattended: bool) -> bool {
        if self.armed || !(is_unattended || self.queue.is_awaited()) {
            return false;
        }
        self.armed = !self.queue.arm();
        if !self.armed {
            self.reap(stack);
        }
        true
    }

    pub(super) fn is_armed(&self) -> bool {
        self.armed
    }

    /// Takes the event to have come. Asking twice for one does no harm.
    pub(super) fn forget_event(&mut self) {
        self.armed = false;
    }

    pub(super) fn take_event(&mut self, stack: &TxQueue) {
        self.forget_event();
        self.reap(stack);
    }
}

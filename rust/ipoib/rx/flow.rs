// SPDX-License-Identifier: GPL-2.0

//! One packet that is being merged from segments.

use core::num::NonZeroU16;
use kernel::prelude::*;
use netdev::{
    checksum::Sum,
    napi::Context,
    received::{PacketType, Received},
    skb::{Segmentation, Transport},
};
use rdma::ud::Datagram;

use super::{append_from, new_packet};
use crate::{
    segments::{Layout, Segment, Template},
    stats::RxStats,
    wire::Encapsulation,
};

pub(super) struct Flow {
    /// Present while the flow is open.
    packet: Option<Received>,
    key: u64,
    kind: PacketType,
    template: Template,
    /// The length of the first segment, which no other may exceed.
    segment_len: u16,
    /// The packet so far, as if it were one segment. Its index is the number of real ones.
    merged: Segment,
    /// The payload at which the packet has no room for another segment.
    full_at: u16,
}

impl Flow {
    pub(super) fn new() -> Self {
        Self {
            packet: None,
            key: 0,
            kind: PacketType::Host,
            template: Template::new(),
            segment_len: 0,
            merged: Segment::default(),
            full_at: 0,
        }
    }

    #[inline]
    pub(super) fn is_open(&self) -> bool {
        self.packet.is_some()
    }

    /// Whether `datagram` may be of this flow. Few others pass.
    #[inline]
    pub(super) fn claims(&self, datagram: &Datagram<'_>) -> bool {
        let key = |front| self.template.layout().flow_key(front);
        self.is_open() && datagram.bytes().first_chunk().and_then(key) == Some(self.key)
    }

    /// The segment that `datagram` is, if it is the next one and intact.
    #[inline(always)]
    pub(super) fn next_segment(
        &mut self,
        datagram: &Datagram<'_>,
        kind: PacketType,
    ) -> Option<Segment> {
        let (bytes, layout) = (datagram.bytes(), self.template.layout());
        let front = bytes.first_chunk()?;
        let payload = bytes.get(layout.len.into()..)?;
        if payload.len() > self.segment_len.into() || kind != self.kind {
            return None;
        }
        let segment = Segment {
            index: self.merged.index,
            offset: self.merged.len.into(),
            len: payload.len() as u16,
            is_last: layout.is_pushed(front),
        };
        let sum = || (!datagram.is_verified()).then(|| Sum::of(payload));
        self.template
            .matches(front, segment, sum)
            .then_some(segment)
    }

    /// Begins a packet with the headers of `datagram`, if that is intact and could be continued.
    /// The flow must be closed.
    pub(super) fn open(
        &mut self,
        context: &Context,
        datagram: &Datagram<'_>,
        layout: Layout,
        kind: PacketType,
    ) -> Option<Segment> {
        let bytes = datagram.bytes();
        let (headers, payload) = bytes.split_at_checked(layout.len.into())?;
        let limit = u16::try_from(context.merge_limit()).unwrap_or(u16::MAX);
        self.full_at = limit.checked_sub(bytes.len().try_into().ok()?)?;
        self.template.load_incoming(bytes, layout)?;
        (self.key, self.kind) = (layout.flow_key(bytes.first_chunk()?)?, kind);
        (self.segment_len, self.merged) = (payload.len().try_into().ok()?, Segment::default());
        let segment = self.next_segment(datagram, kind)?;

        let (encapsulation, headers) = Encapsulation::read_from_prefix(headers).ok()?;
        self.packet = Some(new_packet(context, encapsulation, kind, headers)?);
        Some(segment)
    }

    /// Whether the receiver would not have a second segment merged: GRO does so for UDP only if the
    /// socket has asked. Waiting for the second spares a look-up for datagrams that come alone.
    #[inline]
    pub(super) fn is_refused(&self, context: &Context, datagram: &[u8]) -> bool {
        let layout = self.template.layout();
        self.merged.index == 1
            && layout.transport == Transport::Udp
            && !(layout.addresses(datagram).zip(layout.ports(datagram)))
                .is_some_and(|(addresses, ports)| context.udp_socket_takes_merged(addresses, ports))
    }

    /// Adds the [next segment](Self::next_segment), and closes the flow if no other can follow.
    #[inline(always)]
    pub(super) fn append(
        &mut self,
        context: &Context,
        stats: &RxStats,
        datagram: Datagram<'_>,
        segment: Segment,
    ) -> Result {
        let packet = self.packet.as_mut().ok_or(EINVAL)?;
        let appended = append_from(context, packet, datagram, self.template.layout().len.into());
        if appended.is_ok() {
            self.merged.index = self.merged.index.wrapping_add(1);
            self.merged.len = self.merged.len.wrapping_add(segment.len);
            self.merged.is_last = segment.is_last;
        }
        let is_full = self.merged.len >= self.full_at || packet.is_full();
        if appended.is_err() || is_full || segment.is_last || segment.len < self.segment_len {
            self.close(context, stats);
        }
        appended
    }

    pub(super) fn close(&mut self, context: &Context, stats: &RxStats) {
        let count = self.merged.index;
        let Some(mut packet) = self.packet.take().filter(|_| count > 0) else {
            return;
        };
        if count == 1 {
            packet.set_verified();
        } else if self.describe(&mut packet).is_some() {
            stats.merged.add(1);
            stats.merged_segments.add(count.into());
        } else {
            return;
        }
        packet.deliver(context, false);
    }

    /// Gives a merged packet the headers that it would have had before it was segmented.
    fn describe(&mut self, packet: &mut Received) -> Option<()> {
        let layout = *self.template.layout();
        let whole = Segment {
            index: 0,
            ..self.merged
        };
        let headers = self
            .template
            .headers(whole, None)
            .get(Encapsulation::LEN..)?;
        packet
            .head_mut()
            .get_mut(..headers.len())?
            .copy_from_slice(headers);
        let how = Segmentation {
            is_ipv6: layout.is_ipv6,
            transport: layout.transport,
            transport_offset: usize::from(layout.transport_offset)
                .checked_sub(Encapsulation::LEN)?,
            segment_len: NonZeroU16::new(self.segment_len)?,
        };
        packet.set_merged(&how, self.merged.index).ok()
    }
}

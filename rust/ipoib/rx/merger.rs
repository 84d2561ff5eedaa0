// SPDX-License-Identifier: GPL-2.0

//! Merging TCP and UDP segments before they have an `sk_buff` each.
//!
//! Nothing is held beyond one poll. What comes out goes through GRO, which keeps it in order with
//! the packets that took the ordinary path and may merge it further.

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

/// Senders' packets interleave in a switch. This many can, and still be merged.
const FLOWS: usize = 8;

struct Flow {
    /// Present while the flow is open.
    packet: Option<Received>,
    key: u64,
    kind: PacketType,
    template: Template,
    /// The length of the first segment, which no other may exceed.
    segment_len: u16,
    count: u16,
    payload_len: u32,
    is_pushed: bool,
}

impl Flow {
    fn new() -> Self {
        Self {
            packet: None,
            key: 0,
            kind: PacketType::Host,
            template: Template::new(),
            segment_len: 0,
            count: 0,
            payload_len: 0,
            is_pushed: false,
        }
    }

    /// Whether `candidate` is the next segment, intact.
    #[inline]
    fn is_continued_by(&mut self, candidate: &Candidate, datagram: &[u8]) -> bool {
        let segment = Segment {
            index: self.count,
            offset: self.payload_len,
            len: candidate.len,
            is_last: candidate.is_pushed,
        };
        candidate.len <= self.segment_len
            && candidate.kind == self.kind
            && candidate.layout == *self.template.layout()
            && self.template.matches(datagram, segment, candidate.sum)
    }

    /// Begins a packet with the headers of `candidate`, if that is intact and could be continued.
    #[inline]
    fn open(&mut self, context: &Context, candidate: &Candidate, datagram: &[u8]) -> Option<()> {
        self.template.load_incoming(datagram, candidate.layout)?;
        (self.key, self.kind, self.segment_len) = (candidate.key, candidate.kind, candidate.len);
        (self.count, self.payload_len) = (0, 0);
        self.is_continued_by(candidate, datagram).then_some(())?;

        let (encapsulation, headers) =
            Encapsulation::read_from_prefix(datagram.get(..candidate.layout.len.into())?).ok()?;
        self.packet = Some(new_packet(context, encapsulation, self.kind, headers)?);
        Some(())
    }

    /// Returns whether another segment could follow.
    #[inline]
    fn append(
        &mut self,
        context: &Context,
        candidate: &Candidate,
        datagram: Datagram<'_>,
        limit: u32,
    ) -> Result<bool> {
        let packet = self.packet.as_mut().ok_or(EINVAL)?;
        append_from(context, packet, datagram, candidate.layout.len.into())?;
        self.count += 1;
        self.payload_len += u32::from(candidate.len);
        self.is_pushed = candidate.is_pushed;

        let with_another =
            u32::from(candidate.layout.len) + self.payload_len + u32::from(self.segment_len);
        Ok(!self.is_pushed
            && candidate.len == self.segment_len
            && with_another < limit
            && !packet.is_full())
    }

    fn close(&mut self, context: &Context, stats: &RxStats) {
        let Some(mut packet) = self.packet.take().filter(|_| self.count > 0) else {
            return;
        };
        if self.count == 1 {
            packet.set_verified();
        } else if self.describe(&mut packet).is_some() {
            stats.merged.add(1);
            stats.merged_segments.add(self.count.into());
        } else {
            return;
        }
        packet.deliver(context);
    }

    /// Gives a merged packet the headers that it would have had before it was segmented.
    #[inline]
    fn describe(&mut self, packet: &mut Received) -> Option<()> {
        let layout = *self.template.layout();
        let whole = Segment {
            index: 0,
            offset: 0,
            len: self.payload_len.try_into().ok()?,
            is_last: self.is_pushed,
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
            segment_len: self.segment_len,
        };
        packet.set_merged(&how, self.count).ok()
    }
}

/// A datagram that holds plain TCP or UDP, with a payload.
struct Candidate {
    layout: Layout,
    key: u64,
    kind: PacketType,
    len: u16,
    is_pushed: bool,
    /// The sum of the payload, unless the adapter has verified the checksum.
    sum: Option<Sum>,
}

pub(crate) struct Merger {
    flows: KVec<Flow>,
    /// The flow that had the last segment. If any is open, one of `flows[..used]` is.
    current: usize,
    used: usize,
    /// A merged datagram is shorter than this. Zero turns merging off.
    limit: u32,
    /// Whether this poll has met a UDP socket that does not want its datagrams merged.
    udp_is_refused: bool,
}

impl Merger {
    pub(crate) fn new() -> Result<Self> {
        let mut flows = KVec::with_capacity(FLOWS, GFP_KERNEL)?;
        for _ in 0..FLOWS {
            flows.push_within_capacity(Flow::new())?;
        }
        Ok(Self {
            flows,
            current: 0,
            used: 0,
            limit: 0,
            udp_is_refused: false,
        })
    }

    #[inline]
    pub(super) fn begin_poll(&mut self, context: &Context) {
        self.limit = context.merge_limit().min(u16::MAX.into());
        self.udp_is_refused = false;
    }

    /// Takes a datagram, or gives it back for the ordinary path, before which it must
    /// [flush](Self::flush).
    #[inline]
    pub(super) fn offer<'a>(
        &mut self,
        context: &Context,
        stats: &RxStats,
        datagram: Datagram<'a>,
        kind: PacketType,
    ) -> Result<Option<Datagram<'a>>> {
        let bytes = datagram.bytes();
        let Some(candidate) = self.examine(bytes, kind, datagram.is_verified) else {
            return Ok(Some(datagram));
        };
        let Some(flow) = self.find(candidate.key) else {
            return Ok(Some(datagram));
        };

        let is_continued = flow.packet.is_some()
            && flow.key == candidate.key
            && flow.is_continued_by(&candidate, bytes);
        // A look-up for the second datagram spares those that come alone.
        if is_continued && flow.count == 1 && !is_wanted_merged(context, &candidate.layout, bytes) {
            self.udp_is_refused = true;
            return Ok(Some(datagram));
        }
        if !is_continued {
            flow.close(context, stats);
            if flow.open(context, &candidate, bytes).is_none() {
                return Ok(Some(datagram));
            }
        }

        let limit = self.limit;
        let flow = self.flows.get_mut(self.current).ok_or(EINVAL)?;
        let can_go_on = flow.append(context, &candidate, datagram, limit);
        if can_go_on != Ok(true) {
            flow.close(context, stats);
        }
        can_go_on.map(|_| None)
    }

    #[inline]
    fn examine(&self, datagram: &[u8], kind: PacketType, is_verified: bool) -> Option<Candidate> {
        let layout = Layout::plain(datagram).filter(|_| self.limit > 0)?;
        let payload = datagram.get(layout.len.into()..)?;
        if payload.is_empty() || (self.udp_is_refused && layout.transport == Transport::Udp) {
            return None;
        }
        Some(Candidate {
            layout,
            key: layout.flow_key(datagram)?,
            kind,
            len: payload.len().try_into().ok()?,
            is_pushed: layout.is_pushed(datagram),
            sum: (!is_verified).then(|| Sum::of(payload)),
        })
    }

    /// The flow with this key, or else a new one, or else the next in turn.
    #[inline]
    fn find(&mut self, key: u64) -> Option<&mut Flow> {
        if self.used == 0 || self.flows.get(self.current)?.key != key {
            self.current = match self
                .flows
                .get(..self.used)?
                .iter()
                .position(|flow| flow.key == key)
            {
                Some(index) => index,
                None if self.used < FLOWS => self.used,
                None => (self.current + 1) % FLOWS,
            };
            self.used = self.used.max(self.current + 1);
        }
        self.flows.get_mut(self.current)
    }

    /// Delivers all that is held.
    #[inline]
    pub(super) fn flush(&mut self, context: &Context, stats: &RxStats) {
        for flow in self.flows.iter_mut().take(core::mem::take(&mut self.used)) {
            flow.close(context, stats);
        }
    }
}

/// TCP always is. UDP is only for a socket that has asked, as in GRO.
fn is_wanted_merged(context: &Context, layout: &Layout, datagram: &[u8]) -> bool {
    layout.transport == Transport::Tcp
        || (layout.addresses(datagram).zip(layout.ports(datagram)))
            .is_some_and(|(addresses, ports)| context.udp_socket_takes_merged(addresses, ports))
}

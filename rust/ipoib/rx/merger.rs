// SPDX-License-Identifier: GPL-2.0

//! Merging TCP and UDP segments before they have an `sk_buff` each.
//!
//! Nothing is held beyond one poll. What comes out goes through GRO, which keeps it in order with
//! the packets that took the ordinary path and may merge it further.

use kernel::prelude::*;
use netdev::{napi::Context, received::PacketType, skb::Transport};
use rdma::ud::Datagram;

use super::{deliver, flow::Flow};
use crate::{
    segments::Layout,
    stats::{RxDrop, RxStats},
};

/// Senders' packets interleave in a switch. This many can, and still be merged.
const FLOWS: usize = 8;

pub(crate) struct Merger {
    flows: KVec<Flow>,
    /// The flow that had the last segment.
    current: usize,
    /// No flow from this one on is open.
    used: usize,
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
            udp_is_refused: false,
        })
    }

    /// Merges a datagram, or else delivers it.
    #[inline]
    pub(super) fn receive(
        &mut self,
        context: &Context,
        stats: &RxStats,
        datagram: Datagram<'_>,
        kind: PacketType,
    ) -> Result<(), RxDrop> {
        let mut has_searched = false;
        loop {
            if let Some(flow) = self
                .flows
                .get_mut(self.current)
                .filter(|flow| flow.is_open())
            {
                if let Some(segment) = flow.next_segment(&datagram, kind) {
                    if !flow.is_refused(context, datagram.bytes()) {
                        let appended = flow.append(context, stats, datagram, segment);
                        return appended.map_err(|_| RxDrop::NoMemory);
                    }
                    self.udp_is_refused = true;
                    break;
                }
            }
            if core::mem::replace(&mut has_searched, true) || !self.switch_flow(&datagram) {
                break;
            }
        }
        self.open(context, stats, datagram, kind)
    }

    /// Makes another flow the current one, if one claims the datagram.
    #[inline]
    fn switch_flow(&mut self, datagram: &Datagram<'_>) -> bool {
        let mut open = self.flows.iter().take(self.used).enumerate();
        let other = open.find(|(index, flow)| *index != self.current && flow.claims(datagram));
        other.map(|(index, _)| self.current = index).is_some()
    }

    #[inline(never)]
    fn open(
        &mut self,
        context: &Context,
        stats: &RxStats,
        datagram: Datagram<'_>,
        kind: PacketType,
    ) -> Result<(), RxDrop> {
        // It must not overtake the packet of its own flow.
        for flow in self
            .flows
            .iter_mut()
            .take(self.used)
            .filter(|flow| flow.claims(&datagram))
        {
            flow.close(context, stats);
        }
        let is_refused =
            |layout: &Layout| self.udp_is_refused && layout.transport == Transport::Udp;
        if let Some(layout) = Layout::plain(datagram.bytes()).filter(|layout| !is_refused(layout)) {
            // A closed flow if there is one, or else the next in turn.
            let closed = self.flows.iter().position(|flow| !flow.is_open());
            self.current = closed.unwrap_or((self.current + 1) % FLOWS);
            self.used = self.used.max(self.current + 1);
            if let Some(flow) = self.flows.get_mut(self.current) {
                flow.close(context, stats);
                if let Some(segment) = flow.open(context, &datagram, layout, kind) {
                    return flow
                        .append(context, stats, datagram, segment)
                        .map_err(|_| RxDrop::NoMemory);
                }
            }
        }
        self.flush(context, stats);
        deliver(context, datagram, kind, false)
    }

    /// Delivers all that is held, as must be done before any packet takes the ordinary path.
    #[inline]
    pub(super) fn flush(&mut self, context: &Context, stats: &RxStats) {
        if self.used > 0 {
            for flow in self.flows.iter_mut().take(core::mem::take(&mut self.used)) {
                flow.close(context, stats);
            }
        }
    }

    #[inline]
    pub(super) fn end_poll(&mut self, context: &Context, stats: &RxStats) {
        self.flush(context, stats);
        self.udp_is_refused = false;
    }
}

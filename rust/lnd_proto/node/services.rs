// SPDX-License-Identifier: GPL-2.0

//! What a node does for its peers.

use super::{Application, Own, Tag};
use crate::{
    bench,
    fabric::Fabric,
    ping,
    pool::{Pool, Span},
    selftest::{client::Client, server::Server},
    transport::{Offer, Portals},
    wire::Match,
    Error, Nid,
};

pub(super) struct Services<'a, F: Fabric, A> {
    pub(super) me: Nid,
    pub(super) pool: &'a mut Pool<F>,
    pub(super) caller: &'a mut Client<F>,
    pub(super) server: Option<&'a mut Server<F>>,
    pub(super) application: &'a mut A,
}

impl<F: Fabric, A: Application<F>> Portals<F::Buffer, Tag> for Services<'_, F, A> {
    fn admits(&mut self, peer: Nid) -> bool {
        self.application.admits(peer)
    }

    #[inline]
    fn consume(&mut self, peer: Nid, at: Match, payload: &[u8]) -> Option<u32> {
        let len = payload.len() as u32;
        if at.portal == bench::PORTAL {
            return Some(bench::right_bytes(payload, len, at.bits));
        }
        let server = self.server.as_mut();
        let is_call = self.caller.consume(peer, at, payload)
            || server.is_some_and(|it| it.consume(peer, at, payload));
        is_call.then_some(len)
    }

    #[inline]
    fn offer(&mut self, offer: &Offer) -> Result<(Span<F::Buffer>, Tag), Error> {
        if offer.at == ping::MATCH {
            // A PUT here is Lustre pushing its own record, which is acknowledged and discarded.
            let mut span = self.pool.scratch(0, ping::RECORD)?;
            ping::write_record(self.me, span.bytes_mut());
            Ok((span, Tag::Served { seed: 0 }))
        } else if offer.at.portal == bench::PORTAL {
            let seed = offer.at.bits;
            Ok((bench::serve(self.pool, offer)?, Tag::Served { seed }))
        } else if let Some(matched) = self.caller.offer(offer, self.pool) {
            matched.map(|(span, step)| (span, Tag::Callback(step)))
        } else {
            let (span, token) = self.application.offer(offer, self.pool)?;
            Ok((span, Tag::Own(Own::of(None, token))))
        }
    }
}

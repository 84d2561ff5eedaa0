// SPDX-License-Identifier: GPL-2.0

//! What a node does for its peers.

use super::{Application, Tag};
use crate::{
    bench,
    fabric::Fabric,
    ping,
    pool::{Pool, Span},
    transport::{Offer, Portals},
    Error, Nid,
};

pub(super) struct Services<'a, F: Fabric, A> {
    pub(super) me: Nid,
    pub(super) pool: &'a mut Pool<F>,
    pub(super) application: &'a mut A,
}

impl<F: Fabric, A: Application<F>> Portals<F::Buffer, Tag> for Services<'_, F, A> {
    fn admits(&mut self, peer: Nid) -> bool {
        self.application.admits(peer)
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
        } else {
            let (span, token) = self.application.offer(offer, self.pool)?;
            Ok((span, Tag::Application(token)))
        }
    }
}

// SPDX-License-Identifier: GPL-2.0

//! Lustre's `lnet_selftest`: the part that makes a node a target of `lst`, and a client of its tests.
//!
//! A call is a PUT of a request, which names the match bits for the reply and for any data. The
//! server PUTs or GETs the data, and then PUTs the reply.

pub(crate) mod client;
mod data;
mod message;
pub(crate) mod server;
mod session;

pub use server::{MAX_BULK_CALLS, MAX_BULK_TRANSFERS};

use crate::{
    fabric::Fabric,
    pool::{Pool, Span},
    transport::{Confirmation, Offer, Operation, Transport},
    wire::Match,
    Error, Nid,
};

/// The span for a peer's PUT or GET, and what that transfer is.
type Matched<B, S> = Result<(Span<B>, S), Error>;

/// What either side sends with. `T` tags the node's operations.
pub(crate) struct Wire<'a, F: Fabric, T> {
    pub(crate) transport: &'a mut Transport<F, T>,
    pub(crate) pool: &'a mut Pool<F>,
}

impl<F: Fabric, T> Wire<'_, F, T> {
    /// An operation that cannot start returns its span to the pool, and is not reported again.
    #[inline]
    fn start(
        &mut self,
        peer: Nid,
        operation: Operation,
        span: Span<F::Buffer>,
        step: impl Into<T>,
    ) -> Result<(), Error> {
        let refused = self.transport.start(peer, operation, span, step.into());
        refused.map_or(Ok(()), |done| {
            self.pool.give(done.span);
            done.outcome.map(drop)
        })
    }
}

/// Nothing waits for a PUT: the reply is the proof of a call.
#[inline]
fn put(to: Match) -> Operation {
    Operation::Put {
        to,
        data: 0,
        confirmation: Confirmation::Copied,
    }
}

/// For a request or a reply. It is cleared, since a peer can claim to have filled it and not have.
#[inline]
fn record_sink<F: Fabric>(offer: &Offer, pool: &mut Pool<F>) -> Result<Span<F::Buffer>, Error> {
    if offer.length != message::LEN {
        return Err(Error::NoMatch);
    }
    let mut sink = pool.scratch(0, message::LEN)?;
    sink.bytes_mut().fill(0);
    Ok(sink)
}

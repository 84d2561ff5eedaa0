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

use message::Record;

use crate::{
    fabric::Fabric,
    pool::{Pool, Span},
    transport::{Confirmation, Operation, Transport},
    wire::{Match, Writer},
    Error, Nid,
};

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

    /// Sends a request or a reply. Only one that has to wait becomes an operation.
    #[inline]
    fn send(
        &mut self,
        peer: Nid,
        to: Match,
        record: &Record,
        step: impl Into<T>,
    ) -> Result<(), Error> {
        if self.transport.put_at_once(peer, to, record) {
            return Ok(());
        }
        let mut span = self.pool.scratch(0, message::LEN)?;
        Writer::new(span.bytes_mut()).bytes(record);
        self.start(peer, put(to), span, step)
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

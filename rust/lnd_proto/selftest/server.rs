// SPDX-License-Identifier: GPL-2.0

//! Answering calls.

use super::{
    message::{
        at_caller, Bulk, Envelope, Record, Request, Service, Status, BLANK, LEN, PING_MAGIC,
    },
    put,
    session::Sessions,
    Wire,
};
use crate::{
    arena::{Arena, Key, Queue},
    fabric::{Fabric, Vector},
    pool::Span,
    transport::{Done, Operation},
    wire::Match,
    Error, Nid,
};

/// The bulk calls whose data is on its way, each with a buffer of at most 1 MiB.
pub const MAX_BULK_TRANSFERS: usize = 256;
/// Those, and the ones that wait for their turn. Any more are refused as busy.
pub const MAX_BULK_CALLS: usize = 16384;

/// What one of the server's transfers is.
#[derive(Clone, Copy)]
pub(crate) enum Step {
    Data(Key),
    Reply,
}

#[derive(Clone, Copy)]
struct BulkCall {
    peer: Nid,
    envelope: Envelope,
    bulk: Bulk,
}

pub(crate) struct Server<F: Fabric> {
    sessions: Sessions,
    /// The requests of this turn, which reads one batch from each connection.
    arrived: F::Vector<(Nid, Envelope, Result<Request, Status>)>,
    calls: Arena<F, BulkCall>,
    waiting: Queue,
    transfers: usize,
}

impl<F: Fabric> Server<F> {
    pub(crate) fn new() -> Self {
        Self {
            sessions: Sessions::default(),
            arrived: Default::default(),
            calls: Arena::default(),
            waiting: Queue::default(),
            transfers: 0,
        }
    }

    /// Takes in a small PUT, and returns whether it was for a service. [`Self::answer`] must follow.
    #[inline]
    pub(crate) fn consume(&mut self, peer: Nid, at: Match, payload: &[u8]) -> bool {
        let Some(service) = Service::at(at) else {
            return false;
        };
        self.sessions.counters.requests.count(LEN);
        let is_kept = Request::decode(service, payload)
            .is_ok_and(|(envelope, it)| self.arrived.try_push((peer, envelope, it)).is_ok());
        if !is_kept {
            self.sessions.counters.dropped.count(LEN);
        }
        true
    }

    /// Serves the requests that have come.
    #[inline]
    pub(crate) fn answer<T: From<Step>>(&mut self, wire: &mut Wire<'_, F, T>) {
        let mut arrived = core::mem::take(&mut self.arrived);
        for (peer, envelope, request) in arrived.iter() {
            self.serve(*peer, envelope, request, wire);
        }
        while arrived.pop().is_some() {}
        self.arrived = arrived;
        self.start_waiting(wire);
    }

    /// Takes in the end of a transfer, and starts what follows.
    pub(crate) fn finished<T: From<Step>>(
        &mut self,
        done: Done<F::Buffer, Step>,
        wire: &mut Wire<'_, F, T>,
    ) {
        match done.tag {
            Step::Data(key) => {
                self.moved(key, done.outcome, done.span, wire);
                self.start_waiting(wire);
            }
            Step::Reply => {
                if done.outcome.is_err() {
                    self.sessions.counters.errors.count(0);
                }
                wire.pool.give(done.span);
            }
        }
    }

    /// Frees what is kept for speed.
    pub(crate) fn trim(&mut self) {
        self.arrived = Default::default();
        self.calls.trim();
    }

    #[inline]
    fn serve<T: From<Step>>(
        &mut self,
        peer: Nid,
        envelope: &Envelope,
        request: &Result<Request, Status>,
        wire: &mut Wire<'_, F, T>,
    ) {
        let mut reply = BLANK;
        let served = match *request {
            Ok(Request::Ping { sequence }) => {
                let mut out = envelope.reply(Status::OK, &mut reply);
                out.u32(PING_MAGIC).u32(sequence);
                Ok(())
            }
            Ok(Request::Control(id, command)) => {
                let now = wire.transport.fabric().now();
                self.sessions
                    .serve((id, command), now, envelope, &mut reply);
                Ok(())
            }
            Ok(Request::Bulk(bulk)) => match self.admit(peer, *envelope, bulk) {
                Ok(()) => return,
                refusal => refusal,
            },
            Err(status) => Err(status),
        };
        if let Err(status) = served {
            self.sessions.counters.dropped.count(LEN);
            envelope.reply(status, &mut reply);
        }
        self.send(peer, envelope, &reply, wire);
    }

    #[inline]
    fn start_waiting<T: From<Step>>(&mut self, wire: &mut Wire<'_, F, T>) {
        while self.transfers < MAX_BULK_TRANSFERS {
            match self.calls.dequeue(&mut self.waiting) {
                Some(key) => self.move_data(key, wire),
                None => break,
            };
        }
    }

    fn admit(&mut self, peer: Nid, envelope: Envelope, bulk: Bulk) -> Result<(), Status> {
        if self.calls.len() >= MAX_BULK_CALLS {
            return Err(Status::BUSY);
        }
        let call = BulkCall {
            peer,
            envelope,
            bulk,
        };
        let key = self.calls.insert(call).or(Err(Status::NO_MEMORY))?;
        self.calls.enqueue(&mut self.waiting, key);
        Ok(())
    }

    fn move_data<T: From<Step>>(&mut self, key: Key, wire: &mut Wire<'_, F, T>) -> Option<()> {
        let &BulkCall { peer, bulk, .. } = self.calls.get(key)?;
        self.transfers += 1;
        let place = at_caller(bulk.bits);
        let (operation, span) = match bulk.is_write {
            true => (Operation::Get { from: place }, bulk.sink(wire.pool, 0)),
            false => (put(place), bulk.source(wire.pool, 0)),
        };
        let started = span.and_then(|span| wire.start(peer, operation, span, Step::Data(key)));
        self.moved(key, Err(started.err()?), None, wire);
        Some(())
    }

    fn moved<T: From<Step>>(
        &mut self,
        key: Key,
        outcome: Result<u32, Error>,
        span: Option<Span<F::Buffer>>,
        wire: &mut Wire<'_, F, T>,
    ) {
        let Some(call) = self.calls.remove(key) else {
            return wire.pool.give(span);
        };
        self.transfers -= 1;
        let (bulk, counters) = (call.bulk, &mut self.sessions.counters);
        let status = match span.as_ref().filter(|_| outcome == Ok(bulk.len)) {
            None => Status::IO,
            Some(sink) if bulk.is_write && bulk.first_wrong(sink.bytes()).is_some() => {
                Status::CORRUPT
            }
            Some(_) => Status::OK,
        };
        match (status, bulk.is_write) {
            (Status::OK, true) => counters.gets.count(bulk.len),
            (Status::OK, false) => counters.puts.count(bulk.len),
            _ => counters.errors.count(0),
        }
        wire.pool.give(span);
        let mut reply = BLANK;
        call.envelope.reply(status, &mut reply);
        self.send(call.peer, &call.envelope, &reply, wire);
    }

    #[inline]
    fn send<T: From<Step>>(
        &mut self,
        peer: Nid,
        envelope: &Envelope,
        reply: &Record,
        wire: &mut Wire<'_, F, T>,
    ) {
        match wire.send(peer, at_caller(envelope.reply_bits), reply, Step::Reply) {
            Ok(()) => self.sessions.counters.replies.count(LEN),
            Err(_) => self.sessions.counters.dropped.count(LEN),
        }
    }
}

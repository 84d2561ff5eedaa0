// SPDX-License-Identifier: GPL-2.0

//! Answering calls.

use super::{
    message::{at_caller, Bulk, Envelope, Request, Service, Status, LEN, PING_MAGIC},
    put,
    session::Sessions,
    Matched, Wire,
};
use crate::{
    arena::{Arena, Key, Queue},
    fabric::Fabric,
    pool::{Pool, Span},
    transport::{Done, Offer, Operation},
    Error, Nid,
};

/// The bulk calls whose data is on its way, each with a buffer of at most 1 MiB.
pub const MAX_BULK_TRANSFERS: usize = 256;
/// Those, and the ones that wait for their turn. Any more are refused as busy.
pub const MAX_BULK_CALLS: usize = 16384;

/// What one of the server's transfers is.
#[derive(Clone, Copy)]
pub(crate) enum Step {
    Request(Service),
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
    calls: Arena<F, BulkCall>,
    waiting: Queue,
    transfers: usize,
}

impl<F: Fabric> Server<F> {
    pub(crate) fn new() -> Self {
        Self {
            sessions: Sessions::default(),
            calls: Arena::default(),
            waiting: Queue::default(),
            transfers: 0,
        }
    }

    /// The sink for a request, if that is what is offered.
    #[inline]
    pub(crate) fn offer(
        &self,
        offer: &Offer,
        pool: &mut Pool<F>,
    ) -> Option<Matched<F::Buffer, Step>> {
        let service = Service::at(offer.at).filter(|_| offer.put_data.is_some())?;
        Some(super::record_sink(offer, pool).map(|sink| (sink, Step::Request(service))))
    }

    /// Takes in the end of a transfer, and starts what follows.
    #[inline]
    pub(crate) fn finished<T: From<Step>>(
        &mut self,
        done: Done<F::Buffer, Step>,
        wire: &mut Wire<'_, F, T>,
    ) {
        match (done.tag, done.outcome, done.span) {
            (Step::Request(service), Ok(LEN), Some(span)) => {
                self.request(done.peer, service, span, wire)
            }
            (Step::Data(key), outcome, span) => self.moved(key, outcome, span, wire),
            (_, outcome, span) => {
                if outcome != Ok(LEN) {
                    self.sessions.counters.errors.count(0);
                }
                wire.pool.give(span);
            }
        }
        while self.transfers < MAX_BULK_TRANSFERS {
            match self.calls.dequeue(&mut self.waiting) {
                Some(key) => self.move_data(key, wire),
                None => break,
            };
        }
    }

    /// The reply takes the request's place in `span`.
    #[inline]
    fn request<T: From<Step>>(
        &mut self,
        peer: Nid,
        service: Service,
        mut span: Span<F::Buffer>,
        wire: &mut Wire<'_, F, T>,
    ) {
        self.sessions.counters.requests.count(LEN);
        let Ok((envelope, request)) = Request::decode(service, span.bytes()) else {
            self.sessions.counters.dropped.count(LEN);
            return wire.pool.give(span);
        };
        let reply = span.bytes_mut();
        let answered = request.and_then(|request| match request {
            Request::Ping { sequence } => {
                let mut out = envelope.reply(Status::OK, reply);
                out.u32(PING_MAGIC).u32(sequence);
                Ok(true)
            }
            Request::Control(id, command) => {
                let now = wire.transport.fabric().now();
                self.sessions.serve((id, command), now, &envelope, reply);
                Ok(true)
            }
            Request::Bulk(bulk) => {
                let call = BulkCall {
                    peer,
                    envelope,
                    bulk,
                };
                self.admit(call).map(|()| false)
            }
        });
        match answered {
            Ok(true) => (),
            Ok(false) => return wire.pool.give(span),
            Err(status) => {
                self.sessions.counters.dropped.count(LEN);
                envelope.reply(status, reply);
            }
        }
        self.send(peer, &envelope, span, wire);
    }

    fn admit(&mut self, call: BulkCall) -> Result<(), Status> {
        if self.calls.len() >= MAX_BULK_CALLS {
            return Err(Status::BUSY);
        }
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
        self.calls.trim();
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
        match wire.pool.scratch(0, LEN) {
            Ok(mut reply) => {
                call.envelope.reply(status, reply.bytes_mut());
                self.send(call.peer, &call.envelope, reply, wire);
            }
            Err(_) => counters.dropped.count(LEN),
        }
    }

    #[inline]
    fn send<T: From<Step>>(
        &mut self,
        peer: Nid,
        envelope: &Envelope,
        reply: Span<F::Buffer>,
        wire: &mut Wire<'_, F, T>,
    ) {
        let operation = put(at_caller(envelope.reply_bits));
        match wire.start(peer, operation, reply, Step::Reply) {
            Ok(()) => self.sessions.counters.replies.count(LEN),
            Err(_) => self.sessions.counters.dropped.count(LEN),
        }
    }
}

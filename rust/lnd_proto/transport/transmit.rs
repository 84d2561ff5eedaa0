// SPDX-License-Identifier: GPL-2.0

//! Staging what a connection has to send, as far as its limits allow, and posting it.

use sendring::Signal;

use super::{
    connection::{Flow, Line},
    peer::Peer,
    transfer::{Last, Origin, Stage},
    Confirmation, Local,
};
use crate::{
    arena::Key,
    fabric::{Fabric, Link, Position, Role, Target},
    wire::{
        Action, Body, Descriptor, Ending, Fragment, Handle, Header, Incarnation, Match, Message,
        MAX_IMMEDIATE,
    },
    Error,
};

/// Stages a message, for which there must be room, and returns its position.
#[inline(always)]
fn send<F: Fabric>(
    (flow, peer, local): (&mut Flow, &mut Peer<F>, &Local),
    link: &mut F::Link,
    spent_key: Option<u32>,
    body: Body<'_>,
) -> Result<Position, Error> {
    let message = Message {
        credits: flow.credits.repay(),
        source: local.me,
        destination: Incarnation {
            nid: peer.nid,
            stamp: flow.peer_stamp,
        },
        body,
    };
    let position = link.position();
    link.send(spent_key, |cell| {
        message.encode(cell, local.tunables.cksum).unwrap_or(0)
    })?;
    flow.sends.note_message(position);
    (flow.quiet_since, flow.needs_keepalive) = (None, false);
    let counters = &mut peer.counters;
    counters.messages_sent += 1;
    counters.peak_sends = counters.peak_sends.max(flow.sends.messages().into());
    Ok(position)
}

/// A registered sink is always one fragment, which suits any peer.
fn describe<R>(target: Target, length: u32, with: impl FnOnce(Descriptor<'_>) -> R) -> R {
    let Target { key, address } = target;
    with(Descriptor::new(
        key,
        &Fragment { address, length }.to_bytes(),
    ))
}

impl<F: Fabric, T> Line<'_, F, T> {
    /// What frees the peer's buffers and ours goes first, so that it never waits behind requests.
    pub(super) fn transmit(&mut self, link: &mut F::Link) -> Result<(), Error> {
        let start = self.flow.sends.head();
        while self.revoke_next(link)? {}
        while self.answer_next(link)? {}
        while let Some(key) = self.books.transfers.first(&self.flow.unreserved) {
            if !self.flow.credits.reserve() {
                break;
            }
            self.books.transfers.unlink(&mut self.flow.unreserved, key);
            self.enter(key, Stage::Queued);
        }
        while self.request_next(link)? {}

        let flow = &mut *self.flow;
        if (flow.credits.owes_much() || flow.needs_keepalive)
            && flow.sends.takes_noop(link.position())
        {
            let position = send((flow, self.peer, self.local), link, None, Body::Noop)?;
            flow.sends.note_noop(position);
            self.peer.counters.noops_sent += 1;
        }

        let end = link.position();
        if end == start {
            return Ok(());
        }
        let counters = &mut self.peer.counters;
        counters.doorbells += 1;
        link.post(|| {
            let signal = flow.sends.post(end);
            counters.forced_signals += u64::from(signal == Signal::Forced);
            signal != Signal::None
        })
    }

    /// Stages a PUT, unless that would pass a limit or overtake something. Returns whether it has.
    #[inline]
    pub(super) fn put_at_once(
        &mut self,
        link: &mut F::Link,
        to: Match,
        payload: &[u8],
    ) -> Result<bool, Error> {
        let flow = &mut *self.flow;
        let ahead = [
            &flow.revoking,
            &flow.answering,
            &flow.unreserved,
            &flow.queued,
        ];
        if payload.len() > MAX_IMMEDIATE as usize
            || !ahead.iter().all(|queue| queue.is_empty())
            || flow.credits.available() == 0
            || !flow.sends.takes_message(link.position())
        {
            return Ok(false);
        }
        let header = Header {
            destination: self.peer.nid.into(),
            source: self.local.me.nid.into(),
            length: payload.len() as u32,
            handle: Handle::NONE,
            action: Action::Put { to, data: 0 },
        };
        let body = Body::Immediate { header, payload };
        send((flow, self.peer, self.local), link, None, body)?;
        flow.credits.spend();
        self.peer.counters.bytes_sent += payload.len() as u64;
        self.peer.counters.completed += 1;
        Ok(true)
    }

    /// Each of these three returns whether it has moved a transfer on.
    fn revoke_next(&mut self, link: &mut F::Link) -> Result<bool, Error> {
        let (position, transfers) = (link.position(), &mut self.books.transfers);
        let key = transfers.first(&self.flow.revoking);
        let key = key.filter(|_| self.flow.sends.has_room(position));
        let Some((key, transfer)) = key.and_then(|key| Some((key, transfers.get_mut(key)?))) else {
            return Ok(false);
        };
        transfer.loan().map_or(Ok(()), |loan| link.revoke(loan))?;
        let stage = if link.position() == position {
            transfer.reclaim(link);
            Stage::Done
        } else {
            Stage::Retiring(position, Role::Sink)
        };
        transfers.unlink(&mut self.flow.revoking, key);
        self.enter(key, stage);
        Ok(true)
    }

    fn answer_next(&mut self, link: &mut F::Link) -> Result<bool, Error> {
        let key = self.books.transfers.first(&self.flow.answering);
        let key = key.filter(|_| self.flow.sends.takes_message(link.position()));
        match key.and_then(|key| Some((key, self.books.transfers.get(key)?.stage))) {
            None => Ok(false),
            Some((key, Stage::Ending(last))) => self.end(link, key, last),
            Some((key, _)) => self.grant(link, key).map(|()| true),
        }
    }

    fn grant(&mut self, link: &mut F::Link, key: Key) -> Result<(), Error> {
        let transfer = self.books.transfers.get_mut(key).ok_or(Error::NoMemory)?;
        let length = transfer.outcome.unwrap_or(0);
        let target = match transfer.lend(link, length, Role::Sink) {
            Ok(target) => target,
            Err(error) => {
                (transfer.outcome, transfer.stage) = (Err(error), Stage::Ending(Last::PutNak));
                return Ok(());
            }
        };
        describe(target, length, |sink| {
            let body = Body::PutAck {
                source_cookie: transfer.cookie,
                sink_cookie: key.cookie(),
                sink,
            };
            send((self.flow, self.peer, self.local), link, None, body)
        })?;
        self.flow.credits.answered();
        self.books.transfers.unlink(&mut self.flow.answering, key);
        self.enter(key, Stage::AwaitingPutDone);
        Ok(())
    }

    /// Writes as much as fits, and the last message if that is all.
    fn end(&mut self, link: &mut F::Link, key: Key, last: Last) -> Result<bool, Error> {
        let transfer = self.books.transfers.get_mut(key).ok_or(Error::NoMemory)?;
        while transfer
            .remote_sink
            .as_ref()
            .is_some_and(|it| !it.is_full())
        {
            if transfer.loan().is_none() {
                let length = transfer.outcome.unwrap_or(0);
                if let Err(error) = transfer.lend(link, length, Role::Source) {
                    transfer.outcome = Err(error);
                    break;
                }
            }
            let write = transfer.remote_sink.as_mut().map(|it| it.advance());
            if let Some(((part, to), loan)) = write.zip(transfer.loan()) {
                self.peer.counters.bytes_sent += part.len() as u64;
                self.peer.counters.rdma_writes += 1;
                link.write(loan, part, to)?;
            }
            if !self.flow.sends.has_room(link.position()) {
                return Ok(false);
            }
        }

        let ending = Ending {
            cookie: transfer.cookie,
            status: Error::status(transfer.outcome),
        };
        let credits = &mut self.flow.credits;
        let body = match last {
            Last::PutDone => Body::PutDone(ending),
            Last::GetDone => {
                credits.answered();
                Body::GetDone(ending)
            }
            Last::PutNak => {
                credits.answered();
                credits.owe();
                Body::PutNak(ending)
            }
        };
        let spent_key = transfer.remote_sink.as_ref().map(|it| it.key);
        let position = send((self.flow, self.peer, self.local), link, spent_key, body)?;
        let is_lent = transfer.loan().is_some();
        self.books.transfers.unlink(&mut self.flow.answering, key);
        match is_lent {
            true => self.enter(key, Stage::Retiring(position, Role::Source)),
            false => self.settle(key),
        }
        Ok(true)
    }

    #[inline]
    fn request_next(&mut self, link: &mut F::Link) -> Result<bool, Error> {
        let (flow, transfers) = (&mut *self.flow, &mut self.books.transfers);
        let can_send = flow.credits.available() > 0 && flow.sends.takes_message(link.position());
        let key = transfers.first(&flow.queued).filter(|_| can_send);
        let Some((key, transfer)) = key.and_then(|key| Some((key, transfers.get_mut(key)?))) else {
            return Ok(false);
        };
        let (header, cookie, size) = (transfer.header, key.cookie(), transfer.size());
        let stage = if !transfer.is_bulk() {
            let origin = transfer.origin;
            let span = transfer.span().filter(|_| header.length > 0);
            let payload = span.map_or(&[][..], |span| span.bytes());
            self.peer.counters.bytes_sent += payload.len() as u64;
            let body = Body::Immediate { header, payload };
            let position = send((flow, self.peer, self.local), link, None, body)?;
            match origin {
                Origin::Local(Confirmation::Acknowledged) => Stage::AwaitingAnswer,
                Origin::Local(Confirmation::Delivered) => Stage::Retiring(position, Role::Source),
                Origin::Local(Confirmation::Copied) | Origin::Remote(_) => Stage::Done,
            }
        } else if !transfer.is_get() {
            let body = Body::PutRequest { header, cookie };
            send((flow, self.peer, self.local), link, None, body)?;
            Stage::AwaitingPutAck
        } else {
            match transfer.lend(link, size, Role::Sink) {
                Ok(target) => describe(target, size, |sink| {
                    let body = Body::GetRequest {
                        header,
                        cookie,
                        sink,
                    };
                    send((flow, self.peer, self.local), link, None, body)
                })?,
                Err(error) => {
                    transfers.unlink(&mut flow.queued, key);
                    self.books.finish(self.peer, key, Some(error));
                    self.pass_reservation();
                    return Ok(true);
                }
            };
            Stage::AwaitingGetDone
        };
        flow.credits.spend();
        transfers.unlink(&mut flow.queued, key);
        self.enter(key, stage);
        Ok(true)
    }

    /// Gives the receive that a failed request had reserved to the next.
    fn pass_reservation(&mut self) {
        match self.books.transfers.dequeue(&mut self.flow.unreserved) {
            Some(next) => self.enter(next, Stage::Queued),
            None => self.flow.credits.unreserve(),
        }
    }
}

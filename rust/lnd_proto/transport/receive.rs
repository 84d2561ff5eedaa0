// SPDX-License-Identifier: GPL-2.0

//! What completions and messages do to a connection.

use super::{
    connection::Line,
    transfer::{Last, Stage, Transfer},
    Offer, Portals, MAX_BYTES_PER_PEER,
};
use crate::{
    arena::Key,
    fabric::{Completion, Fabric, Link},
    pool::Span,
    wire::{
        Action, Body, Descriptor, Ending, Handle, Header, Incarnation, Match, Message, MAX_PAYLOAD,
    },
    Error, Violation,
};

type Entry<'a, F, T> = (Key, &'a mut Transfer<F, T>);

impl<F: Fabric, T> Line<'_, F, T> {
    /// Takes a batch of completions, and returns whether there were any.
    pub(super) fn read(
        &mut self,
        link: &mut F::Link,
        portals: &mut impl Portals<F::Buffer, T>,
    ) -> Result<bool, Error> {
        let mut has_read = false;
        let polled = link.poll(|completion| {
            has_read = true;
            match completion {
                Completion::Sent(position) => {
                    self.peer.counters.send_completions += 1;
                    self.flow.sends.complete(position);
                    Ok(())
                }
                Completion::Received(bytes) => self.receive(bytes, portals),
            }
        });
        self.retire(link);
        polled.map(|()| has_read)
    }

    fn retire(&mut self, link: &mut F::Link) -> Option<()> {
        loop {
            let key = self.books.transfers.first(&self.flow.retiring)?;
            let transfer = self.books.transfers.get_mut(key)?;
            if !matches!(transfer.stage, Stage::Retiring(at, _) if self.flow.sends.is_retired(at)) {
                return None;
            }
            transfer.reclaim(link);
            self.books.transfers.unlink(&mut self.flow.retiring, key);
            self.settle(key);
        }
    }

    #[inline]
    fn receive(
        &mut self,
        bytes: &[u8],
        portals: &mut impl Portals<F::Buffer, T>,
    ) -> Result<(), Error> {
        let message = Message::decode(bytes)?;
        let (nid, stamp) = (self.peer.nid, self.flow.peer_stamp);
        if message.source != (Incarnation { nid, stamp }) || message.destination != self.local.me {
            return Err(Violation::Identity.into());
        }
        self.peer.counters.messages_received += 1;
        let credits = &mut self.flow.credits;
        credits.collect(message.credits)?;
        match message.body {
            Body::Noop => Ok(()),
            Body::Immediate { header, payload } => {
                credits.charge()?;
                credits.owe();
                self.immediate(header, payload, portals)
            }
            // Its credit stays spent for the PUT_DONE that will follow, unless we decline.
            Body::PutRequest { header, cookie } => {
                credits.charge()?;
                credits.asked()?;
                self.put_request(header, cookie, portals)
            }
            Body::GetRequest {
                header,
                cookie,
                sink,
            } => {
                credits.charge()?;
                credits.asked()?;
                credits.owe();
                self.get_request(header, cookie, &sink, portals)
            }
            Body::PutAck {
                source_cookie,
                sink_cookie,
                sink,
            } => {
                credits.unreserve();
                let max_frags = self.flow.terms.max_frags;
                let (key, transfer) = self.awaited(source_cookie, Stage::AwaitingPutAck)?;
                transfer.aim(&sink, sink.capacity(), max_frags)?;
                transfer.cookie = sink_cookie;
                self.resume(key, Stage::Ending(Last::PutDone));
                Ok(())
            }
            Body::PutNak(Ending { cookie, status }) => {
                credits.unreserve();
                let (key, transfer) = self.awaited(cookie, Stage::AwaitingPutAck)?;
                transfer.outcome = Error::outcome(status.min(0));
                self.books.transfers.unlink(&mut self.flow.awaiting, key);
                self.settle(key);
                Ok(())
            }
            Body::PutDone(ending) => {
                credits.owe();
                self.filled(ending, Stage::AwaitingPutDone)
            }
            Body::GetDone(ending) => {
                credits.unreserve();
                self.filled(ending, Stage::AwaitingGetDone)
            }
            Body::ConnectRequest(_) | Body::ConnectAck(_) => Err(Violation::Kind.into()),
        }
    }

    /// The transfer of this connection that `cookie` names, which must be at `stage`.
    fn awaited(&mut self, cookie: u64, stage: Stage) -> Result<Entry<'_, F, T>, Error> {
        let key = Key::from_cookie(cookie);
        let transfer = self.books.transfers.get_mut(key);
        let transfer = transfer.filter(|it| it.stage == stage && it.connection == Some(self.key));
        Ok((key, transfer.ok_or(Violation::Cookie)?))
    }

    fn resume(&mut self, key: Key, stage: Stage) {
        self.books.transfers.unlink(&mut self.flow.awaiting, key);
        self.enter(key, stage);
    }

    /// The peer has finished with one of our sinks.
    fn filled(&mut self, Ending { cookie, status }: Ending, stage: Stage) -> Result<(), Error> {
        let (key, transfer) = self.awaited(cookie, stage)?;
        let outcome = Error::outcome(status);
        let (written, granted) = (outcome.unwrap_or(0), transfer.outcome.unwrap_or(0));
        if written > granted {
            return Err(Violation::Length.into());
        }
        (transfer.outcome, transfer.answer) = (outcome, Some(written));
        self.peer.counters.bytes_received += u64::from(written);
        self.resume(key, Stage::Revoking);
        Ok(())
    }

    /// Whether a message is for this node. One for another network wants a router, and is dropped.
    #[inline]
    fn is_ours(&self, header: &Header) -> Result<bool, Violation> {
        let (nid, me) = (header.destination.nid, self.local.me.nid);
        let is_misdirected = nid != me && nid.is_beside(me);
        (!is_misdirected)
            .then_some(nid == me)
            .ok_or(Violation::Header)
    }

    /// Finds the span for a peer's PUT or GET. The outer error ends the connection.
    #[inline]
    #[allow(clippy::type_complexity)]
    fn offer(
        &mut self,
        header: &Header,
        (put_data, at, length): (Option<u64>, Match, u32),
        portals: &mut impl Portals<F::Buffer, T>,
    ) -> Result<Result<(Span<F::Buffer>, T), Error>, Error> {
        self.books.make_room(self.peer.incoming)?;
        let offer = Offer {
            peer: self.peer.nid,
            put_data,
            at,
            length: length.min(MAX_PAYLOAD),
        };
        let mut matched = if !self.is_ours(header)? {
            Err(Error::NoMatch)
        } else if self.peer.held + Transfer::<F, T>::charge(offer.length) > MAX_BYTES_PER_PEER {
            Err(Error::Busy)
        } else {
            portals.offer(&offer)
        };
        match &mut matched {
            Ok((span, _)) => span.truncate(offer.length),
            Err(_) => self.peer.counters.dropped += 1,
        }
        Ok(matched)
    }

    /// The operation of ours that an ACK or a REPLY is for, unless that has timed out.
    #[inline]
    fn answered(&mut self, header: &Header) -> Result<Option<Entry<'_, F, T>>, Error> {
        let is_ours = self.is_ours(header)? && header.handle.0 == self.local.me.stamp;
        let (key, is_reply) = (
            Key::from_cookie(header.handle.1),
            header.action == Action::Reply,
        );
        let transfer = self.books.transfers.get_mut(key).filter(|it| {
            // An ACK can overtake the completion of its PUT, or on another connection the PUT_NAK.
            let is_due = match it.stage {
                Stage::AwaitingAnswer => true,
                Stage::Retiring(..) | Stage::AwaitingPutAck => !is_reply,
                _ => false,
            };
            let is_kind = it.wants_answer() && it.is_get() == is_reply;
            is_ours && is_due && is_kind && it.peer == self.peer.nid
        });
        self.peer.counters.dropped += u64::from(transfer.is_none());
        Ok(transfer.map(|transfer| (key, transfer)))
    }

    #[inline]
    fn immediate(
        &mut self,
        header: Header,
        payload: &[u8],
        portals: &mut impl Portals<F::Buffer, T>,
    ) -> Result<(), Error> {
        self.peer.counters.bytes_received += payload.len() as u64;
        match header.action {
            Action::Put { to, data } => {
                let consumed = self
                    .is_ours(&header)?
                    .then(|| portals.consume(self.peer.nid, to, payload));
                if let Some(accepted) = consumed.flatten() {
                    if header.handle != Handle::NONE {
                        self.books.make_room(self.peer.incoming)?;
                        self.acknowledge(&header, accepted)?;
                    }
                } else if let Ok(sink) =
                    self.offer(&header, (Some(data), to, header.length), portals)?
                {
                    let key = self.open_for_peer(header, Some(sink))?;
                    self.books.transfers.get_mut(key).map(|it| it.fill(payload));
                    self.enter(key, Stage::Done);
                }
            }
            Action::Get { from, wanted } => {
                if let Ok(source) = self.offer(&header, (None, from, wanted), portals)? {
                    let reply = header.answer(Action::Reply, source.0.size());
                    let key = self.open_for_peer(reply, Some(source))?;
                    self.submit(key);
                }
            }
            Action::Ack { .. } | Action::Reply => {
                let Some((key, transfer)) = self.answered(&header)? else {
                    return Ok(());
                };
                transfer.answer = Some(match header.action {
                    Action::Ack { accepted, .. } => accepted.min(transfer.size()),
                    _ => transfer.fill(payload),
                });
                if transfer.stage == Stage::AwaitingAnswer {
                    self.books.transfers.unlink(&mut self.peer.unanswered, key);
                    self.enter(key, Stage::Done);
                }
            }
        }
        Ok(())
    }

    fn put_request(
        &mut self,
        header: Header,
        cookie: u64,
        portals: &mut impl Portals<F::Buffer, T>,
    ) -> Result<(), Error> {
        let sink = match header.action {
            Action::Put { to, data } => {
                match self.offer(&header, (Some(data), to, header.length), portals)? {
                    Ok(sink) => Ok(self.open_for_peer(header, Some(sink))?),
                    Err(error) => Err(error),
                }
            }
            Action::Reply => self.adopt_get(&header)?.ok_or(Error::NoMatch),
            Action::Ack { .. } | Action::Get { .. } => return Err(Violation::Header.into()),
        };
        let key = sink.or_else(|_| self.open_for_peer(header, None))?;
        let transfer = self.books.transfers.get_mut(key).ok_or(Error::NoMemory)?;
        let wanted = transfer.size().min(header.length);
        (transfer.cookie, transfer.answer) = (cookie, Some(0));
        // On the wire, matching nothing is a success that takes no bytes.
        transfer.outcome = match sink {
            Ok(_) | Err(Error::NoMatch) => Ok(wanted),
            Err(error) => Err(error),
        };
        match wanted {
            0 => self.enter(key, Stage::Ending(Last::PutNak)),
            _ => self.enter(key, Stage::Granting),
        }
        Ok(())
    }

    /// Moves the GET that a bulk REPLY is for to this connection.
    fn adopt_get(&mut self, reply: &Header) -> Result<Option<Key>, Error> {
        let connection = Some(self.key);
        let Some((key, transfer)) = self.answered(reply)? else {
            return Ok(None);
        };
        transfer.connection = connection;
        self.books.transfers.unlink(&mut self.peer.unanswered, key);
        Ok(Some(key))
    }

    fn get_request(
        &mut self,
        header: Header,
        cookie: u64,
        sink: &Descriptor<'_>,
        portals: &mut impl Portals<F::Buffer, T>,
    ) -> Result<(), Error> {
        let Action::Get { from, wanted } = header.action else {
            return Err(Violation::Header.into());
        };
        let source = self.offer(&header, (None, from, wanted), portals)?;
        let refusal = source.as_ref().err().copied();
        let key = self.open_for_peer(header, source.ok())?;
        self.enter(key, Stage::Ending(Last::GetDone));
        let transfer = self.books.transfers.get_mut(key).ok_or(Error::NoMemory)?;
        transfer.cookie = cookie;
        match refusal {
            Some(error) => transfer.outcome = Err(error),
            None => transfer.aim(sink, transfer.size().into(), self.flow.terms.max_frags)?,
        }
        Ok(())
    }
}

// SPDX-License-Identifier: GPL-2.0

//! The state of a connection, and its end.

use super::{
    peer::Peer,
    transfer::{Books, Origin, Stage, Transfer},
    Local, Portals, Transport,
};
use crate::{
    arena::{Arena, Key, Queue},
    credits::Credits,
    fabric::{Event, Fabric, Instant, Link, Role},
    pool::Span,
    sends::Sends,
    tunables::Tunables,
    wire::{Action, Handle, Header, Terms},
    Error,
};

/// How many batches to read from a link that has ended. That empties the deepest queue.
const LAST_POLLS: usize = 64;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Phase {
    Resolving,
    Connecting,
    Accepting,
    Open,
}

/// Which of the transport's queues a connection is in.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Place {
    Resting,
    News,
    Busy,
}

pub(super) struct Connection<F: Fabric> {
    pub(super) link: F::Link,
    pub(super) peer: Key,
    pub(super) phase: Phase,
    pub(super) place: Place,
    pub(super) offer: Terms,
    /// Of the handshake.
    pub(super) deadline: Instant,
    /// There once the terms are agreed.
    pub(super) flow: Option<Flow>,
}

impl<F: Fabric> Connection<F> {
    #[inline]
    pub(super) fn is_open(&self) -> bool {
        self.phase == Phase::Open
    }
}

#[inline]
pub(super) fn requeue<F: Fabric>(
    connections: &mut Arena<F, Connection<F>>,
    news: &mut Queue,
    busy: &mut Queue,
    key: Key,
    place: Place,
) {
    let Some(connection) = connections.get_mut(key).filter(|it| it.place != place) else {
        return;
    };
    match core::mem::replace(&mut connection.place, place) {
        Place::Resting => (),
        Place::News => connections.unlink(news, key),
        Place::Busy => connections.unlink(busy, key),
    }
    match place {
        Place::Resting => (),
        Place::News => connections.enqueue(news, key),
        Place::Busy => connections.enqueue(busy, key),
    }
}

/// A connection's accounts, and a queue for each [`Stage`] that its transfers can be at.
pub(super) struct Flow {
    pub(super) terms: Terms,
    pub(super) peer_stamp: u64,
    pub(super) credits: Credits,
    pub(super) sends: Sends,
    pub(super) unreserved: Queue,
    pub(super) queued: Queue,
    /// Granting or ending. Their messages cost no credit.
    pub(super) answering: Queue,
    pub(super) awaiting: Queue,
    pub(super) revoking: Queue,
    pub(super) retiring: Queue,
    /// The first tick after the last message that we sent.
    pub(super) quiet_since: Option<Instant>,
    pub(super) needs_keepalive: bool,
}

impl Flow {
    pub(super) fn new(tunables: &Tunables, terms: Terms, peer_stamp: u64) -> Result<Self, Error> {
        let sends = Sends::new(tunables.concurrent_sends_at(terms.queue_depth));
        Ok(Self {
            terms,
            peer_stamp,
            credits: Credits::new(tunables, terms.queue_depth),
            sends: sends.ok_or(Error::NoMemory)?,
            unreserved: Queue::default(),
            queued: Queue::default(),
            answering: Queue::default(),
            awaiting: Queue::default(),
            revoking: Queue::default(),
            retiring: Queue::default(),
            quiet_since: None,
            needs_keepalive: false,
        })
    }
}

/// All that the traffic on one connection touches, but its link.
pub(super) struct Line<'a, F: Fabric, T> {
    pub(super) key: Key,
    pub(super) flow: &'a mut Flow,
    pub(super) peer: &'a mut Peer<F>,
    pub(super) books: &'a mut Books<F, T>,
    pub(super) local: &'a Local,
}

impl<F: Fabric, T> Line<'_, F, T> {
    /// Puts a transfer that is in no queue into that of `stage`.
    #[inline]
    pub(super) fn enter(&mut self, key: Key, stage: Stage) {
        let queue = match stage {
            Stage::Waiting => &mut self.peer.waiting,
            Stage::Unreserved => &mut self.flow.unreserved,
            Stage::Queued => &mut self.flow.queued,
            Stage::Granting | Stage::Ending(_) => &mut self.flow.answering,
            Stage::AwaitingPutAck | Stage::AwaitingPutDone | Stage::AwaitingGetDone => {
                &mut self.flow.awaiting
            }
            Stage::Revoking => &mut self.flow.revoking,
            Stage::Retiring(..) => {
                self.flow.sends.await_chain();
                &mut self.flow.retiring
            }
            Stage::AwaitingAnswer => &mut self.peer.unanswered,
            Stage::Done => return self.books.finish(self.peer, key, None),
        };
        self.books.enter(queue, key, stage);
    }

    /// Queues a message that has an LNet header.
    #[inline]
    pub(super) fn submit(&mut self, key: Key) {
        let Some(transfer) = self.books.transfers.get_mut(key) else {
            return;
        };
        transfer.connection = Some(self.key);
        if transfer.wants_answer() {
            transfer.header.handle = Handle(self.local.me.stamp, key.cookie());
        }
        let stage = match transfer.is_bulk() {
            true => Stage::Unreserved,
            false => Stage::Queued,
        };
        self.enter(key, stage);
    }

    /// Opens a transfer on the peer's account. Answers go back the way that the request came.
    #[inline]
    pub(super) fn open_for_peer(
        &mut self,
        header: Header,
        owned: Option<(Span<F::Buffer>, T)>,
    ) -> Result<Key, Error> {
        let charge = owned
            .as_ref()
            .map(|it| Transfer::<F, T>::charge(it.0.size()));
        let mut transfer = Transfer::new(header, Origin::Remote(charge.unwrap_or(0)), owned);
        transfer.connection = Some(self.key);
        self.books.open(self.peer, transfer)
    }

    /// Queues the ACK of a peer's `put`.
    pub(super) fn acknowledge(&mut self, put: &Header, accepted: u32) -> Result<(), Error> {
        if let Action::Put { to, .. } = put.action {
            let bits = to.bits;
            let key = self.open_for_peer(put.answer(Action::Ack { bits, accepted }, 0), None)?;
            self.submit(key);
        }
        Ok(())
    }

    /// Ends a transfer that the link is done with, unless LNet has yet to answer it.
    #[inline]
    pub(super) fn settle(&mut self, key: Key) {
        let transfer = self.books.transfers.get(key);
        match transfer
            .is_some_and(|it| it.wants_answer() && it.answer.is_none() && it.outcome.is_ok())
        {
            true => self.enter(key, Stage::AwaitingAnswer),
            false => self.enter(key, Stage::Done),
        }
    }

    /// Ends every transfer of a link that has been closed.
    fn abandon(&mut self, link: &mut F::Link, error: Error) {
        let flow = &mut *self.flow;
        for queue in [
            &mut flow.retiring,
            &mut flow.revoking,
            &mut flow.awaiting,
            &mut flow.answering,
            &mut flow.queued,
            &mut flow.unreserved,
        ] {
            while let Some(key) = self.books.transfers.dequeue(queue) {
                // A sink that is full lacked only the invalidation, which closing has done.
                let is_complete = self.books.transfers.get_mut(key).is_some_and(|transfer| {
                    transfer.reclaim(link);
                    matches!(
                        transfer.stage,
                        Stage::Revoking | Stage::Retiring(_, Role::Sink)
                    )
                });
                let error = (!is_complete).then_some(error);
                self.books.finish(self.peer, key, error);
            }
        }
        let mut next = self.books.transfers.first(&self.peer.unanswered);
        while let Some(key) = next {
            next = self.books.transfers.after(key);
            if self.books.transfers.get(key).and_then(|it| it.connection) == Some(self.key) {
                self.books.transfers.unlink(&mut self.peer.unanswered, key);
                self.books.finish(self.peer, key, Some(error));
            }
        }
    }
}

impl<F: Fabric, T> Transport<F, T> {
    #[inline]
    pub(super) fn line(&mut self, key: Key) -> Option<(Line<'_, F, T>, &mut F::Link)> {
        let connection = self.connections.get_mut(key)?;
        let line = Line {
            key,
            flow: connection.flow.as_mut()?,
            peer: self.peers.get_mut(connection.peer)?,
            books: &mut self.books,
            local: &self.local,
        };
        Some((line, &mut connection.link))
    }

    #[inline]
    pub(super) fn place(&mut self, key: Key, place: Place) {
        let (news, busy) = (&mut self.news, &mut self.busy);
        requeue(&mut self.connections, news, busy, key, place);
    }

    /// Reads a link's events and completions. An error is the end of the connection.
    pub(super) fn serve(
        &mut self,
        key: Key,
        portals: &mut impl Portals<F::Buffer, T>,
    ) -> Result<(), Error> {
        let next_event = |this: &mut Self| this.connections.get_mut(key)?.link.next_event();
        while let Some(event) = next_event(self) {
            match event {
                Event::Resolved => self.resolved(key)?,
                Event::Established(greeting) => self.established(key, &greeting)?,
                Event::Rejected(reason, data) => self.rejected(key, reason, &data)?,
                Event::Ended(error) => {
                    // What the peer sent before it left has been delivered, as far as it knows.
                    (0..LAST_POLLS).find(|_| self.read(key, portals) != Ok(true));
                    return Err(error);
                }
            }
        }
        self.read(key, portals).map(drop)
    }

    /// Returns whether there was anything to read.
    fn read(&mut self, key: Key, portals: &mut impl Portals<F::Buffer, T>) -> Result<bool, Error> {
        let Some((mut line, link)) = self.line(key) else {
            return Ok(false);
        };
        let has_read = line.read(link, portals)?;
        let connection = self.connections.get_mut(key);
        if let Some(early) = connection.filter(|it| has_read && it.phase == Phase::Accepting) {
            early.link.notify_established();
            self.open(key);
        }
        Ok(has_read)
    }

    /// Removes a connection, and fails all that is on it.
    pub(super) fn remove(&mut self, key: Key, error: Error) -> Option<(Key, Phase)> {
        self.connections.get_mut(key)?.link.close();
        if let Some((mut line, link)) = self.line(key) {
            line.abandon(link, error);
        }
        self.place(key, Place::Resting);
        let Connection { peer, phase, .. } = self.connections.remove(key)?;
        self.connections.trim();
        self.has_changed = true;
        self.peers.get_mut(peer)?.remove_connection(key);
        self.keep_ticking();
        Some((peer, phase))
    }

    /// The same, and tells the peer's other transfers.
    pub(super) fn close(&mut self, key: Key, error: Error) {
        if let Some((peer, phase)) = self.remove(key, error) {
            self.lost(peer, phase, error);
        }
    }
}

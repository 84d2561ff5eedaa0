// SPDX-License-Identifier: GPL-2.0

//! One LNet message on its way, and the table of them all.

use super::{peer::Peer, Confirmation, Done, Receipt, MAX_TRANSFERS, MAX_TRANSFERS_PER_PEER};
use crate::{
    arena::{Arena, Key, Queue},
    fabric::{Fabric, Instant, Link, Position, Role, Target, Vector},
    pool::{Extent, Span, PAGE},
    wire::{Action, Descriptor, Fragment, Handle, Header, MAX_IMMEDIATE},
    Error, Nid, Violation,
};

/// The message that ends our part in a bulk transfer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Last {
    PutNak,
    PutDone,
    GetDone,
}

/// What a transfer waits for. Each names the one queue that it is in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Stage {
    /// A connection.
    Waiting,
    /// A receive for the answer to its bulk request.
    Unreserved,
    /// A credit.
    Queued,
    /// Room to register its sink and send PUT_ACK.
    Granting,
    /// Room to write what remains, and to say so.
    Ending(Last),
    /// The peer's PUT_ACK or PUT_NAK.
    AwaitingPutAck,
    /// Its PUT_DONE.
    AwaitingPutDone,
    /// Its GET_DONE.
    AwaitingGetDone,
    /// Room to invalidate its key.
    Revoking,
    /// The completion of its last request, which is an invalidation for a sink.
    Retiring(Position, Role),
    /// LNet's ACK or REPLY, which can come on any connection.
    AwaitingAnswer,
    /// Its owner.
    Done,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Origin {
    /// We started it. A GET counts as acknowledged.
    Local(Confirmation),
    /// It serves a peer's request, and counts so many bytes against that peer.
    Remote(u32),
}

enum Data<F: Fabric> {
    None,
    Held(Span<F::Buffer>),
    Lent(<F::Link as Link>::Loan, Extent),
}

/// What remains of a peer's sink.
pub(super) struct RemoteSink<F: Fabric> {
    pub(super) key: u32,
    next: Fragment,
    /// Last first. Peers with fast registration have only one, which takes no allocation.
    later: F::Vector<Fragment>,
    pub(super) written: u32,
}

impl<F: Fabric> RemoteSink<F> {
    /// The part of `descriptor` that `len` bytes fill, in at most `max_frags` writes.
    fn new(descriptor: &Descriptor<'_>, len: u32, max_frags: u16) -> Result<Self, Error> {
        let mut unplaced = len;
        let mut needed = descriptor.fragments().filter_map(|mut fragment| {
            fragment.length = fragment.length.min(unplaced);
            unplaced -= fragment.length;
            (fragment.length > 0).then_some(fragment)
        });
        let next = needed.next().unwrap_or_default();
        let mut later = F::Vector::default();
        for fragment in needed {
            if later.len() + 1 >= max_frags.into() {
                return Err(Error::TooManyFragments);
            }
            later.try_push(fragment).map_err(|_| Error::NoMemory)?;
        }
        later.reverse();
        Ok(Self {
            key: descriptor.key,
            next,
            later,
            written: 0,
        })
    }

    pub(super) fn is_full(&self) -> bool {
        self.next.length == 0
    }

    /// The next write: which bytes of the source go where.
    pub(super) fn advance(&mut self) -> (core::ops::Range<u32>, Target) {
        let following = self.later.pop().unwrap_or_default();
        let Fragment { address, length } = core::mem::replace(&mut self.next, following);
        let (start, key) = (self.written, self.key);
        self.written += length;
        (start..self.written, Target { key, address })
    }
}

pub(super) struct Transfer<F: Fabric, T> {
    /// What we send, or the peer's PUT or GET.
    pub(super) header: Header,
    pub(super) origin: Origin,
    pub(super) stage: Stage,
    pub(super) peer: Nid,
    pub(super) connection: Option<Key>,
    data: Data<F>,
    /// Only ACKs and refusals have no owner.
    tag: Option<T>,
    /// The peer's name for it.
    pub(super) cookie: u64,
    pub(super) remote_sink: Option<RemoteSink<F>>,
    /// How it will end, unless something fails first.
    pub(super) outcome: Result<u32, Error>,
    /// What LNet's answer has said.
    pub(super) answer: Option<u32>,
    /// Set at the first tick, which spares a reading of the clock.
    pub(super) deadline: Option<Instant>,
}

impl<F: Fabric, T> Transfer<F, T> {
    #[inline]
    pub(super) fn new(header: Header, origin: Origin, owned: Option<(Span<F::Buffer>, T)>) -> Self {
        let (size, data, tag) = match owned {
            Some((span, tag)) => (span.size(), Data::Held(span), Some(tag)),
            None => (0, Data::None, None),
        };
        Self {
            header,
            origin,
            stage: Stage::Waiting,
            peer: Nid::default(),
            connection: None,
            data,
            tag,
            cookie: 0,
            remote_sink: None,
            outcome: Ok(size),
            answer: None,
            deadline: None,
        }
    }

    /// What a span of `size` counts against the peer that asked for it.
    pub(super) fn charge(size: u32) -> u32 {
        size.max(PAGE)
    }

    #[inline]
    pub(super) fn size(&self) -> u32 {
        match &self.data {
            Data::None => 0,
            Data::Held(span) => span.size(),
            Data::Lent(_, extent) => extent.len,
        }
    }

    #[inline]
    pub(super) fn is_bulk(&self) -> bool {
        self.size() > MAX_IMMEDIATE
    }

    pub(super) fn is_get(&self) -> bool {
        matches!(self.header.action, Action::Get { .. })
    }

    #[inline]
    pub(super) fn wants_answer(&self) -> bool {
        self.origin == Origin::Local(Confirmation::Acknowledged)
    }

    #[inline]
    pub(super) fn span(&mut self) -> Option<&mut Span<F::Buffer>> {
        match &mut self.data {
            Data::Held(span) => Some(span),
            _ => None,
        }
    }

    /// Copies in as much of `payload` as fits, and returns how much that is.
    #[inline]
    pub(super) fn fill(&mut self, payload: &[u8]) -> u32 {
        self.span().map_or(0, |span| {
            let len = payload.len().min(span.size() as usize);
            if let (Some(to), Some(from)) = (span.bytes_mut().get_mut(..len), payload.get(..len)) {
                to.copy_from_slice(from);
            }
            len as u32
        })
    }

    /// Prepares to write `len` bytes into the peer's `sink`.
    pub(super) fn aim(
        &mut self,
        sink: &Descriptor<'_>,
        len: u64,
        max_frags: u16,
    ) -> Result<(), Violation> {
        if len > self.size().into() || len > sink.capacity() {
            return Err(Violation::Descriptor);
        }
        self.outcome = RemoteSink::new(sink, len as u32, max_frags).map(|sink| {
            self.remote_sink = Some(sink);
            len as u32
        });
        Ok(())
    }

    /// Lends the first `len` bytes of the span to `link`.
    pub(super) fn lend(
        &mut self,
        link: &mut F::Link,
        len: u32,
        role: Role,
    ) -> Result<Target, Error> {
        let Data::Held(Span { buffer, mut extent }) =
            core::mem::replace(&mut self.data, Data::None)
        else {
            return Err(Error::NoMemory);
        };
        extent.is_blank &= role == Role::Source;
        let start = extent.range().start;
        match link.lend(buffer, start..start + len.min(extent.len) as usize, role) {
            Ok((loan, target)) => {
                self.data = Data::Lent(loan, extent);
                Ok(target)
            }
            Err((error, buffer)) => {
                self.data = Data::Held(Span { buffer, extent });
                Err(error)
            }
        }
    }

    pub(super) fn loan(&self) -> Option<&<F::Link as Link>::Loan> {
        match &self.data {
            Data::Lent(loan, _) => Some(loan),
            _ => None,
        }
    }

    #[inline]
    pub(super) fn reclaim(&mut self, link: &mut F::Link) {
        self.data = match core::mem::replace(&mut self.data, Data::None) {
            Data::Lent(loan, extent) => match link.reclaim(loan) {
                Some(buffer) => Data::Held(Span { buffer, extent }),
                None => {
                    self.outcome = self.outcome.and(Err(Error::NoMemory));
                    Data::None
                }
            },
            other => other,
        };
    }

    fn receipt(&self) -> Option<Receipt> {
        let is_wanted = matches!(self.origin, Origin::Remote(_))
            && matches!(self.header.action, Action::Put { .. })
            && self.header.handle != Handle::NONE;
        let (connection, put) = (self.connection.filter(|_| is_wanted)?, self.header);
        Some(Receipt { connection, put })
    }
}

/// Every transfer of a network. Each function takes one that is in no queue.
pub(super) struct Books<F: Fabric, T> {
    pub(super) transfers: Arena<F, Transfer<F, T>>,
    done: Queue,
}

impl<F: Fabric, T> Default for Books<F, T> {
    fn default() -> Self {
        Self {
            transfers: Arena::default(),
            done: Queue::default(),
        }
    }
}

impl<F: Fabric, T> Books<F, T> {
    /// Makes sure that [`Self::open`] succeeds, for a peer that has `count` in that direction.
    #[inline]
    pub(super) fn make_room(&mut self, count: u32) -> Result<(), Error> {
        if count >= MAX_TRANSFERS_PER_PEER || self.transfers.len() >= MAX_TRANSFERS {
            return Err(Error::QueueFull);
        }
        self.transfers.reserve().map(drop).ok_or(Error::NoMemory)
    }

    #[inline(always)]
    pub(super) fn open(
        &mut self,
        peer: &mut Peer<F>,
        mut transfer: Transfer<F, T>,
    ) -> Result<Key, Error> {
        let origin = transfer.origin;
        transfer.peer = peer.nid;
        let key = self.transfers.insert(transfer).or(Err(Error::NoMemory))?;
        match origin {
            Origin::Local(_) => peer.outgoing += 1,
            Origin::Remote(charge) => {
                peer.incoming += 1;
                peer.held += charge;
            }
        }
        Ok(key)
    }

    #[inline]
    pub(super) fn enter(&mut self, queue: &mut Queue, key: Key, stage: Stage) {
        if let Some(transfer) = self.transfers.get_mut(key) {
            transfer.stage = stage;
            self.transfers.enqueue(queue, key);
        }
    }

    /// Ends a transfer whose buffer is not lent, with `error` or else its own outcome.
    #[inline]
    pub(super) fn finish(&mut self, peer: &mut Peer<F>, key: Key, error: Option<Error>) {
        let Some(transfer) = self.transfers.get_mut(key) else {
            return;
        };
        transfer.outcome = match error {
            Some(error) => Err(error),
            None => transfer.outcome.map(|sent| transfer.answer.unwrap_or(sent)),
        };
        match transfer.origin {
            Origin::Local(_) => {
                peer.outgoing = peer.outgoing.saturating_sub(1);
                let count = match transfer.outcome {
                    Ok(_) => &mut peer.counters.completed,
                    Err(_) => &mut peer.counters.failed,
                };
                *count += 1;
            }
            Origin::Remote(charge) => {
                peer.incoming = peer.incoming.saturating_sub(1);
                peer.held = peer.held.saturating_sub(charge);
            }
        }
        if transfer.tag.is_some() {
            transfer.stage = Stage::Done;
            self.transfers.enqueue(&mut self.done, key);
        } else {
            self.transfers.remove(key);
        }
    }

    pub(super) fn fail_waiting(&mut self, peer: &mut Peer<F>, error: Error) {
        while let Some(key) = self.transfers.dequeue(&mut peer.waiting) {
            self.finish(peer, key, Some(error));
        }
    }

    pub(super) fn has_done(&self) -> bool {
        !self.done.is_empty()
    }

    #[inline]
    pub(super) fn next_done(&mut self) -> Option<Done<F::Buffer, T>> {
        let key = self.transfers.dequeue(&mut self.done)?;
        let transfer = self.transfers.remove(key)?;
        Some(Done {
            receipt: transfer.receipt(),
            tag: transfer.tag?,
            peer: transfer.peer,
            outcome: transfer.outcome,
            span: match transfer.data {
                Data::Held(span) => Some(span),
                _ => None,
            },
        })
    }
}

// SPDX-License-Identifier: GPL-2.0

//! The slots of each peer, and the gangs that wait for them.

use core::ops::{Deref, DerefMut};

use super::Kind;
use crate::{
    arena::{Arena, Key, Queue},
    directory::Directory,
    fabric::{remove_at, try_insert, Instant, Memory},
    Error, Nid,
};

/// The lower goes first.
pub(super) type Rank = u32;

/// By priority, then by the number of bits in what is left to send. It is never zero.
#[inline]
pub(super) fn rank_of(priority: u8, bytes: u64) -> Rank {
    (Rank::from(!priority) << 8) + (1 + u64::BITS - bytes.leading_zeros())
}

/// A queue for each rank that is waiting. Ranks are few, however many the gangs are.
pub(super) struct RunQueue<M: Memory>(M::Vector<(Rank, Queue)>);

impl<M: Memory> RunQueue<M> {
    fn place(&self, rank: Rank) -> usize {
        self.0.partition_point(|it| it.0 < rank)
    }

    pub(super) fn best(&self) -> Option<Rank> {
        Some(self.0.first()?.0)
    }

    /// That of `rank`, which must not be left empty.
    pub(super) fn queue(&mut self, rank: Rank) -> Option<&mut Queue> {
        let place = self.place(rank);
        if self.0.get(place).is_none_or(|it| it.0 != rank) {
            try_insert(&mut self.0, place, (rank, Queue::default())).ok()?;
        }
        Some(&mut self.0.get_mut(place)?.1)
    }

    pub(super) fn remove<T>(
        &mut self,
        gangs: &mut Arena<M, T>,
        key: Key,
        rank: Rank,
    ) -> Option<()> {
        let place = self.place(rank);
        let (_, queue) = self.0.get_mut(place)?;
        gangs.unlink(queue, key);
        queue.is_empty().then(|| remove_at(&mut self.0, place))
    }

    /// The gang after `last`, which is still here, or else the first.
    pub(super) fn next<T>(
        &self,
        gangs: &Arena<M, T>,
        last: Option<(Key, Rank)>,
    ) -> Option<(Key, Rank)> {
        if let Some(next) = last.and_then(|(key, rank)| Some((gangs.after(key)?, rank))) {
            return Some(next);
        }
        let (rank, queue) = self.0.get(last.map_or(0, |it| self.place(it.1) + 1))?;
        Some((gangs.first(queue)?, *rank))
    }
}

/// What a lane has to have done. The later are more urgent.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Attention {
    /// Its run queue has to be looked at further, but that can wait.
    Later,
    /// A running member may be able to send.
    Sending,
    /// A waiting gang may fit.
    Placing,
}

pub(super) struct Lane<M: Memory> {
    pub(super) peer: Nid,
    pub(super) slots: u32,
    /// The shares of the running members.
    pub(super) reserved: u32,
    /// Those beyond the slots are lone transfers, which wait at the connections.
    pub(super) in_flight: u32,
    /// When a transfer last got a slot.
    pub(super) sent_at: Instant,
    /// The members that have a share, in the order that they got it.
    pub(super) running: M::Vector<Key>,
    pub(super) waiting: RunQueue<M>,
    pub(super) stalled: Queue,
    /// Whether the last look at the run queue was cut short.
    pub(super) has_backlog: bool,
    pub(super) members: u32,
    pub(super) lone_members: u32,
    /// By any member that it has had.
    pub(super) most_wanted: Option<u16>,
    attention: Option<Attention>,
}

impl<M: Memory> Lane<M> {
    pub(super) fn is_full(&self) -> bool {
        self.in_flight >= self.slots
    }

    pub(super) fn take_slot(&mut self, now: Instant) {
        if !self.is_full() {
            self.sent_at = now;
        }
        self.in_flight += 1;
    }

    pub(super) fn free_slot(&mut self, now: Instant) {
        self.in_flight -= 1;
        if self.is_full() {
            self.sent_at = now;
        }
    }
}

/// A lane for each peer that some gang has a member on.
pub(super) struct Lanes<M: Memory> {
    table: Directory<M, Lane<M>>,
    /// By [`Attention`].
    agenda: [Queue; 3],
}

impl<M: Memory> Default for Lanes<M> {
    fn default() -> Self {
        Self {
            table: Directory::default(),
            agenda: Default::default(),
        }
    }
}

impl<M: Memory> Deref for Lanes<M> {
    type Target = Directory<M, Lane<M>>;

    fn deref(&self) -> &Self::Target {
        &self.table
    }
}

impl<M: Memory> DerefMut for Lanes<M> {
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.table
    }
}

impl<M: Memory> Lanes<M> {
    pub(super) fn join(
        &mut self,
        peer: Nid,
        kind: Kind,
        wanted: Option<u16>,
    ) -> Result<Key, Error> {
        let key = self.find(peer).map_or_else(|| self.add_lane(peer), Ok)?;
        let lane = self.get_mut(key).ok_or(Error::NoMemory)?;
        lane.members += 1;
        lane.lone_members += u32::from(kind == Kind::Lone);
        lane.most_wanted = lane.most_wanted.max(wanted);
        Ok(key)
    }

    fn add_lane(&mut self, peer: Nid) -> Result<Key, Error> {
        let lane = Lane {
            peer,
            slots: 0,
            reserved: 0,
            in_flight: 0,
            sent_at: Instant::ZERO,
            running: Default::default(),
            waiting: RunQueue(Default::default()),
            stalled: Queue::default(),
            has_backlog: false,
            members: 0,
            lone_members: 0,
            most_wanted: None,
            attention: None,
        };
        self.add(peer, lane)
    }

    pub(super) fn leave(&mut self, key: Key, kind: Kind) -> Option<()> {
        let lane = self.get_mut(key)?;
        lane.members -= 1;
        lane.lone_members -= u32::from(kind == Kind::Lone);
        let peer = (lane.members == 0).then_some(lane.peer)?;
        self.set_attention(key, None);
        self.forget(peer);
        Some(())
    }

    pub(super) fn set_attention(&mut self, key: Key, attention: Option<Attention>) -> Option<()> {
        let before = core::mem::replace(&mut self.get_mut(key)?.attention, attention);
        if let Some(queue) = before.and_then(|it| self.agenda.get_mut(it as usize)) {
            self.table.unlink(queue, key);
        }
        self.table
            .enqueue(self.agenda.get_mut(attention? as usize)?, key);
        Some(())
    }

    /// Gives it at least that much.
    pub(super) fn attend(&mut self, key: Key, attention: Attention) -> Option<()> {
        self.get(key).filter(|it| it.attention < Some(attention))?;
        self.set_attention(key, Some(attention))
    }

    /// Notes that it has nothing to send.
    pub(super) fn rest(&mut self, key: Key) -> Option<()> {
        let attention = self.get(key)?.has_backlog.then_some(Attention::Later);
        self.set_attention(key, attention)
    }

    /// Goes on with one look that was cut short.
    pub(super) fn resume_one(&mut self) -> Option<()> {
        self.attend(self.next(Attention::Later)?, Attention::Placing)
    }

    pub(super) fn next(&self, attention: Attention) -> Option<Key> {
        self.first(self.agenda.get(attention as usize)?)
    }
}

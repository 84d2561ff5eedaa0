// SPDX-License-Identifier: GPL-2.0

//! The short way for a gang of one transfer.
//!
//! Such a gang has nothing to keep together. Unless a better one wants its peer, it would be given
//! the next slot anyway, so it can wait for that at the connection and need only be counted.

use super::{
    lane::{rank_of, Lane, Rank},
    Kind, Scheduler,
};
use crate::{arena::Key, fabric::Memory, pool::PAGE, wire::MAX_PAYLOAD, Nid};

/// The longest queue at a peer's connections that a lone transfer of `size` may make. Nothing can
/// preempt them there, so those of one size come to no more than the largest transfer.
#[inline]
pub fn lone_backlog(size: u32) -> u32 {
    MAX_PAYLOAD / size.max(PAGE)
}

/// What a lone transfer is to do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Admission {
    /// Start, since no other gang has its peer.
    Free,
    /// Start, and report its end to [`Scheduler::lone_finished`].
    Counted,
    /// Wait for a ticket, as a gang of [`Kind::Lone`].
    Deferred,
}

impl<M: Memory, T> Scheduler<M, T> {
    /// Decides on a lone transfer.
    #[inline]
    pub fn admit(&mut self, peer: Nid, size: u32) -> Admission {
        let lane = self
            .lanes
            .find(peer)
            .and_then(|key| Some((key, self.lanes.get(key)?)));
        let Some((key, lane)) = lane.filter(|(_, it)| it.members > it.lone_members) else {
            return Admission::Free;
        };
        let may_pass = self.may_pass(lane, rank_of(0, size.max(PAGE).into()), size);
        let Some(lane) = self.lanes.get_mut(key).filter(|_| may_pass) else {
            return Admission::Deferred;
        };
        lane.members += 1;
        lane.lone_members += 1;
        lane.take_slot(self.slices.now);
        Admission::Counted
    }

    /// Takes back the slot of a lone transfer that was [counted](Admission::Counted).
    #[inline]
    pub fn lone_finished(&mut self, peer: Nid) -> Option<()> {
        let key = self.lanes.find(peer)?;
        self.free_slot(key);
        self.lanes.leave(key, Kind::Lone)
    }

    /// Whether a lone transfer takes nothing from the gangs of `rank` or better.
    #[inline(always)]
    fn may_pass(&self, lane: &Lane<M>, rank: Rank, size: u32) -> bool {
        let better = self.rivals(lane).filter(|it| it.0 <= rank);
        let owed = better.map(|(_, it)| it.share.saturating_sub(it.in_flight));
        let limit = match owed.reduce(|sum, it| sum + it) {
            Some(owed) => lane.slots.saturating_sub(owed),
            None => lane.slots + lone_backlog(size),
        };
        lane.in_flight < limit && lane.waiting.best().is_none_or(|it| it > rank)
    }

    /// Whether a running member is a deferred lone transfer that need not wait here for its slot.
    /// If it did, so would all that follow it, for as long as they kept coming.
    pub(super) fn may_catch_up(&self, lane: &Lane<M>, member: Key) -> Option<bool> {
        let key = self.members.get(member)?.gang;
        let gang = self.gangs.get(key).filter(|it| it.kind == Kind::Lone)?;
        Some(self.may_pass(
            lane,
            self.rank(key).checked_sub(1)?,
            gang.plan.transfer_size,
        ))
    }
}

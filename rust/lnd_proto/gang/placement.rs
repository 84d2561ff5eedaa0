// SPDX-License-Identifier: GPL-2.0

//! Which gangs run.
//!
//! A gang fits if the gangs that it does not outrank leave it room on every lane. One that does not
//! waits on a lane where they do not, and is looked at again only when slots come free there.

use super::{
    lane::{rank_of, Attention, Lane, Rank},
    Gang, Kind, Member, Scheduler, State, STALL,
};
use crate::{
    arena::Key,
    fabric::{remove_at, Instant, Memory, Vector},
    pool::PAGE,
    Error,
};

/// How many gangs that do not fit are skipped at a time. This bounds the cost of a decision.
pub const LOOKS: usize = 8;
/// How often a look that was cut short goes on, besides when slots come free.
pub(super) const TRANSFERS_PER_LOOK: u32 = 64;

impl Member {
    fn wanted<M: Memory, T>(gang: &Gang<T>, lane: &Lane<M>) -> u32 {
        gang.plan.slots.map_or(lane.slots.max(1), u32::from)
    }

    /// The share that it must have to run. It never asks for more than it can use.
    pub(super) fn need<M: Memory, T>(&self, gang: &Gang<T>, lane: &Lane<M>) -> u32 {
        let usable = match (self.ready, gang.kind) {
            (0, _) => 0,
            (_, Kind::Fifo) => u64::MAX,
            (ready, _) => ready.saturating_add(self.in_flight.into()),
        };
        usable.min(Self::wanted(gang, lane).into()) as u32
    }

    /// Whether it waits for its peer, rather than for other gangs.
    pub(super) fn is_stalled<M: Memory, T>(
        &self,
        gang: &Gang<T>,
        lane: &Lane<M>,
        now: Instant,
    ) -> bool {
        let (wanted, is_old) = (Self::wanted(gang, lane), |time| {
            now.saturating_sub(time) >= STALL
        });
        wanted > lane.slots
            || (lane.is_full() && is_old(lane.sent_at))
            || (self.in_flight >= wanted && is_old(self.sent_at))
    }
}

impl<M: Memory, T> Scheduler<M, T> {
    /// The gang that has the time slice outranks all.
    pub(super) fn rank(&self, key: Key) -> Rank {
        let Some(gang) = self
            .gangs
            .get(key)
            .filter(|_| !self.slices.is_favoured(key))
        else {
            return 0;
        };
        let bytes = match gang.kind {
            Kind::Fifo => 0,
            _ => gang
                .unsent
                .saturating_mul(gang.plan.transfer_size.max(PAGE).into()),
        };
        rank_of(gang.plan.priority, bytes)
    }

    /// The running members of a lane, and the ranks of their gangs.
    pub(super) fn rivals<'a>(
        &'a self,
        lane: &'a Lane<M>,
    ) -> impl Iterator<Item = (Rank, &'a Member)> {
        let members = lane.running.iter().filter_map(|&key| self.members.get(key));
        members.map(|member| (self.rank(member.gang), member))
    }

    /// The slots of a lane that a gang of `rank` can have.
    fn room(&self, lane: &Lane<M>, rank: Rank) -> u32 {
        let kept = self.rivals(lane).filter(|it| it.0 <= rank);
        lane.slots.saturating_sub(kept.map(|it| it.1.share).sum())
    }

    /// The state that a gang which is not running should have. `first` is the lane to blame, if
    /// several lack room.
    fn judge(&mut self, key: Key, first: Option<Key>) -> Option<State> {
        self.examined += 1;
        let (gang, rank, mut state) = (self.gangs.get(key)?, self.rank(key), State::Idle);
        for (_, member) in self.members_of(key).filter(|it| it.1.ready > 0) {
            let lane = self.lanes.get(member.lane)?;
            if member.is_stalled(gang, lane, self.slices.now) {
                return Some(State::Stalled(member.lane));
            }
            let need = member.need(gang, lane);
            let fits = lane.reserved + need <= lane.slots || need <= self.room(lane, rank);
            state = match state {
                State::Idle if fits => State::Running,
                _ if fits => state,
                State::Waiting(..) if first != Some(member.lane) => state,
                _ => State::Waiting(member.lane, rank),
            };
        }
        let is_sent = || self.members_of(key).all(|it| it.1.unsent == 0);
        Some(match state {
            State::Idle if is_sent() => State::Finishing,
            _ => state,
        })
    }

    /// Runs a gang whose members have all been started, or has it wait.
    pub(super) fn consider(&mut self, key: Key) -> Option<()> {
        self.detach(key);
        let state = self.judge(key, None)?;
        self.enter(key, state)
    }

    /// Takes a detached gang to `state`.
    fn enter(&mut self, key: Key, state: State) -> Option<()> {
        let is_entered = match state {
            State::Running => self.place(key),
            State::Waiting(lane, rank) => {
                let queue = self.lanes.get_mut(lane)?.waiting.queue(rank);
                queue.map(|queue| self.gangs.enqueue(queue, key))
            }
            State::Stalled(lane) => {
                self.gangs
                    .enqueue(&mut self.lanes.get_mut(lane)?.stalled, key);
                self.end_favour(key);
                self.gangs.get_mut(key)?.state = state;
                return Some(());
            }
            State::Finishing => return self.finish(key),
            _ => return self.withdraw(key, state),
        };
        if is_entered.is_none() {
            return self.fail(key, Error::NoMemory.into());
        }
        let gang = self.gangs.get_mut(key)?;
        gang.state = state;
        (gang.kind != Kind::Fifo).then(|| self.slices.join(gang.turn))?
    }

    /// Takes a gang out of its queue, or takes its shares away.
    fn detach(&mut self, key: Key) -> Option<()> {
        let gang = self.gangs.get_mut(key)?;
        let mut next = self.members.first(&gang.members);
        match core::mem::replace(&mut gang.state, State::Idle) {
            State::Waiting(lane, rank) => {
                self.lanes
                    .get_mut(lane)?
                    .waiting
                    .remove(&mut self.gangs, key, rank)
            }
            State::Stalled(lane) => {
                self.gangs
                    .unlink(&mut self.lanes.get_mut(lane)?.stalled, key);
                Some(())
            }
            State::Running => loop {
                self.release(next?);
                next = self.members.after(next?);
            },
            _ => None,
        }
    }

    /// Takes a gang out of the competition.
    pub(super) fn withdraw(&mut self, key: Key, state: State) -> Option<()> {
        self.detach(key);
        self.end_favour(key);
        let gang = self.gangs.get_mut(key)?;
        gang.state = state;
        self.slices.leave(gang.turn)
    }

    pub(super) fn release(&mut self, key: Key) -> Option<()> {
        let member = self.members.get_mut(key).filter(|it| it.share > 0)?;
        let lane = self.lanes.get_mut(member.lane)?;
        lane.reserved -= core::mem::take(&mut member.share);
        let place = lane.running.iter().position(|&it| it == key)?;
        remove_at(&mut lane.running, place);
        self.lanes.attend(member.lane, Attention::Placing)
    }

    /// Reserves the shares of a gang that fits, displacing the lowest gangs as far as that takes.
    fn place(&mut self, key: Key) -> Option<()> {
        let gang = self.gangs.get_mut(key)?;
        gang.state = State::Running;
        let mut next = self.members.first(&gang.members);
        while let Some(member) = next {
            self.reserve(member)?;
            next = self.members.after(member);
        }
        Some(())
    }

    fn reserve(&mut self, key: Key) -> Option<()> {
        let member = *self.members.get(key)?;
        let share = member.need(self.gangs.get(member.gang)?, self.lanes.get(member.lane)?);
        if share > 0 {
            self.make_way(member.lane, share)?;
            let lane = self.lanes.get_mut(member.lane)?;
            lane.running.try_push(key).ok()?;
            lane.reserved += share;
            self.members.get_mut(key)?.share = share;
            self.lanes.attend(member.lane, Attention::Sending);
        }
        Some(())
    }

    fn make_way(&mut self, key: Key, share: u32) -> Option<()> {
        loop {
            let lane = self.lanes.get(key)?;
            if lane.reserved + share <= lane.slots {
                return Some(());
            }
            let victim = self.rivals(lane).max_by_key(|it| it.0)?.1.gang;
            self.gangs.get_mut(victim)?.preemptions += 1;
            self.requeue(victim, key);
            self.put_first(victim);
        }
    }

    /// Lets a gang that was displaced keep its place before its equals.
    fn put_first(&mut self, key: Key) -> Option<()> {
        let State::Waiting(lane, rank) = self.gangs.get(key)?.state else {
            return None;
        };
        let queue = self.lanes.get_mut(lane)?.waiting.queue(rank)?;
        self.gangs.unlink(queue, key);
        self.gangs.push_front(queue, key);
        Some(())
    }

    /// Has a gang wait on a lane, until the next look at that.
    pub(super) fn requeue(&mut self, key: Key, lane: Key) {
        self.detach(key);
        self.enter(key, State::Waiting(lane, self.rank(key)));
        self.lanes.attend(lane, Attention::Placing);
    }

    /// Requeues the gangs that are stalled on a lane.
    pub(super) fn wake(&mut self, lane: Key) -> Option<()> {
        loop {
            let key = self.gangs.first(&self.lanes.get(lane)?.stalled)?;
            self.requeue(key, lane);
        }
    }

    /// Changes the slots of a lane. The shares there may depend on that, so they are given anew.
    pub(super) fn resize(&mut self, key: Key, slots: u32) -> Option<()> {
        let lane = self.lanes.get_mut(key).filter(|it| it.slots != slots)?;
        // Lone transfers that were waiting at the connections get the new slots.
        if slots > lane.slots && lane.in_flight > lane.slots {
            lane.sent_at = self.slices.now;
        }
        lane.slots = slots;
        self.lanes.attend(key, Attention::Placing);
        self.wake(key);
        loop {
            let member = *self.lanes.get(key)?.running.first()?;
            self.requeue(self.members.get(member)?.gang, key);
        }
    }

    /// Places what fits from a lane's run queue.
    pub(super) fn look(&mut self, key: Key) -> Option<()> {
        let (mut last_kept, mut skipped, mut has_shortened) = (None, 0, false);
        self.lanes.set_attention(key, Some(Attention::Sending));
        self.lanes.get_mut(key)?.has_backlog = false;
        while skipped < LOOKS {
            let lane = self.lanes.get(key)?;
            let (gang, rank) = lane.waiting.next(&self.gangs, last_kept)?;
            let is_all_reserved = lane.slots > 0 && lane.reserved >= lane.slots;
            if is_all_reserved && self.room(lane, rank) == 0 {
                return None;
            }
            let state = self.judge(gang, Some(key))?;
            skipped += usize::from(matches!(state, State::Waiting(..)));
            if state == State::Waiting(key, rank) {
                last_kept = Some((gang, rank));
            } else {
                has_shortened = true;
                self.detach(gang);
                self.enter(gang, state);
            }
        }
        self.lanes.get_mut(key)?.has_backlog = has_shortened;
        Some(())
    }
}

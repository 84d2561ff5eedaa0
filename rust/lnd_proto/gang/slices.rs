// SPDX-License-Identifier: GPL-2.0

//! What depends on time: the slices that keep any gang from starving, and stalls.

use core::time::Duration;

use super::{lane::Attention, Scheduler, State};
use crate::{
    arena::{Arena, Key, Queue},
    fabric::{Instant, Memory},
};

/// How long a gang can send nothing before it is due a slice, and the time between two slices.
pub const PATIENCE: Duration = Duration::from_millis(100);
/// How long it then outranks all others.
pub const SLICE: Duration = Duration::from_millis(10);
/// How long a member waits for its peer before the gang yields.
pub const STALL: Duration = Duration::from_millis(500);

/// A gang's claim to a slice.
struct Turn {
    gang: Key,
    /// When it last sent or became runnable, if it is in the rota.
    since: Option<Instant>,
    /// The same, if its slice came while it was stalled.
    overdue_since: Option<Instant>,
}

pub(super) struct Slices<M: Memory> {
    pub(super) now: Instant,
    turns: Arena<M, Turn>,
    /// The runnable gangs, and some that are stalled. The one that sent last is last.
    rota: Queue,
    /// The gang that has the slice, and its turn until it has sent something.
    favoured: Option<(Key, Option<Key>)>,
    slice_end: Instant,
    next_tick: Instant,
}

impl<M: Memory> Default for Slices<M> {
    fn default() -> Self {
        Self {
            now: Instant::ZERO,
            turns: Arena::default(),
            rota: Queue::default(),
            favoured: None,
            slice_end: Instant::ZERO,
            next_tick: Instant::ZERO,
        }
    }
}

impl<M: Memory> Slices<M> {
    /// The key that [`Self::enrol`] is sure to use next.
    pub(super) fn next_turn(&mut self) -> Option<Key> {
        self.turns.next_key()
    }

    pub(super) fn enrol(&mut self, gang: Key) {
        let _ = self.turns.insert(Turn {
            gang,
            since: None,
            overdue_since: None,
        });
    }

    pub(super) fn strike_off(&mut self, turn: Key) {
        self.turns.remove(turn);
    }

    pub(super) fn trim(&mut self) {
        self.turns.trim();
    }

    pub(super) fn is_favoured(&self, gang: Key) -> bool {
        self.favoured.is_some_and(|it| it.0 == gang)
    }

    /// Puts a gang in the rota, unless it is there.
    pub(super) fn join(&mut self, key: Key) -> Option<()> {
        let turn = self.turns.get_mut(key).filter(|it| it.since.is_none())?;
        let Some(since) = turn.overdue_since.take() else {
            turn.since = Some(self.now);
            self.turns.enqueue(&mut self.rota, key);
            return Some(());
        };
        turn.since = Some(since);
        let first = self.turns.first(&self.rota);
        self.turns.push_front(&mut self.rota, key);
        // A slow peer wakes its gangs together, and has a slot for just one: the longest waiter.
        let first =
            first.filter(|&it| self.turns.get(it).is_some_and(|it| it.since <= Some(since)));
        if let Some(first) = first {
            self.turns.unlink(&mut self.rota, first);
            self.turns.push_front(&mut self.rota, first);
        }
        Some(())
    }

    pub(super) fn leave(&mut self, key: Key) -> Option<()> {
        self.turns.get_mut(key)?.since.take()?;
        self.turns.unlink(&mut self.rota, key);
        Some(())
    }

    /// Notes that a gang has sent.
    pub(super) fn serve(&mut self, key: Key) -> Option<()> {
        if let Some((_, unused)) = &mut self.favoured {
            unused.take_if(|it| *it == key);
        }
        self.leave(key)?;
        self.join(key)
    }
}

impl<M: Memory, T> Scheduler<M, T> {
    /// Tells the time. That must be done before taking tickets, and at the [alarm](Self::alarm).
    pub fn advance(&mut self, now: Instant) {
        self.slices.now = now;
        if now >= self.slices.next_tick {
            self.slices.next_tick = now + PATIENCE;
            for index in 0..self.lanes.capacity() {
                while self.yield_stalled(index).is_some() {}
            }
            while self.lanes.resume_one().is_some() {}
        }
        if let Some((gang, None)) = self
            .slices
            .favoured
            .filter(|_| now >= self.slices.slice_end)
        {
            self.end_favour(gang);
        }
        self.give_slice();
    }

    /// Starts a slice, if one is due.
    pub(super) fn give_slice(&mut self) {
        while self.favour_next().is_some() {}
    }

    /// When to advance, if nothing happens before.
    pub fn alarm(&self) -> Option<Instant> {
        let is_waiting =
            !self.slices.rota.is_empty() || self.lanes.next(Attention::Later).is_some();
        is_waiting.then_some(self.slices.next_tick)
    }

    /// Deschedules one gang that is stalled on a lane.
    fn yield_stalled(&mut self, index: usize) -> Option<()> {
        let (_, lane) = self.lanes.entry_at(index)?;
        let mut running = lane.running.iter().filter_map(|&key| self.members.get(key));
        let stalled = running.find(|member| {
            let gang = self.gangs.get(member.gang);
            gang.is_some_and(|gang| member.is_stalled(gang, lane, self.slices.now))
        })?;
        self.consider(stalled.gang);
        Some(())
    }

    /// Gives a slice, or what another gang has left of one, to the gang that has waited longest.
    fn favour_next(&mut self) -> Option<()> {
        let slices = &mut self.slices;
        let (now, end) = (slices.now, slices.slice_end);
        let is_due = slices.favoured.is_none() && !(end..end + PATIENCE).contains(&now);
        let key = slices.turns.first(&slices.rota).filter(|_| is_due)?;
        let turn = slices.turns.get_mut(key)?;
        let gang = (now >= turn.since? + PATIENCE).then_some(turn.gang)?;
        let state = self.gangs.get(gang)?.state;
        if let State::Stalled(_) = state {
            turn.overdue_since = turn.since;
            return slices.leave(key);
        }
        slices.favoured = Some((gang, Some(key)));
        slices.slice_end = if now < end { end } else { now + SLICE };
        if state != State::Running {
            self.consider(gang);
        }
        Some(())
    }

    /// Gives a gang its own rank again. It runs on, unless a better one needs its slots.
    pub(super) fn end_favour(&mut self, gang: Key) -> Option<()> {
        self.slices.favoured.take_if(|it| it.0 == gang)?;
        let mut member = self.members.first(&self.gangs.get(gang)?.members)?;
        loop {
            self.lanes
                .attend(self.members.get(member)?.lane, Attention::Placing);
            member = self.members.after(member)?;
        }
    }
}

// SPDX-License-Identifier: GPL-2.0

//! The send queue of a connection: its limits, and which requests are signaled.
//!
//! Requests are staged, then posted as one chain. Only the last of a chain is ever forced to
//! signal: when somebody awaits any of them, or when the chain has used up a limit or half of
//! `concurrent_sends`. Other sends may stay unsignaled for good, since they hold nothing but a copy
//! of their message.

use sendring::{power_of_two_within, Position, Rate, Ring, Signal, Urgency};

use crate::credits::NOOPS;

/// The most requests between two looks at the room: invalidate, register and send.
const STEP: u32 = 3;
const MIN_REQUESTS: u32 = 32;
const MAX_REQUESTS: u32 = 2048;
const RATE: i64 = 16;

/// The slots of the send queue for that many messages, each with a registration and a write.
/// Longer transfers go in instalments.
pub fn requests(concurrent_sends: u16) -> u32 {
    let wanted = i64::from(concurrent_sends) * i64::from(STEP + 1) + 1;
    power_of_two_within(wanted, MIN_REQUESTS, MAX_REQUESTS)
}

pub(crate) struct Sends {
    ring: Ring,
    limit: u16,
    messages: u16,
    /// By the ring's index: whether that request is a message.
    is_message: [u64; MAX_REQUESTS as usize / 64],
    noops: [Option<Position>; NOOPS],
    is_awaited: bool,
}

impl Sends {
    pub(crate) fn new(concurrent_sends: u16) -> Option<Self> {
        let size = requests(concurrent_sends);
        Some(Self {
            ring: Ring::new(size, Rate::new(RATE, size), 0)?,
            limit: concurrent_sends,
            messages: 0,
            is_message: Default::default(),
            noops: [None; NOOPS],
            is_awaited: false,
        })
    }

    pub(crate) fn limit(&self) -> u16 {
        self.limit
    }

    /// Those staged or posted, and not known to be complete.
    pub(crate) fn messages(&self) -> u16 {
        self.messages
    }

    /// The first request that has not been posted.
    #[inline]
    pub(crate) fn head(&self) -> Position {
        self.ring.head()
    }

    fn tail(&self) -> Position {
        self.ring.head().wrapping_sub(self.ring.in_flight())
    }

    /// Whether a step fits, if its first request would be `next`. It leaves a slot free, so the
    /// ring never stops.
    #[inline]
    pub(crate) fn has_room(&self, next: Position) -> bool {
        next.wrapping_sub(self.tail()) < self.ring.size() - STEP
    }

    #[inline]
    pub(crate) fn takes_message(&self, next: Position) -> bool {
        self.messages < self.limit && self.has_room(next)
    }

    pub(crate) fn takes_noop(&self, next: Position) -> bool {
        self.noops.contains(&None) && self.takes_message(next)
    }

    #[inline]
    fn mark(&mut self, position: Position) -> Option<(&mut u64, u64)> {
        let index = self.ring.index(position);
        Some((self.is_message.get_mut(index / 64)?, 1 << (index % 64)))
    }

    #[inline]
    pub(crate) fn note_message(&mut self, position: Position) {
        self.messages = self.messages.saturating_add(1);
        if let Some((word, bit)) = self.mark(position) {
            *word |= bit;
        }
    }

    pub(crate) fn note_noop(&mut self, position: Position) {
        if let Some(free) = self.noops.iter_mut().find(|noop| noop.is_none()) {
            *free = Some(position);
        }
    }

    /// Has the chain end with a signal.
    pub(crate) fn await_chain(&mut self) {
        self.is_awaited = true;
    }

    /// Takes the next request of a chain that ends before `end` into the ring.
    #[inline]
    pub(crate) fn post(&mut self, end: Position) -> Signal {
        let is_last = self.ring.head().wrapping_add(1) == end;
        // A completion is on its way before the limit is reached, so that a stream never pauses.
        let is_prompt = is_last
            && (core::mem::take(&mut self.is_awaited)
                || self.ring.gap() + 1 >= u32::from(self.limit / 2)
                || !self.takes_noop(end));
        let urgency = if is_prompt {
            Urgency::Prompt
        } else {
            Urgency::Lazy
        };
        self.ring
            .push(urgency)
            .map_or(Signal::Forced, |it| it.signal)
    }

    /// Retires all up to and including `position`.
    pub(crate) fn complete(&mut self, position: Position) {
        let (oldest, count) = (self.tail(), self.ring.complete(position).len() as u32);
        for retired in (0..count).map(|offset| oldest.wrapping_add(offset)) {
            if let Some((word, bit)) = self.mark(retired).filter(|(word, bit)| **word & bit != 0) {
                *word &= !bit;
                self.messages = self.messages.saturating_sub(1);
            }
        }
        self.noops = self.noops.map(|it| it.filter(|&it| !self.is_retired(it)));
    }

    #[inline]
    pub(crate) fn is_retired(&self, position: Position) -> bool {
        (position.wrapping_sub(self.tail()) as i32) < 0
    }
}

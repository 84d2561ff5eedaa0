// SPDX-License-Identifier: GPL-2.0

//! Selective signaling: which work requests ask for a completion, and what a completion retires.
//!
//! A send queue executes in order, so one completion proves every earlier request done. Nothing
//! else does: no verb reports progress, and hardware keeps an unsignaled request's slot until a
//! later completion is polled. [`Ring`] keeps the books on that, and does no I/O.
//!
//! - Every Nth request is signaled, and any signal restarts the count.
//! - So is the request that stops the queue, and one that the caller says is [`Urgency::Prompt`].
//! - The unsignaled requests at the end are the *gap*. When traffic ends, the caller closes it
//!   with one more prompt request, for which there is always room.
//! - The queue stops before it can overflow, and wakes at half.

#![cfg_attr(feature = "cargo", no_std)]
#![forbid(unsafe_code)]

use core::ops::DerefMut;

/// The free-running number of a request. It wraps.
pub type Position = u32;

/// How many requests share one completion: a power of two, at most the ring's size.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rate(u32);

impl Rate {
    /// The rate nearest to `wanted` that a ring of `size` allows.
    pub fn new(wanted: i64, size: u32) -> Self {
        Self(power_of_two_within(wanted, 1, size))
    }

    /// The number of requests.
    #[inline]
    pub fn get(self) -> u32 {
        self.0
    }
}

/// Clamps `wanted` to `min..=max`, which are powers of two, and rounds it up to one.
///
/// Clamping comes first because zero, negative and huge numbers cannot be rounded.
pub fn power_of_two_within(wanted: i64, min: u32, max: u32) -> u32 {
    let clamped = wanted.max(min.into()).min(max.into()) as u32;
    clamped.checked_next_power_of_two().unwrap_or(max)
}

/// Whether a request's completion can wait for later traffic.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Urgency {
    /// Nobody waits for it.
    #[default]
    Lazy,
    /// Somebody awaits it, or it exhausts a limit of the caller's.
    Prompt,
}

/// Whether a request asks for a completion, and why.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Signal {
    /// It does not.
    None,
    /// It is the Nth.
    Scheduled,
    /// It comes before the Nth, but is prompt or stops the queue.
    Forced,
}

/// How to post a request that the ring has accepted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ticket {
    /// What its completion must give to [`Ring::complete`].
    pub position: Position,
    /// Whether to ask for that completion.
    pub signal: Signal,
}

/// The requests in flight on one send queue, each with the resources `T` that it holds.
///
/// `S` is the storage, such as a vector of `Option<T>`.
pub struct Ring<S> {
    slots: S,
    mask: u32,
    rate: Rate,
    head: Position,
    tail: Position,
    /// Requests since the last signaled one.
    unsignaled: u32,
    stopped: bool,
}

impl<T, S: DerefMut<Target = [Option<T>]>> Ring<S> {
    /// Makes a ring whose first request has the position `first`.
    ///
    /// Returns `None` unless the number of `slots` is a power of two below 2^32.
    pub fn new(slots: S, rate: Rate, first: Position) -> Option<Self> {
        let size = u32::try_from(slots.len()).ok()?;
        size.is_power_of_two().then(|| Self {
            slots,
            mask: size - 1,
            rate,
            head: first,
            tail: first,
            unsignaled: 0,
            stopped: false,
        })
    }

    /// The number of slots.
    #[inline]
    pub fn size(&self) -> u32 {
        self.mask.wrapping_add(1)
    }

    /// The slot of `position`, for callers that keep tables beside the ring.
    #[inline]
    pub fn index(&self, position: Position) -> usize {
        (position & self.mask) as usize
    }

    /// The position of the next request.
    #[inline]
    pub fn head(&self) -> Position {
        self.head
    }

    /// The number of requests that no completion has covered.
    #[inline]
    pub fn in_flight(&self) -> u32 {
        self.head.wrapping_sub(self.tail)
    }

    /// The number of requests that no completion will cover unless more are posted.
    #[inline]
    pub fn gap(&self) -> u32 {
        self.unsignaled.min(self.in_flight())
    }

    /// Whether [`Self::push`] refuses. A stopped ring has no gap, so completions alone wake it.
    #[inline]
    pub fn is_stopped(&self) -> bool {
        self.stopped
    }

    /// Changes the rate, from the next request on.
    pub fn set_rate(&mut self, rate: Rate) {
        self.rate = rate;
    }

    /// Takes in a request, or gives it back if the ring is stopped.
    #[inline]
    pub fn push(&mut self, request: T, urgency: Urgency) -> Result<Ticket, T> {
        let position = self.head;
        let index = self.index(position);
        match self.slots.get_mut(index) {
            Some(slot) if !self.stopped => *slot = Some(request),
            _ => return Err(request),
        }
        self.head = position.wrapping_add(1);
        self.stopped = self.in_flight() == self.size();

        let run = self.unsignaled.wrapping_add(1);
        let signal = if run >= self.rate.get() {
            Signal::Scheduled
        } else if self.stopped || urgency == Urgency::Prompt {
            Signal::Forced
        } else {
            Signal::None
        };
        self.unsignaled = if signal == Signal::None { run } else { 0 };
        Ok(Ticket { position, signal })
    }

    /// Retires every request up to and including `position`, oldest first.
    ///
    /// Any completion counts, an error or a flush too. Returns the number retired: zero if
    /// `position` is not in flight.
    #[inline]
    pub fn complete(&mut self, position: Position, mut retire: impl FnMut(Position, T)) -> u32 {
        let before = position.wrapping_sub(self.tail);
        if before >= self.in_flight() {
            return 0;
        }
        for _ in 0..=before {
            let oldest = self.tail;
            let index = self.index(oldest);
            self.tail = oldest.wrapping_add(1);
            if let Some(request) = self.slots.get_mut(index).and_then(Option::take) {
                retire(oldest, request);
            }
        }
        self.stopped &= self.in_flight() > self.size() / 2;
        before + 1
    }

    /// Retires everything, for a queue pair that has been reset or destroyed.
    pub fn abandon(&mut self, retire: impl FnMut(Position, T)) -> u32 {
        self.unsignaled = 0;
        self.complete(self.head.wrapping_sub(1), retire)
    }
}

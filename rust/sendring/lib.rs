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
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Urgency {
    /// Nobody waits for it.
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

/// The requests in flight on one send queue. What each holds is in a table of the caller's, at its
/// [index](Self::index).
pub struct Ring {
    mask: u32,
    rate: Rate,
    head: Position,
    tail: Position,
    /// Requests since the last signaled one.
    unsignaled: u32,
    stopped: bool,
}

impl Ring {
    /// Makes a ring whose first request has the position `first`, if `size` is a power of two.
    pub fn new(size: u32, rate: Rate, first: Position) -> Option<Self> {
        size.is_power_of_two().then(|| Self {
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

    /// The slot of `position`.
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

    /// Takes in the request at the head, unless the ring is stopped.
    #[inline]
    pub fn push(&mut self, urgency: Urgency) -> Option<Ticket> {
        if self.stopped {
            return None;
        }
        let position = self.head;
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
        Some(Ticket { position, signal })
    }

    /// Retires every request up to and including `position`, and returns theirs, oldest first.
    ///
    /// Any completion counts, an error or a flush too. One that is not in flight retires nothing.
    #[inline]
    #[must_use = "what the requests hold must be freed"]
    pub fn complete(&mut self, position: Position) -> impl ExactSizeIterator<Item = Position> {
        let oldest = self.tail;
        let before = position.wrapping_sub(oldest);
        let count = if before < self.in_flight() {
            before + 1
        } else {
            0
        };
        self.tail = oldest.wrapping_add(count);
        self.stopped &= self.in_flight() > self.size() / 2;
        (0..count).map(move |offset| oldest.wrapping_add(offset))
    }

    /// Retires everything, for a queue pair that has been reset or destroyed.
    #[must_use = "what the requests hold must be freed"]
    pub fn abandon(&mut self) -> impl ExactSizeIterator<Item = Position> {
        self.unsignaled = 0;
        self.complete(self.head.wrapping_sub(1))
    }
}

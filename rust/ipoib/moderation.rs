// SPDX-License-Identifier: GPL-2.0

//! Interrupt moderation for the receive queue.
//!
//! A one-way stream of packets that come a little too slowly to batch costs an interrupt each.
//! Only then is the adapter asked to hold interrupts back. Traffic that is answered never is.

use kernel::{
    sync::atomic::{Atomic, Relaxed},
    time::{Delta, Instant, Monotonic},
};
use netdev::ethtool::Coalescing;
use support::Counter;

/// What is asked of the adapter for a stream.
const STREAM_MICROS: u16 = 100;
const STREAM_FRAMES: u16 = 32;

/// Traffic is judged over this many polls.
const WINDOW: u32 = 64;
/// A stream fills each delay with at least this many packets, of which few have company as it is.
const WORTHWHILE_BATCH: u32 = 4;
/// It has ended when this many polls in a row found one packet alone.
const LONELY_POLLS: u32 = 2;

/// The interrupt comes after this many packets, or this long after the first.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Delay {
    pub(crate) frames: u16,
    pub(crate) micros: u16,
}

/// What an administrator, the NAPI poll and the worker have each said.
pub(crate) struct Moderation {
    is_adaptive: Atomic<bool>,
    frames: Atomic<u32>,
    micros: Atomic<u32>,
    recv_queue_size: u32,
    /// Nonzero from when the poll sees a stream, and from when the worker has acted on that.
    stream_seen: Counter,
    stream_applied: Counter,
}

impl Moderation {
    pub(crate) fn new(recv_queue_size: u32) -> Self {
        Self {
            is_adaptive: Atomic::new(true),
            frames: Atomic::new(0),
            micros: Atomic::new(0),
            recv_queue_size,
            stream_seen: Counter::default(),
            stream_applied: Counter::default(),
        }
    }

    pub(crate) fn read(&self, settings: &mut Coalescing) {
        settings.is_rx_adaptive = self.is_adaptive.load(Relaxed);
        settings.rx_frames = self.frames.load(Relaxed) as u16;
        settings.rx_micros = self.micros.load(Relaxed) as u16;
    }

    pub(crate) fn write(&self, settings: &Coalescing) {
        self.is_adaptive.store(settings.is_rx_adaptive, Relaxed);
        self.frames.store(settings.rx_frames.into(), Relaxed);
        self.micros.store(settings.rx_micros.into(), Relaxed);
    }

    /// Whether the driver chooses. A delay that the administrator has set comes first.
    fn adapts(&self) -> bool {
        self.is_adaptive.load(Relaxed) && self.micros.load(Relaxed) == 0
    }

    /// Has `apply` tell the adapter what is wanted now.
    pub(crate) fn update(&self, apply: impl FnOnce(Delay)) {
        let is_stream = self.stream_seen.get() != 0;
        let (frames, micros) = if is_stream && self.adapts() {
            // The interrupt must come while most buffers are still free.
            (
                (self.recv_queue_size / 4).clamp(1, STREAM_FRAMES.into()),
                STREAM_MICROS.into(),
            )
        } else {
            (self.frames.load(Relaxed), self.micros.load(Relaxed))
        };
        apply(Delay {
            frames: frames as u16,
            micros: micros as u16,
        });
        self.stream_applied.set(is_stream.into());
    }
}

/// The NAPI poll's view of recent traffic.
pub(crate) struct StreamDetector {
    polls: u32,
    received: u32,
    sent_before: u64,
    began: Instant<Monotonic>,
}

impl StreamDetector {
    pub(crate) fn new(sent: u64) -> Self {
        Self {
            polls: 0,
            received: 0,
            sent_before: sent,
            began: Instant::now(),
        }
    }

    /// Notes a poll that found `count` packets. Returns whether the worker must update the adapter.
    #[inline]
    pub(crate) fn note(&mut self, moderation: &Moderation, count: u32, sent: &Counter) -> bool {
        let was_stream = moderation.stream_seen.get() != 0;
        let is_stream = if was_stream {
            let is_lonely = count == 1 && moderation.stream_applied.get() != 0;
            self.polls = if is_lonely {
                self.polls.wrapping_add(1)
            } else {
                0
            };
            if self.polls < LONELY_POLLS {
                return false;
            }
            false
        } else {
            self.polls = self.polls.wrapping_add(1);
            self.received = self.received.wrapping_add(count);
            if self.polls < WINDOW {
                return false;
            }
            self.is_stream(sent.get()) && moderation.adapts()
        };
        *self = Self::new(sent.get());
        moderation.stream_seen.set(is_stream.into());
        is_stream != was_stream
    }

    fn is_stream(&self, sent: u64) -> bool {
        let batches = self.received / WORTHWHILE_BATCH;
        let is_one_way = sent.wrapping_sub(self.sent_before) < batches.into();
        let is_fast = self.began.elapsed()
            < Delta::from_micros(i64::from(batches) * i64::from(STREAM_MICROS));
        is_one_way && is_fast && batches < self.polls
    }
}

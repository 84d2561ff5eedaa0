// SPDX-License-Identifier: GPL-2.0

//! Interrupt moderation for the receive queues.
//!
//! A one-way stream of packets that come a little too slowly to batch costs an interrupt each.
//! Only while one lasts is the adapter asked to hold interrupts back.

use kernel::{
    sync::atomic::{Atomic, Relaxed},
    time::{Instant, Monotonic},
};
use netdev::ethtool::Coalescing;
use support::Counter;

use crate::interface::Interface;

mod window;

use window::{Window, STREAM_MICROS};

/// The most packets of a stream that share an interrupt.
const STREAM_FRAMES: u16 = 32;

/// The interrupt comes after this many packets, or this long after the first.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Delay {
    pub(crate) frames: u16,
    pub(crate) micros: u16,
}

/// What an administrator has asked for.
pub(crate) struct Moderation {
    is_adaptive: Atomic<bool>,
    frames: Atomic<u32>,
    micros: Atomic<u32>,
}

/// What the NAPI poll of one queue and the worker tell each other.
#[derive(Default)]
pub(crate) struct Stream {
    /// Nonzero from when the poll sees a stream, and from when the worker has acted on that.
    seen: Counter,
    applied: Counter,
}

impl Moderation {
    pub(crate) fn new() -> Self {
        Self {
            is_adaptive: Atomic::new(true),
            frames: Atomic::new(0),
            micros: Atomic::new(0),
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
    pub(crate) fn update(&self, stream: &Stream, recv_queue_size: u32, apply: impl FnOnce(Delay)) {
        let is_stream = stream.seen.get() != 0;
        let (frames, micros) = if is_stream && self.adapts() {
            // The interrupt must come while most buffers are still free.
            (
                (recv_queue_size / 4).clamp(1, STREAM_FRAMES.into()),
                STREAM_MICROS.into(),
            )
        } else {
            (self.frames.load(Relaxed), self.micros.load(Relaxed))
        };
        apply(Delay {
            frames: frames as u16,
            micros: micros as u16,
        });
        stream.applied.set(is_stream.into());
    }
}

/// The NAPI poll's view of recent traffic.
pub(crate) struct StreamDetector {
    window: Window,
    sent_before: u64,
    began: Instant<Monotonic>,
}

impl StreamDetector {
    pub(crate) fn new(sent: u64) -> Self {
        Self {
            window: Window::default(),
            sent_before: sent,
            began: Instant::now(),
        }
    }

    /// Notes a poll that found `count` packets, and tells the worker if the adapter must change.
    #[inline]
    pub(crate) fn note(&mut self, interface: &Interface, stream: &Stream, count: usize) {
        let (moderation, sent) = (&interface.moderation, &interface.stats.tx.packets);
        let was_stream = stream.seen.get() != 0;
        let is_delayed = was_stream && stream.applied.get() != 0;
        if count == 0 || !self.window.add_poll(count as u32, is_delayed) {
            return;
        }
        let answers = sent.get().wrapping_sub(self.sent_before);
        let is_stream = moderation.adapts()
            && self
                .window
                .is_stream(answers, self.began.elapsed(), is_delayed);
        *self = Self::new(sent.get());
        stream.seen.set(is_stream.into());
        if is_stream != was_stream {
            interface.events.moderation_changed.raise();
        }
    }
}

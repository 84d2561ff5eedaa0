// SPDX-License-Identifier: GPL-2.0

//! Waking a worker by a deadline that seldom changes, without touching a timer at every turn.

use core::time::Duration;
use kernel::{
    prelude::*,
    sync::{
        atomic::{AtomicFlag, Relaxed},
        Arc,
    },
    time::Delta,
};
use lnd_proto::fabric::Instant;
use support::{
    timer::{Handler, Timer},
    work::Waker,
};

/// A deadline that is only this much sooner does not move the timer.
const SLACK: Duration = Duration::from_micros(50);

struct Bell {
    waker: Arc<Waker>,
    /// Waking the worker orders a store to this before the turn that follows.
    is_set: AtomicFlag,
}

impl Handler for Bell {
    fn expired(&self) {
        self.is_set.store(false, Relaxed);
        self.waker.wake();
    }
}

pub(crate) struct Alarm {
    timer: Timer<Bell>,
    bell: Arc<Bell>,
    due: Instant,
}

impl Alarm {
    pub(crate) fn new(waker: Arc<Waker>) -> Result<Self> {
        let is_set = AtomicFlag::new(false);
        let bell = Arc::new(Bell { waker, is_set }, GFP_KERNEL)?;
        Ok(Self {
            timer: Timer::new(bell.clone())?,
            bell,
            due: Instant::ZERO,
        })
    }

    /// It may ring sooner.
    #[inline]
    pub(crate) fn ring_by(&mut self, due: Instant, now: impl FnOnce() -> Instant) {
        if due == Instant::ZERO {
            self.bell.waker.wake();
        } else if !self.bell.is_set.load(Relaxed) || due.saturating_add(SLACK) < self.due {
            self.due = due;
            self.bell.is_set.store(true, Relaxed);
            let nanos = due.saturating_sub(now()).as_nanos();
            self.timer
                .start(Delta::from_nanos(nanos.try_into().unwrap_or(i64::MAX)));
        }
    }
}

// SPDX-License-Identifier: GPL-2.0

//! Waking a worker by a deadline that seldom changes, without touching a timer at every turn.

use core::time::Duration;
use kernel::{prelude::*, sync::Arc, time::Delta};
use lnd_proto::fabric::Instant;
use support::{
    timer::{Handler, Timer},
    work::Waker,
};

/// A deadline that is only this much sooner does not move the timer.
const SLACK: Duration = Duration::from_micros(50);

struct Bell(Arc<Waker>);

impl Handler for Bell {
    fn expired(&self) {
        self.0.wake();
    }
}

pub(crate) struct Alarm {
    timer: Timer<Bell>,
    bell: Arc<Bell>,
    /// The timer has not gone off before this.
    due: Instant,
}

impl Alarm {
    pub(crate) fn new(waker: Arc<Waker>) -> Result<Self> {
        let bell = Arc::new(Bell(waker), GFP_KERNEL)?;
        Ok(Self {
            timer: Timer::new(bell.clone())?,
            bell,
            due: Instant::ZERO,
        })
    }

    /// It may ring sooner.
    pub(crate) fn ring_within(&mut self, pause: Duration, now: Instant) {
        let due = now.saturating_add(pause);
        if pause.is_zero() {
            self.bell.expired();
        } else if self.due <= now || due.saturating_add(SLACK) < self.due {
            self.due = due;
            let nanos = pause.as_nanos().try_into().unwrap_or(i64::MAX);
            self.timer.start(Delta::from_nanos(nanos));
        }
    }
}

// SPDX-License-Identifier: GPL-2.0

//! The faults that an administrator has asked of an adapter.

use crate::qp::Qp;
use kernel::{
    fmt,
    sync::atomic::{Atomic, Relaxed},
};

/// Lets a number of operations pass, and then fails a number of them.
pub(crate) struct Trigger(
    /// Those to pass in the high half, and those to fail in the low.
    Atomic<u64>,
);

impl Trigger {
    /// A number of failures that never runs out.
    pub(crate) const ALWAYS: u32 = u32::MAX;

    const fn new() -> Self {
        Self(Atomic::new(0))
    }

    fn split(state: u64) -> (u32, u32) {
        (state as u32, (state >> u32::BITS) as u32)
    }

    pub(crate) fn set(&self, failures: u32, after: u32) {
        let state = (u64::from(after) << u32::BITS) | u64::from(failures);
        self.0.store(if failures == 0 { 0 } else { state }, Relaxed);
    }

    #[inline]
    fn is_set(&self) -> bool {
        self.0.load(Relaxed) != 0
    }

    /// Counts one operation, and says whether it must fail.
    #[cold]
    pub(crate) fn fires(&self) -> bool {
        let mut state = self.0.load(Relaxed);
        loop {
            let (next, fires) = match Self::split(state) {
                (0, _) => return false,
                (Self::ALWAYS, 0) => return true,
                (_, 0) => (state - 1, true),
                _ => (state - (1 << u32::BITS), false),
            };
            match self.0.cmpxchg(state, next, Relaxed) {
                Ok(_) => return fires,
                Err(current) => state = current,
            }
        }
    }

    pub(crate) fn show(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (failures, after) = Self::split(self.0.load(Relaxed));
        match failures {
            Self::ALWAYS => write!(out, "always")?,
            _ => write!(out, "{failures}")?,
        }
        match after {
            0 => writeln!(out),
            _ => writeln!(out, " after {after}"),
        }
    }
}

pub(crate) struct Faults {
    /// The QP that faults apply to, or [`Self::ALL`].
    pub(crate) target: Atomic<u32>,
    pub(crate) create_qp: Trigger,
    pub(crate) reset_qp: Trigger,
    pub(crate) post_send: Trigger,
    pub(crate) post_receive: Trigger,
    /// Completes with an error.
    pub(crate) send: Trigger,
    /// Completes with an error.
    pub(crate) receive: Trigger,
    /// Damages an outgoing datagram.
    pub(crate) corrupt: Trigger,
}

impl Faults {
    /// Every QP but the two for management.
    pub(crate) const ALL: u32 = u32::MAX;

    pub(crate) fn new() -> Self {
        Self {
            target: Atomic::new(Self::ALL),
            create_qp: Trigger::new(),
            reset_qp: Trigger::new(),
            post_send: Trigger::new(),
            post_receive: Trigger::new(),
            send: Trigger::new(),
            receive: Trigger::new(),
            corrupt: Trigger::new(),
        }
    }

    /// Whether faults apply to `qp`, or to shared receive queues if there is none.
    pub(crate) fn aim_at(&self, qp: Option<&Qp>) -> bool {
        match self.target.load(Relaxed) {
            Self::ALL => !qp.is_some_and(Qp::is_management),
            target => qp.is_some_and(|qp| qp.number == target),
        }
    }

    /// Counts one operation of `qp` against `trigger`, and says whether it must fail.
    #[inline]
    pub(crate) fn strike(&self, trigger: &Trigger, qp: Option<&Qp>) -> bool {
        trigger.is_set() && self.aim_at(qp) && trigger.fires()
    }
}

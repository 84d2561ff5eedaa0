// SPDX-License-Identifier: GPL-2.0

//! Decides when a completion queue raises its event: arming, and moderation.

use kernel::time::{Delta, Instant, Monotonic};

/// Which completion raises the next event.
#[derive(Clone, Copy, Default, PartialEq)]
enum Armed {
    #[default]
    No,
    Solicited,
    Any,
}

/// What a new completion leads to.
pub(crate) enum Verdict {
    Nothing,
    Event,
    /// An event after this long, unless more completions bring it sooner.
    EventWithin(Delta),
}

#[derive(Default)]
pub(crate) struct Notifier {
    armed: Armed,
    /// How many completions an event may wait for; zero for no such limit.
    count: u16,
    /// How many microseconds an event may wait; zero for no such limit.
    period: u16,
    /// How many completions the next event stands for so far.
    held: u16,
    deadline: Option<Instant<Monotonic>>,
}

impl Notifier {
    /// Completions that are already there raise no event.
    #[inline]
    pub(crate) fn arm(&mut self, solicited_only: bool) {
        if !solicited_only {
            self.armed = Armed::Any;
        } else if self.armed == Armed::No {
            self.armed = Armed::Solicited;
        }
    }

    /// With both limits zero, events do not wait. Returns whether one that was waiting is due now,
    /// as it might never be under the new limits.
    pub(crate) fn moderate(&mut self, count: u16, period: u16) -> bool {
        (self.count, self.period) = (count, period);
        let due = self.held > 0;
        if due {
            self.disarm();
        }
        due
    }

    /// A completion is `urgent` if it is solicited or reports an error.
    pub(crate) fn note_completion(&mut self, urgent: bool) -> Verdict {
        match self.armed {
            Armed::Any => {}
            Armed::Solicited if urgent || self.held > 0 => {}
            Armed::Solicited | Armed::No => return Verdict::Nothing,
        }
        self.held = self.held.saturating_add(1);
        if self.held == self.count || (self.count, self.period) == (0, 0) {
            self.disarm();
            return Verdict::Event;
        }
        if self.held > 1 || self.period == 0 {
            return Verdict::Nothing;
        }
        let period = Delta::from_micros(self.period.into());
        self.deadline = Some(Instant::now() + period);
        Verdict::EventWithin(period)
    }

    pub(crate) fn note_time(&mut self, now: Instant<Monotonic>) -> Verdict {
        match self.deadline.map(|deadline| deadline - now) {
            None => Verdict::Nothing,
            Some(rest) if rest > Delta::ZERO => Verdict::EventWithin(rest),
            Some(_) => {
                self.disarm();
                Verdict::Event
            }
        }
    }

    fn disarm(&mut self) {
        (self.armed, self.held, self.deadline) = (Armed::No, 0, None);
    }
}

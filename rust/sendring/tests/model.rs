// SPDX-License-Identifier: GPL-2.0

//! The ring against a model adapter that frees send slots as hardware does: only when a
//! completion at or after them is polled.

use std::collections::VecDeque;

use proptest::prelude::*;
use proptest::test_runner::{Config, RngAlgorithm, TestRng, TestRunner};
use sendring::{power_of_two_within, Position, Rate, Ring, Signal, Ticket, Urgency};

#[derive(Clone, Debug)]
enum Step {
    Send(u32, Urgency),
    Execute(u32),
    Poll(u32),
    /// The next request fails, and the queue flushes all that follow.
    Fail,
    Reset,
    SetRate(i64),
    StrayCompletion(u32),
}

#[derive(Default)]
struct Adapter {
    /// Requests that occupy a slot. The first `executed` of them have been read.
    slots: VecDeque<Ticket>,
    executed: usize,
    completions: VecDeque<Position>,
    failed: bool,
}

impl Adapter {
    fn execute(&mut self) {
        if let Some(request) = self.slots.get(self.executed) {
            if request.signal != Signal::None || self.failed {
                self.completions.push_back(request.position);
            }
            self.executed += 1;
        }
    }

    /// Returns a completion and the number of slots that polling it frees.
    fn poll(&mut self) -> Option<(Position, usize)> {
        let position = self.completions.pop_front()?;
        let freed = 1 + self.slots.iter().position(|s| s.position == position)?;
        self.slots.drain(..freed);
        self.executed -= freed;
        Some((position, freed))
    }
}

/// Requests are numbered in order of sending, so each must be retired as the next number.
struct World {
    ring: Ring,
    table: Vec<Option<u64>>,
    adapter: Adapter,
    rate: u32,
    sent: u64,
    retired: u64,
    since_signal: u32,
}

impl World {
    fn new(size: u32, rate: i64, first: Position) -> Self {
        let rate = Rate::new(rate, size);
        Self {
            ring: Ring::new(size, rate, first).unwrap(),
            table: vec![None; size as usize],
            adapter: Adapter::default(),
            rate: rate.get(),
            sent: 0,
            retired: 0,
            since_signal: 0,
        }
    }

    fn send(&mut self, urgency: Urgency) {
        let size = self.ring.size() as usize;
        let Some(ticket) = self.ring.push(urgency) else {
            assert!(self.adapter.slots.len() > size / 2, "lost wake-up");
            return;
        };
        let slot = &mut self.table[self.ring.index(ticket.position)];
        assert_eq!(slot.replace(self.sent), None, "slot in use");
        self.sent += 1;
        self.since_signal += 1;
        self.adapter.slots.push_back(ticket);
        assert!(self.adapter.slots.len() <= size, "overflow");

        let expected = if self.since_signal >= self.rate {
            Signal::Scheduled
        } else if urgency == Urgency::Prompt || self.adapter.slots.len() == size {
            Signal::Forced
        } else {
            Signal::None
        };
        assert_eq!(ticket.signal, expected);
        if expected != Signal::None {
            self.since_signal = 0;
        }
    }

    fn poll(&mut self) {
        let Some((position, freed)) = self.adapter.poll() else {
            return;
        };
        let was_stopped = self.ring.is_stopped();
        let retired = self.ring.complete(position);
        assert_eq!(retired.len(), freed);
        self.free(retired);
        let above_half = self.adapter.slots.len() > self.ring.size() as usize / 2;
        assert_eq!(self.ring.is_stopped(), was_stopped && above_half);
    }

    fn free(&mut self, retired: impl Iterator<Item = Position>) {
        for position in retired {
            let request = self.table[self.ring.index(position)].take();
            assert_eq!(request, Some(self.retired), "retired twice or out of order");
            self.retired += 1;
        }
    }

    fn step(&mut self, step: Step) {
        match step {
            Step::Send(count, urgency) => (0..count).for_each(|_| self.send(urgency)),
            Step::Execute(count) => (0..count).for_each(|_| self.adapter.execute()),
            Step::Poll(count) => (0..count).for_each(|_| self.poll()),
            Step::Fail => self.adapter.failed = true,
            Step::Reset => {
                self.adapter = Adapter::default();
                self.since_signal = 0;
                let retired = self.ring.abandon();
                self.free(retired);
            }
            Step::SetRate(wanted) => {
                let rate = Rate::new(wanted, self.ring.size());
                self.rate = rate.get();
                self.ring.set_rate(rate);
            }
            Step::StrayCompletion(position) => {
                let position = self.ring.head().wrapping_add(position);
                if self.adapter.slots.iter().all(|s| s.position != position) {
                    assert_eq!(self.ring.complete(position).len(), 0, "freed early");
                }
            }
        }
        assert_eq!(self.sent - self.retired, self.adapter.slots.len() as u64);
        assert_eq!(self.ring.in_flight() as usize, self.adapter.slots.len());
        let newest_first = self.adapter.slots.iter().rev();
        let gap = newest_first.take_while(|s| s.signal == Signal::None);
        assert_eq!(self.ring.gap() as usize, gap.count());
    }

    /// With no more traffic, one marker at most brings everything back.
    fn settle(&mut self) {
        if self.ring.gap() > 0 {
            assert!(!self.ring.is_stopped(), "no room for the marker");
            self.step(Step::Send(1, Urgency::Prompt));
        }
        self.step(Step::Execute(self.ring.size()));
        self.step(Step::Poll(self.ring.size()));
        assert_eq!(self.retired, self.sent);
        assert!(!self.ring.is_stopped());
    }
}

fn step() -> impl Strategy<Value = Step> {
    prop_oneof![
        20 => (1..80u32).prop_map(|count| Step::Send(count, Urgency::Lazy)),
        4 => Just(Step::Send(1, Urgency::Prompt)),
        20 => (1..80u32).prop_map(Step::Execute),
        20 => (1..8u32).prop_map(Step::Poll),
        1 => Just(Step::Fail),
        2 => Just(Step::Reset),
        2 => (-2..300i64).prop_map(Step::SetRate),
        4 => (-300..300i32).prop_map(|ahead| Step::StrayCompletion(ahead as u32)),
    ]
}

fn check<S: Strategy>(strategy: S, property: impl Fn(S::Value)) {
    let config = Config {
        cases: 1000,
        failure_persistence: None,
        ..Config::default()
    };
    TestRunner::new_with_rng(config, TestRng::deterministic_rng(RngAlgorithm::ChaCha))
        .run(&strategy, |value| {
            property(value);
            Ok(())
        })
        .unwrap();
}

#[test]
fn no_schedule_overflows_deadlocks_or_frees_early() {
    let steps = prop::collection::vec(step(), 0..120);
    check(
        (0..9u32, 0..9u32, 0..600u32, steps),
        |(size_log, rate_log, before_wrap, steps)| {
            let mut world = World::new(1 << size_log, 1 << rate_log, u32::MAX - before_wrap);
            steps.into_iter().for_each(|step| world.step(step));
            world.settle();
        },
    );
}

#[test]
fn any_number_becomes_the_least_power_of_two_that_serves() {
    let wanted = prop_oneof![any::<i64>(), -5..9000i64];
    check((wanted, 0..14u32), |(wanted, max_log)| {
        let mut powers = (0..=max_log).map(|log| 1u32 << log);
        let least = powers.find(|&power| i64::from(power) >= wanted);
        let max = 1 << max_log;
        assert_eq!(power_of_two_within(wanted, 1, max), least.unwrap_or(max));
    });
}

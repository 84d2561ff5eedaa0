// SPDX-License-Identifier: GPL-2.0

//! The worker's side of the transmit path's table of destinations.

use kernel::time::{Delta, Instant, Monotonic};
use rdma::{AddressHandle, Gid, SourceGid};

use crate::{
    interface::Interface,
    link::{Answer, Link},
    table::Section,
};

/// A destination is forgotten when a whole period passes without a packet for it. Finding it
/// again costs the subnet administrator a query, so this is long.
const SWEEP_PERIOD: Delta = Delta::from_secs(300);

pub(super) struct Resolver {
    source: SourceGid,
    /// When the paths were last swept, or began to be used. Absent while there are none.
    swept: Option<Instant<Monotonic>>,
}

impl Resolver {
    pub(super) fn new(source: SourceGid) -> Self {
        Self {
            source,
            swept: None,
        }
    }

    /// Starts the look-ups that the transmit path has asked for.
    pub(super) fn ask(&self, interface: &Interface, link: &mut dyn Link) {
        let questions = interface.with_transmitter(|tx, _| tx.paths.take_questions());
        for destination in questions.unwrap_or_default() {
            interface.stats.path_lookups.add(1);
            if let Some(answer) = link.resolve(destination) {
                self.answer(interface, destination, answer);
            }
        }
    }

    pub(super) fn answer(&self, interface: &Interface, destination: Gid, answer: Answer) {
        let Some(Some(current)) =
            interface.with_transmitter(|tx, _| tx.paths.current(&destination))
        else {
            return;
        };
        let handle = match answer {
            Answer::Found(path) => current
                .filter(|handle| *handle.path() == path)
                .or_else(|| AddressHandle::new(interface.pair.domain(), &self.source, path).ok()),
            Answer::Unreachable => None,
            Answer::Unknown => current,
        };
        if handle.is_none() || !matches!(answer, Answer::Found(_)) {
            interface.stats.path_failures.add(1);
        }
        interface.with_transmitter(|tx, stack| {
            tx.paths.answer(&destination, handle);
            tx.settle(interface, stack);
        });
    }

    /// Ages the paths, and returns when that is next due.
    pub(super) fn sweep(&mut self, interface: &Interface, link: &mut dyn Link) -> Option<Delta> {
        if self
            .swept
            .is_some_and(|swept| swept.elapsed() >= SWEEP_PERIOD)
        {
            for section in Section::all() {
                interface.with_transmitter(|tx, _| tx.paths.sweep(&section));
            }
            link.prune(&mut |group| {
                interface
                    .with_transmitter(|tx, _| tx.paths.current(group))
                    .flatten()
                    .is_some()
            });
            self.swept = None;
        }
        let has_paths = interface.with_transmitter(|tx, _| !tx.paths.is_empty()) == Some(true);
        // A group that was joined for a path stays until a sweep, even if the path has gone.
        if !has_paths && self.swept.is_none() {
            return None;
        }
        Some(SWEEP_PERIOD - self.swept.get_or_insert_with(Instant::now).elapsed())
    }
}

// SPDX-License-Identifier: GPL-2.0

//! The state of an interface, and the one place that changes it.
//!
//! Open, stop and the worker all hold the same mutex and move towards the same goal: a running
//! data path exactly when the interface is up and the link works. The RTNL comes before the mutex,
//! and the transmit queue's lock after it.

use kernel::{
    prelude::*,
    sync::Arc,
    time::{Delta, Instant, Monotonic},
};
use netdev::{Level, Rtnl};
use rdma::{Gid, Path, PortAttributes};

use crate::{
    interface::Interface,
    link::{Identity, Link, Parameters, Problem},
    paths::Paths,
    table::Section,
};

mod data_path;

use data_path::DataPath;

/// How soon to look at the link again, when something could not be done.
const RETRY_DELAY: Delta = Delta::from_millis(250);
/// A path in use is checked this often, and an unused one is forgotten after twice this.
const SWEEP_PERIOD: Delta = Delta::from_secs(30);

pub(crate) struct Control {
    link: KBox<dyn Link>,
    is_up: bool,
    running: Option<(Parameters, DataPath)>,
    /// What the log last said.
    problem: Option<Problem>,
    needs_retry: bool,
    /// When the paths were last swept, or began to be used. Absent while there are none.
    swept: Option<Instant<Monotonic>>,
}

impl Control {
    pub(crate) fn new(link: KBox<dyn Link>) -> Self {
        Self {
            link,
            is_up: false,
            running: None,
            problem: None,
            needs_retry: false,
            swept: None,
        }
    }

    pub(crate) fn update(&mut self, rtnl: &Rtnl, port: &PortAttributes) -> Identity {
        self.link.update(rtnl, port)
    }

    pub(crate) fn open(&mut self, interface: &Arc<Interface>, rtnl: &Rtnl) -> Result {
        self.is_up = true;
        self.reconcile(interface, rtnl);
        if let Some(Problem::Failed(_, error)) = self.problem {
            self.stop(interface, rtnl);
            return Err(error);
        }
        Ok(())
    }

    pub(crate) fn stop(&mut self, interface: &Interface, rtnl: &Rtnl) {
        self.is_up = false;
        self.problem = None;
        interface.netdev.set_carrier(rtnl, false);
        self.halt(interface);
        self.link.disconnect(rtnl);
    }

    /// Makes the data path and the carrier agree with the link.
    pub(crate) fn reconcile(&mut self, interface: &Arc<Interface>, rtnl: &Rtnl) {
        if !self.is_up {
            return;
        }
        let wanted = self.link.connect(rtnl);
        if self.running.as_ref().map(|(parameters, _)| *parameters) != wanted.ok() {
            self.halt(interface);
        }
        let outcome = wanted.and_then(|parameters| match self.running {
            Some(_) => Ok(()),
            None => Paths::new(interface.events.waker.clone())
                .and_then(|paths| self.start(interface, parameters, paths))
                .map_err(|error| Problem::Failed("start the queue pair", error)),
        });
        interface.netdev.set_carrier(rtnl, outcome.is_ok());

        let problem = outcome.err().or_else(|| self.link.complaint());
        if let Some(new) = problem.filter(|_| problem != self.problem) {
            interface.netdev.log(Level::Notice, fmt!("{new}"));
        }
        self.problem = problem;
        self.needs_retry |= matches!(problem, Some(Problem::Failed(..)));
    }

    fn start(
        &mut self,
        interface: &Arc<Interface>,
        parameters: Parameters,
        paths: Paths,
    ) -> Result {
        match self.link.handle(parameters.loopback) {
            Ok(loopback) => {
                let data_path = DataPath::start(interface, &parameters, loopback, paths)?;
                self.running = Some((parameters, data_path));
                Ok(())
            }
            Err(error) => {
                data_path::abandon(interface, Some(paths));
                Err(error)
            }
        }
    }

    fn halt(&mut self, interface: &Interface) {
        let paths = self
            .running
            .take()
            .and_then(|(_, data_path)| data_path.stop(interface));
        data_path::abandon(interface, paths);
        self.link.cancel_resolving();
    }

    /// Restarts a queue pair that is in error. Its number, and so our address, stays, and packets
    /// wait in the stack meanwhile.
    fn recover(&mut self, interface: &Arc<Interface>) {
        let Some((parameters, data_path)) = self.running.take() else {
            return;
        };
        if netdev::ratelimit() {
            interface
                .netdev
                .log(Level::Notice, fmt!("recovering from a queue pair error"));
        }
        let paths = data_path.stop(interface).ok_or(EINVAL);
        match paths.and_then(|paths| self.start(interface, parameters, paths)) {
            Ok(()) => interface.stats.recoveries.add(1),
            Err(_) => {
                self.halt(interface);
                interface.events.report_link_change();
            }
        }
    }

    /// Starts the look-ups that the transmit path has asked for, and gives it those that ended.
    fn resolve_paths(&mut self, interface: &Interface) {
        let questions = interface.with_transmitter(|tx, _| tx.paths.take_questions());
        for destination in questions.unwrap_or_default() {
            if let Some(outcome) = self.link.resolve(destination).transpose() {
                self.answer(interface, destination, outcome);
            }
        }
        while let Some((destination, outcome)) = self.link.next_resolved() {
            self.answer(interface, destination, outcome);
        }
    }

    fn answer(&self, interface: &Interface, destination: Gid, outcome: Result<Path>) {
        let handle = outcome.and_then(|path| {
            match interface
                .with_transmitter(|tx, _| tx.paths.current(&destination))
                .flatten()
            {
                Some(current) if *current.path() == path => Ok(current),
                _ => self.link.handle(path),
            }
        });
        interface.with_transmitter(|tx, stack| {
            tx.paths.answer(&destination, handle.ok());
            tx.settle(interface, stack);
        });
    }

    /// Ages the paths, and returns when that is next due.
    fn sweep_paths(&mut self, interface: &Interface) -> Option<Delta> {
        if self
            .swept
            .is_some_and(|swept| swept.elapsed() >= SWEEP_PERIOD)
        {
            for section in Section::all() {
                interface.with_transmitter(|tx, _| tx.paths.sweep(&section));
            }
            self.swept = None;
        }
        if interface.with_transmitter(|tx, _| tx.paths.is_empty()) != Some(false) {
            self.swept = None;
            return None;
        }
        Some(SWEEP_PERIOD - self.swept.get_or_insert_with(Instant::now).elapsed())
    }

    /// Has the worker look at the link again soon.
    pub(crate) fn retry_later(&mut self) {
        self.needs_retry = true;
    }

    /// Whether [`Self::retry_later`] was called, or a step failed, since this was last asked.
    pub(crate) fn take_retry(&mut self) -> bool {
        core::mem::take(&mut self.needs_retry)
    }

    /// The part of the worker's job that needs no RTNL. Returns when it is next due.
    pub(crate) fn maintain(&mut self, interface: &Arc<Interface>) -> Option<Delta> {
        if interface.events.queue_failed.take() {
            self.recover(interface);
        }
        self.resolve_paths(interface);
        let next_sweep = self.sweep_paths(interface);
        self.needs_retry.then_some(RETRY_DELAY).or(next_sweep)
    }
}

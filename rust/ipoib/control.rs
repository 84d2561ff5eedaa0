// SPDX-License-Identifier: GPL-2.0

//! The state of an interface, and the one place that changes it.
//!
//! Open, stop and the worker all hold the same mutex and move towards the same goal: a running
//! data path exactly when the interface is up and the link works. The RTNL comes before the mutex,
//! and the transmit queue's lock after it.

use kernel::{
    fmt,
    prelude::*,
    sync::Arc,
    time::{Delta, Instant, Monotonic},
};
use netdev::{Level, Rtnl};
use rdma::PortAttributes;

use crate::{
    interface::Interface,
    link::{Identity, Link, Parameters, Wishes},
    paths::Paths,
    problem::Problem,
    table::Section,
};

mod data_path;
mod resolver;

use data_path::DataPath;
use resolver::Resolver;

/// How soon to look at the link again, when something could not be done.
const RETRY_DELAY: Delta = Delta::from_millis(250);
/// A port raises no event when its cable is plugged in or pulled before it has been configured.
const INACTIVE_PORT_DELAY: Delta = Delta::from_secs(5);
/// Nothing reports that another user of the port has left a group.
const FOREIGN_GROUP_DELAY: Delta = Delta::from_secs(2);

struct Running {
    parameters: Parameters,
    data_path: DataPath,
    resolver: Resolver,
}

pub(crate) struct Control {
    link: KBox<dyn Link>,
    is_up: bool,
    running: Option<Running>,
    /// What the log last said.
    logged: Option<Problem>,
    /// When to look at the link again, unless an event comes first.
    retry_at: Option<Instant<Monotonic>>,
    /// How soon to look at the stack's groups again, while some have not been subscribed to.
    resubscribe: Option<Delta>,
}

impl Control {
    pub(crate) fn new(link: KBox<dyn Link>) -> Self {
        Self {
            link,
            is_up: false,
            running: None,
            logged: None,
            retry_at: None,
            resubscribe: None,
        }
    }

    pub(crate) fn update(
        &mut self,
        rtnl: &Rtnl,
        port: &PortAttributes,
        wishes: Wishes,
    ) -> Identity {
        self.link.update(rtnl, port, wishes)
    }

    pub(crate) fn write_groups(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.link.write_groups(f)
    }

    pub(crate) fn open(&mut self, interface: &Arc<Interface>, rtnl: &Rtnl) -> Result {
        self.is_up = true;
        if let Err(Problem::Failed(_, error)) = self.follow(interface, rtnl) {
            self.stop(interface, rtnl);
            return Err(error);
        }
        // What is known of the port may be old, so the worker says what is wrong with it.
        interface.events.link_changed.raise();
        Ok(())
    }

    pub(crate) fn stop(&mut self, interface: &Interface, rtnl: &Rtnl) {
        self.is_up = false;
        self.report(interface, None);
        interface.netdev.set_carrier(rtnl, false);
        self.halt(interface);
        self.link.disconnect(rtnl);
    }

    /// Acts on the last update, and reports what is wrong.
    pub(crate) fn reconcile(&mut self, interface: &Arc<Interface>, rtnl: &Rtnl) {
        if self.is_up {
            let problem = self.follow(interface, rtnl).err();
            self.report(interface, problem.or_else(|| self.link.complaint()));
        }
    }

    /// Has the data path take up new settings. The carrier stays, unless that fails.
    pub(crate) fn restart(&mut self, interface: &Arc<Interface>, rtnl: &Rtnl) {
        if self.running.is_some() {
            self.halt(interface);
            self.reconcile(interface, rtnl);
        }
    }

    /// Makes the data path and the carrier agree with the link.
    fn follow(&mut self, interface: &Arc<Interface>, rtnl: &Rtnl) -> Result<(), Problem> {
        let wanted = self.link.connect(rtnl);
        if wanted.is_err() {
            // Halting can take a while.
            interface.netdev.set_carrier(rtnl, false);
        }
        if self.running.as_ref().is_some_and(|running| {
            Ok(&running.parameters) != wanted.as_ref()
                || running.data_path.is_connected() != interface.is_connected()
        }) {
            self.halt(interface);
        }
        let outcome = wanted.and_then(|parameters| match self.running {
            Some(_) => Ok(()),
            None => self
                .start(interface, parameters)
                .map_err(|error| Problem::Failed("start the queue pair", error)),
        });
        interface.netdev.set_carrier(rtnl, outcome.is_ok());
        outcome
    }

    fn report(&mut self, interface: &Interface, problem: Option<Problem>) {
        match problem {
            Some(Problem::Failed(..)) => self.retry_later(),
            Some(Problem::PortDown | Problem::PortUnconfigured) => {
                self.retry_after(INACTIVE_PORT_DELAY)
            }
            _ => (),
        }
        match problem {
            None => self.logged = None,
            Some(Problem::Joining) => (),
            Some(_) if problem == self.logged => (),
            Some(_) if !netdev::ratelimit() => self.retry_later(),
            Some(new) => {
                interface.netdev.log(Level::Notice, fmt!("{new}"));
                self.logged = problem;
            }
        }
    }

    fn start(&mut self, interface: &Arc<Interface>, parameters: Parameters) -> Result {
        let paths = Paths::new(interface.events.waker.clone())?;
        self.running = Some(Running {
            data_path: DataPath::start(interface, &parameters, paths)?,
            resolver: Resolver::new(parameters.source.clone()),
            parameters,
        });
        Ok(())
    }

    fn halt(&mut self, interface: &Interface) {
        let paths = self
            .running
            .take()
            .and_then(|running| running.data_path.stop(interface));
        data_path::abandon(interface, paths);
        self.link.cancel_resolving();
    }

    /// Restarts a queue pair that is in error. Its number, and so our address, stays, and packets
    /// wait in the stack meanwhile.
    fn recover(&mut self, interface: &Arc<Interface>) {
        let Some(running) = self.running.take() else {
            return;
        };
        if netdev::ratelimit() {
            interface
                .netdev
                .log(Level::Notice, fmt!("recovering from a queue pair error"));
        }
        let paths = running.data_path.stop(interface).ok_or(EINVAL);
        match paths.and_then(|paths| DataPath::start(interface, &running.parameters, paths)) {
            Ok(data_path) => {
                self.running = Some(Running {
                    data_path,
                    ..running
                });
            }
            Err(_) => {
                self.halt(interface);
                interface.events.link_changed.raise();
            }
        }
        interface.stats.recoveries.add(1);
    }

    /// Whatever happened to our port may have happened to others, so no path can be trusted.
    fn handle_port_event(&mut self, interface: &Interface) {
        self.link.retry_now();
        for section in Section::all() {
            interface.with_transmitter(|tx, _| tx.paths.doubt(&section));
        }
    }

    fn subscribe(&mut self, interface: &Interface) -> Result<bool> {
        let addresses = interface.netdev.multicast_addresses()?;
        let mut groups = addresses.iter().map(|address| address.gid);
        self.link.subscribe(&mut groups, interface.umcast())
    }

    /// Has the worker look at the link again soon.
    pub(crate) fn retry_later(&mut self) {
        self.retry_after(RETRY_DELAY);
    }

    fn retry_after(&mut self, delay: Delta) {
        self.retry_at = Some(Instant::now() + delay);
    }

    /// Whether the time for that has come. An earlier wake-up must not turn it into a busy loop.
    pub(crate) fn take_retry(&mut self) -> bool {
        self.retry_at
            .take_if(|at| at.elapsed() >= Delta::ZERO)
            .is_some()
    }

    /// The part of the worker's job that needs no RTNL. Returns when it is next due.
    pub(crate) fn maintain(&mut self, interface: &Arc<Interface>) -> Option<Delta> {
        let events = &interface.events;
        if events.queue_failed.take() {
            self.recover(interface);
        }
        if events.moderation_changed.take() {
            let size = interface.tunables().recv_queue_size;
            let stream = &interface.interrupts.stream;
            interface.moderation.update(stream, size, |delay| {
                interface
                    .pair
                    .receive_interrupt()
                    .moderate(delay.frames, delay.micros);
            });
            if let Some(running) = &mut self.running {
                running.data_path.moderate(interface);
            }
        }
        if events.port_event.take() {
            self.handle_port_event(interface);
        }
        if events.subscriptions_changed.take() || self.resubscribe.is_some() {
            self.resubscribe = match self.subscribe(interface) {
                Err(ENOMEM) => Some(RETRY_DELAY),
                Ok(false) => Some(FOREIGN_GROUP_DELAY),
                _ => None,
            };
        }

        let mut resolver = self.running.as_mut().map(|running| &mut running.resolver);
        let next_sweep = resolver.as_mut().and_then(|resolver| {
            resolver.ask(interface, &mut *self.link);
            resolver.sweep(interface, &mut *self.link)
        });
        let next_poll = self.link.poll(&mut |destination, answer| {
            if let Some(resolver) = &resolver {
                resolver.answer(interface, destination, answer);
            }
        });
        let next_step = (self.running.as_mut()).and_then(|it| it.data_path.maintain(interface));
        let retry = self.retry_at.map(|at| at - Instant::now());
        [next_sweep, next_poll, next_step, retry, self.resubscribe]
            .into_iter()
            .flatten()
            .min()
    }
}

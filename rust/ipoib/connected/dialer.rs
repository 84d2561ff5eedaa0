// SPDX-License-Identifier: GPL-2.0

//! Making and closing the connections that the transmit path asks for.

use kernel::{
    prelude::*,
    sync::Arc,
    time::{Delta, Instant, Monotonic},
};
use rdma::{
    rc::{Endpoint, Outbound, Progress},
    Direction,
};
use support::flags::Flags;

use super::{service_of, Hello};
use crate::{
    events::SendInterrupt,
    interface::Interface,
    tx::{
        connections::{Connections, Wish},
        sender::Sender,
    },
};

/// Each of ours has a send queue, and so costs far more than one of a peer's.
const MAX_CONNECTIONS: u32 = 4096;
/// A peer can ask the connection manager to wait for hours, and packets would wait with it.
const ANSWER_TIMEOUT: Delta = Delta::from_secs(15);

struct Call {
    connection: Outbound,
    wish: Wish,
    began: Instant<Monotonic>,
}

pub(super) struct Dialer {
    /// By the number that the transmit path has for the peer.
    calls: KVVec<Option<KBox<Call>>>,
    news: Arc<Flags>,
    /// When to look for calls that have not been answered.
    check_at: Option<Instant<Monotonic>>,
    endpoint: Endpoint,
}

/// Runs `f` on the transmit path's side, and lets that act on the change.
fn with_connections<R>(interface: &Interface, f: impl FnOnce(&mut Connections) -> R) -> Option<R> {
    interface
        .with_transmitter(|tx, stack| {
            let result = f(tx.connections()?);
            tx.settle(interface, stack);
            Some(result)
        })
        .flatten()
}

impl Dialer {
    pub(super) fn new(
        interface: &Interface,
        endpoint: Endpoint,
    ) -> Result<(Self, KBox<Connections>)> {
        let limit = interface.tunables().max_connections.min(MAX_CONNECTIONS) as usize;
        let news = Flags::new(limit, interface.events.waker.clone())?;
        let connections = Connections::new(limit, news.clone(), interface.events.waker.clone())?;
        let mut calls = KVVec::with_capacity(limit, GFP_KERNEL)?;
        for _ in 0..limit {
            calls.push_within_capacity(None)?;
        }
        let this = Self {
            calls,
            news,
            check_at: None,
            endpoint,
        };
        Ok((this, connections))
    }

    /// Acts on the news, and returns whether there is anything to sweep.
    pub(super) fn maintain(&mut self, interface: &Interface) -> bool {
        if (self.check_at.take_if(|at| at.elapsed() >= Delta::ZERO)).is_some() {
            let calls = self.calls.iter().enumerate();
            calls
                .filter(|(_, call)| call.is_some())
                .for_each(|(number, _)| self.news.raise(number));
        }
        for number in self.news.clone().take() {
            self.visit(interface, number);
        }
        let state = with_connections(interface, |all| (all.take_oversized(), all.numbers()));
        let Some((oversized, numbers)) = state else {
            return false;
        };
        for (packet, mtu) in oversized {
            packet.answer_too_big(mtu);
        }
        numbers.is_some()
    }

    /// When [`Self::maintain`] is next due, unless there is news.
    pub(super) fn next_check(&self) -> Option<Delta> {
        self.check_at.map(|at| at - Instant::now())
    }

    /// Closes the connections that have not been used since the last sweep.
    pub(super) fn sweep(&mut self, interface: &Interface) {
        let numbers = with_connections(interface, |all| all.numbers()).flatten();
        for number in numbers.unwrap_or_default() {
            if with_connections(interface, |all| all.retire_if_idle(number)) == Some(true) {
                self.visit(interface, number);
                with_connections(interface, |all| all.forget_if_closed(number));
            }
        }
    }

    /// Brings one connection into line with what both the transmit path and the peer want.
    fn visit(&mut self, interface: &Interface, number: usize) {
        let Some((spent, wish)) = with_connections(interface, |all| all.inspect(number)) else {
            return;
        };
        if let Some(sender) = spent {
            self.close(interface, number, sender);
        }
        let Some(slot) = self.calls.get_mut(number) else {
            return;
        };
        let Some(wish) = wish else {
            if slot.as_ref().is_some_and(|call| call.has_ended()) {
                with_connections(interface, |all| all.hang_up(number));
            }
            return;
        };

        let call = match slot.take().filter(|call| call.wish.path == wish.path) {
            Some(call) => Ok(call),
            None => Call::start(
                interface,
                &self.endpoint,
                &wish,
                (self.news.clone(), number),
            ),
        };
        let began = call.as_ref().map_or(Instant::now(), |call| call.began);
        match call.and_then(|call| slot.insert(call).advance(interface, self.endpoint.mtu)) {
            Ok(None) => {
                self.check_at.get_or_insert(Instant::now() + ANSWER_TIMEOUT);
            }
            Ok(Some(sender)) => {
                interface.stats.connected.outbound.add(1);
                interface.stats.connected.opened.add(1);
                // One that is not wanted comes back, to be dropped where that can sleep.
                with_connections(interface, |all| {
                    all.install(number, sender, interface.rate())
                });
            }
            Err(_) => {
                *slot = None;
                interface.stats.connected.failures.add(1);
                interface.with_transmitter(|tx, _| tx.paths.doubt_one(&wish.peer.gid));
                with_connections(interface, |all| all.give_up(number, began));
            }
        }
    }

    fn close(&mut self, interface: &Interface, number: usize, sender: KBox<Sender>) {
        let Some(call) = self.calls.get_mut(number).and_then(Option::take) else {
            return;
        };
        let (call, queue) = (KBox::into_inner(call), KBox::into_inner(sender).queue);
        if queue.has_failed() {
            interface.stats.connected.errors.add(1);
            interface.with_transmitter(|tx, _| tx.paths.doubt_one(&call.wish.peer.gid));
        }
        interface.stats.connected.outbound.sub(1);
        call.connection.close(queue, || interface.netdev.lock_tx());
    }

    pub(super) fn stop(
        mut self,
        interface: &Interface,
        senders: impl Iterator<Item = (usize, KBox<Sender>)>,
    ) {
        for (number, sender) in senders {
            self.close(interface, number, sender);
        }
    }
}

impl Call {
    fn start(
        interface: &Interface,
        endpoint: &Endpoint,
        wish: &Wish,
        flag: (Arc<Flags>, usize),
    ) -> Result<KBox<Self>> {
        let send = Direction {
            size: interface.tunables().send_queue_size,
            handler: Arc::new(SendInterrupt(interface.interrupts.clone()), GFP_KERNEL)?,
        };
        let (service, hello) = (service_of(wish.peer.qpn()), Hello::of(interface));
        let this = Self {
            connection: Outbound::connect(endpoint, &wish.path, service, hello, send, flag)?,
            wish: *wish,
            began: Instant::now(),
        };
        Ok(KBox::new(this, GFP_KERNEL)?)
    }

    fn has_ended(&self) -> bool {
        matches!(self.connection.progress(), Progress::Ended)
    }

    /// Completes the connection, once the peer has agreed to it.
    fn advance(
        &mut self,
        interface: &Interface,
        datagram_len: u32,
    ) -> Result<Option<KBox<Sender>>> {
        let longest = match self.connection.progress() {
            Progress::Asked if self.began.elapsed() < ANSWER_TIMEOUT => return Ok(None),
            Progress::Asked => return Err(ETIMEDOUT),
            Progress::Accepted(greeting) => Hello::longest_message(greeting),
            Progress::Ended => return Err(ECONNREFUSED),
        };
        // One that carries less than a datagram is of no use.
        if longest < datagram_len {
            return Err(EMSGSIZE);
        }
        let counters = interface.pair.send_counters();
        let queue = self.connection.establish(interface.rate(), counters)?;
        Ok(Some(KBox::new(
            Sender::new(queue, longest as usize, false),
            GFP_KERNEL,
        )?))
    }
}

// SPDX-License-Identifier: GPL-2.0

//! The transmit path. All of it runs under the transmit queue's lock.
//!
//! While traffic flows it reaps its own completions, and the completion queue stays unarmed. A
//! timer, started once per busy spell, notices when it ends and closes the gap.

use kernel::{prelude::*, sync::Arc, time::Delta};
use netdev::{
    skb::{DropReason, SkBuff},
    trace, TxQueue,
};
use rdma::{send::Destination, AddressHandle};
use sendring::{Position, Rate};
use support::timer::Timer;

use crate::{
    interface::Interface,
    paths::Paths,
    stats::TxStats,
    wire::{self, Encapsulation, HardwareAddress},
};

mod connection;
pub(crate) mod connections;
pub(crate) mod sender;

use connections::{Connections, Verdict};
use sender::Sender;

/// Traffic has ended when a whole period passes without a send.
const IDLE_PERIOD: Delta = Delta::from_millis(4);

/// The send queues of an interface.
pub(crate) struct Outlets {
    pub(crate) datagrams: Sender,
    /// Present in connected mode.
    pub(crate) connections: Option<KBox<Connections>>,
}

impl Outlets {
    pub(crate) fn senders(&mut self) -> impl Iterator<Item = &mut Sender> {
        let connections = self.connections.iter_mut().flat_map(|all| all.senders());
        Iterator::chain(core::iter::once(&mut self.datagrams), connections)
    }

    /// Whether they take no packet now.
    #[inline]
    fn is_stopped(&self) -> bool {
        self.datagrams.queue.is_stopped()
            || (self.connections.as_ref()).is_some_and(|all| all.is_stopped())
    }

    /// Stages or drops a packet, or gives it back if it must wait for its path or its connection.
    #[inline(always)]
    fn send(
        &mut self,
        stats: &TxStats,
        stack: &TxQueue,
        mut packet: SkBuff,
        to: &HardwareAddress,
        path: Option<&Arc<AddressHandle>>,
    ) -> Option<SkBuff> {
        if let Some(connections) = &mut self.connections {
            packet = match connections.offer(stats, stack, packet, (to, path), &self.datagrams) {
                Verdict::Taken => return None,
                Verdict::Wait(packet) => return Some(packet),
                Verdict::Datagram(packet) => packet,
            };
        }
        let Some(path) = path else {
            return Some(packet);
        };
        let to = Destination::datagram(path, to.qpn());
        self.datagrams.send(stats, stack, packet, to);
        None
    }
}

pub(crate) struct Transmitter {
    outlets: Outlets,
    pub(crate) paths: Paths,
    pkey: u16,
    idle_timer: Timer<Interface>,
    /// While the timer runs: the head of the datagram queue when it was started.
    busy_since: Option<Position>,
    /// Whether the stack's queue is stopped.
    stopped: bool,
}

impl Transmitter {
    /// The stack's queue is taken to be running.
    pub(crate) fn new(
        outlets: Outlets,
        paths: Paths,
        pkey: u16,
        idle_timer: Timer<Interface>,
    ) -> Self {
        Self {
            outlets,
            paths,
            pkey,
            idle_timer,
            busy_since: None,
            stopped: false,
        }
    }

    /// Waits for the timer, so it must not be called under the lock.
    pub(crate) fn into_parts(self) -> (Outlets, Paths) {
        (self.outlets, self.paths)
    }

    pub(crate) fn connections(&mut self) -> Option<&mut Connections> {
        self.outlets.connections.as_deref_mut()
    }

    pub(crate) fn set_rate(&mut self, rate: Rate) {
        for sender in self.outlets.senders() {
            sender.queue.set_rate(rate);
        }
    }

    #[inline]
    pub(crate) fn transmit(
        &mut self,
        interface: &Interface,
        stack: &TxQueue,
        packet: SkBuff,
        more: bool,
    ) {
        if let Err((packet, reason)) = self.route(&interface.stats.tx, stack, packet) {
            interface.stats.tx.discard(packet, reason);
        }
        if more && !self.outlets.is_stopped() {
            return;
        }
        self.outlets.datagrams.post_and_reap(stack);
        self.keep_timer_running();
        self.settle(interface, stack);
    }

    #[inline]
    fn route(
        &mut self,
        stats: &TxStats,
        stack: &TxQueue,
        mut packet: SkBuff,
    ) -> Result<(), (SkBuff, DropReason)> {
        let address = packet.pull::<HardwareAddress>();
        let header = Encapsulation::read_from_prefix(packet.head());
        let (Some(mut to), Ok((header, payload))) = (address, header) else {
            return Err((packet, DropReason::Truncated));
        };
        if !header.is_known() {
            return Err((packet, DropReason::Protocol));
        }
        // Neither of these may go on a connection.
        if wire::is_group(&to.gid) {
            to.gid = wire::in_partition(to.gid, self.pkey);
            to = to.with_connections(false);
        } else if header.is_discovery(payload) {
            self.paths.note_discovery(&to.gid);
            to = to.with_connections(false);
        }
        let path = self.paths.find(&to.gid);
        match self.outlets.send(stats, stack, packet, &to, path) {
            Some(packet) => self.paths.wait(packet, to),
            None => Ok(()),
        }
    }

    /// Starts the timer, if datagrams are in flight and it is not running.
    #[inline]
    fn keep_timer_running(&mut self) {
        if self.busy_since.is_none() && self.outlets.datagrams.queue.in_flight() > 0 {
            self.start_idle_timer();
        }
    }

    fn start_idle_timer(&mut self) {
        self.busy_since = Some(self.outlets.datagrams.queue.head());
        self.idle_timer.start(IDLE_PERIOD);
    }

    pub(crate) fn idle_timer_expired(&mut self, interface: &Interface, stack: &TxQueue) {
        let datagrams = &mut self.outlets.datagrams;
        datagrams.reap(stack);
        let is_idle = self.busy_since.take() == Some(datagrams.queue.head());
        if is_idle {
            datagrams.queue.close_gap();
        }
        datagrams.post(stack);
        if !is_idle {
            self.keep_timer_running();
        }
        if let Some(connections) = &mut self.outlets.connections {
            connections.tick(&interface.stats.tx, stack);
        }
        self.settle(interface, stack);
    }

    pub(crate) fn send_completed(&mut self, interface: &Interface, stack: &TxQueue) {
        self.outlets.datagrams.take_event(stack);
        if let Some(connections) = &mut self.outlets.connections {
            connections.send_completed(&interface.stats.tx, stack);
        }
        self.settle(interface, stack);
    }

    /// Draws the consequences of any change to the send queues, the paths or the connections.
    #[inline]
    pub(crate) fn settle(&mut self, interface: &Interface, stack: &TxQueue) {
        let stats = &interface.stats.tx;
        loop {
            if self.outlets.datagrams.resume(stats, stack) {
                self.outlets.datagrams.post(stack);
                self.keep_timer_running();
            }
            if self.outlets.connections.is_some() {
                self.settle_connections(stats, stack);
            }
            if self.paths.has_releasable() && !self.outlets.is_stopped() {
                self.send_released(stats, stack);
                continue;
            }
            let datagrams = &mut self.outlets.datagrams;
            let is_unattended = self.busy_since.is_none() && datagrams.queue.in_flight() > 0;
            if !datagrams.watch(stack, is_unattended) {
                break;
            }
        }

        if self.outlets.is_stopped() != self.stopped {
            self.stopped = !self.stopped;
            if self.stopped {
                stats.queue_stops.add(1);
                trace::stop(stack);
                stack.stop();
            } else {
                stats.queue_wakes.add(1);
                trace::wake(stack);
                stack.wake();
            }
        }
        if self.outlets.datagrams.queue.has_failed() {
            interface.events.queue_failed.raise();
        }
    }

    #[inline(never)]
    fn settle_connections(&mut self, stats: &TxStats, stack: &TxQueue) {
        let Some(connections) = &mut self.outlets.connections else {
            return;
        };
        connections.post(stats, stack);
        if connections.take_change() {
            self.paths.stir();
        }
        if connections.is_busy() && self.busy_since.is_none() {
            self.start_idle_timer();
        }
    }

    /// The stack's queue stays stopped while any of these are left, so none is overtaken.
    #[cold]
    fn send_released(&mut self, stats: &TxStats, stack: &TxQueue) {
        self.paths.release(|packet, to, path| {
            let kept = match path {
                Some(_) => self.outlets.send(stats, stack, packet, to, path),
                None => {
                    stats.discard(packet, DropReason::Unreachable);
                    None
                }
            };
            (kept, !self.outlets.is_stopped())
        });
        self.outlets.datagrams.post(stack);
        self.keep_timer_running();
    }
}

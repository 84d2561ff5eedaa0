// SPDX-License-Identifier: GPL-2.0

//! The transmit path. All of it runs under the transmit queue's lock.
//!
//! While traffic flows it reaps its own completions, and the completion queue stays unarmed. A
//! timer, started once per busy spell, notices when it ends and closes the gap.

use kernel::{prelude::*, time::Delta};
use netdev::{
    skb::{DropReason, SkBuff},
    TxQueue,
};
use rdma::ud::{Destination, SendQueue};
use sendring::Position;
use support::timer::Timer;

use crate::{
    interface::Interface,
    link::Parameters,
    paths::Paths,
    stats::TxStats,
    wire::{self, Encapsulation, HardwareAddress},
};

pub(crate) mod sender;

use sender::Sender;

/// Traffic has ended when a whole period passes without a send.
const IDLE_PERIOD: Delta = Delta::from_millis(4);

pub(crate) struct Transmitter {
    pub(crate) sender: Sender,
    pub(crate) paths: Paths,
    pkey: u16,
    idle_timer: Timer<Interface>,
    /// While the timer runs: the queue's head when it was started.
    busy_since: Option<Position>,
    /// Whether a send completion event is on its way.
    armed: bool,
    /// Whether the stack's queue is stopped.
    stopped: bool,
}

impl Transmitter {
    /// The stack's queue is taken to be running.
    pub(crate) fn new(
        queue: KBox<SendQueue>,
        paths: Paths,
        parameters: &Parameters,
        idle_timer: Timer<Interface>,
    ) -> Self {
        Self {
            sender: Sender::new(queue, parameters.mtu as usize),
            paths,
            pkey: parameters.pkey,
            idle_timer,
            busy_since: None,
            armed: false,
            stopped: false,
        }
    }

    /// Waits for the timer, so it must not be called under the lock.
    pub(crate) fn into_parts(self) -> (KBox<SendQueue>, Paths) {
        (self.sender.queue, self.paths)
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
        if more && !self.sender.queue.is_stopped() {
            return;
        }
        // A new signal is the moment when the one before it has most likely completed.
        if self.post() {
            self.sender.queue.reap(stack);
        }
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
        let (Some(address), Ok((header, payload))) = (address, header) else {
            return Err((packet, DropReason::Truncated));
        };
        if !header.is_known() {
            return Err((packet, DropReason::Protocol));
        }
        let (mut destination, qpn) = (address.gid, address.qpn());
        if wire::is_group(&destination) {
            destination = wire::in_partition(destination, self.pkey);
        } else if header.is_discovery(payload) {
            self.paths.note_discovery(&destination);
        }
        match self.paths.find(&destination) {
            Some(handle) => self
                .sender
                .send(stats, stack, packet, Destination { handle, qpn }),
            None => self.paths.wait(packet, destination, qpn)?,
        }
        Ok(())
    }

    /// Rings the doorbell, and returns whether that posted a signaled request.
    #[inline]
    fn post(&mut self) -> bool {
        let signaled = self.sender.queue.post();
        if self.busy_since.is_none() && self.sender.queue.in_flight() > 0 {
            self.start_idle_timer();
        }
        signaled
    }

    fn start_idle_timer(&mut self) {
        self.busy_since = Some(self.sender.queue.head());
        self.idle_timer.start(IDLE_PERIOD);
    }

    pub(crate) fn idle_timer_expired(&mut self, interface: &Interface, stack: &TxQueue) {
        self.sender.queue.reap(stack);
        if self.busy_since.take() == Some(self.sender.queue.head()) {
            self.sender.queue.close_gap();
        } else {
            self.post();
        }
        self.settle(interface, stack);
    }

    pub(crate) fn send_completed(&mut self, interface: &Interface, stack: &TxQueue) {
        self.armed = false;
        self.sender.queue.reap(stack);
        self.settle(interface, stack);
    }

    /// Draws the consequences of any change to the send queue or the paths.
    #[inline]
    pub(crate) fn settle(&mut self, interface: &Interface, stack: &TxQueue) {
        let stats = &interface.stats.tx;
        loop {
            if self.sender.resume(stats, stack) {
                self.post();
            }
            if self.paths.has_releasable() && !self.sender.queue.is_stopped() {
                self.send_released(stats, stack);
            }
            let is_unattended = self.busy_since.is_none() && self.sender.queue.in_flight() > 0;
            if self.armed || !(is_unattended || self.sender.queue.is_awaited()) {
                break;
            }
            self.armed = !self.sender.queue.arm();
            if !self.armed {
                self.sender.queue.reap(stack);
            }
        }

        if self.sender.queue.is_stopped() != self.stopped {
            self.stopped = !self.stopped;
            if self.stopped {
                stats.queue_stops.add(1);
                stack.stop();
            } else {
                stats.queue_wakes.add(1);
                stack.wake();
            }
        }
        if self.sender.queue.has_failed() {
            interface.events.queue_failed.raise();
        }
    }

    /// The stack's queue stays stopped while any of these are left, so none is overtaken.
    #[cold]
    fn send_released(&mut self, stats: &TxStats, stack: &TxQueue) {
        self.paths.release(|packet, fate| {
            match fate {
                Some(to) => self.sender.send(stats, stack, packet, to),
                None => stats.discard(packet, DropReason::Unreachable),
            }
            !self.sender.queue.is_stopped()
        });
        self.post();
    }
}

// SPDX-License-Identifier: GPL-2.0

//! Starting and stopping the queue pair, and the transmit and receive paths on it.

use kernel::{
    prelude::*,
    sync::Arc,
    time::{delay::fsleep, Delta, Instant, Monotonic},
};
use netdev::{napi::Enabled, skb::DropReason, Level, Softirq};
use rdma::{
    ud::{Queues, SendQueue, Settings},
    AddressHandle,
};
use support::timer::Timer;

use crate::{
    interface::Interface,
    link::Parameters,
    paths::Paths,
    rx::{Merger, Receiver},
    tx::Transmitter,
};

/// How long an adapter may take over the sends that it has been given.
const DRAIN_TIMEOUT: Delta = Delta::from_secs(5);

/// A started queue pair. Its send queue is in the interface's [`Transmitter`].
pub(super) struct DataPath(Enabled<Receiver>);

impl DataPath {
    pub(super) fn start(
        interface: &Arc<Interface>,
        parameters: &Parameters,
        paths: Paths,
    ) -> Result<Self> {
        let (timer, queue, polling) = match Self::start_queues(interface, parameters) {
            Ok(parts) => parts,
            Err(error) => {
                abandon(interface, Some(paths));
                return Err(error);
            }
        };

        let mut guard = interface.netdev.lock_tx();
        let (slot, stack) = guard.parts();
        let tx = slot.insert(Transmitter::new(queue, paths, parameters, timer));
        // It may have been changed while there was no transmitter to tell.
        tx.sender.queue.set_rate(interface.rate());
        stack.wake();
        tx.settle(interface, stack);
        Ok(Self(polling))
    }

    fn start_queues(
        interface: &Arc<Interface>,
        parameters: &Parameters,
    ) -> Result<(Timer<Interface>, KBox<SendQueue>, Enabled<Receiver>)> {
        let timer = Timer::new(interface.clone())?;
        let merger = Merger::new()?;
        let domain = interface.pair.domain();
        let Queues { send, receive } = interface.pair.start(Settings {
            pkey_index: parameters.pkey_index,
            qkey: parameters.qkey,
            mtu: parameters.mtu as usize,
            rate: interface.rate(),
            loopback: AddressHandle::new(domain, &parameters.source, parameters.loopback)?,
        })?;
        let receiver = Receiver::new(receive, merger, parameters, interface.clone());
        match interface.interrupts.napi.enable(receiver) {
            Ok(polling) => Ok((timer, send, polling)),
            Err(Receiver { queue: receive, .. }) => {
                Queues { send, receive }.stop();
                Err(EBUSY)
            }
        }
    }

    /// Returns the paths, and leaves the stack's queue stopped.
    pub(super) fn stop(self, interface: &Interface) -> Option<Paths> {
        let transmitter = {
            let mut guard = interface.netdev.lock_tx();
            let (slot, stack) = guard.parts();
            stack.stop();
            slot.take()
        };
        let (mut send, paths) = transmitter?.into_parts();
        drain(interface, &mut send);
        let receive = self.0.disable()?.queue;
        Queues { send, receive }.stop();
        // Nothing is left to have failed, or to report it.
        interface.events.queue_failed.take();
        Some(paths)
    }
}

/// Drops the packets that wait for a path, and lets those that wait in the stack follow them.
pub(super) fn abandon(interface: &Interface, paths: Option<Paths>) {
    let waiting = paths.map(Paths::into_waiting);
    let mut guard = interface.netdev.lock_tx();
    for packet in waiting.into_iter().flatten() {
        interface.stats.tx.discard(packet, DropReason::NotReady);
    }
    guard.parts().1.wake();
}

/// Waits for every send to complete. With a signaled request behind the gap a working adapter
/// takes no time, so a timeout proves it wedged, however few requests remain.
fn drain(interface: &Interface, queue: &mut SendQueue) {
    let began = Instant::<Monotonic>::now();
    queue.close_gap();
    loop {
        Softirq::with(|softirq| queue.reap(softirq));
        let left = queue.in_flight();
        if left == 0 || !queue.can_drain() {
            return;
        }
        let waited = began.elapsed();
        if waited > DRAIN_TIMEOUT {
            return interface.netdev.log(
                Level::Warning,
                fmt!("adapter did not complete {left} sends"),
            );
        }
        fsleep(Delta::from_nanos(waited.as_nanos() / 8) + Delta::from_micros(20));
    }
}

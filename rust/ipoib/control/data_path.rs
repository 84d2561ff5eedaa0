// SPDX-License-Identifier: GPL-2.0

//! Starting and stopping the queue pair, and the transmit and receive paths on it.

use kernel::{
    prelude::*,
    sync::Arc,
    time::{delay::fsleep, Delta, Instant, Monotonic},
};
use netdev::{napi::Enabled, skb::DropReason, Level};
use rdma::{
    send::SendQueue,
    ud::{Queues, Settings},
    AddressHandle,
};
use support::timer::Timer;

use crate::{
    connected::Connected,
    interface::Interface,
    link::Parameters,
    paths::Paths,
    rx::{Merger, Receiver},
    tx::{sender::Sender, Outlets, Transmitter},
};

/// How long an adapter may take over the sends that it has been given.
const DRAIN_TIMEOUT: Delta = Delta::from_secs(5);
/// A send on a connection waits for its peer too, who may be dead. The RTNL must not wait with it.
const CONNECTION_GRACE: Delta = Delta::from_millis(100);

/// A started queue pair, and any connections. Their send queues are in the interface's
/// [`Transmitter`].
pub(super) struct DataPath {
    polling: Enabled<Receiver>,
    connected: Option<KBox<Connected>>,
}

impl DataPath {
    pub(super) fn start(
        interface: &Arc<Interface>,
        parameters: &Parameters,
        paths: Paths,
    ) -> Result<Self> {
        let connected = (interface.is_connected())
            .then(|| Connected::start(interface, parameters))
            .transpose();
        let parts = connected.and_then(|it| Ok((it, Self::start_queues(interface, parameters)?)));
        let (connected, (timer, queue, polling)) = match parts {
            Ok(parts) => parts,
            Err(error) => {
                abandon(interface, Some(paths));
                return Err(error);
            }
        };
        let (connected, connections) = connected.unzip();
        let checksums = interface.pair.offloads_checksums();
        let outlets = Outlets {
            datagrams: Sender::new(queue, parameters.mtu as usize, checksums),
            connections,
        };

        let mut guard = interface.netdev.lock_tx();
        let (slot, stack) = guard.parts();
        let tx = slot.insert(Transmitter::new(outlets, paths, parameters.pkey, timer));
        // It may have been changed while there was no transmitter to tell.
        tx.set_rate(interface.rate());
        // Packets may have been waiting for a connection that is no more.
        tx.paths.stir();
        stack.wake();
        tx.settle(interface, stack);
        Ok(Self { polling, connected })
    }

    pub(super) fn is_connected(&self) -> bool {
        self.connected.is_some()
    }

    /// Brings the interrupts of connections into line with what is wanted.
    pub(super) fn moderate(&mut self, interface: &Interface) {
        if let Some(connected) = &mut self.connected {
            connected.moderate(interface);
        }
    }

    /// Does what is due, and returns when more is.
    pub(super) fn maintain(&mut self, interface: &Arc<Interface>) -> Option<Delta> {
        self.connected.as_mut()?.maintain(interface)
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
            send_size: interface.tunables().send_queue_size,
            receive_size: interface.tunables().recv_queue_size,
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
        let (mut outlets, paths) = transmitter?.into_parts();
        drain(interface, &mut outlets);
        if let (Some(connected), Some(mut connections)) = (self.connected, outlets.connections) {
            KBox::into_inner(connected).stop(interface, connections.take_senders());
        }
        let (send, receive) = (outlets.datagrams.queue, self.polling.disable()?.queue);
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
fn drain(interface: &Interface, outlets: &mut Outlets) {
    let began = Instant::<Monotonic>::now();
    loop {
        let mut left = 0;
        let waited = began.elapsed();
        // The first is that of datagrams.
        let count = if waited < CONNECTION_GRACE {
            usize::MAX
        } else {
            1
        };
        for sender in outlets.senders().take(count) {
            let mut guard = interface.netdev.lock_tx();
            let (_, stack) = guard.parts();
            sender.queue.close_gap();
            sender.post(stack);
            sender.reap(stack);
            if sender.queue.can_drain() {
                left += sender.queue.in_flight();
            }
        }
        if left == 0 {
            return;
        }
        if waited > DRAIN_TIMEOUT {
            return interface.netdev.log(
                Level::Warning,
                fmt!("adapter did not complete {left} sends"),
            );
        }
        fsleep(Delta::from_nanos(waited.as_nanos() / 8) + Delta::from_micros(20));
    }
}

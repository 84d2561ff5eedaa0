// SPDX-License-Identifier: GPL-2.0

//! Receiving from connections. Each receive queue has a NAPI instance of its own.

use kernel::{
    prelude::*,
    sync::{
        atomic::{Acquire, Atomic, Full},
        rcu, Arc,
    },
};
use netdev::{
    checksum::Sum,
    napi::{Context, Enabled, Napi, Poller},
    received::PacketType,
    Softirq,
};
use rdma::{
    rc::{Message, ReceiveQueue},
    CompletionHandler, Direction, ReceiveInterrupt,
};

use super::{begin_packet, COPY_BREAK};
use crate::{
    interface::Interface,
    moderation::{Delay, Stream, StreamDetector},
    stats::RxDrop,
    wire::Encapsulation,
};

/// A receive queue that is being polled.
pub(crate) struct Inlet {
    polling: Option<Enabled<Receiver>>,
    shared: Arc<Shared>,
    interrupt: ReceiveInterrupt,
    /// What the adapter was last told.
    delay: Delay,
}

struct Shared {
    napi: Arc<Napi<Receiver>>,
    /// Counts the times that polling has emptied the queue, or gone all the way round it.
    rounds: Atomic<u64>,
    stream: Stream,
}

impl CompletionHandler for Shared {
    fn completion_event(&self) {
        self.napi.schedule();
    }
}

impl Inlet {
    /// Polls the queue that `make` makes, and passes on whatever else that gives.
    pub(crate) fn new<T>(
        interface: &Arc<Interface>,
        make: impl FnOnce(Direction) -> Result<(KBox<ReceiveQueue>, T)>,
    ) -> Result<(Self, T)> {
        let shared = Shared {
            napi: Napi::new(&interface.netdev)?,
            rounds: Atomic::new(0),
            stream: Stream::default(),
        };
        let shared = Arc::new(shared, GFP_KERNEL)?;
        let (queue, other) = make(Direction {
            size: interface.tunables().recv_queue_size,
            handler: shared.clone(),
        })?;
        let interrupt = queue.interrupt();
        let can_moderate = interface.pair.port().device().can_moderate();
        let receiver = Receiver {
            queue,
            detector: can_moderate.then(|| StreamDetector::new(interface.stats.tx.packets.get())),
            in_this_round: 0,
            shared: shared.clone(),
            interface: interface.clone(),
        };
        let polling = Some(shared.napi.enable(receiver).map_err(|_| EBUSY)?);
        let mut this = Self {
            polling,
            shared,
            interrupt,
            delay: Delay::default(),
        };
        this.moderate(interface);
        Ok((this, other))
    }

    pub(crate) fn moderate(&mut self, interface: &Interface) {
        let size = interface.tunables().recv_queue_size;
        (interface.moderation).update(&self.shared.stream, size, |delay| {
            if core::mem::replace(&mut self.delay, delay) != delay {
                self.interrupt.moderate(delay.frames, delay.micros);
            }
        });
    }

    /// Stands for the completions that are in the queue now.
    pub(crate) fn mark(&self) -> u64 {
        // The round that is under way may have looked already.
        self.shared.rounds.fetch_add(0, Full) + 2
    }

    /// Whether those of `mark` have all been polled. If not, this asks for a poll.
    pub(crate) fn has_passed(&self, mark: u64) -> bool {
        let has_passed = self.shared.rounds.load(Acquire) >= mark;
        if !has_passed {
            Softirq::with(|_| self.shared.napi.schedule());
        }
        has_passed
    }
}

impl Drop for Inlet {
    fn drop(&mut self) {
        let receiver = self.polling.take().and_then(Enabled::disable);
        // The last poll may still hold the completion queue, and could not destroy it.
        rcu::synchronize_rcu();
        drop(receiver);
    }
}

struct Receiver {
    queue: KBox<ReceiveQueue>,
    /// Absent if the adapter cannot moderate its interrupts.
    detector: Option<StreamDetector>,
    in_this_round: usize,
    shared: Arc<Shared>,
    interface: Arc<Interface>,
}

impl Poller for Receiver {
    type Interrupt = ReceiveInterrupt;

    fn poll(&mut self, context: &Context, budget: usize) -> usize {
        // Other instances count too, so these are added once for each poll.
        let interface = &*self.interface;
        let stats = &interface.stats.connected;
        let (mut packets, mut bytes) = (0, 0);
        let done = self.queue.poll(budget, |message, is_alone| {
            let len = message.len().wrapping_sub(Encapsulation::LEN);
            match deliver(context, message, is_alone) {
                Ok(()) => (packets, bytes) = (packets + 1, bytes + len as u64),
                Err(cause) => interface.stats.rx.count_drop(cause),
            }
        });
        stats.rx_packets.add(packets);
        stats.rx_bytes.add(bytes);

        if let Some(detector) = &mut self.detector {
            detector.note(interface, &self.shared.stream, done);
        }
        self.in_this_round += done;
        if done < budget || self.in_this_round >= self.queue.size() {
            self.in_this_round = 0;
            self.shared.rounds.fetch_add(1, Full);
        }
        if self.queue.has_failed() {
            interface.events.queue_failed.raise();
        }
        done
    }

    #[inline]
    fn interrupt(&self) -> ReceiveInterrupt {
        self.queue.interrupt()
    }
}

#[inline]
fn deliver(context: &Context, mut message: Message<'_>, is_alone: bool) -> Result<(), RxDrop> {
    let mut packet = begin_packet(context, message.part(), PacketType::Host)?;
    let is_small = message.len() <= Encapsulation::LEN + COPY_BREAK;
    if !is_small {
        // No adapter verifies checksums on a connection, and we add up faster than the stack.
        let mut sum = context.may_verify().then(Sum::default);
        let mut start = Encapsulation::LEN;
        while message.len() > 0 {
            let part = message.part();
            if let Some(sum) = &mut sum {
                *sum += Sum::of(part.get(start..).unwrap_or_default());
            }
            let data = core::mem::take(&mut start)..part.len();
            let buffer = message.take_part(context).ok_or(RxDrop::NoMemory)?;
            packet.append(buffer, data).map_err(|_| RxDrop::NoMemory)?;
        }
        if let Some(sum) = sum {
            packet.set_sum(sum);
        }
    }
    packet.deliver(context, is_alone && is_small);
    Ok(())
}

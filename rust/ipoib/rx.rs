// SPDX-License-Identifier: GPL-2.0

//! The receive path: the NAPI poll.

use kernel::{prelude::*, sync::Arc};
use netdev::{
    napi::{Context, Poller},
    received::{PacketType, Received},
};
use rdma::{
    ud::{Datagram, ReceiveQueue},
    Gid, ReceiveInterrupt,
};

use crate::{
    interface::Interface,
    link::Parameters,
    moderation::StreamDetector,
    segments::Front,
    stats::RxDrop,
    wire::{Encapsulation, HardwareAddress, LinkHeader},
};

pub(crate) mod connected;
mod flow;
mod merger;

pub(crate) use merger::Merger;

/// Packets up to this size are copied, so that they do not pin a whole buffer.
const COPY_BREAK: usize = Received::MAX_HEAD;

pub(crate) struct Receiver {
    pub(crate) queue: KBox<ReceiveQueue>,
    merger: Merger,
    endpoint: Endpoint,
    /// Absent if the adapter cannot moderate its interrupts.
    detector: Option<StreamDetector>,
    /// How many send interrupts have been served.
    send_interrupts: u64,
    interface: Arc<Interface>,
}

impl Receiver {
    pub(crate) fn new(
        queue: KBox<ReceiveQueue>,
        merger: Merger,
        parameters: &Parameters,
        interface: Arc<Interface>,
    ) -> Self {
        let sent = interface.stats.tx.packets.get();
        Self {
            queue,
            merger,
            endpoint: Endpoint {
                qpn: interface.pair.number(),
                gid: parameters.source.gid(),
                lid: parameters.lid,
                broadcast: parameters.broadcast,
            },
            detector: interface
                .pair
                .port()
                .device()
                .can_moderate()
                .then(|| StreamDetector::new(sent)),
            send_interrupts: interface.interrupts.sends.get(),
            interface,
        }
    }
}

impl Poller for Receiver {
    type Interrupt = ReceiveInterrupt;

    fn poll(&mut self, context: &Context, budget: usize) -> usize {
        let interface = &*self.interface;
        let send_interrupts = interface.interrupts.sends.get();
        if core::mem::replace(&mut self.send_interrupts, send_interrupts) != send_interrupts {
            interface.with_transmitter(|tx, stack| tx.send_completed(interface, stack));
        }

        let stats = &interface.stats.rx;
        let done = self.queue.poll(budget, |datagram, is_alone| {
            let Some(kind) = self.endpoint.classify(&datagram) else {
                return;
            };
            let len = datagram.bytes().len().wrapping_sub(Encapsulation::LEN);
            let outcome = if datagram.is_truncated() {
                Err(RxDrop::Oversized)
            } else if is_alone || datagram.bytes().len() < size_of::<Front>() {
                self.merger.flush(context, stats);
                deliver(context, datagram, kind, is_alone)
            } else {
                self.merger.receive(context, stats, datagram, kind)
            };
            match outcome {
                Ok(()) => stats.count_received(len, kind),
                Err(cause) => stats.count_drop(cause),
            }
        });
        self.merger.end_poll(context, stats);

        if let Some(detector) = &mut self.detector {
            detector.note(interface, &interface.interrupts.stream, done);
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

/// Makes the packet for what begins with `bytes`. It is complete if they are few enough to copy.
#[inline(always)]
fn begin_packet(context: &Context, bytes: &[u8], kind: PacketType) -> Result<Received, RxDrop> {
    let (encapsulation, bytes) = match Encapsulation::read_from_prefix(bytes) {
        Ok((_, [])) | Err(_) => return Err(RxDrop::Runt),
        Ok(parts) => parts,
    };
    if !encapsulation.is_known() {
        return Err(RxDrop::UnknownType);
    }
    let head = if bytes.len() <= COPY_BREAK {
        bytes
    } else {
        &[]
    };
    new_packet(context, encapsulation, kind, head).ok_or(RxDrop::NoMemory)
}

/// The ordinary path: a packet for each datagram.
#[inline(never)]
fn deliver(
    context: &Context,
    datagram: Datagram<'_>,
    kind: PacketType,
    is_alone: bool,
) -> Result<(), RxDrop> {
    let mut packet = begin_packet(context, datagram.bytes(), kind)?;
    let is_small = datagram.bytes().len() <= Encapsulation::LEN + COPY_BREAK;
    if datagram.is_verified() && context.may_verify() {
        packet.set_verified();
    }
    if !is_small {
        append_from(context, &mut packet, datagram, Encapsulation::LEN)
            .map_err(|_| RxDrop::NoMemory)?;
    }
    // GRO pulls the headers out of a fragment more cheaply than the stack does.
    packet.deliver(context, is_alone && is_small);
    Ok(())
}

#[inline]
fn new_packet(
    context: &Context,
    encapsulation: Encapsulation,
    kind: PacketType,
    head: &[u8],
) -> Option<Received> {
    let ethertype = encapsulation.ethertype();
    let header = LinkHeader {
        destination: HardwareAddress::default(),
        // The reserved bits are to be ignored, and GRO compares headers.
        encapsulation: Encapsulation::new(ethertype),
    };
    Received::new(context, header, ethertype, kind, head)
}

/// Moves the buffer of `datagram`, less its first `skip` bytes, to the end of `packet`.
#[inline(always)]
fn append_from(
    context: &Context,
    packet: &mut Received,
    datagram: Datagram<'_>,
    skip: usize,
) -> Result {
    let (buffer, data) = datagram.take(context).ok_or(ENOMEM)?;
    packet.append(buffer, data.start.wrapping_add(skip)..data.end)
}

/// Who we are on the link.
struct Endpoint {
    qpn: u32,
    gid: Gid,
    lid: u16,
    broadcast: Gid,
}

impl Endpoint {
    /// To whom a datagram was sent, unless it is our own: a marker, or a multicast come back.
    #[inline]
    fn classify(&self, datagram: &Datagram<'_>) -> Option<PacketType> {
        if datagram.has_route() {
            return self.classify_routed(datagram);
        }
        let is_own = datagram.source_qpn() == self.qpn && datagram.source_lid() == Some(self.lid);
        (!is_own).then_some(PacketType::Host)
    }

    #[inline(never)]
    fn classify_routed(&self, datagram: &Datagram<'_>) -> Option<PacketType> {
        let route = datagram.route()?;
        if datagram.source_qpn() == self.qpn && route.source == self.gid {
            None
        } else if !route.destination.is_multicast() {
            Some(PacketType::Host)
        } else if route.destination == self.broadcast {
            Some(PacketType::Broadcast)
        } else {
            Some(PacketType::Multicast)
        }
    }
}

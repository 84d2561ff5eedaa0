// SPDX-License-Identifier: GPL-2.0

//! The receive path: the NAPI poll.

use kernel::{
    prelude::*,
    sync::{atomic::Full, Arc},
};
use netdev::{
    napi::{Context, Poller},
    received::{PacketType, Received},
};
use rdma::{
    ud::{Datagram, ReceiveInterrupt, ReceiveQueue},
    Gid,
};
use support::Counter;

use crate::{
    interface::Interface,
    link::Parameters,
    stats::RxStats,
    wire::{Encapsulation, HardwareAddress, LinkHeader},
};

mod merger;

pub(crate) use merger::Merger;

/// Packets up to this size are copied, so that they do not pin a whole buffer.
const COPY_BREAK: usize = 256;

pub(crate) struct Receiver {
    pub(crate) queue: ReceiveQueue,
    merger: Merger,
    endpoint: Endpoint,
    interface: Arc<Interface>,
}

/// Who we are on the link.
struct Endpoint {
    qpn: u32,
    gid: Gid,
    lid: u16,
    broadcast: Gid,
}

impl Receiver {
    pub(crate) fn new(
        queue: ReceiveQueue,
        merger: Merger,
        parameters: &Parameters,
        interface: Arc<Interface>,
    ) -> Self {
        let endpoint = Endpoint {
            qpn: interface.pair.number(),
            gid: parameters.source.gid(),
            lid: parameters.lid,
            broadcast: parameters.broadcast,
        };
        Self {
            queue,
            merger,
            endpoint,
            interface,
        }
    }
}

impl Poller for Receiver {
    type Interrupt = ReceiveInterrupt;

    fn poll(&mut self, context: &Context, budget: usize) -> usize {
        let interface = &*self.interface;
        if interface.interrupts.send_completed.xchg(false, Full) {
            interface.with_transmitter(|tx, stack| tx.send_completed(interface, stack));
        }
        let stats = &interface.stats.rx;
        self.merger.begin_poll(context);
        let done = self.queue.poll(budget, |datagram| {
            let Some(kind) = self.endpoint.classify(&datagram) else {
                return;
            };
            if let Err(dropped) = receive(context, &mut self.merger, stats, datagram, kind) {
                dropped.add(1);
            }
        });
        self.merger.flush(context, stats);
        if self.queue.has_failed() {
            interface.events.queue_failed.raise();
        }
        done
    }

    fn interrupt(&self) -> ReceiveInterrupt {
        self.queue.interrupt()
    }
}

/// Delivers a datagram, or returns the counter of why not.
#[inline]
fn receive<'a>(
    context: &Context,
    merger: &mut Merger,
    stats: &'a RxStats,
    datagram: Datagram<'_>,
    kind: PacketType,
) -> Result<(), &'a Counter> {
    if datagram.is_truncated {
        return Err(&stats.oversized);
    }
    let (encapsulation, len) = match Encapsulation::read_from_prefix(datagram.bytes()) {
        Ok((_, [])) | Err(_) => return Err(&stats.runts),
        Ok((encapsulation, packet)) => (encapsulation, packet.len()),
    };
    if !encapsulation.is_known() {
        return Err(&stats.unknown_type);
    }

    let unmerged = match len {
        ..=COPY_BREAK => Some(datagram),
        _ => merger
            .offer(context, stats, datagram, kind)
            .map_err(|_| &stats.no_memory)?,
    };
    if let Some(datagram) = unmerged {
        merger.flush(context, stats);
        deliver(context, datagram, encapsulation, kind).ok_or(&stats.no_memory)?;
    }
    stats.packets.add(1);
    stats.bytes.add(len);
    if kind == PacketType::Multicast {
        stats.multicast.add(1);
    }
    Ok(())
}

/// The ordinary path: a packet for each datagram.
#[inline]
fn deliver(
    context: &Context,
    datagram: Datagram<'_>,
    encapsulation: Encapsulation,
    kind: PacketType,
) -> Option<()> {
    let bytes = datagram.bytes().get(Encapsulation::LEN..)?;
    let is_small = bytes.len() <= COPY_BREAK;
    let mut packet = new_packet(
        context,
        encapsulation,
        kind,
        if is_small { bytes } else { &[] },
    )?;
    if datagram.is_verified && context.may_verify() {
        packet.set_verified();
    }
    if !is_small {
        append_from(context, &mut packet, datagram, Encapsulation::LEN).ok()?;
    }
    packet.deliver(context);
    Some(())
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
#[inline]
fn append_from(
    context: &Context,
    packet: &mut Received,
    datagram: Datagram<'_>,
    skip: usize,
) -> Result {
    let (buffer, data) = datagram.take(context).ok_or(ENOMEM)?;
    packet.append(buffer, data.start + skip..data.end)
}

impl Endpoint {
    /// To whom a datagram was sent, unless it is our own: a marker, or a multicast come back.
    #[inline]
    fn classify(&self, datagram: &Datagram<'_>) -> Option<PacketType> {
        let Some(route) = datagram.route() else {
            let is_own = datagram.source_qpn == self.qpn && datagram.source_lid == self.lid;
            return (!is_own).then_some(PacketType::Host);
        };
        if datagram.source_qpn == self.qpn && route.source == self.gid {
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

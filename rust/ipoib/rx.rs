// SPDX-License-Identifier: GPL-2.0

//! The receive path: the NAPI poll.

use kernel::{
    prelude::*,
    sync::{atomic::Full, Arc},
};
use netdev::napi::{Context, PacketType, Payload, Poller};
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

/// Packets up to this size are copied, so that they do not pin a whole buffer.
const COPY_BREAK: usize = 256;

pub(crate) struct Receiver {
    pub(crate) queue: ReceiveQueue,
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
        let done = self.queue.poll(budget, |datagram| {
            if let Err(dropped) = self.endpoint.receive(context, stats, datagram) {
                dropped.add(1);
            }
        });
        if self.queue.has_failed() {
            interface.events.queue_failed.raise();
        }
        done
    }

    fn interrupt(&self) -> ReceiveInterrupt {
        self.queue.interrupt()
    }
}

impl Endpoint {
    /// Delivers a datagram, or returns the counter of why not.
    #[inline]
    fn receive<'a>(
        &self,
        context: &Context,
        stats: &'a RxStats,
        datagram: Datagram<'_>,
    ) -> Result<(), &'a Counter> {
        let Some(kind) = self.classify(&datagram) else {
            return Ok(());
        };
        if datagram.is_truncated {
            return Err(&stats.oversized);
        }
        let (encapsulation, packet) = match Encapsulation::read_from_prefix(datagram.bytes()) {
            Ok((_, [])) | Err(_) => return Err(&stats.runts),
            Ok(parts) => parts,
        };
        if !encapsulation.is_known() {
            return Err(&stats.unknown_type);
        }

        let len = packet.len();
        let payload = if len <= COPY_BREAK {
            Payload::Bytes(packet)
        } else {
            let (buffer, data) = datagram.take(context).ok_or(&stats.no_memory)?;
            Payload::Fragment(buffer, data.start + Encapsulation::LEN..data.end)
        };
        let ethertype = encapsulation.ethertype();
        let header = LinkHeader {
            destination: HardwareAddress::default(),
            // The reserved bits are to be ignored, and GRO compares headers.
            encapsulation: Encapsulation::new(ethertype),
        };
        context
            .deliver(header, ethertype, kind, payload)
            .map_err(|_| &stats.no_memory)?;

        stats.packets.add(1);
        stats.bytes.add(len);
        stats
            .multicast
            .add(usize::from(kind == PacketType::Multicast));
        Ok(())
    }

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

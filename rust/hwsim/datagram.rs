// SPDX-License-Identifier: GPL-2.0

//! Unreliable datagrams: unicast, multicast, and those of QP0 and QP1.

use crate::{
    checksum,
    counters::Event,
    mad::{self, class, Field},
    node::{pkeys_match, Node},
    port::{info, Frame, FIRST_MULTICAST_LID, PERMISSIVE_LID},
    qp::Qp,
    sma::{self, PKEYS},
    subnet::{Stop, Subnet, Wire},
};
use kernel::prelude::*;
use provider::{Arrival, Datagram, Gid, GlobalRoute, Mad, Sending, Service, Status};

const MULTICAST_QP: u32 = 0xff_ffff;
/// In a request, stands for the Q_Key of the sending queue pair.
const USE_OWN_QKEY: u32 = 1 << 31;
const GRH_SIZE: usize = 40;

/// The headers of a datagram.
#[derive(Clone, Copy, Default)]
struct Header {
    source_lid: u16,
    lid: u16,
    sl: u8,
    /// The route, and the source GID.
    global: Option<(GlobalRoute, Gid)>,
    pkey: u16,
    source_qp: u32,
    qp: u32,
    qkey: u32,
    solicited: bool,
}

impl Header {
    fn is_multicast(&self) -> bool {
        (FIRST_MULTICAST_LID..PERMISSIVE_LID).contains(&self.lid)
    }

    fn frame(&self, payload: &[u8]) -> Frame {
        Frame {
            subnet_management: self.source_qp == 0,
            multicast: self.is_multicast(),
            packets: 1,
            bytes: payload.len(),
        }
    }

    fn grh(&self, payload: &[u8]) -> Option<[u8; GRH_SIZE]> {
        const NEXT_HEADER: u8 = 0x1b;
        /// The transport headers and the invariant CRC.
        const OVERHEAD: usize = 12 + 8 + 4;

        let (route, source) = self.global?;
        let mut grh = [0; GRH_SIZE];
        Field(0, 4).set(&mut grh, 6u8);
        Field(4, 8).set(&mut grh, route.traffic_class);
        Field(12, 20).set(&mut grh, route.flow_label);
        Field(32, 16).set(
            &mut grh,
            (payload.len().next_multiple_of(4) + OVERHEAD) as u64,
        );
        Field(48, 8).set(&mut grh, NEXT_HEADER);
        Field(56, 8).set(&mut grh, route.hop_limit);
        grh[8..24].copy_from_slice(&source.to_be_bytes());
        grh[24..].copy_from_slice(&route.destination.to_be_bytes());
        Some(grh)
    }
}

impl Node {
    /// Reads a datagram from the consumer's memory into `wire`.
    fn compose<'a>(
        &self,
        qp: &Qp,
        send: &Sending<'_>,
        datagram: Datagram,
        wire: &'a mut Wire,
    ) -> Result<(Header, &'a mut [u8]), Status> {
        let attributes = &self.qps.get(&qp.number).ok_or(Status::General)?.attributes;
        let path = datagram.path.ok_or(Status::LocalOperation)?;
        let payload = wire
            .get_mut(..send.size())
            .filter(|it| it.len() <= self.port.mtu());
        let payload = payload.ok_or(Status::LocalLength)?;
        send.read(0, payload)?;
        if datagram.checksum {
            checksum::insert(payload);
        }
        let faults = &self.panel.faults;
        if let Some(last) = payload
            .last_mut()
            .filter(|_| faults.strike(&faults.corrupt, Some(qp)))
        {
            *last ^= 1;
        }

        let pkey_index = match qp.queues.service() {
            Service::GeneralServices => datagram.pkey_index,
            _ => attributes.pkey_index,
        };
        let header = Header {
            source_lid: match path.lid {
                PERMISSIVE_LID => PERMISSIVE_LID,
                _ => self.port.source_lid(path.source_bits),
            },
            lid: path.lid,
            sl: path.sl,
            global: path
                .global
                .map(|route| (route, self.gid(route.source_index.into()))),
            pkey: self.identity.pkey(pkey_index),
            source_qp: qp.number,
            qp: datagram.qp & MULTICAST_QP,
            qkey: if datagram.qkey & USE_OWN_QKEY != 0 {
                attributes.qkey
            } else {
                datagram.qkey
            },
            solicited: send.solicited(),
        };
        Ok((header, payload))
    }

    /// Hands a datagram to queue pair `number`.
    fn accept(
        &mut self,
        number: u32,
        header: &Header,
        payload: &[u8],
        verify: bool,
    ) -> Result<(), Event> {
        let context = self.receiver(number)?;
        let (qp, own_index, own_qkey) = (
            context.qp.clone(),
            context.attributes.pkey_index,
            context.attributes.qkey,
        );
        let admits = |&index: &u16| pkeys_match(self.identity.pkey(index), header.pkey);
        let pkey_index = match (qp.queues.service(), header.source_qp) {
            (Service::SubnetManagement, 0) => Some(0),
            (Service::SubnetManagement | Service::Reliable, _) | (_, 0) => return Err(Event::NoQp),
            (Service::GeneralServices, _) => (0..PKEYS).find(admits),
            (Service::Datagram, _) => Some(own_index).filter(admits),
        };
        let Some(pkey_index) = pkey_index else {
            self.port.count_violation(info::PKEY_VIOLATIONS);
            return Err(Event::BadPkey);
        };
        if number != 0 && header.qkey != own_qkey {
            self.port.count_violation(info::QKEY_VIOLATIONS);
            return Err(Event::BadQkey);
        }

        let receive = qp.queues.next_receive().ok_or(Event::NoBuffer)?;
        let faults = &self.panel.faults;
        let store = || {
            if faults.strike(&faults.receive, Some(&qp)) {
                return Err(Status::General);
            }
            receive.write(GRH_SIZE, payload)?;
            header
                .grh(payload)
                .map_or(Ok(()), |grh| receive.write(0, &grh))
        };
        let result = store().map(|()| Arrival {
            size: GRH_SIZE + payload.len(),
            source_qp: header.source_qp,
            source_lid: header.source_lid,
            destination_bits: (header.lid & self.port.path_mask()) as u8,
            sl: header.sl,
            pkey_index,
            global: header.global.is_some(),
            checksum_ok: verify && !qp.is_management() && checksum::verify(payload),
            solicited: header.solicited,
            invalidated: None,
        });
        if result.is_ok() {
            self.count(&qp, Event::Received, 1);
            self.count(&qp, Event::ReceivedBytes, payload.len());
        }
        self.complete_receive(&qp, receive, result);
        Ok(())
    }

    /// Takes in a datagram that has reached the port.
    fn receive(&mut self, header: &Header, payload: &[u8], verify: bool) {
        let offer = |node: &mut Self, number| match node.accept(number, header, payload, verify) {
            Err(loss) if number > 1 => node.panel.counters.count(loss),
            _ => {}
        };
        match (
            header.is_multicast(),
            header.global.map(|(route, _)| route.destination),
        ) {
            (true, Some(group)) if header.qp == MULTICAST_QP => {
                let mut next = 0;
                while let Some(number) = self.attached(group, header.lid, next) {
                    offer(self, number);
                    next = number + 1;
                }
            }
            (false, gid) if gid.is_none_or(|gid| self.has_gid(gid)) => offer(self, header.qp),
            _ => self.panel.counters.count(Event::NoRoute),
        }
    }
}

/// Fields of a subnet management packet that follows a directed route.
mod directed {
    use super::Field;

    pub(super) const HOP: Field = Field(48, 8);
    pub(super) const HOPS: Field = Field(56, 8);
    pub(super) const SOURCE_LID: Field = Field(256, 16);
    pub(super) const MAX_HOPS: u64 = 63;

    pub(super) fn way_out(hop: u64) -> Field {
        Field::entry(128 + hop as usize, 8)
    }

    pub(super) fn way_back(hop: u64) -> Field {
        Field::entry(192 + hop as usize, 8)
    }
}

/// How a management datagram leaves the switch.
enum Exit {
    Port(u8),
    Lid(u16),
}

impl Subnet {
    /// Sends a datagram. Losing it on the way is no error.
    pub(crate) fn send_datagram(
        &mut self,
        qp: &Qp,
        send: &Sending<'_>,
        datagram: Datagram,
        wire: &mut Wire,
    ) -> Result<Result<(), Status>> {
        let (header, payload) = match self.node(qp.node)?.compose(qp, send, datagram, wire) {
            Ok(packet) => packet,
            Err(status) => return Ok(Err(status)),
        };
        let carried = match header.is_multicast() {
            true => self.multicast(qp.node, &header, payload),
            false => self.unicast(qp.node, &header, payload),
        };
        if let Err(loss) = carried {
            self.node(qp.node)?.count(qp, loss, 1);
        }
        Ok(Ok(()))
    }

    fn deliver(&mut self, index: u8, header: &Header, payload: &[u8]) {
        let verify = self.checksum;
        if let Ok(node) = self.node(index) {
            node.receive(header, payload, verify);
        }
    }

    fn unicast(&mut self, from: u8, header: &Header, payload: &mut [u8]) -> Result<(), Event> {
        match self.route(from, header.lid, header.frame(payload))? {
            Stop::Adapter(index) => self.deliver(index, header, payload),
            Stop::Switch => {
                let mad = payload.try_into().ok().filter(|_| header.qp <= 1);
                self.enter_switch(from + 1, header, mad.ok_or(Event::NoQp)?);
            }
        }
        Ok(())
    }

    fn multicast(&mut self, from: u8, header: &Header, payload: &[u8]) -> Result<(), Event> {
        let frame = header.frame(payload);
        self.uplink(from, frame)?;
        // The adapter itself serves its own queue pairs, the sender's among them.
        self.deliver(from, header, payload);
        let ports = self.switch.multicast_ports(header.lid);
        let mut others = ports & !(1 << (from + 1));
        while others != 0 {
            if let Ok(index) = self.downlink(others.trailing_zeros() as u8, frame) {
                self.deliver(index, header, payload);
            }
            others &= others - 1;
        }
        (ports != 0).then_some(()).ok_or(Event::NoRoute)
    }

    /// Answers a management datagram that has reached the switch itself, or passes it on.
    fn enter_switch(&mut self, port: u8, header: &Header, mad: &mut Mad) {
        let class = mad::CLASS.get(mad);
        if matches!(class, class::SUBNET | class::SUBNET_DIRECTED) != (header.qp == 0) {
            return;
        }
        let exit = match class {
            class::SUBNET_DIRECTED => self.follow_route(port, header, mad),
            _ => self
                .answer_as_switch(port, mad)
                .then_some(Exit::Lid(header.source_lid)),
        };
        let onward = Header {
            source_qp: header.qp,
            qp: header.source_qp,
            global: None,
            ..*header
        };
        if let Some(exit) = exit {
            self.leave_switch(exit, onward, mad);
        }
    }

    /// Takes a directed route one hop further. The route may start or end with a part by LID.
    fn follow_route(&mut self, port: u8, header: &Header, mad: &mut Mad) -> Option<Exit> {
        use directed::*;

        let (hop, hops) = (HOP.get(mad), HOPS.get(mad));
        if hop > hops || hops > MAX_HOPS {
            return None;
        }
        if mad::RETURNING.get(mad) == 1 {
            let previous = hop.checked_sub(1)?;
            HOP.set(mad, previous);
            return Some(match previous {
                0 => Exit::Lid(SOURCE_LID.get(mad) as u16),
                _ => Exit::Port(way_back(previous).get(mad) as u8),
            });
        }
        way_back(hop).set(mad, port);
        if hop < hops {
            HOP.set(mad, hop + 1);
            return Some(Exit::Port(way_out(hop + 1).get(mad) as u8));
        }
        self.answer_as_switch(port, mad).then_some(match hop {
            0 => Exit::Lid(header.source_lid),
            _ => Exit::Port(port),
        })
    }

    fn leave_switch(&mut self, exit: Exit, mut header: Header, mad: &Mad) {
        (header.source_lid, header.lid) = match exit {
            Exit::Port(_) => (PERMISSIVE_LID, PERMISSIVE_LID),
            Exit::Lid(lid) => (self.switch.port.lid(), lid),
        };
        let stop = match exit {
            Exit::Port(port) => self.downlink(port, header.frame(mad)).map(Stop::Adapter),
            Exit::Lid(lid) => self.forward(lid, header.frame(mad)),
        };
        if let Ok(Stop::Adapter(index)) = stop {
            self.deliver(index, &header, mad);
        }
    }

    /// Tells the subnet manager, once, that a link has come or gone.
    pub(crate) fn report_link_change(&mut self) {
        let port = &self.switch.port;
        let trap = sma::link_change_trap(port.lid());
        self.leave_switch(
            Exit::Lid(port.get(info::SM_LID) as u16),
            Header::default(),
            &trap,
        );
    }
}

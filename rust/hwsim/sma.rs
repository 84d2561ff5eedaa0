// SPDX-License-Identifier: GPL-2.0

//! The subnet management agents of the adapters and of the switch.

use crate::{
    mad::{self, class, Field, Refusal, Request},
    node::Node,
    pma,
    port::{info, Port},
    subnet::Subnet,
};
use kernel::{fmt, prelude::*, str::CString};
use provider::{Mad, PortEvent};

const NOTICE: u16 = 0x02;
const NODE_DESCRIPTION: u16 = 0x10;
const NODE_INFO: u16 = 0x11;
const SWITCH_INFO: u16 = 0x12;
const GUID_INFO: u16 = 0x14;
const PORT_INFO: u16 = 0x15;
const PKEY_TABLE: u16 = 0x16;
const UNICAST_TABLE: u16 = 0x19;
const MULTICAST_TABLE: u16 = 0x1b;
const SM_INFO: u16 = 0x20;

/// The size of a GUID table and of a P_Key table: one block each.
pub(crate) const GUIDS: u16 = 8;
pub(crate) const PKEYS: u16 = 32;

/// Locally administered, with "SIM" in the middle.
const FIRST_GUID: u64 = 0x0200_5349_4d00_0000;

#[derive(Clone, Copy)]
enum NodeType {
    Adapter = 1,
    Switch = 2,
}

/// Who a node is, and which partitions it is in.
#[derive(Clone)]
pub(crate) struct Identity {
    kind: NodeType,
    pub(crate) ports: u8,
    pub(crate) guid: u64,
    pub(crate) text: [u8; 64],
    /// The port's GUID, and then its aliases.
    guids: [u8; 64],
    pkeys: [u8; 64],
}

impl Identity {
    fn new(kind: NodeType, ports: u8, guids: (u64, u64), text: fmt::Arguments<'_>) -> Result<Self> {
        let mut identity = Self {
            kind,
            ports,
            guid: guids.0,
            text: [0; 64],
            guids: [0; 64],
            pkeys: [0; 64],
        };
        mad::fill(&mut identity.text, CString::try_from_fmt(text)?.to_bytes());
        identity.forget(guids.1);
        Ok(identity)
    }

    pub(crate) fn adapter(index: u8) -> Result<Self> {
        let guid = FIRST_GUID + ((u64::from(index) + 1) << 8);
        Self::new(
            NodeType::Adapter,
            1,
            (guid, guid + 1),
            fmt!("hwsim{}", index),
        )
    }

    pub(crate) fn switch(ports: u8) -> Result<Self> {
        Self::new(
            NodeType::Switch,
            ports,
            (FIRST_GUID, FIRST_GUID),
            fmt!("hwsim switch"),
        )
    }

    /// Drops what a subnet manager has given it, which leaves one GUID and the default P_Key.
    pub(crate) fn forget(&mut self, port_guid: u64) {
        mad::fill(&mut self.guids, &port_guid.to_be_bytes());
        mad::fill(&mut self.pkeys, &u16::MAX.to_be_bytes());
    }

    /// Zero if the entry is free.
    pub(crate) fn port_guid(&self, index: u16) -> u64 {
        Field::entry(index.into(), 64).get(&self.guids)
    }

    /// Zero if the entry is free.
    pub(crate) fn pkey(&self, index: u16) -> u16 {
        Field::entry(index.into(), 16).get(&self.pkeys) as u16
    }

    /// Answers for the attributes that every node has, and says what changed.
    fn answer(
        &mut self,
        request: Request<'_>,
        arrival_port: u8,
    ) -> Result<Option<PortEvent>, Refusal> {
        let Request { new, reply, .. } = request;
        let (table, fixed, event) = match (request.attribute, new) {
            (NODE_DESCRIPTION, None) => {
                mad::fill(reply, &self.text);
                return Ok(None);
            }
            (NODE_INFO, None) => {
                // The base version and the class version come first.
                mad::fill(reply, &[1, 1, self.kind as u8, self.ports]);
                Field(32, 64).set(reply, self.guid);
                Field(96, 64).set(reply, self.guid);
                Field(160, 64).set(reply, self.port_guid(0));
                Field(224, 16).set(reply, PKEYS);
                Field(288, 8).set(reply, arrival_port);
                return Ok(None);
            }
            (GUID_INFO | PKEY_TABLE, _) if request.modifier != 0 => return Err(Refusal::BadValue),
            (GUID_INFO, _) => (&mut self.guids, size_of::<u64>(), PortEvent::GidChange),
            (PKEY_TABLE, _) => (&mut self.pkeys, 0, PortEvent::PkeyChange),
            _ => return Err(Refusal::Unsupported),
        };
        let old = *table;
        for (to, from) in table.iter_mut().zip(new.unwrap_or_default()).skip(fixed) {
            *to = *from;
        }
        mad::fill(reply, table);
        Ok((*table != old).then_some(event))
    }
}

fn show_port(port: &Port, arrival_port: u8, reply: &mut [u8]) {
    mad::fill(reply, &port.info);
    info::LOCAL_PORT.set(reply, arrival_port);
}

impl Node {
    /// Carries out a Set of the adapter's PortInfo, and tells consumers what it changed. Returns
    /// whether the link must be trained afresh.
    fn configure_port(&mut self, new: &[u8]) -> Result<bool, Refusal> {
        let (old, was_active) = (self.port.info, self.port.is_active());
        let retrain = self.port.configure(new)?;
        let changed = |field: Field| field.get(&old) != self.port.get(field);
        for (happened, event) in [
            (self.port.is_active() && !was_active, PortEvent::Active),
            (!self.port.is_active() && was_active, PortEvent::Error),
            (
                changed(info::LID) || changed(info::LMC),
                PortEvent::LidChange,
            ),
            (
                changed(info::SM_LID) || changed(info::SM_SL),
                PortEvent::SmChange,
            ),
            (changed(info::PREFIX), PortEvent::GidChange),
            (
                info::CLIENT_REREGISTER.get(new) == 1,
                PortEvent::ClientReregister,
            ),
        ] {
            if happened {
                self.raise(event);
            }
        }
        Ok(retrain)
    }
}

impl Subnet {
    /// Lets the agents of adapter `index` answer `mad`, and returns whether one did.
    pub(crate) fn answer_as_adapter(&mut self, index: u8, mad: &mut Mad) -> bool {
        let Ok(node) = self.node(index) else {
            return false;
        };
        let mut retrain = false;
        let answered = match mad::CLASS.get(mad) {
            class::PERFORMANCE => mad::respond(mad, |request| {
                pma::answer(request, |number| {
                    (number <= 1).then_some(&mut node.port.traffic)
                })
            }),
            // That is for a subnet manager on the host.
            _ if mad::ATTRIBUTE.get(mad) == SM_INFO.into() => false,
            class::SUBNET | class::SUBNET_DIRECTED => mad::respond(mad, |request| {
                if request.attribute != PORT_INFO {
                    let event = node.identity.answer(request, 1)?;
                    event.inspect(|&event| node.raise(event));
                    return Ok(());
                }
                if port_number(&request) > 1 {
                    return Err(Refusal::BadValue);
                }
                let result = request
                    .new
                    .map_or(Ok(false), |new| node.configure_port(new));
                show_port(&node.port, 1, request.reply);
                result.map(|needed| retrain = needed)
            }),
            _ => false,
        };
        if retrain {
            self.train_link(index);
        }
        answered
    }

    /// Lets the agents of the switch answer `mad`, and returns whether one did.
    pub(crate) fn answer_as_switch(&mut self, arrival_port: u8, mad: &mut Mad) -> bool {
        match mad::CLASS.get(mad) {
            class::PERFORMANCE => mad::respond(mad, |request| {
                pma::answer(request, |number| {
                    Some(&mut self.switch_port(number)?.traffic)
                })
            }),
            class::SUBNET | class::SUBNET_DIRECTED => mad::respond(mad, |request| {
                match request.attribute {
                    SWITCH_INFO => self.switch.answer_info(request),
                    UNICAST_TABLE => self.switch.answer_unicast_table(request)?,
                    MULTICAST_TABLE => self.switch.answer_multicast_table(request)?,
                    PORT_INFO => self.answer_switch_port(request, arrival_port)?,
                    _ => drop(self.switch.identity.answer(request, arrival_port)?),
                }
                Ok(())
            }),
            _ => false,
        }
    }

    fn answer_switch_port(
        &mut self,
        request: Request<'_>,
        arrival_port: u8,
    ) -> Result<(), Refusal> {
        let number = port_number(&request);
        let port = self.switch_port(number).ok_or(Refusal::BadValue)?;
        let result = match request.new {
            None => Ok(false),
            // Port 0 has no link to configure.
            Some(new) if number == 0 => port.store(new).map(|()| false),
            Some(new) => port.configure(new),
        };
        show_port(port, arrival_port, request.reply);
        if result? {
            self.train_link(number.wrapping_sub(1));
        }
        Ok(())
    }
}

/// The port that a request for PortInfo is about.
fn port_number(request: &Request<'_>) -> u8 {
    request.modifier as u8
}

/// Makes trap 128, with which the switch at `lid` says that a link has come or gone.
pub(crate) fn link_change_trap(lid: u16) -> Mad {
    const GENERIC_AND_URGENT: u8 = 0x81;

    let mut trap = [0; size_of::<Mad>()];
    mad::BASE_VERSION.set(&mut trap, 1u8);
    mad::CLASS.set(&mut trap, class::SUBNET);
    mad::CLASS_VERSION.set(&mut trap, 1u8);
    mad::METHOD.set(&mut trap, mad::method::TRAP);
    mad::TRANSACTION.set(&mut trap, support::random_u64());
    mad::ATTRIBUTE.set(&mut trap, NOTICE);
    let notice = trap.get_mut(mad::DATA..).unwrap_or_default();
    mad::fill(
        notice,
        &[GENERIC_AND_URGENT, 0, 0, NodeType::Switch as u8, 0, 128],
    );
    // The issuer, and the switch concerned.
    Field(48, 16).set(notice, lid);
    Field(80, 16).set(notice, lid);
    trap
}

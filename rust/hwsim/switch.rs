// SPDX-License-Identifier: GPL-2.0

//! The switch's forwarding tables, which only a subnet manager fills.
//!
//! Adapter `n` is cabled to port `n + 1`. Port 0 is the switch itself.

use crate::{
    mad::{self, Field, Refusal, Request},
    port::{capability, Port, FIRST_MULTICAST_LID},
    sma::Identity,
};
use kernel::prelude::*;

const MULTICAST_LIDS: usize = 4096;
const NO_PORT: u8 = 0xff;

/// Fields of SwitchInfo.
mod info {
    use super::Field;

    pub(super) const UNICAST_LIDS: Field = Field(0, 16);
    pub(super) const MULTICAST_LIDS: Field = Field(32, 16);
    pub(super) const LAST_UNICAST_LID: Field = Field(48, 16);
    pub(super) const LIFETIME: Field = Field(88, 5);
    pub(super) const PORT_STATE_CHANGE: Field = Field(93, 1);
}

pub(crate) struct Switch {
    pub(crate) identity: Identity,
    /// Port 0. The others are kept with their cables, in the nodes.
    pub(crate) port: Port,
    info: [u8; 20],
    /// The way out for each unicast LID.
    unicast: KVVec<u8>,
    /// A mask of the ways out for each multicast LID.
    multicast: KVVec<u128>,
}

impl Switch {
    pub(crate) fn new(ports: u8, mtu: u8) -> Result<Self> {
        let mut info = [0; 20];
        info::UNICAST_LIDS.set(&mut info, FIRST_MULTICAST_LID);
        info::MULTICAST_LIDS.set(&mut info, MULTICAST_LIDS as u64);
        Ok(Self {
            identity: Identity::switch(ports)?,
            port: Port::new(mtu, capability::TRAPS | capability::SYSTEM_IMAGE_GUID).activated(),
            info,
            unicast: KVVec::from_elem(NO_PORT, FIRST_MULTICAST_LID.into(), GFP_KERNEL)?,
            multicast: KVVec::from_elem(0, MULTICAST_LIDS, GFP_KERNEL)?,
        })
    }

    pub(crate) fn unicast_port(&self, lid: u16) -> Option<u8> {
        let valid = u64::from(lid) <= info::LAST_UNICAST_LID.get(&self.info);
        self.unicast
            .get(usize::from(lid))
            .copied()
            .filter(|&port| valid && port != NO_PORT)
    }

    pub(crate) fn multicast_ports(&self, lid: u16) -> u128 {
        let index = usize::from(lid.wrapping_sub(FIRST_MULTICAST_LID));
        self.multicast.get(index).copied().unwrap_or(0)
    }

    /// Leaves word for the subnet manager's next sweep that a link has come or gone.
    pub(crate) fn note_link_change(&mut self) {
        info::PORT_STATE_CHANGE.set(&mut self.info, true);
    }

    pub(crate) fn answer_info(&mut self, request: Request<'_>) {
        if let Some(new) = request.new {
            for field in [info::LAST_UNICAST_LID, info::LIFETIME] {
                field.set(&mut self.info, field.get(new));
            }
            // Writing a one clears it.
            if info::PORT_STATE_CHANGE.get(new) == 1 {
                info::PORT_STATE_CHANGE.set(&mut self.info, false);
            }
        }
        mad::fill(request.reply, &self.info);
    }

    pub(crate) fn answer_unicast_table(&mut self, request: Request<'_>) -> Result<(), Refusal> {
        let block = self.unicast.chunks_mut(64).nth(request.modifier as usize);
        let block = block.ok_or(Refusal::BadValue)?;
        if let Some(new) = request.new {
            mad::fill(block, new);
        }
        mad::fill(request.reply, block);
        Ok(())
    }

    /// A request covers 32 LIDs and 16 ports.
    pub(crate) fn answer_multicast_table(&mut self, request: Request<'_>) -> Result<(), Refusal> {
        let (first_port, block) = ((request.modifier >> 28) * 16, request.modifier & 0x1ff);
        let block = self.multicast.chunks_mut(32).nth(block as usize);
        let block = block.filter(|_| first_port <= self.identity.ports.into());
        for (index, ports) in block.ok_or(Refusal::BadValue)?.iter_mut().enumerate() {
            let field = Field::entry(index, 16);
            if let Some(new) = request.new {
                *ports &= !(u128::from(u16::MAX) << first_port);
                *ports |= u128::from(field.get(new)) << first_port;
            }
            field.set(request.reply, (*ports >> first_port) as u16);
        }
        Ok(())
    }
}

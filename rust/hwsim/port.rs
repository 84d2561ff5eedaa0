// SPDX-License-Identifier: GPL-2.0

//! A port, of an adapter or of the switch. Its state is its PortInfo attribute.

use crate::{
    counters::Event,
    mad::{Field, Refusal},
    pma::Traffic,
    settings::mtu_bytes,
};

pub(crate) mod info {
    use super::Field;

    pub(crate) const M_KEY: Field = Field(0, 64);
    pub(crate) const PREFIX: Field = Field(64, 64);
    pub(crate) const LID: Field = Field(128, 16);
    pub(crate) const SM_LID: Field = Field(144, 16);
    pub(crate) const CAPABILITIES: Field = Field(160, 32);
    pub(crate) const M_KEY_LEASE: Field = Field(208, 16);
    pub(crate) const LOCAL_PORT: Field = Field(224, 8);
    pub(crate) const WIDTH_ENABLED: Field = Field(232, 8);
    pub(crate) const WIDTH_SUPPORTED: Field = Field(240, 8);
    pub(crate) const WIDTH: Field = Field(248, 8);
    pub(crate) const SPEED_SUPPORTED: Field = Field(256, 4);
    pub(crate) const STATE: Field = Field(260, 4);
    pub(crate) const PHYSICAL_STATE: Field = Field(264, 4);
    pub(crate) const LINK_DOWN_STATE: Field = Field(268, 4);
    pub(crate) const M_KEY_PROTECTION: Field = Field(272, 2);
    pub(crate) const LMC: Field = Field(277, 3);
    pub(crate) const SPEED: Field = Field(280, 4);
    pub(crate) const SPEED_ENABLED: Field = Field(284, 4);
    pub(crate) const MTU: Field = Field(288, 4);
    pub(crate) const SM_SL: Field = Field(292, 4);
    pub(crate) const LANES_SUPPORTED: Field = Field(296, 4);
    pub(crate) const MTU_SUPPORTED: Field = Field(332, 4);
    pub(crate) const STALL_LIMITS: Field = Field(336, 8);
    pub(crate) const LANES: Field = Field(344, 4);
    pub(crate) const PKEY_VIOLATIONS: Field = Field(368, 16);
    pub(crate) const QKEY_VIOLATIONS: Field = Field(384, 16);
    pub(crate) const GUIDS: Field = Field(400, 8);
    pub(crate) const CLIENT_REREGISTER: Field = Field(408, 1);
    pub(crate) const SUBNET_TIMEOUT: Field = Field(411, 5);
    pub(crate) const ERROR_THRESHOLDS: Field = Field(424, 8);

    /// The fields that a Set stores as they come.
    pub(super) const WRITABLE: [Field; 13] = [
        M_KEY,
        PREFIX,
        LID,
        SM_LID,
        M_KEY_LEASE,
        M_KEY_PROTECTION,
        LMC,
        SM_SL,
        STALL_LIMITS,
        PKEY_VIOLATIONS,
        QKEY_VIOLATIONS,
        SUBNET_TIMEOUT,
        ERROR_THRESHOLDS,
    ];
}

mod state {
    pub(super) const DOWN: u64 = 1;
    pub(super) const INIT: u64 = 2;
    pub(super) const ARMED: u64 = 3;
    pub(super) const ACTIVE: u64 = 4;
}

mod physical {
    pub(super) const POLLING: u64 = 2;
    pub(super) const DISABLED: u64 = 3;
    pub(super) const LINK_UP: u64 = 5;
}

pub(crate) mod capability {
    pub(crate) const TRAPS: u32 = 1 << 3;
    pub(crate) const SYSTEM_IMAGE_GUID: u32 = 1 << 11;
    pub(crate) const CLIENT_REREGISTRATION: u32 = 1 << 25;
}

/// The link-local prefix, which holds until a subnet manager gives another.
pub(crate) const DEFAULT_PREFIX: u64 = 0xfe80 << 48;
pub(crate) const FIRST_MULTICAST_LID: u16 = 0xc000;
pub(crate) const PERMISSIVE_LID: u16 = 0xffff;

/// What a port needs to know of a message to let it through and count it.
#[derive(Clone, Copy)]
pub(crate) struct Frame {
    /// Whether it is for QP0, and so may cross a link that is not active yet.
    pub(crate) subnet_management: bool,
    pub(crate) multicast: bool,
    pub(crate) packets: usize,
    pub(crate) bytes: usize,
}

pub(crate) struct Port {
    pub(crate) info: [u8; 64],
    pub(crate) traffic: Traffic,
}

impl Port {
    /// Makes a 4X QDR port with one virtual lane, whose link is down.
    pub(crate) fn new(mtu: u8, capabilities: u32) -> Self {
        let mut info = [0; 64];
        for (field, value) in [
            (info::PREFIX, DEFAULT_PREFIX),
            (info::CAPABILITIES, capabilities.into()),
            (info::WIDTH_SUPPORTED, 0b11),
            (info::WIDTH_ENABLED, 0b11),
            (info::WIDTH, 0b10),
            (info::SPEED_SUPPORTED, 0b111),
            (info::SPEED_ENABLED, 0b111),
            (info::SPEED, 0b100),
            (info::STATE, state::DOWN),
            (info::PHYSICAL_STATE, physical::POLLING),
            (info::LINK_DOWN_STATE, physical::POLLING),
            (info::MTU_SUPPORTED, mtu.into()),
            (info::MTU, mtu.into()),
            (info::LANES_SUPPORTED, 1),
            (info::LANES, 1),
        ] {
            field.set(&mut info, value);
        }
        let traffic = Traffic::default();
        Self { info, traffic }
    }

    #[inline(always)]
    pub(crate) fn get(&self, field: Field) -> u64 {
        field.get(&self.info)
    }

    pub(crate) fn lid(&self) -> u16 {
        self.get(info::LID) as u16
    }

    /// The low bits in which the port's LIDs differ.
    pub(crate) fn path_mask(&self) -> u16 {
        (1 << self.get(info::LMC)) - 1
    }

    /// The one of its LIDs that `bits` select.
    pub(crate) fn source_lid(&self, bits: u8) -> u16 {
        self.lid() | (u16::from(bits) & self.path_mask())
    }

    pub(crate) fn owns(&self, lid: u16) -> bool {
        lid != 0 && (lid ^ self.lid()) & !self.path_mask() == 0
    }

    /// In bytes.
    pub(crate) fn mtu(&self) -> usize {
        mtu_bytes(self.get(info::MTU) as u8)
    }

    pub(crate) fn is_up(&self) -> bool {
        self.get(info::STATE) != state::DOWN
    }

    pub(crate) fn is_active(&self) -> bool {
        self.get(info::STATE) == state::ACTIVE
    }

    pub(crate) fn is_disabled(&self) -> bool {
        self.get(info::PHYSICAL_STATE) == physical::DISABLED
    }

    /// Brings the link up, for a subnet manager to activate, or takes it down.
    pub(crate) fn set_link(&mut self, up: bool) {
        if self.get(info::PHYSICAL_STATE) == physical::LINK_UP {
            self.traffic.count_link_down();
        }
        let (logical, physical) = match up {
            true => (state::INIT, physical::LINK_UP),
            false if self.is_disabled() => (state::DOWN, physical::DISABLED),
            false => (state::DOWN, physical::POLLING),
        };
        info::STATE.set(&mut self.info, logical);
        info::PHYSICAL_STATE.set(&mut self.info, physical);
    }

    /// Makes it active for good, as the switch's own port is.
    pub(crate) fn activated(mut self) -> Self {
        self.set_link(true);
        info::STATE.set(&mut self.info, state::ACTIVE);
        self
    }

    /// Counts a violation of a P_Key or of a Q_Key.
    pub(crate) fn count_violation(&mut self, counter: Field) {
        let count = (self.get(counter) + 1).min(counter.max());
        counter.set(&mut self.info, count);
    }

    /// Sends `frame` over the cable to `peer`, if both ports' states allow it.
    pub(crate) fn transmit(&mut self, peer: &mut Self, frame: Frame) -> Result<(), Event> {
        let passes = match frame.subnet_management {
            true => self.is_up(),
            false => self.is_active() && peer.get(info::STATE) >= state::ARMED,
        };
        if !passes {
            self.traffic.count_discard();
            return Err(Event::PortDown);
        }
        self.traffic.count_transfer(&mut peer.traffic, frame);
        Ok(())
    }

    /// Stores the fields of a PortInfo that need no checking against the link.
    pub(crate) fn store(&mut self, new: &[u8]) -> Result<(), Refusal> {
        let mtu = info::MTU.get(new);
        let unicast = |field: Field| field.get(new) < FIRST_MULTICAST_LID.into();
        if mtu > self.get(info::MTU_SUPPORTED) || !unicast(info::LID) || !unicast(info::SM_LID) {
            return Err(Refusal::BadValue);
        }
        if mtu != 0 {
            info::MTU.set(&mut self.info, mtu);
        }
        for field in info::WRITABLE {
            field.set(&mut self.info, field.get(new));
        }
        Ok(())
    }

    /// Carries out a Set of PortInfo. Returns whether the link must now be trained afresh.
    pub(crate) fn configure(&mut self, new: &[u8]) -> Result<bool, Refusal> {
        let (current, wanted) = (self.get(info::STATE), info::STATE.get(new));
        let physical = info::PHYSICAL_STATE.get(new);
        // Zero asks for no change.
        let next = match (current, wanted) {
            (_, 0 | state::DOWN) => current,
            (state::INIT | state::ARMED, state::ARMED) => wanted,
            (state::ARMED | state::ACTIVE, state::ACTIVE) => wanted,
            _ => return Err(Refusal::BadValue),
        };
        if ![0, physical::POLLING, physical::DISABLED].contains(&physical) {
            return Err(Refusal::BadValue);
        }
        self.store(new)?;
        info::STATE.set(&mut self.info, next);
        if physical != 0 {
            self.set_link(false);
            info::PHYSICAL_STATE.set(&mut self.info, physical);
        }
        Ok(wanted == state::DOWN || physical != 0)
    }
}

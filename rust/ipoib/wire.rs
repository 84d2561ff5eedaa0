// SPDX-License-Identifier: GPL-2.0

//! Addresses and headers, as RFC 4391 and Linux lay them out.

use kernel::prelude::*;
use rdma::{ud::MULTICAST_QPN, Gid};
use zerocopy_derive::Immutable;

/// The partition that every port is a full member of, unless told otherwise.
pub(crate) const DEFAULT_PKEY: u16 = 0xffff;

/// The 20-byte link-layer address.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct HardwareAddress {
    /// The connected modes on offer.
    flags: u8,
    qpn: [u8; 3],
    pub(crate) gid: Gid,
}

impl HardwareAddress {
    pub(crate) fn new(qpn: u32, gid: Gid) -> Self {
        let [_, qpn @ ..] = qpn.to_be_bytes();
        Self { flags: 0, qpn, gid }
    }

    pub(crate) fn broadcast(pkey: u16) -> Self {
        let [high, low] = pkey.to_be_bytes();
        let gid = [
            0xff, 0x12, 0x40, 0x1b, high, low, 0, 0, 0, 0, 0, 0, 0xff, 0xff, 0xff, 0xff,
        ];
        Self::new(MULTICAST_QPN, Gid(gid))
    }

    /// The queue pair to send to.
    pub(crate) fn qpn(&self) -> u32 {
        if is_group(&self.gid) {
            return MULTICAST_QPN;
        }
        let [high, middle, low] = self.qpn;
        u32::from_be_bytes([0, high, middle, low])
    }
}

/// Whether the GID of a hardware address names a group.
pub(crate) fn is_group(gid: &Gid) -> bool {
    gid.0[0] == 0xff
}

/// What precedes every packet on the wire.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct Encapsulation {
    ethertype: [u8; 2],
    reserved: [u8; 2],
}

impl Encapsulation {
    pub(crate) const LEN: usize = size_of::<Self>();

    const IPV4: u16 = 0x0800;
    const ARP: u16 = 0x0806;
    const RARP: u16 = 0x8035;
    const IPV6: u16 = 0x86dd;
    const TIPC: u16 = 0x88ca;

    pub(crate) fn new(ethertype: u16) -> Self {
        Self {
            ethertype: ethertype.to_be_bytes(),
            reserved: [0; 2],
        }
    }

    pub(crate) fn ethertype(self) -> u16 {
        u16::from_be_bytes(self.ethertype)
    }

    pub(crate) fn is_arp(self) -> bool {
        self.ethertype() == Self::ARP
    }

    /// Whether the link carries this protocol.
    pub(crate) fn is_known(self) -> bool {
        matches!(
            self.ethertype(),
            Self::IPV4 | Self::IPV6 | Self::ARP | Self::RARP | Self::TIPC
        )
    }
}

/// The header as the stack and packet sockets see it.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct LinkHeader {
    /// Never on the wire: it takes a packet's destination to the driver, and is zero on receive.
    pub(crate) destination: HardwareAddress,
    pub(crate) encapsulation: Encapsulation,
}

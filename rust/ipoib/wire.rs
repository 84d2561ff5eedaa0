// SPDX-License-Identifier: GPL-2.0

//! Addresses and headers, as RFC 4391 and Linux lay them out.

use kernel::prelude::*;
use rdma::{ud::MULTICAST_QPN, Gid};
use zerocopy_derive::Immutable;

/// The partition that every port is a full member of, unless told otherwise.
pub(crate) const DEFAULT_PKEY: u16 = 0xffff;

/// The 20-byte link-layer address.
#[derive(Clone, Copy, Default, PartialEq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct HardwareAddress {
    /// The connected modes on offer.
    flags: u8,
    qpn: [u8; 3],
    pub(crate) gid: Gid,
}

impl HardwareAddress {
    const TAKES_RELIABLE_CONNECTIONS: u8 = 0x80;

    pub(crate) fn new(qpn: u32, gid: Gid) -> Self {
        let [_, qpn @ ..] = qpn.to_be_bytes();
        Self { flags: 0, qpn, gid }
    }

    /// The same, with connections on offer or not.
    #[inline]
    pub(crate) fn with_connections(self, on_offer: bool) -> Self {
        let flags = u8::from(on_offer) * Self::TAKES_RELIABLE_CONNECTIONS;
        Self { flags, ..self }
    }

    #[inline]
    pub(crate) fn takes_connections(&self) -> bool {
        self.flags & Self::TAKES_RELIABLE_CONNECTIONS != 0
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

/// The same group in another partition. A bond, or a neighbour entry that outlived a change of
/// P_Key, can give us the wrong one.
#[inline]
pub(crate) fn in_partition(mut group: Gid, pkey: u16) -> Gid {
    [group.0[4], group.0[5]] = pkey.to_be_bytes();
    group
}

/// A P_Key as addresses carry it, with the full member's bit. Zero is no partition.
pub(crate) fn full_pkey(pkey: u16) -> Option<u16> {
    (pkey & 0x7fff != 0).then_some(pkey | 0x8000)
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

    pub(crate) const IPV4: u16 = 0x0800;
    const ARP: u16 = 0x0806;
    const RARP: u16 = 0x8035;
    pub(crate) const IPV6: u16 = 0x86dd;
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

    /// Whether `packet`, which follows this header, is ARP or a neighbour solicitation or
    /// advertisement.
    #[inline]
    pub(crate) fn is_discovery(self, packet: &[u8]) -> bool {
        const NEXT_HEADER: usize = 6;
        const ICMPV6: u8 = 58;
        const ICMP_TYPE: usize = 40;
        match self.ethertype() {
            Self::IPV6 => {
                packet.get(NEXT_HEADER) == Some(&ICMPV6)
                    && matches!(packet.get(ICMP_TYPE), Some(135 | 136))
            }
            ethertype => ethertype == Self::ARP,
        }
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

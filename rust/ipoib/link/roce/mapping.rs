// SPDX-License-Identifier: GPL-2.0

//! How IPoIB maps onto RoCE v2. No standard covers this: both ends must run this driver.

use core::net::Ipv4Addr;
use rdma::{Gid, RocePath};

use crate::wire::{self, HardwareAddress};

/// IPoIB's customary key, with the bit that keeps unprivileged programs from using it.
pub(crate) const QKEY: u32 = 0x8000_0b1b;

/// The underlay group that carries broadcasts.
pub(crate) const BROADCAST_GROUP: Ipv4Addr = Ipv4Addr::new(239, 192, 27, 1);
/// The underlay group that carries every multicast. The receiver's stack filters them.
pub(crate) const MULTICAST_GROUP: Ipv4Addr = Ipv4Addr::new(239, 192, 27, 2);

/// What surrounds a datagram on the underlay: IPv4, UDP, two transport headers and the CRC.
const OVERHEAD: u32 = 20 + 8 + 12 + 8 + 4;

/// Where the GID of a hardware address is, on the underlay.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Destination {
    Host(Ipv4Addr),
    Group(Ipv4Addr),
}

impl Destination {
    pub(crate) fn of(gid: Gid) -> Option<Self> {
        if gid == HardwareAddress::broadcast(wire::DEFAULT_PKEY).gid {
            return Some(Self::Group(BROADCAST_GROUP));
        }
        if wire::is_group(&gid) {
            return Some(Self::Group(MULTICAST_GROUP));
        }
        let host = gid.to_ipv4()?;
        let is_special = host.is_unspecified()
            || host.is_loopback()
            || host.is_multicast()
            || host.is_broadcast();
        (!is_special).then_some(Self::Host(host))
    }
}

/// The path to an underlay group (RFC 1112), which does not cross routers.
pub(crate) fn group_path(group: Ipv4Addr) -> RocePath {
    let [_, second, third, fourth] = group.octets();
    RocePath {
        destination: Gid::from_ipv4(group),
        mac: [0x01, 0x00, 0x5e, second & 0x7f, third, fourth],
        hop_limit: 1,
    }
}

/// The longest datagram. A VLAN can have a smaller MTU than the port knows of.
pub(crate) fn datagram_mtu(port_mtu: u32, underlay_mtu: u32) -> u32 {
    let fitting = underlay_mtu.saturating_sub(OVERHEAD).max(256);
    port_mtu.min(1 << fitting.ilog2())
}

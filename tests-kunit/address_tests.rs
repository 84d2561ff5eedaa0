// SPDX-License-Identifier: GPL-2.0

//! Hardware addresses, and their mapping onto RoCE.

use core::net::{Ipv4Addr, Ipv6Addr};
use kernel::prelude::*;
use rdma::Gid;

use crate::{
    mapping::{self, Destination},
    wire::HardwareAddress,
};

const HOST: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 7);
/// Where the stack sends to the IPv6 all-nodes group.
const ALL_NODES: Gid = Gid(Ipv6Addr::new(0xff12, 0x601b, 0xffff, 0, 0, 0, 0, 1).octets());

#[kunit_tests(ipoib_rs_addresses)]
mod tests {
    use super::*;

    #[test]
    fn an_address_is_flags_qpn_and_gid() {
        let address = HardwareAddress::new(0x12_3456, Gid::from_ipv4(HOST));
        assert_eq!(
            address.as_bytes(),
            b"\0\x12\x34\x56\0\0\0\0\0\0\0\0\0\0\xff\xff\xc0\0\x02\x07"
        );
        assert_eq!(address.qpn(), 0x12_3456);
    }

    #[test]
    fn the_broadcast_address_carries_the_partition() {
        let address = HardwareAddress::broadcast(0x8001);
        assert_eq!(
            address.as_bytes(),
            b"\0\xff\xff\xff\xff\x12\x40\x1b\x80\x01\0\0\0\0\0\0\xff\xff\xff\xff"
        );
    }

    #[test]
    fn a_group_is_sent_to_all_its_queue_pairs() {
        assert_eq!(HardwareAddress::new(17, ALL_NODES).qpn(), 0xff_ffff);
    }

    #[test]
    fn gids_map_to_underlay_hosts_and_groups() {
        let group = |last| Some(Destination::Group(Ipv4Addr::new(239, 192, 27, last)));
        assert_eq!(
            Destination::of(Gid::from_ipv4(HOST)),
            Some(Destination::Host(HOST))
        );
        assert_eq!(
            Destination::of(HardwareAddress::broadcast(0xffff).gid),
            group(1)
        );
        assert_eq!(Destination::of(ALL_NODES), group(2));
    }

    #[test]
    fn what_is_no_underlay_host_has_no_destination() {
        for special in [
            Ipv4Addr::UNSPECIFIED,
            Ipv4Addr::LOCALHOST,
            Ipv4Addr::BROADCAST,
            mapping::BROADCAST_GROUP,
        ] {
            assert_eq!(Destination::of(Gid::from_ipv4(special)), None);
        }
        let link_local = Ipv6Addr::new(0xfe80, 0, 0, 0, 0, 0, 0, 1);
        assert_eq!(Destination::of(Gid(link_local.octets())), None);
    }

    #[test]
    fn a_group_has_the_mac_of_its_low_23_bits() {
        let path = mapping::group_path(mapping::MULTICAST_GROUP);
        assert_eq!(path.mac, [0x01, 0x00, 0x5e, 0x40, 0x1b, 0x02]);
        assert_eq!(path.hop_limit, 1);
        assert!(path.destination.is_multicast());
    }

    #[test]
    fn the_mtu_fits_both_the_port_and_the_underlay() {
        let cases = [
            (4096, 9000, 4096),
            (4096, 4147, 2048),
            (4096, 1500, 1024),
            (1024, 9000, 1024),
            (1024, 0, 256),
        ];
        for (port, underlay, datagram) in cases {
            assert_eq!(mapping::datagram_mtu(port, underlay), datagram);
        }
    }
}

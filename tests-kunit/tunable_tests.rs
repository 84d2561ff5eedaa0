// SPDX-License-Identifier: GPL-2.0

//! Module parameters.

use kernel::prelude::*;

use crate::{port_list::PortList, tunables::Tunables};

#[kunit_tests(ipoib_rs_tunables)]
mod tests {
    use super::*;

    #[test]
    fn the_rate_is_clamped_and_then_rounded_up() {
        let cases = [
            (i32::MIN, 1),
            (-4, 1),
            (0, 1),
            (1, 1),
            (3, 4),
            (16, 16),
            (17, 32),
            (129, 128),
            (2_000_000_000, 128),
        ];
        for (given, effective) in cases {
            assert_eq!(Tunables::new(128, 256, given).rate.get(), effective);
        }
    }

    #[test]
    fn the_rate_is_bounded_by_the_effective_queue_size() {
        assert_eq!(Tunables::new(300, 256, 400).rate.get(), 512);
        assert_eq!(Tunables::new(1, 256, 100).rate.get(), 128);
    }

    #[test]
    fn queue_sizes_have_the_ranges_of_ib_ipoib() {
        let cases = [
            (-1, 128, 2),
            (0, 128, 2),
            (3, 128, 4),
            (129, 256, 256),
            (8193, 8192, 8192),
            (i32::MAX, 8192, 8192),
        ];
        for (given, send, receive) in cases {
            let tunables = Tunables::new(given, given, 16);
            assert_eq!(
                (tunables.send_queue_size, tunables.recv_queue_size),
                (send, receive)
            );
        }
    }

    #[test]
    fn rings_stay_within_the_queues() {
        for (given, send, receive) in [(0, 16, 2), (33, 64, 64), (u32::MAX, 128, 256)] {
            let rings = Tunables::new(128, 256, 16).with_rings(given, given);
            assert_eq!(
                (rings.send_queue_size, rings.recv_queue_size),
                (send, receive)
            );
        }
    }

    #[test]
    fn limits_on_connections_are_clamped() {
        for (given, most, unshared) in [(-1, 0, 0), (100, 100, 100), (i32::MAX, 65536, 4096)] {
            let limits = Tunables::new(128, 256, 16).with_connections(given, given);
            assert_eq!(
                (limits.max_connections, limits.max_unshared_connections),
                (most, unshared)
            );
        }
    }

    #[test]
    fn a_list_of_ports_is_read_as_people_type_it() -> Result {
        let list = PortList::parse(" MLX4_0 : 2 ,rxe0,, mlx5_1/1\n").map_err(|_| EINVAL)?;
        assert!(list.contains(b"mlx4_0", 2, true) && list.contains(b"rxe0", 7, false));
        assert!(list.contains(b"mlx5_1", 1, true));
        assert!(!list.contains(b"mlx4_0", 1, true) && !list.contains(b"rxe", 1, false));
        assert!(PortList::parse(" ").is_ok_and(|all| all.contains(b"rxe0", 1, false)));
        Ok(())
    }

    #[test]
    fn infiniband_stands_for_every_such_port() -> Result {
        let list = PortList::parse("InfiniBand, rxe0").map_err(|_| EINVAL)?;
        assert!(list.contains(b"mlx4_0", 1, true) && list.contains(b"rxe0", 1, false));
        assert!(!list.contains(b"mlx4_0", 2, false));
        Ok(())
    }

    #[test]
    fn a_malformed_port_is_named() {
        for item in ["rxe0:0", "rxe0:", ":1", "rxe0:1:2", "rxe0 rxe1", "rxe0:-1"] {
            assert_eq!(PortList::parse(item).err(), Some(item));
        }
    }
}

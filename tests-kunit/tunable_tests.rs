// SPDX-License-Identifier: GPL-2.0

//! Module parameters.

use kernel::prelude::*;

use crate::tunables::Tunables;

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
}

// SPDX-License-Identifier: GPL-2.0

//! Which traffic gets its interrupts delayed.

use kernel::{prelude::*, time::Delta};

use crate::window::Window;

/// The verdict on polls that each find `packets`, send `answers`, and come `micros` apart.
fn is_stream(is_delayed: bool, packets: u32, answers: u64, micros: i64) -> bool {
    let (mut window, mut polls) = (Window::default(), 1_u16);
    while !window.add_poll(packets, is_delayed) {
        polls += 1;
    }
    let elapsed = Delta::from_micros(micros * i64::from(polls));
    window.is_stream(answers * u64::from(polls), elapsed, is_delayed)
}

#[kunit_tests(ipoib_rs_moderation)]
mod tests {
    use super::*;

    #[test]
    fn delays_begin_only_for_a_fast_one_way_trickle() {
        assert!(is_stream(false, 1, 0, 10));
        assert!(!is_stream(false, 1, 0, 30));
        assert!(!is_stream(false, 1, 1, 10));
        assert!(!is_stream(false, 32, 0, 10));
    }

    #[test]
    fn delays_last_while_the_stream_does() {
        assert!(is_stream(true, 32, 1, 50));
        assert!(is_stream(true, 3, 0, 100));
    }

    #[test]
    fn delays_end_for_lone_packets_and_for_any_that_are_answered() {
        assert!(!is_stream(true, 1, 0, 100));
        assert!(!is_stream(true, 8, 8, 100));
        assert!(!is_stream(true, 8, 0, 1000));
    }
}

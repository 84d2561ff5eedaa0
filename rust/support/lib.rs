// SPDX-License-Identifier: GPL-2.0

//! General facilities that the `kernel` crate lacks.

mod counter;
pub mod debugfs;
pub mod flags;
pub mod param;
pub mod timer;
pub mod work;

pub use counter::Counter;

/// Returns an unpredictable number.
pub fn random_u64() -> u64 {
    // SAFETY: There are no preconditions.
    unsafe { sys::get_random_u64() }
}

/// Reads the wall clock, whose value the `kernel` crate does not give.
pub fn micros_since_epoch() -> u64 {
    // SAFETY: There are no preconditions.
    unsafe { sys::ktime_get_real_ns() / 1000 }
}

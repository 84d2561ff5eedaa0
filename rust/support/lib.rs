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

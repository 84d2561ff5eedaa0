// SPDX-License-Identifier: GPL-2.0

//! Statistics that cost no atomic operation.

use core::cell::UnsafeCell;

/// A number with one writer at a time and any number of readers.
///
/// Concurrent writers lose updates, and nothing worse.
#[derive(Default)]
pub struct Counter(UnsafeCell<u64>);

// SAFETY: Every access is volatile, aligned and one word wide, which the kernel's memory model
// treats as `READ_ONCE()` or `WRITE_ONCE()`.
unsafe impl Sync for Counter {}

kernel::static_assert!(usize::BITS == u64::BITS);

impl Counter {
    /// Reads the value.
    #[inline]
    pub fn get(&self) -> u64 {
        // SAFETY: The cell is valid, and races are covered by the `Sync` argument.
        unsafe { self.0.get().read_volatile() }
    }

    /// Replaces the value.
    #[inline]
    pub fn set(&self, value: u64) {
        // SAFETY: The cell is valid, and races are covered by the `Sync` argument.
        unsafe { self.0.get().write_volatile(value) }
    }

    /// Adds `amount`.
    #[inline]
    pub fn add(&self, amount: usize) {
        self.set(self.get().wrapping_add(amount as u64));
    }

    /// Subtracts `amount`.
    #[inline]
    pub fn sub(&self, amount: usize) {
        self.set(self.get().wrapping_sub(amount as u64));
    }
}

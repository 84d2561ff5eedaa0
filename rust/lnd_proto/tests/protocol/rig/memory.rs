// SPDX-License-Identifier: GPL-2.0

//! Allocations that fail on demand, in this thread.

use std::{
    cell::{Cell, RefCell},
    ops::{Deref, DerefMut},
};

use lnd_proto::fabric::{Memory, Vector};

use super::random::Random;

thread_local! {
    static FAILURES: RefCell<(usize, Random)> = RefCell::default();
    static ATTEMPTS: Cell<u64> = const { Cell::new(0) };
}

/// Has one allocation in `odds` fail, or with zero none.
pub fn fail_one_in(odds: usize, seed: u64) {
    FAILURES.set((odds, Random(seed)));
}

/// How many allocations have been asked for.
pub fn attempts() -> u64 {
    ATTEMPTS.get()
}

/// Whether this allocation succeeds.
pub fn succeeds() -> bool {
    ATTEMPTS.set(attempts() + 1);
    !FAILURES.with_borrow_mut(|(odds, random)| random.one_in(*odds))
}

pub struct Heap;

impl Memory for Heap {
    type Vector<T> = Fallible<T>;
    type Buffer = Vec<u8>;

    fn allocate(len: usize) -> Option<Vec<u8>> {
        assert_eq!(len % 4096, 0);
        succeeds().then(|| vec![0; len])
    }
}

pub struct Fallible<T>(Vec<T>);

impl<T> Default for Fallible<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<T> Deref for Fallible<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        &self.0
    }
}

impl<T> DerefMut for Fallible<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        &mut self.0
    }
}

impl<T> Vector<T> for Fallible<T> {
    fn try_push(&mut self, item: T) -> Result<(), T> {
        if self.0.len() == self.0.capacity() && !succeeds() {
            return Err(item);
        }
        self.0.push(item);
        Ok(())
    }

    fn pop(&mut self) -> Option<T> {
        self.0.pop()
    }
}

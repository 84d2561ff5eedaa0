// SPDX-License-Identifier: GPL-2.0

//! The kernel's vector, as the protocol wants it.

use core::ops::{Deref, DerefMut};
use kernel::{alloc::flags::__GFP_NOWARN, prelude::*};
use lnd_proto::fabric::Vector;

pub(crate) struct Table<T>(KVVec<T>);

impl<T> Default for Table<T> {
    fn default() -> Self {
        Self(KVVec::new())
    }
}

impl<T> Deref for Table<T> {
    type Target = [T];

    #[inline]
    fn deref(&self) -> &[T] {
        &self.0
    }
}

impl<T> DerefMut for Table<T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut [T] {
        &mut self.0
    }
}

impl<T> Vector<T> for Table<T> {
    #[inline]
    fn try_push(&mut self, item: T) -> Result<(), T> {
        match self.0.reserve(1, GFP_KERNEL | __GFP_NOWARN) {
            Ok(()) => self.0.push_within_capacity(item).map_err(|full| full.0),
            Err(_) => Err(item),
        }
    }

    #[inline]
    fn pop(&mut self) -> Option<T> {
        self.0.pop()
    }
}

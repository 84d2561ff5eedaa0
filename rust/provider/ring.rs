// SPDX-License-Identifier: GPL-2.0

//! A first-in, first-out queue of a fixed size.

use kernel::prelude::*;

pub(crate) struct Ring<T> {
    slots: KVVec<Option<T>>,
    front: usize,
    back: usize,
}

impl<T> Ring<T> {
    pub(crate) fn new(size: usize) -> Result<Self> {
        let mut slots = KVVec::with_capacity(size, GFP_KERNEL)?;
        for _ in 0..size {
            slots.push_within_capacity(None)?;
        }
        Ok(Self {
            slots,
            front: 0,
            back: 0,
        })
    }

    #[inline]
    fn after(&self, slot: usize) -> usize {
        Some(slot.wrapping_add(1))
            .filter(|&next| next < self.slots.len())
            .unwrap_or(0)
    }

    /// The slot that the next push fills.
    #[inline]
    pub(crate) fn back_slot(&self) -> usize {
        self.back
    }

    /// The slot that the next pop empties.
    #[inline]
    pub(crate) fn front_slot(&self) -> usize {
        self.front
    }

    #[inline]
    pub(crate) fn front(&self) -> Option<&T> {
        self.slots.get(self.front)?.as_ref()
    }

    /// Fails with `ENOMEM` if the ring is full.
    #[inline]
    pub(crate) fn push(&mut self, item: T) -> Result {
        let slot = self.slots.get_mut(self.back).filter(|slot| slot.is_none());
        *slot.ok_or(ENOMEM)? = Some(item);
        self.back = self.after(self.back);
        Ok(())
    }

    #[inline]
    pub(crate) fn pop(&mut self) -> Option<T> {
        let item = self.slots.get_mut(self.front)?.take()?;
        self.front = self.after(self.front);
        Some(item)
    }

    /// Passes each item through `filter` in order, and keeps those that come back.
    pub(crate) fn filter(&mut self, mut filter: impl FnMut(T) -> Option<T>) {
        let end = self.back;
        while let Some(item) = self.pop() {
            if let Some(item) = filter(item) {
                // The pop has made room.
                let _ = self.push(item);
            }
            if self.front == end {
                break;
            }
        }
    }
}

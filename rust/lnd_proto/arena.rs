// SPDX-License-Identifier: GPL-2.0

//! A table whose keys are never reused, and queues that are threaded through it.

use crate::fabric::{Memory, Vector};

const NIL: u32 = u32::MAX;

/// The name of an entry. Once that is removed, the key finds nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Key {
    index: u32,
    generation: u32,
}

impl Key {
    /// A small number, which later entries share.
    pub(crate) fn index(self) -> usize {
        self.index as usize
    }

    pub(crate) fn cookie(self) -> u64 {
        (u64::from(self.generation) << 32) | u64::from(self.index)
    }

    pub(crate) fn from_cookie(cookie: u64) -> Self {
        Self {
            index: cookie as u32,
            generation: (cookie >> 32) as u32,
        }
    }
}

/// A queue of entries. An entry is in at most one, and must leave it before it is removed.
pub(crate) struct Queue {
    first: u32,
    last: u32,
}

impl Default for Queue {
    fn default() -> Self {
        Self {
            first: NIL,
            last: NIL,
        }
    }
}

impl Queue {
    pub(crate) fn is_empty(&self) -> bool {
        self.first == NIL
    }
}

struct Slot<T> {
    value: Option<T>,
    generation: u32,
    previous: u32,
    /// In the entry's queue, or among the vacant slots.
    next: u32,
}

pub(crate) struct Arena<M: Memory, T> {
    slots: M::Vector<Slot<T>>,
    vacant: u32,
    len: usize,
    /// Of the latest entry.
    generation: u32,
}

impl<M: Memory, T> Default for Arena<M, T> {
    fn default() -> Self {
        Self {
            slots: Default::default(),
            vacant: NIL,
            len: 0,
            generation: 0,
        }
    }
}

impl<M: Memory, T> Arena<M, T> {
    pub(crate) fn len(&self) -> usize {
        self.len
    }

    /// The bound on indices.
    pub(crate) fn capacity(&self) -> usize {
        self.slots.len()
    }

    /// Makes sure that the next insertion succeeds, and returns the index that it will have.
    pub(crate) fn reserve(&mut self) -> Option<usize> {
        if self.vacant == NIL {
            let index = u32::try_from(self.slots.len()).ok()?;
            let slot = Slot {
                value: None,
                generation: 0,
                previous: NIL,
                next: NIL,
            };
            self.slots.try_push(slot).ok()?;
            self.vacant = index;
        }
        Some(self.vacant as usize)
    }

    /// As [`Self::reserve`], but returns the whole key.
    #[inline]
    pub(crate) fn next_key(&mut self) -> Option<Key> {
        Some(Key {
            index: self.reserve()? as u32,
            generation: self.generation.wrapping_add(1),
        })
    }

    #[inline]
    pub(crate) fn insert(&mut self, value: T) -> Result<Key, T> {
        let Some(slot) = self.reserve().and_then(|index| self.slots.get_mut(index)) else {
            return Err(value);
        };
        self.generation = self.generation.wrapping_add(1);
        (slot.value, slot.generation) = (Some(value), self.generation);
        self.len += 1;
        Ok(Key {
            index: core::mem::replace(&mut self.vacant, slot.next),
            generation: self.generation,
        })
    }

    #[inline]
    pub(crate) fn remove(&mut self, key: Key) -> Option<T> {
        self.get(key)?;
        let slot = self.slots.get_mut(key.index())?;
        slot.next = core::mem::replace(&mut self.vacant, key.index);
        self.len -= 1;
        slot.value.take()
    }

    #[inline]
    pub(crate) fn get(&self, key: Key) -> Option<&T> {
        let slot = self.slots.get(key.index())?;
        slot.value
            .as_ref()
            .filter(|_| slot.generation == key.generation)
    }

    #[inline]
    pub(crate) fn get_mut(&mut self, key: Key) -> Option<&mut T> {
        let slot = self.slots.get_mut(key.index())?;
        slot.value
            .as_mut()
            .filter(|_| slot.generation == key.generation)
    }

    /// The key of the entry at `index`, if there is one.
    #[inline]
    pub(crate) fn key_at(&self, index: usize) -> Option<Key> {
        let slot = self.slots.get(index).filter(|it| it.value.is_some())?;
        Some(Key {
            index: index as u32,
            generation: slot.generation,
        })
    }

    pub(crate) fn entry_at(&self, index: usize) -> Option<(Key, &T)> {
        let key = self.key_at(index)?;
        Some((key, self.get(key)?))
    }

    /// Frees the table, if it is empty.
    pub(crate) fn trim(&mut self) {
        if self.len == 0 {
            (self.slots, self.vacant) = (Default::default(), NIL);
        }
    }

    #[inline]
    pub(crate) fn first(&self, queue: &Queue) -> Option<Key> {
        self.key_at(queue.first as usize)
    }

    pub(crate) fn after(&self, key: Key) -> Option<Key> {
        self.key_at(self.slots.get(key.index())?.next as usize)
    }

    #[inline]
    pub(crate) fn enqueue(&mut self, queue: &mut Queue, key: Key) {
        let Some(slot) = self.slots.get_mut(key.index()) else {
            return;
        };
        (slot.previous, slot.next) = (queue.last, NIL);
        match self.slots.get_mut(queue.last as usize) {
            Some(last) => last.next = key.index,
            None => queue.first = key.index,
        }
        queue.last = key.index;
    }

    pub(crate) fn push_front(&mut self, queue: &mut Queue, key: Key) {
        let Some(slot) = self.slots.get_mut(key.index()) else {
            return;
        };
        (slot.previous, slot.next) = (NIL, queue.first);
        match self.slots.get_mut(queue.first as usize) {
            Some(first) => first.previous = key.index,
            None => queue.last = key.index,
        }
        queue.first = key.index;
    }

    /// Takes an entry out of the queue that it is in.
    #[inline]
    pub(crate) fn unlink(&mut self, queue: &mut Queue, key: Key) {
        let Some(&Slot { previous, next, .. }) = self.slots.get(key.index()) else {
            return;
        };
        match self.slots.get_mut(previous as usize) {
            Some(slot) => slot.next = next,
            None => queue.first = next,
        }
        match self.slots.get_mut(next as usize) {
            Some(slot) => slot.previous = previous,
            None => queue.last = previous,
        }
    }

    #[inline]
    pub(crate) fn dequeue(&mut self, queue: &mut Queue) -> Option<Key> {
        let key = self.first(queue)?;
        self.unlink(queue, key);
        Some(key)
    }
}

// SPDX-License-Identifier: GPL-2.0

//! A table with an entry for each of some nodes.

use core::ops::{Deref, DerefMut};

use crate::{
    arena::{Arena, Key},
    fabric::{remove_at, try_insert, Memory},
    Error, Nid,
};

/// Entries must come and go by [`Self::add`] and [`Self::forget`].
pub(crate) struct Directory<M: Memory, T> {
    table: Arena<M, T>,
    /// In order. No choice of NIDs can make a search slow.
    index: M::Vector<(Nid, Key)>,
}

impl<M: Memory, T> Default for Directory<M, T> {
    fn default() -> Self {
        Self {
            table: Arena::default(),
            index: Default::default(),
        }
    }
}

impl<M: Memory, T> Deref for Directory<M, T> {
    type Target = Arena<M, T>;

    #[inline]
    fn deref(&self) -> &Self::Target {
        &self.table
    }
}

impl<M: Memory, T> DerefMut for Directory<M, T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.table
    }
}

impl<M: Memory, T> Directory<M, T> {
    #[inline]
    fn place(&self, nid: Nid) -> usize {
        self.index.partition_point(|entry| entry.0 < nid)
    }

    #[inline]
    pub(crate) fn find(&self, nid: Nid) -> Option<Key> {
        let &(found, key) = self.index.get(self.place(nid))?;
        (found == nid).then_some(key)
    }

    /// Adds the entry of a node that has none.
    pub(crate) fn add(&mut self, nid: Nid, value: T) -> Result<Key, Error> {
        let place = self.place(nid);
        let key = self.table.insert(value).or(Err(Error::NoMemory))?;
        if try_insert(&mut self.index, place, (nid, key)).is_err() {
            self.table.remove(key);
            return Err(Error::NoMemory);
        }
        Ok(key)
    }

    pub(crate) fn forget(&mut self, nid: Nid) {
        if let Some(key) = self.find(nid) {
            let place = self.place(nid);
            remove_at(&mut self.index, place);
            self.table.remove(key);
        }
    }

    pub(crate) fn starting_at(&self, first: Nid) -> impl Iterator<Item = &T> {
        let entries = self.index.iter().skip(self.place(first));
        entries.filter_map(|entry| self.get(entry.1))
    }
}

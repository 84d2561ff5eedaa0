// SPDX-License-Identifier: GPL-2.0

//! A bounded set of values, each known by a small number.

use core::ops::Range;
use kernel::{alloc::Flags, prelude::*};

pub(crate) struct Slab<T> {
    /// As many as have ever been needed at once.
    places: KVVec<Option<KBox<T>>>,
    vacant: KVVec<u32>,
    limit: usize,
}

impl<T> Slab<T> {
    pub(crate) fn new(limit: usize) -> Result<Self> {
        Ok(Self {
            places: KVVec::with_capacity(limit, GFP_KERNEL)?,
            vacant: KVVec::with_capacity(limit, GFP_KERNEL)?,
            limit,
        })
    }

    pub(crate) fn len(&self) -> usize {
        self.places.len() - self.vacant.len()
    }

    pub(crate) fn is_full(&self) -> bool {
        self.len() >= self.limit
    }

    /// The numbers that may be in use.
    pub(crate) fn numbers(&self) -> Range<usize> {
        0..self.places.len()
    }

    pub(crate) fn insert(&mut self, value: T, flags: Flags) -> Result<(usize, &mut T)> {
        if self.is_full() {
            return Err(ENOSPC);
        }
        let value = KBox::new(value, flags)?;
        let number = match self.vacant.pop() {
            Some(number) => number as usize,
            None => {
                self.places.push_within_capacity(None)?;
                self.places.len() - 1
            }
        };
        Ok((
            number,
            self.places.get_mut(number).ok_or(EINVAL)?.insert(value),
        ))
    }

    #[inline]
    pub(crate) fn get_mut(&mut self, number: usize) -> Option<&mut T> {
        self.places.get_mut(number)?.as_deref_mut()
    }

    pub(crate) fn remove(&mut self, number: usize) {
        if self.places.get_mut(number).and_then(Option::take).is_some() {
            // There is room for every number.
            let _ = self.vacant.push_within_capacity(number as u32);
        }
    }

    pub(crate) fn iter_mut(&mut self) -> impl Iterator<Item = (usize, &mut T)> {
        let places = self.places.iter_mut().enumerate();
        places.filter_map(|(number, place)| Some((number, place.as_deref_mut()?)))
    }
}

// SPDX-License-Identifier: GPL-2.0

//! News for a worker about one of many things, so that it need not look at them all.

use kernel::{
    prelude::*,
    sync::{
        atomic::{Atomic, Full, Relaxed},
        Arc,
    },
};

use crate::work::Waker;

const WORD: usize = usize::BITS as usize;

/// Numbered [`Flag`](crate::work::Flag)s.
pub struct Flags {
    words: KVVec<Atomic<usize>>,
    waker: Arc<Waker>,
}

impl Flags {
    /// Makes at least `count` flags.
    pub fn new(count: usize, waker: Arc<Waker>) -> Result<Arc<Self>> {
        let mut words = KVVec::with_capacity(count.div_ceil(WORD), GFP_KERNEL)?;
        for _ in 0..count.div_ceil(WORD) {
            words.push_within_capacity(Atomic::new(0))?;
        }
        Ok(Arc::new(Self { words, waker }, GFP_KERNEL)?)
    }

    /// Raises a flag, if there is such a one, and wakes the worker. Any context may call this.
    pub fn raise(&self, flag: usize) {
        if let Some(word) = self.words.get(flag / WORD) {
            let mut seen = word.load(Relaxed);
            while let Err(now) = word.cmpxchg(seen, seen | (1 << (flag % WORD)), Full) {
                seen = now;
            }
            self.waker.wake();
        }
    }

    /// Lowers the flags that are raised, as it returns them.
    pub fn take(&self) -> impl Iterator<Item = usize> + '_ {
        self.take_first(usize::MAX)
    }

    /// The same, but it may leave out those from `count` on.
    pub fn take_first(&self, count: usize) -> impl Iterator<Item = usize> + '_ {
        let words = self.words.iter().take(count.div_ceil(WORD)).enumerate();
        words
            .filter(|(_, word)| word.load(Relaxed) != 0)
            .flat_map(|(index, word)| {
                let raised = word.xchg(0, Full);
                let bits = (0..WORD).filter(move |bit| raised & (1 << bit) != 0);
                bits.map(move |bit| index * WORD + bit)
            })
    }
}

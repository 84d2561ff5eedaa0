// SPDX-License-Identifier: GPL-2.0

//! A hash table keyed by an address, usable under a spinlock.

use core::ops::Range;
use kernel::prelude::*;
use zerocopy::Immutable;

const BUCKET_BITS: u32 = 12;
const BUCKETS: usize = 1 << BUCKET_BITS;
const MAX_KEY_WORDS: usize = 5;

/// An address of up to `MAX_KEY_WORDS` 32-bit words.
pub(crate) trait Key: IntoBytes + Immutable + PartialEq {}

impl<K: IntoBytes + Immutable + PartialEq> Key for K {}

type Chain<K, V> = Option<KBox<Node<K, V>>>;

struct Node<K, V> {
    key: K,
    value: V,
    next: Chain<K, V>,
}

/// A part of a table that is small enough to walk under a spinlock.
pub(crate) struct Section(Range<usize>);

impl Section {
    /// The sections that make up any table.
    pub(crate) fn all() -> impl Iterator<Item = Self> {
        const LEN: usize = 128;
        (0..BUCKETS)
            .step_by(LEN)
            .map(|start| Self(start..start + LEN))
    }
}

pub(crate) struct Table<K: Key, V> {
    buckets: KVVec<Chain<K, V>>,
    /// Peers choose the keys, so they must not know which collide.
    secret: [u64; MAX_KEY_WORDS],
    len: usize,
}

impl<K: Key, V> Table<K, V> {
    pub(crate) fn new() -> Result<Self> {
        let mut buckets = KVVec::with_capacity(BUCKETS, GFP_KERNEL)?;
        for _ in 0..BUCKETS {
            buckets.push_within_capacity(None)?;
        }
        Ok(Self {
            buckets,
            secret: core::array::from_fn(|_| support::random_u64()),
            len: 0,
        })
    }

    pub(crate) fn len(&self) -> usize {
        self.len
    }

    /// Multiply-shift hashing, which is universal.
    #[inline]
    fn bucket(&self, key: &K) -> usize {
        let words = key.as_bytes().chunks_exact(4);
        let words = words.map(|word| u32::read_from_bytes(word).unwrap_or(0));
        let terms = words.zip(self.secret);
        let sum = terms.fold(0, |sum: u64, (word, factor)| {
            sum.wrapping_add(factor.wrapping_mul(word.into()))
        });
        (sum >> (u64::BITS - BUCKET_BITS)) as usize
    }

    #[inline]
    pub(crate) fn get_mut(&mut self, key: &K) -> Option<&mut V> {
        let bucket = self.bucket(key);
        let mut node: &mut Node<K, V> = self.buckets.get_mut(bucket)?.as_mut()?;
        while node.key != *key {
            node = node.next.as_mut()?;
        }
        Some(&mut node.value)
    }

    /// Adds a key that is not there, without sleeping.
    pub(crate) fn insert(&mut self, key: K, value: V) -> Result {
        let bucket = self.bucket(&key);
        let chain = self.buckets.get_mut(bucket).ok_or(EINVAL)?;
        let mut node = KBox::new(
            Node {
                key,
                value,
                next: None,
            },
            GFP_ATOMIC | __GFP_NOWARN,
        )?;
        node.next = chain.take();
        *chain = Some(node);
        self.len += 1;
        Ok(())
    }

    pub(crate) fn remove(&mut self, key: &K) {
        let bucket = self.bucket(key);
        self.retain(&Section(bucket..bucket + 1), |other, _| other != key);
    }

    /// Visits the entries of `section`, and removes those for which `keep` says no.
    pub(crate) fn retain(&mut self, section: &Section, mut keep: impl FnMut(&K, &mut V) -> bool) {
        for chain in self.buckets.get_mut(section.0.clone()).unwrap_or_default() {
            let mut unvisited = chain.take();
            while let Some(mut node) = unvisited {
                let Node { key, value, next } = &mut *node;
                unvisited = next.take();
                if keep(key, value) {
                    *next = chain.take();
                    *chain = Some(node);
                } else {
                    self.len -= 1;
                }
            }
        }
    }
}

impl<K: Key, V> Drop for Table<K, V> {
    fn drop(&mut self) {
        // Dropping a chain whole would recurse down it.
        self.retain(&Section(0..BUCKETS), |_, _| false);
    }
}

// SPDX-License-Identifier: GPL-2.0

//! The data of the bulk test: one word, repeated, in its sender's byte order.

use super::message::{Bulk, Check};
use crate::{
    fabric::Memory,
    pool::{Pool, Span},
    Error,
};

const WORD: u64 = 0xeeb0_eeb1_eeb2_eeb3;

impl Bulk {
    /// What to send. For a simple check Lustre looks at the ends of its own pages, which may be
    /// anywhere, so that gets every word too.
    pub(super) fn source<M: Memory>(
        &self,
        pool: &mut Pool<M>,
        offset: u32,
    ) -> Result<Span<M::Buffer>, Error> {
        if self.check == Check::None {
            return pool.zeros(offset, self.len);
        }
        let mut span = pool.scratch(offset, self.len)?;
        for word in span.bytes_mut().chunks_exact_mut(8) {
            word.copy_from_slice(&WORD.to_le_bytes());
        }
        Ok(span)
    }

    /// Where to receive. All data is alike, so what a buffer last held must not pass a check.
    pub(super) fn sink<M: Memory>(
        &self,
        pool: &mut Pool<M>,
        offset: u32,
    ) -> Result<Span<M::Buffer>, Error> {
        match self.check {
            Check::None => pool.scratch(offset, self.len),
            Check::Simple | Check::Full => pool.zeros(offset, self.len),
        }
    }

    /// The offset of the first word that is checked and wrong, in data from a sender of either order.
    pub(super) fn first_wrong(&self, bytes: &[u8]) -> Option<u32> {
        let stride = match self.check {
            Check::None => return None,
            Check::Simple => (bytes.len() / 8).saturating_sub(1).max(1),
            Check::Full => 1,
        };
        let right = match bytes.starts_with(&WORD.to_be_bytes()) {
            true => WORD.to_be_bytes(),
            false => WORD.to_le_bytes(),
        };
        let mut words = bytes.chunks_exact(8).step_by(stride);
        Some((words.position(|word| word != right)? * stride * 8) as u32)
    }
}

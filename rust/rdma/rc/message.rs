// SPDX-License-Identifier: GPL-2.0

//! A message received on a connection, while it is still in its slot.

use netdev::{
    page_pool::{Fragment, PagePool},
    Softirq,
};

use super::receive::PART_LEN;
use crate::{dma::Owner, Device};

/// A received message. The buffers that are not [taken](Self::take_part) are posted again.
///
/// # Invariants
///
/// The adapter has finished with `buffers`, and wrote the first `len` bytes of them.
pub struct Message<'a> {
    buffers: &'a mut [Fragment],
    len: usize,
    pool: &'a mut PagePool,
    device: &'a Device,
}

impl<'a> Message<'a> {
    /// # Safety
    ///
    /// `buffers` must be of `pool`, which maps for `device`, and be as the invariant says.
    #[inline]
    pub(super) unsafe fn new(
        buffers: &'a mut [Fragment],
        len: usize,
        pool: &'a mut PagePool,
        device: &'a Device,
    ) -> Self {
        let this = Self {
            len: len.min(buffers.len() * PART_LEN),
            buffers,
            pool,
            device,
        };
        this.pass_to(Owner::Cpu);
        this
    }

    #[inline]
    fn pass_to(&self, owner: Owner) {
        if self.device.dma_device().is_none() {
            return;
        }
        for (buffer, start) in self.buffers.iter().zip((0..self.len).step_by(PART_LEN)) {
            // SAFETY: The pool mapped the buffer for this device, to receive.
            unsafe { owner.take(self.device, buffer, PART_LEN.min(self.len - start)) };
        }
    }

    /// How much of it is left.
    #[inline]
    #[allow(clippy::len_without_is_empty)]
    pub fn len(&self) -> usize {
        self.len
    }

    /// The data in the next buffer. Each but the last has an even length.
    #[inline]
    pub fn part(&self) -> &[u8] {
        match self.buffers.first() {
            // SAFETY: By the invariant.
            Some(buffer) => unsafe {
                core::slice::from_raw_parts(buffer.address(), self.len.min(PART_LEN))
            },
            None => &[],
        }
    }

    /// Takes the buffer of [`Self::part`], if another can be had in its place. The queue thus never
    /// runs short.
    #[inline]
    pub fn take_part(&mut self, softirq: &Softirq) -> Option<Fragment> {
        // The fresh buffer is the adapter's already.
        let fresh = self.pool.try_allocate(softirq)?;
        let (buffer, rest) = core::mem::take(&mut self.buffers).split_first_mut()?;
        (self.buffers, self.len) = (rest, self.len.saturating_sub(PART_LEN));
        Some(core::mem::replace(buffer, fresh))
    }
}

impl Drop for Message<'_> {
    #[inline]
    fn drop(&mut self) {
        self.pass_to(Owner::Adapter);
    }
}

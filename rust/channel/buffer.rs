// SPDX-License-Identifier: GPL-2.0

//! Memory for payloads, and its mapping for an adapter.

use core::{
    ops::{Deref, DerefMut, Range},
    ptr::NonNull,
};
use kernel::{bindings, error::to_result, page::PAGE_SIZE, prelude::*, sync::Arc};
use rdma::Device;

/// Whole pages that are contiguous for the CPU.
pub struct Buffer(NonNull<[u8]>);

// SAFETY: The memory is ours alone.
unsafe impl Send for Buffer {}

impl Buffer {
    /// Allocates zeros. A peer can cause this, so it fails rather than have a process killed.
    pub fn new(len: usize) -> Option<Self> {
        // SAFETY: Any size but zero is allowed.
        let start = NonNull::new(unsafe { sys::rs_vzalloc_or_fail(len.max(1)) })?;
        Some(Self(NonNull::slice_from_raw_parts(start.cast(), len)))
    }
}

impl Deref for Buffer {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: It is initialised, and while an adapter has it a `Mapping` hides `self`.
        unsafe { self.0.as_ref() }
    }
}

impl DerefMut for Buffer {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: As in `deref`.
        unsafe { self.0.as_mut() }
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        // SAFETY: `new` made it this way.
        unsafe { sys::vfree(self.0.as_ptr().cast()) }
    }
}

/// A list of pages, mapped if there is a device.
struct Table {
    raw: sys::sg_table,
    direction: sys::dma_data_direction,
    device: Option<Arc<Device>>,
}

impl Table {
    fn entries(&self, count: u32) -> impl Iterator<Item = *mut sys::scatterlist> {
        // SAFETY: It is called for valid entries alone, and gives null after the last.
        let next = |it: &NonNull<_>| NonNull::new(unsafe { sys::sg_next(it.as_ptr()) });
        let all = core::iter::successors(NonNull::new(self.raw.sgl), next);
        all.take(count as usize).map(NonNull::as_ptr)
    }
}

impl Drop for Table {
    fn drop(&mut self) {
        // SAFETY: The table is ours, and was mapped like this. Freeing an empty one does nothing.
        unsafe {
            if let Some(device) = &self.device {
                sys::ib_dma_unmap_sgtable_attrs(device.as_raw(), &mut self.raw, self.direction, 0);
            }
            sys::sg_free_table(&mut self.raw);
        }
    }
}

/// A buffer of which an adapter can reach a range. Its owner must keep it while that lasts.
pub(crate) struct Mapping {
    // It is unmapped before the buffer is freed.
    table: Table,
    buffer: Buffer,
    range: Range<usize>,
}

impl Mapping {
    /// Maps whole pages, since a bounce buffer need not keep the offset of a part of one.
    pub(crate) fn new(
        device: &Arc<Device>,
        buffer: Buffer,
        range: Range<usize>,
        direction: sys::dma_data_direction,
    ) -> Result<Self, (Error, Buffer)> {
        let mut this = Self {
            table: Table {
                raw: Default::default(),
                direction,
                device: None,
            },
            buffer,
            range,
        };
        match this.map(device) {
            Ok(()) => Ok(this),
            Err(error) => Err((error, this.into_buffer())),
        }
    }

    fn map(&mut self, device: &Arc<Device>) -> Result {
        let Range { start, end } = self.range;
        if start >= end || end > self.buffer.len() {
            return Err(EINVAL);
        }
        let pages = start / PAGE_SIZE..end.div_ceil(PAGE_SIZE);
        let (table, count) = (&mut self.table, pages.len().try_into()?);
        // SAFETY: The table is empty.
        to_result(unsafe { sys::sg_alloc_table(&mut table.raw, count, bindings::GFP_KERNEL) })?;
        for (entry, page) in table.entries(count).zip(pages) {
            // SAFETY: The page is one of the buffer's, which came from vmalloc.
            unsafe {
                let page = sys::vmalloc_to_page(self.buffer.as_ptr().add(page * PAGE_SIZE).cast());
                sys::sg_set_page(entry, page, PAGE_SIZE as u32, 0);
            }
        }
        // SAFETY: The device is valid, and every entry has a page that outlives the table.
        to_result(unsafe {
            sys::ib_dma_map_sgtable_attrs(device.as_raw(), &mut table.raw, table.direction, 0)
        })?;
        table.device = Some(device.clone());
        Ok(())
    }

    /// Makes exactly the range what the next registration of `region` covers.
    ///
    /// # Safety
    ///
    /// `region` must be valid, of the same adapter, and named by no request that is under way.
    pub(crate) unsafe fn assign(&mut self, region: *mut sys::ib_mr) -> Result {
        let sys::sg_table { sgl, nents, .. } = self.table.raw;
        let last = self.table.entries(nents).last().ok_or(EINVAL)?;
        let mut offset = (self.range.start % PAGE_SIZE) as u32;
        let excess = (self.range.end.wrapping_neg() % PAGE_SIZE) as u32;
        // SAFETY: By the caller's guarantee. The last entry is at least a page long, and is whole
        // again before it is unmapped.
        let (taken, length) = unsafe {
            let last_len = sys::rs_sg_dma_len(last);
            *last_len -= excess;
            let taken =
                sys::ib_map_mr_sg(region, sgl, nents as c_int, &mut offset, PAGE_SIZE as u32);
            *last_len += excess;
            (taken, (*region).length)
        };
        to_result(taken)?;
        // Anything less means a gap between pages, or a region that is too small.
        (length == self.range.len() as u64)
            .then_some(())
            .ok_or(EINVAL)
    }

    pub(crate) fn len(&self) -> usize {
        self.range.len()
    }

    pub(crate) fn into_buffer(self) -> Buffer {
        self.buffer
    }
}

// SPDX-License-Identifier: GPL-2.0

//! Buffers that come back, still mapped, when the stack or the device has done with them.

use core::{
    mem::ManuallyDrop,
    ptr::{self, NonNull},
};
use kernel::{bindings, error::from_err_ptr, page::PAGE_SIZE, prelude::*};

use crate::{skb::PageRange, Softirq};

/// What the fragments of a pool are for.
#[derive(Clone, Copy)]
pub enum Purpose {
    /// For the device to write. They come synchronised for that.
    Receive,
    /// For it to read. They are mapped both ways, since a pool cannot map only towards it.
    Send,
}

/// A source of equal-sized [`Fragment`]s. Those may outlive it.
pub struct PagePool {
    raw: NonNull<sys::page_pool>,
    /// The size asked for, rounded up to a fair share of a page.
    size: u32,
    leaked: bool,
}

// SAFETY: The pool is tied to no NAPI instance or CPU, and `&mut self` serialises allocation.
unsafe impl Send for PagePool {}

impl PagePool {
    /// No cache line is shared, even where they are long.
    const ALIGNMENT: usize = 128;

    /// Makes a pool of `size`-byte fragments that keeps about `spare` free ones.
    ///
    /// With a `device`, fragments are mapped for it.
    pub fn new(
        size: usize,
        spare: usize,
        device: Option<&kernel::device::Device>,
        purpose: Purpose,
    ) -> Result<Self> {
        let page_size = size
            .checked_next_power_of_two()
            .ok_or(EINVAL)?
            .max(PAGE_SIZE);
        let per_page = page_size / size.max(1).next_multiple_of(Self::ALIGNMENT);
        let size = page_size / per_page / Self::ALIGNMENT * Self::ALIGNMENT;

        let mut params = sys::page_pool_params::default();
        // SAFETY: The members of each union have the same layout, and zero is valid for them.
        let (fast, slow) = unsafe {
            (
                &mut params.__bindgen_anon_1.fast,
                &mut params.__bindgen_anon_2.slow,
            )
        };
        fast.order = (page_size / PAGE_SIZE).trailing_zeros();
        fast.pool_size = spare.div_ceil(per_page).max(1).try_into()?;
        fast.nid = bindings::NUMA_NO_NODE;
        if let Some(device) = device {
            // A `kernel::device::Device` is a transparent wrapper of `struct device`.
            fast.dev = ptr::from_ref(device).cast_mut().cast();
            fast.max_len = page_size.try_into()?;
            (fast.dma_dir, slow.flags) = match purpose {
                Purpose::Receive => (
                    sys::DMA_FROM_DEVICE,
                    sys::RS_PP_FLAG_DMA_MAP | sys::RS_PP_FLAG_DMA_SYNC_DEV,
                ),
                Purpose::Send => (sys::DMA_BIDIRECTIONAL, sys::RS_PP_FLAG_DMA_MAP),
            };
        }
        let size = size.try_into()?;
        // SAFETY: The parameters are valid. The pool takes its own reference to the device.
        let raw = from_err_ptr(unsafe { sys::page_pool_create(&params) })?;
        let raw = NonNull::new(raw).ok_or(ENOMEM)?;
        Ok(Self {
            raw,
            size,
            leaked: false,
        })
    }

    /// Keeps the pool and its DMA mappings for good, for a device that may still use them.
    pub fn leak(&mut self) {
        self.leaked = true;
    }

    /// Allocates a fragment, and may sleep.
    pub fn allocate(&mut self) -> Result<Fragment> {
        self.allocate_with(bindings::GFP_KERNEL).ok_or(ENOMEM)
    }

    /// Allocates a fragment without sleeping.
    #[inline]
    pub fn try_allocate(&mut self, _: &Softirq) -> Option<Fragment> {
        self.allocate_with(bindings::GFP_ATOMIC | bindings::__GFP_NOWARN)
    }

    #[inline]
    fn allocate_with(&mut self, flags: sys::gfp_t) -> Option<Fragment> {
        let mut offset = 0;
        // SAFETY: The pool is valid, and we are its only consumer.
        let page =
            unsafe { sys::page_pool_alloc_frag(self.raw.as_ptr(), &mut offset, self.size, flags) };
        Some(Fragment {
            page: NonNull::new(page)?,
            pool: self.raw,
            offset,
            size: self.size,
        })
    }
}

impl Drop for PagePool {
    fn drop(&mut self) {
        if !self.leaked {
            // SAFETY: The pool is ours. The core frees it once all its pages are back.
            unsafe { sys::page_pool_destroy(self.raw.as_ptr()) }
        }
    }
}

/// An owned part of a page from a [`PagePool`].
pub struct Fragment {
    page: NonNull<sys::page>,
    pool: NonNull<sys::page_pool>,
    offset: u32,
    size: u32,
}

// SAFETY: A fragment can be returned from any thread.
unsafe impl Send for Fragment {}

impl Fragment {
    /// Where the CPU finds it.
    #[inline]
    pub fn address(&self) -> *mut u8 {
        self.range().address()
    }

    /// Where the pool's device finds it, if the pool has one.
    #[inline]
    pub fn dma_address(&self) -> u64 {
        // SAFETY: The page is valid, and from a pool.
        unsafe { sys::page_pool_get_dma_addr(self.page.as_ptr()) }.wrapping_add(self.offset.into())
    }

    /// Gives up the reference to the page, to a packet that is marked for recycling.
    #[inline]
    pub(crate) fn into_raw(self) -> PageRange {
        ManuallyDrop::new(self).range()
    }

    #[inline]
    fn range(&self) -> PageRange {
        PageRange {
            page: self.page.as_ptr(),
            offset: self.offset,
            len: self.size,
        }
    }

    /// Its size.
    #[inline]
    pub fn size(&self) -> usize {
        self.size as usize
    }
}

impl Drop for Fragment {
    fn drop(&mut self) {
        // SAFETY: We own a reference to the page, which keeps its pool alive.
        unsafe { sys::page_pool_put_full_page(self.pool.as_ptr(), self.page.as_ptr(), false) }
    }
}

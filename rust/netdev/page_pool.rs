// SPDX-License-Identifier: GPL-2.0

//! Buffers that come back, still mapped, when the stack or the device has done with them.

use core::{
    num::NonZeroUsize,
    ptr::{self, NonNull},
};
use kernel::{bindings, error::from_err_ptr, page::PAGE_SIZE, prelude::*};

use crate::Softirq;

/// What the fragments of a pool are for.
#[derive(Clone, Copy)]
pub enum Purpose {
    /// For the device to write. They come synchronised for that.
    Receive,
    /// For it to read. They are mapped both ways, since a pool cannot map only towards it.
    Send,
}

/// A page of a pool, and what is asked of it often.
#[derive(Clone, Copy)]
struct Page {
    raw: NonNull<sys::page>,
    address: *mut u8,
    dma_address: u64,
    is_from_reserve: bool,
}

/// A source of equal-sized [`Fragment`]s. Those may outlive it.
///
/// # Invariants
///
/// We hold a reference to `page` for each fragment between `offset` and `end`.
pub struct PagePool {
    raw: NonNull<sys::page_pool>,
    page: Page,
    offset: u32,
    end: u32,
    per_page: u16,
    order: u8,
    /// The size asked for, rounded up to a fair share of a page.
    size: u32,
    leaked: bool,
}

// SAFETY: The pool is tied to no NAPI instance or CPU, and `&mut self` serialises allocation.
unsafe impl Send for PagePool {}

impl PagePool {
    /// No cache line is shared, even where they are long.
    const ALIGNMENT: usize = 128;
    /// Larger pages are cheaper to recycle, but harder to find. Two are what the slab would need.
    const MAX_ORDER: usize = 1;

    /// Makes a pool of `size`-byte fragments that keeps up to `spare_bytes` of free pages.
    ///
    /// With a `device`, fragments are mapped for it.
    pub fn new(
        size: usize,
        spare_bytes: usize,
        device: Option<&kernel::device::Device>,
        purpose: Purpose,
    ) -> Result<Self> {
        let order = if size > PAGE_SIZE / 4 {
            Self::MAX_ORDER
        } else {
            0
        };
        let page_size = PAGE_SIZE << order;
        let per_page = page_size / size.div_ceil(Self::ALIGNMENT).max(1) / Self::ALIGNMENT;
        let size =
            page_size.checked_div(per_page).ok_or(EINVAL)? / Self::ALIGNMENT * Self::ALIGNMENT;

        let mut params = sys::page_pool_params::default();
        // SAFETY: The members of each union have the same layout, and zero is valid for them.
        let (fast, slow) = unsafe {
            (
                &mut params.__bindgen_anon_1.fast,
                &mut params.__bindgen_anon_2.slow,
            )
        };
        fast.order = order as u32;
        fast.pool_size = spare_bytes.div_ceil(page_size).max(1).try_into()?;
        fast.nid = bindings::NUMA_NO_NODE;
        if let Some(device) = device {
            // A `kernel::device::Device` is a transparent wrapper of `struct device`.
            fast.dev = ptr::from_ref(device).cast_mut().cast();
            fast.max_len = page_size as u32;
            (fast.dma_dir, slow.flags) = match purpose {
                Purpose::Receive => (
                    sys::DMA_FROM_DEVICE,
                    sys::RS_PP_FLAG_DMA_MAP | sys::RS_PP_FLAG_DMA_SYNC_DEV,
                ),
                Purpose::Send => (sys::DMA_BIDIRECTIONAL, sys::RS_PP_FLAG_DMA_MAP),
            };
        }
        // SAFETY: The parameters are valid. The pool takes its own reference to the device.
        let raw = from_err_ptr(unsafe { sys::page_pool_create(&params) })?;
        let end = (per_page * size) as u32;
        Ok(Self {
            raw: NonNull::new(raw).ok_or(ENOMEM)?,
            page: Page {
                raw: NonNull::dangling(),
                address: ptr::null_mut(),
                dma_address: 0,
                is_from_reserve: false,
            },
            offset: end,
            end,
            per_page: per_page as u16,
            order: order as u8,
            size: size as u32,
            leaked: false,
        })
    }

    /// Keeps the pool and its DMA mappings for good, for a device that may still use them.
    pub fn leak(&mut self) {
        self.leaked = true;
    }

    /// Allocates a fragment, and may sleep.
    ///
    /// A pool that is allowed to would do so with bottom halves off, as it records a mapping. So
    /// if memory is short, another allocation does the waiting.
    pub fn allocate(&mut self) -> Result<Fragment> {
        if let Some(fragment) = self.allocate_with(bindings::GFP_NOWAIT) {
            return Ok(fragment);
        }
        // SAFETY: The pages are freed as they were allocated.
        unsafe {
            let order = self.order.into();
            let pages = NonZeroUsize::new(sys::rs_get_free_pages(order)).ok_or(ENOMEM)?;
            sys::free_pages(pages.get(), order);
        }
        self.allocate_with(bindings::GFP_ATOMIC).ok_or(ENOMEM)
    }

    /// Allocates a fragment without sleeping.
    #[inline]
    pub fn try_allocate(&mut self, _: &Softirq) -> Option<Fragment> {
        self.allocate_with(bindings::GFP_ATOMIC | bindings::__GFP_NOWARN)
    }

    #[inline]
    fn allocate_with(&mut self, flags: sys::gfp_t) -> Option<Fragment> {
        if self.offset == self.end {
            self.next_page(flags)?;
        }
        Some(self.cut())
    }

    fn next_page(&mut self, flags: sys::gfp_t) -> Option<()> {
        // SAFETY: The pool is valid, and we are its only consumer. The page is ours alone, so its
        // count of references can be set.
        self.page = unsafe {
            let raw = NonNull::new(sys::page_pool_alloc_pages(self.raw.as_ptr(), flags))?;
            sys::page_pool_fragment_page(raw.as_ptr(), self.per_page as c_long);
            let address = sys::rs_page_address(raw.as_ptr()).cast::<u8>();
            let is_mapped = !(*self.raw.as_ptr()).p.dev.is_null();
            Page {
                raw,
                address,
                dma_address: match is_mapped {
                    true => sys::page_pool_get_dma_addr(raw.as_ptr()),
                    false => address.expose_provenance() as u64,
                },
                is_from_reserve: sys::page_is_pfmemalloc(raw.as_ptr()),
            }
        };
        self.offset = 0;
        Some(())
    }

    /// Takes the next fragment of the page, which has one left.
    #[inline]
    fn cut(&mut self) -> Fragment {
        let offset = self.offset;
        self.offset = offset.wrapping_add(self.size);
        Fragment {
            page: self.page.raw,
            address: self.page.address.wrapping_add(offset as usize),
            dma_address: self.page.dma_address.wrapping_add(offset.into()),
            offset,
            size: self.size,
            is_from_reserve: self.page.is_from_reserve,
        }
    }
}

impl Drop for PagePool {
    fn drop(&mut self) {
        while self.offset != self.end {
            drop(self.cut());
        }
        if !self.leaked {
            // SAFETY: The pool is ours. The core frees it once all its pages are back.
            unsafe { sys::page_pool_destroy(self.raw.as_ptr()) }
        }
    }
}

/// An owned part of a page from a [`PagePool`].
pub struct Fragment {
    pub(crate) page: NonNull<sys::page>,
    address: *mut u8,
    dma_address: u64,
    pub(crate) offset: u32,
    size: u32,
    /// Whether only sockets that help to free memory may be given it.
    pub(crate) is_from_reserve: bool,
}

// SAFETY: A fragment can be returned from any thread.
unsafe impl Send for Fragment {}

impl Fragment {
    /// Where the CPU finds it.
    #[inline]
    pub fn address(&self) -> *mut u8 {
        self.address
    }

    /// Where the pool's device finds it. Without one, that is where the CPU does.
    #[inline]
    pub fn dma_address(&self) -> u64 {
        self.dma_address
    }

    /// Its size.
    #[inline]
    pub fn size(&self) -> usize {
        self.size as usize
    }
}

impl Drop for Fragment {
    fn drop(&mut self) {
        let page = self.page.as_ptr();
        // SAFETY: We own a reference to the page, which keeps its pool alive.
        unsafe { sys::page_pool_put_full_page(sys::rs_page_pool_of(page), page, false) }
    }
}

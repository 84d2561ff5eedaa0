// SPDX-License-Identifier: GPL-2.0

//! Regions for fast registration, and the scattered buffers that they map.

use crate::{
    verbs::{Endpoint, BOTH_WAYS},
    Arguments, Reply,
};
use core::{fmt::Write, mem, ptr::null_mut};
use kernel::{
    error::{from_err_ptr, to_result},
    page::PAGE_SIZE,
    prelude::*,
};

/// The length of the pattern. It is a prime, so a piece in the wrong place shows.
const PERIOD: usize = 251;

/// Whole pages, of which some bytes are mapped for DMA.
///
/// # Invariants
///
/// `list` has an entry for each page of `words`, and is mapped on `device`, which is live.
struct Buffer {
    device: *mut sys::ib_device,
    words: VVec<u64>,
    list: KVVec<sys::scatterlist>,
}

impl Buffer {
    /// Maps `size` bytes from `start` on, less the last `gap` bytes of the first page. If `filled`,
    /// each byte of the pages is its position modulo [`PERIOD`], and otherwise zero.
    ///
    /// # Safety
    ///
    /// `device` must outlive the buffer.
    unsafe fn new(device: *mut sys::ib_device, arguments: Arguments<'_>) -> Result<Self> {
        let [start, size, gap] =
            ["start", "size", "gap"].map(|it| arguments.or_zero::<u32>(it) as usize);
        if size == 0 || start + gap >= PAGE_SIZE || gap >= size {
            return Err(EINVAL);
        }
        let (end, filled) = (start + size, arguments.flag("filled"));
        let count = end.div_ceil(PAGE_SIZE);
        let mut words = VVec::from_elem(0, count * PAGE_SIZE / 8, GFP_KERNEL)?;
        for (index, word) in words.iter_mut().enumerate().filter(|_| filled) {
            *word =
                u64::from_ne_bytes(core::array::from_fn(|at| ((8 * index + at) % PERIOD) as u8));
        }
        let mut list = KVVec::from_elem(sys::scatterlist::default(), count, GFP_KERNEL)?;
        // SAFETY: The list has `count` entries, and each gets a part of one page of `words`.
        let mapped = unsafe {
            sys::sg_init_table(list.as_mut_ptr(), count as u32);
            for (entry, at) in list.iter_mut().zip((0..).step_by(PAGE_SIZE)) {
                let page = sys::vmalloc_to_page(words.as_ptr().byte_add(at).cast());
                let (from, short) = if at == 0 { (start, gap) } else { (0, 0) };
                let length = PAGE_SIZE.min(end - at) - from - short;
                sys::sg_set_page(entry, page, length as u32, from as u32);
            }
            sys::ib_dma_map_sg(device, list.as_mut_ptr(), count as c_int, BOTH_WAYS)
        };
        if mapped == 0 {
            return Err(ENOMEM);
        }
        Ok(Self {
            device,
            words,
            list,
        })
    }

    /// A hash of all its pages.
    fn digest(&self) -> u64 {
        for entry in &self.list {
            let (address, length) = (entry.dma_address, entry.length as usize);
            // SAFETY: By the invariant the entry is mapped.
            unsafe { sys::ib_dma_sync_single_for_cpu(self.device, address, length, BOTH_WAYS) };
        }
        (0..self.words.len()).fold(0, |hash: u64, index| {
            // SAFETY: The word lies within the buffer.
            let word = unsafe { self.words.as_ptr().add(index).read_volatile() };
            hash.wrapping_mul(31).wrapping_add(u64::from_le(word))
        })
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        let count = self.list.len() as c_int;
        // SAFETY: By the invariant the list is mapped.
        unsafe { sys::ib_dma_unmap_sg(self.device, self.list.as_mut_ptr(), count, BOTH_WAYS) };
    }
}

/// # Invariants
///
/// `pd` is live, and `raw` is null or a live region of it.
pub(crate) struct Region {
    pd: *mut sys::ib_pd,
    raw: *mut sys::ib_mr,
    /// All that it has ever mapped, since any of them may still be registered.
    buffers: KVec<Buffer>,
}

impl Region {
    fn raw(&self) -> Result<*mut sys::ib_mr> {
        Some(self.raw).filter(|raw| !raw.is_null()).ok_or(ENOENT)
    }

    /// Maps a new buffer, from `skip` bytes into its list. `shift` is then added to the address.
    pub(crate) fn map(&mut self, arguments: Arguments<'_>, reply: &mut Reply) -> Result {
        let (raw, number) = (self.raw()?, self.buffers.len());
        let page_size = arguments.get("page_size").unwrap_or(PAGE_SIZE as u32);
        let mut skip = arguments.or_zero("skip");
        self.buffers.reserve(1, GFP_KERNEL)?;
        // SAFETY: By the invariant the region is live. It keeps the buffer, whose list is mapped.
        let (entries, address, size) = unsafe {
            let mut buffer = Buffer::new((*raw).device, arguments)?;
            let (list, count) = (buffer.list.as_mut_ptr(), buffer.list.len() as c_int);
            self.buffers.push_within_capacity(buffer)?;
            let entries = sys::ib_map_mr_sg(raw, list, count, &mut skip, page_size);
            (*raw).iova = (*raw).iova.wrapping_add(arguments.or_zero("shift"));
            (entries, (*raw).iova, (*raw).length)
        };
        to_result(entries)?;
        Ok(write!(reply, "[{number},{entries},{address},{size}]")?)
    }

    /// Replies with the size of a buffer's pages, and their hash.
    pub(crate) fn digest(&self, arguments: Arguments<'_>, reply: &mut Reply) -> Result {
        let buffer = self.buffers.get(arguments.or_zero::<usize>("buffer"));
        let buffer = buffer.ok_or(ENOENT)?;
        let size = size_of_val(&*buffer.words);
        Ok(write!(reply, "[{size},{}]", buffer.digest())?)
    }

    pub(crate) fn deregister(&mut self) {
        let raw = mem::replace(&mut self.raw, null_mut());
        if !raw.is_null() {
            // SAFETY: The region was live, and is forgotten.
            unsafe { sys::ib_dereg_mr(raw) };
        }
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        self.deregister();
    }
}

/// Those of all endpoints, so that one can name another's.
pub(crate) struct Regions([Option<Region>; 16]);

impl Regions {
    pub(crate) const fn new() -> Self {
        Self([const { None }; 16])
    }

    /// Replies with the region's number and its key. [`Self::release`] must follow.
    pub(crate) fn allocate(
        &mut self,
        endpoint: &Endpoint,
        arguments: Arguments<'_>,
        reply: &mut Reply,
    ) -> Result {
        let mut slots = self.0.iter_mut().enumerate();
        let (number, slot) = slots.find(|(_, slot)| slot.is_none()).ok_or(ENOSPC)?;
        let (pd, pages) = (endpoint.pd, arguments.or_zero("pages"));
        // SAFETY: An endpoint's domain is live.
        let (raw, key) = unsafe {
            let raw = from_err_ptr(sys::ib_alloc_mr(pd, sys::IB_MR_TYPE_MEM_REG, pages))?;
            (raw, (*raw).rkey)
        };
        *slot = Some(Region {
            pd,
            raw,
            buffers: KVec::new(),
        });
        Ok(write!(reply, "[{number},{key}]")?)
    }

    pub(crate) fn get(&mut self, arguments: Arguments<'_>) -> Result<&mut Region> {
        let slot = self.0.get_mut(arguments.or_zero::<usize>("region"));
        slot.and_then(Option::as_mut).ok_or(ENOENT)
    }

    pub(crate) fn raw(&self, arguments: Arguments<'_>) -> Result<*mut sys::ib_mr> {
        let slot = self.0.get(arguments.or_zero::<usize>("region"));
        slot.and_then(Option::as_ref).ok_or(ENOENT)?.raw()
    }

    /// Destroys the regions of an endpoint that is about to close.
    pub(crate) fn release(&mut self, endpoint: &Endpoint) {
        for slot in &mut self.0 {
            slot.take_if(|region| region.pd == endpoint.pd);
        }
    }
}

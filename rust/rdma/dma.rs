// SPDX-License-Identifier: GPL-2.0

//! Memory that stays mapped for an adapter.

use core::ptr::NonNull;
use kernel::{bindings, page::PAGE_SIZE, prelude::*, sync::Arc};
use netdev::page_pool::Fragment;

use crate::Device;

/// Memory as the CPU and the adapter find it.
#[derive(Clone, Copy)]
pub struct Cell {
    /// For the CPU.
    pub cpu: NonNull<u8>,
    /// For the adapter.
    pub dma: u64,
}

/// An array of `SIZE`-byte cells that need no synchronising. It takes only single pages.
pub struct Cells<const SIZE: usize> {
    pages: KVec<Cell>,
    device: Arc<Device>,
}

// SAFETY: The memory is not tied to a thread.
unsafe impl<const SIZE: usize> Send for Cells<SIZE> {}

impl<const SIZE: usize> Cells<SIZE> {
    const PER_PAGE: usize = PAGE_SIZE / SIZE;

    /// Allocates at least `count` zeroed cells.
    pub fn new(device: &Arc<Device>, count: usize) -> Result<Self> {
        let pages = count.div_ceil(Self::PER_PAGE);
        let mut this = Self {
            pages: KVec::with_capacity(pages, GFP_KERNEL)?,
            device: device.clone(),
        };
        for _ in 0..pages {
            let page = this.allocate_page().ok_or(ENOMEM)?;
            this.pages.push_within_capacity(page)?;
        }
        Ok(this)
    }

    fn raw_dma_device(&self) -> Option<*mut sys::device> {
        let device = self.device.dma_device()?;
        Some(core::ptr::from_ref(device).cast_mut().cast())
    }

    fn allocate_page(&self) -> Option<Cell> {
        let mut dma = 0;
        let cpu = match self.raw_dma_device() {
            // SAFETY: The device is valid.
            Some(device) => unsafe {
                sys::dma_alloc_coherent(device, PAGE_SIZE, &mut dma, bindings::GFP_KERNEL)
            },
            None => {
                // SAFETY: There are no preconditions.
                let cpu = unsafe { sys::rs_alloc_zeroed_page() };
                dma = cpu.expose_provenance() as u64;
                cpu
            }
        };
        NonNull::new(cpu.cast()).map(|cpu| Cell { cpu, dma })
    }

    /// The cell at `index`, which is valid for as long as `self` is.
    #[inline]
    pub fn get(&self, index: usize) -> Option<Cell> {
        let page = self.pages.get(index / Self::PER_PAGE)?;
        let offset = index % Self::PER_PAGE * SIZE;
        Some(Cell {
            // SAFETY: The offset is within the page.
            cpu: unsafe { page.cpu.add(offset) },
            dma: page.dma.wrapping_add(offset as u64),
        })
    }

    /// Gives the memory up for good, to an adapter that may still use it.
    pub fn leak(&mut self) {
        self.pages.clear();
    }
}

impl<const SIZE: usize> Drop for Cells<SIZE> {
    fn drop(&mut self) {
        for page in &self.pages {
            let cpu = page.cpu.as_ptr().cast();
            match self.raw_dma_device() {
                // SAFETY: `allocate_page` made it this way.
                Some(device) => unsafe { sys::dma_free_coherent(device, PAGE_SIZE, cpu, page.dma) },
                // SAFETY: `allocate_page` made it this way.
                None => unsafe { sys::free_pages(cpu.addr(), 0) },
            }
        }
    }
}

/// Who may use a receive buffer.
#[derive(Clone, Copy)]
pub(crate) enum Owner {
    Cpu,
    Adapter,
}

impl Owner {
    /// Synchronises the first `len` bytes of `buffer` for this owner.
    ///
    /// # Safety
    ///
    /// Its pool must have mapped it for `device`, to receive, and it must be that long.
    #[inline]
    pub(crate) unsafe fn take(self, device: &Device, buffer: &Fragment, len: usize) {
        let sync = match self {
            Self::Cpu => sys::ib_dma_sync_single_for_cpu,
            Self::Adapter => sys::ib_dma_sync_single_for_device,
        };
        // SAFETY: By the caller's guarantees.
        unsafe {
            sync(
                device.as_raw(),
                buffer.dma_address(),
                len,
                sys::DMA_FROM_DEVICE,
            )
        }
    }
}

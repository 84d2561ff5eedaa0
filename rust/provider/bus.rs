// SPDX-License-Identifier: GPL-2.0

//! The adapter's place in the device tree, and its way to memory.

use crate::mr;
use core::ptr;
use kernel::{device, error::to_result, faux, prelude::*, types::Opaque};

/// What the addresses in work requests are.
#[derive(Clone, Copy, PartialEq)]
pub enum Addressing {
    /// Kernel pointers: the RDMA core bypasses the DMA API.
    Virtual,
    /// What the DMA API gives out, bounce buffers included.
    Dma,
}

impl Addressing {
    /// Finds where the CPU sees the memory that the adapter knows as `address`.
    #[inline]
    pub(crate) fn resolve(self, address: u64) -> *mut u8 {
        match self {
            Self::Virtual => address as *mut u8,
            // SAFETY: This only computes. A `Parent` has neither an IOMMU nor a bus offset, so its
            // DMA addresses are physical.
            Self::Dma => unsafe { sys::rs_phys_to_virt(address) }.cast(),
        }
    }
}

/// Stands in for the PCI function of a real adapter.
pub(crate) struct Parent {
    device: faux::Registration,
    _dma_parameters: KBox<Opaque<sys::device_dma_parameters>>,
}

impl Parent {
    pub(crate) fn new(name: &CStr) -> Result<Self> {
        let parameters = sys::device_dma_parameters {
            max_segment_size: u32::MAX,
            // A bounce buffer that moved data within its page would put gaps into a page list.
            min_align_mask: mr::SMALLEST_PAGE - 1,
            ..Default::default()
        };
        let parameters = KBox::new(Opaque::new(parameters), GFP_KERNEL)?;
        let raw_parameters = parameters.get();
        let parent = Self {
            device: faux::Registration::new(name, None)?,
            _dma_parameters: parameters,
        };
        let raw = parent.as_raw();
        // SAFETY: The device is ours and has no mappings yet. `drop` takes the parameters back.
        to_result(unsafe {
            (*raw).dma_parms = raw_parameters;
            sys::dev_set_dma_coherent(raw);
            sys::dma_coerce_mask_and_coherent(raw, u64::MAX)
        })?;
        Ok(parent)
    }

    pub(crate) fn as_raw(&self) -> *mut sys::device {
        let device: &device::Device<device::Bound> = self.device.as_ref().as_ref();
        // `Device` is a transparent wrapper of an `Opaque`.
        ptr::from_ref(device).cast_mut().cast()
    }
}

impl Drop for Parent {
    fn drop(&mut self) {
        // SAFETY: The device is still there. A page pool may keep it after the parameters are gone.
        unsafe { (*self.as_raw()).dma_parms = ptr::null_mut() };
    }
}

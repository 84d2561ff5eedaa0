// SPDX-License-Identifier: GPL-2.0

//! Protection domains.

use kernel::{error::from_err_ptr, prelude::*, sync::Arc};

use crate::Device;

/// The scope within which queue pairs, address handles and memory keys work together.
pub struct ProtectionDomain {
    pub(crate) raw: *mut sys::ib_pd,
    pub(crate) device: Arc<Device>,
}

// SAFETY: Verbs may be called from any thread.
unsafe impl Send for ProtectionDomain {}
// SAFETY: The core counts a domain's users atomically, and nothing else in it changes.
unsafe impl Sync for ProtectionDomain {}

impl ProtectionDomain {
    /// Allocates a domain that gives peers no access to memory. `rdma resource` shows `owner`.
    pub fn new(device: &Arc<Device>, owner: &'static CStr) -> Result<Arc<Self>> {
        // SAFETY: The device is valid, and the name outlives the domain.
        let raw = unsafe { sys::__ib_alloc_pd(device.as_raw(), 0, owner.as_char_ptr()) };
        let raw = from_err_ptr(raw)?;
        let device = device.clone();
        Ok(Arc::new(Self { raw, device }, GFP_KERNEL)?)
    }

    /// It is valid for as long as `self` is.
    pub fn as_raw(&self) -> *mut sys::ib_pd {
        self.raw
    }

    /// The adapter.
    pub fn device(&self) -> &Arc<Device> {
        &self.device
    }

    /// The key of all DMA-mapped memory.
    pub fn local_key(&self) -> u32 {
        // SAFETY: The domain is valid.
        unsafe { (*self.raw).local_dma_lkey }
    }

    /// The name given to [`Self::new`].
    pub(crate) fn owner(&self) -> *const c_char {
        // SAFETY: The domain is valid.
        unsafe { (*self.raw).res.kern_name }
    }
}

impl Drop for ProtectionDomain {
    fn drop(&mut self) {
        // SAFETY: The domain is ours, and each object in it held a reference to `self`.
        unsafe { sys::ib_dealloc_pd(self.raw) }
    }
}

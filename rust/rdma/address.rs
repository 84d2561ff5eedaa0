// SPDX-License-Identifier: GPL-2.0

//! Address handles: where a datagram goes.

use core::mem::ManuallyDrop;
use kernel::{
    error::from_err_ptr,
    impl_has_work, new_work,
    prelude::*,
    sync::Arc,
    workqueue::{Work, WorkItem},
};

use crate::{Path, ProtectionDomain, SourceGid};

/// The adapter's object, with the work item that will destroy it.
#[pin_data(PinnedDrop)]
struct Handle {
    #[pin]
    work: Work<Self>,
    raw: *mut sys::ib_ah,
    domain: Arc<ProtectionDomain>,
}

// SAFETY: Verbs may be called from any thread.
unsafe impl Send for Handle {}
// SAFETY: An address handle never changes.
unsafe impl Sync for Handle {}

impl_has_work! { impl HasWork<Self> for Handle { self.work } }

impl WorkItem for Handle {
    type Pointer = Pin<KBox<Self>>;

    fn run(this: Self::Pointer) {
        drop(this);
    }
}

#[pinned_drop]
impl PinnedDrop for Handle {
    fn drop(self: Pin<&mut Self>) {
        // SAFETY: The handle is ours, and each send that used it held a reference.
        unsafe { sys::rdma_destroy_ah(self.raw, sys::RDMA_DESTROY_AH_SLEEPABLE) };
    }
}

/// A [`Path`] that the adapter knows.
///
/// The last reference usually goes with a send completion. Not every provider can destroy a handle
/// there, so dropping one leaves that to a work item.
pub struct AddressHandle {
    handle: ManuallyDrop<Pin<KBox<Handle>>>,
    path: Path,
}

impl AddressHandle {
    /// Makes a handle for sends from `source` along `path`.
    pub fn new(
        domain: &Arc<ProtectionDomain>,
        source: &SourceGid,
        path: Path,
    ) -> Result<Arc<Self>> {
        if !Arc::ptr_eq(&domain.device, &source.port.device) {
            return Err(EXDEV);
        }
        let mut attributes = path.attributes(source)?;

        let handle = try_pin_init!(Handle {
            work <- new_work!("AddressHandle"),
            domain: domain.clone(),
            // SAFETY: The domain and the GID entry are valid, and of one device. The handle takes
            // its own reference to the entry.
            raw: from_err_ptr(unsafe {
                sys::rdma_create_ah(domain.raw, &mut attributes, sys::RDMA_CREATE_AH_SLEEPABLE)
            })?,
        });
        let handle = ManuallyDrop::new(KBox::pin_init(handle, GFP_KERNEL)?);
        Ok(Arc::new(Self { handle, path }, GFP_KERNEL)?)
    }

    /// What the adapter was given.
    pub fn path(&self) -> &Path {
        &self.path
    }

    #[inline]
    pub(crate) fn as_raw(&self) -> *mut sys::ib_ah {
        self.handle.raw
    }

    #[inline]
    pub(crate) fn domain(&self) -> &Arc<ProtectionDomain> {
        &self.handle.domain
    }
}

impl Drop for AddressHandle {
    fn drop(&mut self) {
        // SAFETY: The field is not used again.
        let handle = unsafe { ManuallyDrop::take(&mut self.handle) };
        // The work may run at once, and the queue must outlive the call.
        let device = handle.domain.device.clone();
        device.lifetime().reaper.enqueue(handle);
    }
}

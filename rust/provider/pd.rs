// SPDX-License-Identifier: GPL-2.0

//! Protection domains and their keys.
//!
//! The adapter has no reserved local key, so the core gives each domain one region that covers all
//! DMA addresses. Beside that region's key, a domain has its [`Regions`].

use crate::{device::Device, object::Object, region::Regions, Provider};
use kernel::{error::from_result, prelude::*, sync::Arc};

/// The keys to all DMA addresses.
#[derive(Clone, Copy)]
pub(crate) struct Keys {
    pub(crate) local: u32,
    /// Present if the consumer has opened all of its memory to peers.
    pub(crate) remote: Option<u32>,
}

impl Keys {
    /// # Safety
    ///
    /// `pd` must be a live domain.
    pub(crate) unsafe fn of(pd: *const sys::ib_pd) -> Self {
        // SAFETY: The domain is live, and these fields are written only as it is made.
        unsafe {
            let open = (*pd).flags & sys::IB_PD_UNSAFE_GLOBAL_RKEY != 0;
            Self {
                local: (*pd).local_dma_lkey,
                remote: open.then_some((*pd).unsafe_global_rkey),
            }
        }
    }
}

pub(crate) type PdObject = Object<sys::ib_pd, Arc<Regions>>;

pub(crate) fn install<P: Provider>(operations: &mut sys::ib_device_ops) {
    operations.size_ib_pd = PdObject::SIZE;
    operations.alloc_pd = Some(create::<P>);
    operations.dealloc_pd = Some(destroy);
}

/// # Safety
///
/// Only for the RDMA core to call.
unsafe extern "C" fn create<P: Provider>(raw: *mut sys::ib_pd, _user: *mut sys::ib_udata) -> c_int {
    // SAFETY: The core passes a new domain of our device.
    let device = unsafe { Device::<P>::from_raw((*raw).device) };
    from_result(|| {
        let regions = Regions::new(device.description.addressing, device.provider.clone())?;
        // SAFETY: The core has allocated `size_ib_pd` bytes.
        unsafe { PdObject::init(raw, regions) };
        Ok(0)
    })
}

/// # Safety
///
/// Only for the RDMA core to call.
unsafe extern "C" fn destroy(raw: *mut sys::ib_pd, _user: *mut sys::ib_udata) -> c_int {
    // SAFETY: The core passes a domain of ours, and frees it next.
    drop(unsafe { PdObject::take(raw) });
    0
}

// SPDX-License-Identifier: GPL-2.0

//! Protection domains and their keys.
//!
//! The adapter has no reserved local key, so the core gives each domain one region that covers all
//! DMA addresses. That region's key is all there is to a domain.

use crate::{device::Device, Provider};
use kernel::{prelude::*, sync::atomic::Relaxed};

/// The keys that a domain honours.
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

pub(crate) fn install<P: Provider>(operations: &mut sys::ib_device_ops) {
    operations.size_ib_pd = size_of::<sys::ib_pd>();
    operations.alloc_pd = Some(accept);
    operations.dealloc_pd = Some(accept);
    operations.get_dma_mr = Some(register::<P>);
    operations.dereg_mr = Some(deregister);
    // Kernel consumers pass over a device that lacks this.
    operations.reg_user_mr = Some(refuse_user_memory);
}

extern "C" fn accept(_pd: *mut sys::ib_pd, _user: *mut sys::ib_udata) -> c_int {
    0
}

/// # Safety
///
/// Only for the RDMA core to call.
unsafe extern "C" fn register<P: Provider>(pd: *mut sys::ib_pd, _access: c_int) -> *mut sys::ib_mr {
    // SAFETY: The core passes a domain of our device.
    let device = unsafe { Device::<P>::from_raw((*pd).device) };
    // The low byte of a key is the consumer's.
    let key = device.last_key.fetch_add(1, Relaxed).wrapping_add(1) << u8::BITS;
    let region = sys::ib_mr {
        lkey: key,
        rkey: key,
        ..Default::default()
    };
    KBox::new(region, GFP_KERNEL).map_or(ENOMEM.to_ptr(), KBox::into_raw)
}

/// # Safety
///
/// Only for the RDMA core to call.
unsafe extern "C" fn deregister(region: *mut sys::ib_mr, _user: *mut sys::ib_udata) -> c_int {
    // SAFETY: Every region comes from `register`, and the core is done with this one.
    drop(unsafe { KBox::from_raw(region) });
    0
}

extern "C" fn refuse_user_memory(
    _pd: *mut sys::ib_pd,
    _start: u64,
    _length: u64,
    _address: u64,
    _access: c_int,
    _handle: *mut sys::ib_dmah,
    _user: *mut sys::ib_udata,
) -> *mut sys::ib_mr {
    EOPNOTSUPP.to_ptr()
}

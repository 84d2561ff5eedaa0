// SPDX-License-Identifier: GPL-2.0

//! The verbs for memory regions.

use crate::{
    device::Device,
    object::Object,
    pd::{Keys, PdObject},
    region::{index_of, Access, Binding, Layout, Regions},
    Provider,
};
use core::slice;
use kernel::{
    error::{from_result, to_result},
    prelude::*,
    sync::{atomic::Relaxed, Arc},
};

/// A region's pages may have any power of two from this up as their size.
pub(crate) const SMALLEST_PAGE: u32 = 4096;

/// Every `ib_mr` has its index behind it, since the consumer may change the keys.
type MrObject = Object<sys::ib_mr, u32>;

pub(crate) fn install<P: Provider>(operations: &mut sys::ib_device_ops) {
    operations.get_dma_mr = Some(cover_everything::<P>);
    operations.alloc_mr = Some(allocate::<P>);
    operations.map_mr_sg = Some(map);
    operations.dereg_mr = Some(deregister);
    // Kernel consumers pass over a device that lacks this.
    operations.reg_user_mr = Some(refuse_user_memory);
}

fn next_key<P>(device: &Device<P>) -> u32 {
    device.last_key.fetch_add(1, Relaxed).wrapping_add(1) << u8::BITS
}

fn new_object(key: u32) -> Result<KBox<MrObject>> {
    let core = sys::ib_mr {
        lkey: key,
        rkey: key,
        ..Default::default()
    };
    Ok(KBox::new(Object::new(core, index_of(key)), GFP_KERNEL)?)
}

fn hand_over(object: Result<KBox<MrObject>>) -> *mut sys::ib_mr {
    object.map_or_else(Error::to_ptr, |object| KBox::into_raw(object).cast())
}

/// # Safety
///
/// `raw` must be one of our regions, which the core has taken on, and be live for `'a`.
unsafe fn locate<'a>(raw: *mut sys::ib_mr) -> (&'a Arc<Regions>, u32) {
    // SAFETY: The caller guarantees the region, which its domain outlives.
    unsafe { (PdObject::get((*raw).pd), *MrObject::get(raw)) }
}

/// # Safety
///
/// Only for the RDMA core to call.
unsafe extern "C" fn cover_everything<P: Provider>(
    pd: *mut sys::ib_pd,
    _access: c_int,
) -> *mut sys::ib_mr {
    // SAFETY: The core passes a domain of our device.
    let device = unsafe { Device::<P>::from_raw((*pd).device) };
    hand_over(new_object(next_key(device)))
}

/// # Safety
///
/// Only for the RDMA core to call.
unsafe extern "C" fn allocate<P: Provider>(
    pd: *mut sys::ib_pd,
    kind: sys::ib_mr_type,
    pages: u32,
) -> *mut sys::ib_mr {
    // SAFETY: The core passes a live domain of our device.
    let (device, keys, regions) = unsafe {
        let device = Device::<P>::from_raw((*pd).device);
        (device, Keys::of(pd), PdObject::get(pd))
    };
    if kind != sys::IB_MR_TYPE_MEM_REG || pages > device.description.max_region_pages {
        return EINVAL.to_ptr();
    }
    let add = || loop {
        let key = next_key(device);
        let object = new_object(key)?;
        // Once the keys have wrapped around, some are still in use.
        if key != keys.local {
            match regions.add(key, pages as usize) {
                Err(error) if error == EEXIST => {}
                result => return result.map(|()| object),
            }
        }
    };
    hand_over(add())
}

/// What `ib_sg_to_pages` is given for a region: the slots that are still to be filled.
type Collector<'a> = Object<sys::ib_mr, slice::IterMut<'a, u64>>;

/// # Safety
///
/// `raw` must be a [`Collector`] that nothing else is using.
unsafe extern "C" fn collect(raw: *mut sys::ib_mr, page: u64) -> c_int {
    // SAFETY: The caller guarantees it.
    let slot = unsafe { Collector::get_mut(raw) }.next();
    crate::errno(slot.map(|slot| *slot = page).ok_or(ENOMEM))
}

/// # Safety
///
/// Only for the RDMA core to call.
unsafe extern "C" fn map(
    raw: *mut sys::ib_mr,
    list: *mut sys::scatterlist,
    count: c_int,
    offset: *mut c_uint,
) -> c_int {
    // SAFETY: The core passes a live region of ours.
    let ((regions, index), page_size) = unsafe { (locate(raw), (*raw).page_size) };
    let mut mapped = 0;
    let fill = |pages: &mut [u64]| {
        if !page_size.is_power_of_two() || page_size < SMALLEST_PAGE {
            return Err(EINVAL);
        }
        let core = sys::ib_mr {
            page_size,
            ..Default::default()
        };
        let mut collector = Collector::new(core, pages.iter_mut());
        let collector = (&raw mut collector).cast::<sys::ib_mr>();
        // SAFETY: The list and the offset are the consumer's arguments, and the collector is what
        // `collect` expects. While the consumer maps a region, it leaves that to us.
        let (base, length) = unsafe {
            mapped = sys::ib_sg_to_pages(collector, list, count, offset, Some(collect));
            ((*raw).iova, (*raw).length) = ((*collector).iova, (*collector).length);
            ((*raw).iova, (*raw).length)
        };
        to_result(mapped)?;
        let page_size = u64::from(page_size);
        Ok(Layout {
            page_size,
            offset: base & (page_size - 1),
            length,
        })
    };
    let result = regions.map(index, fill);
    from_result(|| result.map(|()| mapped))
}

/// Reads a request to register.
///
/// # Safety
///
/// `request` must be one that a consumer is posting to one of our queue pairs.
#[inline(never)]
pub(crate) unsafe fn parse(request: &sys::ib_reg_wr) -> Result<(Binding, Access)> {
    let raw = request.mr;
    if raw.is_null() {
        return Err(EINVAL);
    }
    // SAFETY: The consumer names a live region of this device.
    let ((regions, index), base) = unsafe { (locate(raw), (*raw).iova) };
    let binding = Binding {
        index,
        mappings: regions.mappings(index),
        key: request.key,
        base,
    };
    Ok((binding, Access::new(request.access as u32)))
}

/// # Safety
///
/// Only for the RDMA core to call.
unsafe extern "C" fn deregister(raw: *mut sys::ib_mr, _user: *mut sys::ib_udata) -> c_int {
    // SAFETY: Every region comes from `hand_over`, and the core is done with this one.
    unsafe {
        let (regions, index) = locate(raw);
        regions.remove(index);
        drop(KBox::from_raw(raw.cast::<MrObject>()));
    }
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

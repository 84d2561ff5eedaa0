// SPDX-License-Identifier: GPL-2.0

//! Paths, and the address handles that hold them.

use crate::{device::Device, object::Object, pd::Keys, port, Activity, Provider};
use kernel::{
    error::from_result,
    prelude::*,
    sync::{
        atomic::{AtomicFlag, Relaxed},
        Arc,
    },
};

/// A subnet prefix in the high half and a GUID in the low, or a multicast group.
pub type Gid = u128;

/// What goes into a global route header.
#[derive(Clone, Copy)]
#[expect(missing_docs)]
pub struct GlobalRoute {
    pub destination: Gid,
    /// An index into the port's GID table.
    pub source_index: u8,
    pub flow_label: u32,
    pub traffic_class: u8,
    pub hop_limit: u8,
}

/// The way to another port, or to a group.
#[derive(Clone, Copy, Default)]
pub struct Path {
    /// The destination LID.
    pub lid: u16,
    /// Selects one of the source port's LIDs.
    pub source_bits: u8,
    /// The service level.
    pub sl: u8,
    /// Present if packets carry a global route header.
    pub global: Option<GlobalRoute>,
}

impl Path {
    pub(crate) fn from_raw(raw: &sys::rdma_ah_attr) -> Self {
        // SAFETY: Both unions consist of integers.
        let (local, gid) = unsafe { (raw.__bindgen_anon_1.ib, raw.grh.dgid.raw) };
        let global = GlobalRoute {
            destination: Gid::from_be_bytes(gid),
            source_index: raw.grh.sgid_index,
            flow_label: raw.grh.flow_label,
            traffic_class: raw.grh.traffic_class,
            hop_limit: raw.grh.hop_limit,
        };
        Self {
            lid: local.dlid,
            source_bits: local.src_path_bits,
            sl: raw.sl,
            global: (u32::from(raw.ah_flags) & sys::IB_AH_GRH != 0).then_some(global),
        }
    }

    pub(crate) fn to_raw(self) -> sys::rdma_ah_attr {
        let mut raw = sys::rdma_ah_attr {
            type_: sys::RDMA_AH_ATTR_TYPE_IB,
            port_num: port::NUMBER,
            sl: self.sl,
            ..Default::default()
        };
        raw.__bindgen_anon_1.ib = sys::ib_ah_attr {
            dlid: self.lid,
            src_path_bits: self.source_bits,
        };
        if let Some(global) = self.global {
            raw.ah_flags = sys::IB_AH_GRH as u8;
            raw.grh.dgid.raw = global.destination.to_be_bytes();
            raw.grh.sgid_index = global.source_index;
            raw.grh.flow_label = global.flow_label;
            raw.grh.traffic_class = global.traffic_class;
            raw.grh.hop_limit = global.hop_limit;
        }
        raw
    }
}

/// An address handle. Requests keep it, to find out whether it was destroyed under them.
pub(crate) struct Handle {
    path: Path,
    domain: u32,
    destroyed: AtomicFlag,
}

pub(crate) type AhObject = Object<sys::ib_ah, Arc<Handle>>;

impl Handle {
    /// The path, if the handle still exists and belongs to the domain of `keys`.
    pub(crate) fn path(&self, keys: Keys) -> Option<Path> {
        (!self.destroyed.load(Relaxed) && self.domain == keys.local).then_some(self.path)
    }
}

pub(crate) fn install<P: Provider>(operations: &mut sys::ib_device_ops) {
    operations.size_ib_ah = AhObject::SIZE;
    operations.create_ah = Some(create::<P>);
    operations.query_ah = Some(query);
    operations.destroy_ah = Some(destroy::<P>);
}

/// # Safety
///
/// Only for the RDMA core to call.
unsafe extern "C" fn create<P: Provider>(
    ah: *mut sys::ib_ah,
    init: *mut sys::rdma_ah_init_attr,
    _user: *mut sys::ib_udata,
) -> c_int {
    // SAFETY: The core passes a new handle in a domain of our device, and its attributes.
    let (device, keys, path, flags) = unsafe {
        let path = Path::from_raw(&*(*init).ah_attr);
        let device = Device::<P>::from_raw((*ah).device);
        (device, Keys::of((*ah).pd), path, (*init).flags)
    };
    let handle = Handle {
        path,
        domain: keys.local,
        destroyed: AtomicFlag::new(false),
    };
    let may_sleep = flags & sys::RDMA_CREATE_AH_SLEEPABLE != 0;
    from_result(|| {
        let handle = Arc::new(handle, if may_sleep { GFP_KERNEL } else { GFP_ATOMIC })?;
        // SAFETY: The core has allocated `size_ib_ah` bytes.
        unsafe { AhObject::init(ah, handle) };
        device.provider.observe(Activity::AhCreated);
        Ok(0)
    })
}

/// # Safety
///
/// Only for the RDMA core to call.
unsafe extern "C" fn query(ah: *mut sys::ib_ah, out: *mut sys::rdma_ah_attr) -> c_int {
    // SAFETY: The core passes a live handle of ours, and room for its attributes.
    unsafe { out.write(AhObject::get(ah).path.to_raw()) };
    0
}

/// # Safety
///
/// Only for the RDMA core to call.
unsafe extern "C" fn destroy<P: Provider>(ah: *mut sys::ib_ah, _flags: u32) -> c_int {
    // SAFETY: The core passes a handle of our device, and frees it next.
    let (device, handle) = unsafe { (Device::<P>::from_raw((*ah).device), AhObject::take(ah)) };
    handle.destroyed.store(true, Relaxed);
    device.provider.observe(Activity::AhDestroyed);
    0
}

// SPDX-License-Identifier: GPL-2.0

//! Adapters and their ports.

use core::ptr::NonNull;
use kernel::{
    error::to_result,
    prelude::*,
    str::CString,
    sync::{Arc, Completion},
};
use netdev::lower::LowerDevice;
use support::work::OrderedQueue;

/// What the removal of a device waits for.
#[pin_data]
pub(crate) struct Lifetime {
    /// Completed when the last handle to the device has gone.
    #[pin]
    pub(crate) released: Completion,
    /// Runs destructors that may sleep, for objects that are dropped where nothing may.
    pub(crate) reaper: OrderedQueue,
}

/// An adapter.
///
/// # Invariants
///
/// The client's `remove` callback for `raw` does not return before this is dropped. Until then it
/// also keeps `lifetime` alive.
pub struct Device {
    raw: NonNull<sys::ib_device>,
    lifetime: NonNull<Lifetime>,
}

// SAFETY: Verbs may be called from any thread.
unsafe impl Send for Device {}
// SAFETY: Providers and the core lock what verbs share, and a `Lifetime` is `Sync`.
unsafe impl Sync for Device {}

impl Device {
    /// # Safety
    ///
    /// The caller must uphold the invariant.
    pub(crate) unsafe fn new(raw: NonNull<sys::ib_device>, lifetime: &Lifetime) -> Self {
        let lifetime = lifetime.into();
        Self { raw, lifetime }
    }

    #[inline]
    pub(crate) fn as_raw(&self) -> *mut sys::ib_device {
        self.raw.as_ptr()
    }

    pub(crate) fn lifetime(&self) -> &Lifetime {
        // SAFETY: By the invariant.
        unsafe { self.lifetime.as_ref() }
    }

    pub(crate) fn limits(&self) -> &sys::ib_device_attr {
        // SAFETY: The device is valid, and these are fixed at registration.
        unsafe { &(*self.as_raw()).attrs }
    }

    /// The device that does its DMA. A software adapter has none, and uses CPU addresses.
    #[inline]
    pub(crate) fn dma_device(&self) -> Option<&kernel::device::Device> {
        // SAFETY: The device is valid. The field is fixed at registration, and outlives it.
        unsafe {
            (*self.as_raw())
                .dma_device
                .cast::<kernel::device::Device>()
                .as_ref()
        }
    }

    /// Its parent in sysfs, such as a PCI function.
    pub fn parent(&self) -> Option<&kernel::device::Device> {
        // SAFETY: The device is valid, and holds a reference to its parent.
        unsafe {
            (*self.as_raw())
                .__bindgen_anon_1
                .dev
                .parent
                .cast::<kernel::device::Device>()
                .as_ref()
        }
    }

    /// Its name at this moment.
    pub fn name(&self) -> Result<CString> {
        // SAFETY: The device is valid. A concurrent rename can only garble the copy.
        let name = unsafe { (&raw const (*self.as_raw()).name).read_volatile() };
        let name = CStr::from_bytes_until_nul(&name).map_err(|_| EINVAL)?;
        Ok(name.try_into()?)
    }

    /// Its ports.
    pub fn ports(self: &Arc<Self>) -> impl Iterator<Item = Port> + '_ {
        let raw = self.as_raw();
        // SAFETY: The device is valid.
        let numbers = unsafe { sys::rdma_start_port(raw)..=sys::rdma_end_port(raw) };
        numbers.map(|number| Port {
            device: self.clone(),
            number,
        })
    }
}

impl Drop for Device {
    fn drop(&mut self) {
        // SAFETY: By the invariant. `remove` may free the completion as soon as it is completed,
        // which the C function allows for.
        unsafe {
            let released = &raw const (*self.lifetime.as_ptr()).released;
            kernel::bindings::complete_all(released.cast_mut().cast());
        }
    }
}

/// The state of a port at some moment.
#[derive(Clone, Copy)]
pub struct PortAttributes {
    /// The largest datagram that it carries now, in bytes.
    pub active_mtu: u32,
    /// The largest that it can be set to carry.
    pub max_mtu: u32,
    pub(crate) gid_table_len: c_int,
}

/// A port of an adapter.
///
/// # Invariants
///
/// `number` is valid for `device`.
#[derive(Clone)]
pub struct Port {
    pub(crate) device: Arc<Device>,
    pub(crate) number: u32,
}

impl Port {
    /// The adapter.
    pub fn device(&self) -> &Arc<Device> {
        &self.device
    }

    /// Its number, from one.
    pub fn number(&self) -> u32 {
        self.number
    }

    /// Whether it speaks RoCE v2.
    pub fn is_roce_v2(&self) -> bool {
        // SAFETY: By the invariants.
        unsafe { sys::rdma_protocol_roce_udp_encap(self.device.as_raw(), self.number) }
    }

    /// Asks the adapter. Some providers take the RTNL for this.
    pub fn query(&self) -> Result<PortAttributes> {
        let mut raw = sys::ib_port_attr::default();
        // SAFETY: By the invariants.
        to_result(unsafe { sys::ib_query_port(self.device.as_raw(), self.number, &mut raw) })?;
        // SAFETY: There are no preconditions.
        let bytes = |mtu| u32::try_from(unsafe { sys::ib_mtu_enum_to_int(mtu) });
        Ok(PortAttributes {
            active_mtu: bytes(raw.active_mtu)?,
            max_mtu: bytes(raw.max_mtu)?,
            gid_table_len: raw.gid_tbl_len,
        })
    }

    /// The index of a partition key in the port's table.
    pub fn find_pkey(&self, pkey: u16) -> Result<u16> {
        let (raw, mut index) = (self.device.as_raw(), 0);
        // SAFETY: By the invariants.
        to_result(unsafe { sys::ib_find_cached_pkey(raw, self.number, pkey, &mut index) })?;
        Ok(index)
    }

    /// The network device that a RoCE port shares its link with.
    pub fn netdev(&self) -> Option<LowerDevice> {
        // SAFETY: By the invariants. The call returns a reference, or null.
        unsafe {
            LowerDevice::from_held(sys::ib_device_get_netdev(self.device.as_raw(), self.number))
        }
    }
}

// SPDX-License-Identifier: GPL-2.0

//! Adapters and their ports.

use core::ptr::NonNull;
use kernel::{
    error::to_result,
    prelude::*,
    str::CString,
    sync::{Arc, Completion},
};
use netdev::lower::{LowerDevice, Namespace};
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

    /// It is valid for as long as `self` is.
    #[inline]
    pub fn as_raw(&self) -> *mut sys::ib_device {
        self.raw.as_ptr()
    }

    pub(crate) fn lifetime(&self) -> &Lifetime {
        // SAFETY: By the invariant.
        unsafe { self.lifetime.as_ref() }
    }

    /// What it can do.
    pub fn limits(&self) -> &sys::ib_device_attr {
        // SAFETY: The device is valid, and these are fixed at registration.
        unsafe { &(*self.as_raw()).attrs }
    }

    pub(crate) fn operations(&self) -> &sys::ib_device_ops {
        // SAFETY: The device is valid, and these are fixed at registration.
        unsafe { &(*self.as_raw()).ops }
    }

    pub(crate) fn driver(&self) -> sys::rdma_driver_id {
        self.operations().driver_id
    }

    /// Whether it has multicast.
    pub fn has_multicast(&self) -> bool {
        self.operations().attach_mcast.is_some()
    }

    /// Whether a reset makes a queue pair forget its requests and ready to start again. irdma
    /// reports success, but leaves it in error.
    pub fn can_reset_queue_pairs(&self) -> bool {
        self.driver() != sys::RDMA_DRIVER_IRDMA
    }

    /// Whether a retransmission repeats the registrations behind it, which then fail. Soft-RoCE
    /// does that, except past an invalidation.
    pub fn repeats_registrations(&self) -> bool {
        self.driver() == sys::RDMA_DRIVER_RXE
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
        // SAFETY: The device is valid, and holds a reference to its parent. The union begins with a
        // `struct device`; how bindgen spells that depends on the configuration.
        unsafe {
            let device = (&raw const (*self.as_raw()).__bindgen_anon_1).cast::<sys::device>();
            (*device).parent.cast::<kernel::device::Device>().as_ref()
        }
    }

    /// Its name at this moment.
    pub fn name(&self) -> Result<CString> {
        // SAFETY: The device is valid. A concurrent rename can only garble the copy.
        let name = unsafe { (&raw const (*self.as_raw()).name).read_volatile() };
        let name = CStr::from_bytes_until_nul(&name).map_err(|_| EINVAL)?;
        Ok(name.try_into()?)
    }

    /// The version of its firmware, which may be empty.
    pub fn firmware_version(&self) -> Result<CString> {
        let mut version = [0; sys::IB_FW_VERSION_NAME_MAX as usize];
        // SAFETY: The device is valid, and the buffer has the size that providers expect.
        unsafe { sys::ib_get_device_fw_str(self.as_raw(), version.as_mut_ptr()) };
        let version = CStr::from_bytes_until_nul(&version).map_err(|_| EINVAL)?;
        Ok(version.try_into()?)
    }

    /// The namespace that it has been given to, unless that is being destroyed.
    pub fn namespace(&self) -> Option<Namespace> {
        // SAFETY: The device leaves a namespace before that is freed, and only after its clients
        // have been removed.
        unsafe { Namespace::from_raw(sys::rdma_dev_net(self.as_raw())) }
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

/// How far a port has come.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum PortState {
    /// It has no physical link.
    Down,
    /// It has one, and waits for a subnet manager.
    Unconfigured,
    /// It carries traffic.
    Active,
}

pub(crate) fn mtu_in_bytes(mtu: sys::ib_mtu) -> Result<u32> {
    // SAFETY: There are no preconditions.
    Ok(unsafe { sys::ib_mtu_enum_to_int(mtu) }.try_into()?)
}

/// The state of a port at some moment.
#[derive(Clone, Copy)]
pub struct PortAttributes {
    /// How far it has come.
    pub state: PortState,
    /// Its first LID, on InfiniBand.
    pub lid: u16,
    /// The largest datagram that it carries now, in bytes.
    pub active_mtu: u32,
    /// The largest that it can be set to carry.
    pub max_mtu: u32,
    /// The speed of its link in Mbit/s, if that is known.
    pub speed: Option<u32>,
    pub(crate) gid_table_len: c_int,
}

impl PortAttributes {
    /// What to assume of a port that does not answer: it is down, and has no address.
    pub const UNKNOWN: Self = Self {
        state: PortState::Down,
        lid: 0,
        active_mtu: Port::LARGEST_MTU,
        max_mtu: Port::LARGEST_MTU,
        speed: None,
        gid_table_len: 0,
    };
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
    /// A RoCE port that has no Ethernet device reports no MTU at all.
    const SMALLEST_MTU: u32 = 256;
    const LARGEST_MTU: u32 = 4096;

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

    /// Whether it is on an InfiniBand fabric. Omni-Path, which has other addresses, is not one.
    pub fn is_infiniband(&self) -> bool {
        let raw = self.device.as_raw();
        // SAFETY: By the invariants.
        unsafe {
            sys::rdma_protocol_ib(raw, self.number) && !sys::rdma_cap_opa_mad(raw, self.number)
        }
    }

    /// Whether it shares its LID, as some virtual functions do, and so needs GIDs in every packet.
    pub(crate) fn requires_routing_header(&self) -> bool {
        // SAFETY: By the invariants.
        unsafe { sys::rdma_is_grh_required(self.device.as_raw(), self.number) }
    }

    /// The bits in which its LIDs differ.
    pub(crate) fn path_bits_mask(&self) -> Result<u8> {
        let mut count = 0;
        // SAFETY: By the invariants.
        to_result(unsafe {
            sys::ib_get_cached_lmc(self.device.as_raw(), self.number, &mut count)
        })?;
        Ok(!u8::MAX.checked_shl(count.into()).unwrap_or(0))
    }

    /// The partition key at `index` of its table.
    pub fn pkey(&self, index: u16) -> Result<u16> {
        let (raw, mut pkey) = (self.device.as_raw(), 0);
        // SAFETY: By the invariants. The call checks the index.
        to_result(unsafe { sys::ib_get_cached_pkey(raw, self.number, index.into(), &mut pkey) })?;
        Ok(pkey)
    }

    /// Asks the adapter. Some providers take the RTNL for this.
    pub fn query(&self) -> Result<PortAttributes> {
        let mut raw = sys::ib_port_attr::default();
        // SAFETY: By the invariants.
        to_result(unsafe { sys::ib_query_port(self.device.as_raw(), self.number, &mut raw) })?;
        let mut speed = sys::ib_port_speed_info::default();
        // SAFETY: Both structures are valid.
        let has_speed = unsafe { sys::ib_port_attr_to_speed_info(&mut raw, &mut speed) } == 0;
        Ok(PortAttributes {
            state: match raw.state {
                sys::IB_PORT_ACTIVE | sys::IB_PORT_ACTIVE_DEFER => PortState::Active,
                sys::IB_PORT_INIT | sys::IB_PORT_ARMED => PortState::Unconfigured,
                _ => PortState::Down,
            },
            lid: raw.lid as u16,
            active_mtu: mtu_in_bytes(raw.active_mtu).unwrap_or(Self::SMALLEST_MTU),
            max_mtu: mtu_in_bytes(raw.max_mtu).unwrap_or(Self::LARGEST_MTU),
            speed: has_speed.then(|| speed.rate.unsigned_abs().saturating_mul(100)),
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

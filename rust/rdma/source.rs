// SPDX-License-Identifier: GPL-2.0

//! The addresses that a port can send from.

use core::ptr::NonNull;
use kernel::{error::from_err_ptr, prelude::*, sync::rcu};
use netdev::lower::LowerDevice;

use crate::{Gid, Port, PortAttributes};

/// A counted reference to an entry of a port's GID table.
///
/// It keeps the entry's memory, not its use: sends from an entry that was deleted fail.
pub struct SourceGid {
    raw: NonNull<sys::ib_gid_attr>,
    pub(crate) port: Port,
}

// SAFETY: The reference can be dropped on any thread.
unsafe impl Send for SourceGid {}
// SAFETY: What we read of an entry never changes, but for `ndev`, which the core reads for us.
unsafe impl Sync for SourceGid {}

impl SourceGid {
    /// The entry at `index`. On InfiniBand the first is the port's own GID.
    pub fn at(port: &Port, index: c_int) -> Result<Self> {
        // SAFETY: The port is valid. The call checks the index, and returns a reference.
        let raw = unsafe { sys::rdma_get_gid_attr(port.device.as_raw(), port.number, index) };
        Ok(Self {
            raw: NonNull::new(from_err_ptr(raw.cast_mut())?).ok_or(ENOENT)?,
            port: port.clone(),
        })
    }

    /// The entries that `port` has now.
    pub fn all<'a>(port: &'a Port, attributes: &PortAttributes) -> impl Iterator<Item = Self> + 'a {
        (0..attributes.gid_table_len).filter_map(|index| Self::at(port, index).ok())
    }

    /// The RoCE v2 entries that `port` has now.
    pub fn all_roce_v2<'a>(
        port: &'a Port,
        attributes: &PortAttributes,
    ) -> impl Iterator<Item = Self> + 'a {
        Self::all(port, attributes).filter(|entry| entry.kind() == sys::IB_GID_TYPE_ROCE_UDP_ENCAP)
    }

    fn kind(&self) -> sys::ib_gid_type {
        // SAFETY: We own a reference.
        unsafe { (*self.as_raw()).gid_type }
    }

    pub(crate) fn as_raw(&self) -> *const sys::ib_gid_attr {
        self.raw.as_ptr()
    }

    pub(crate) fn index(&self) -> u16 {
        // SAFETY: We own a reference.
        unsafe { (*self.as_raw()).index }
    }

    /// The GID.
    pub fn gid(&self) -> Gid {
        // SAFETY: We own a reference.
        Gid::from_raw(unsafe { (*self.as_raw()).gid })
    }

    /// The device that has this address, unless the entry was deleted.
    pub fn netdev(&self) -> Option<LowerDevice> {
        let _rcu = rcu::read_lock();
        // SAFETY: We own a reference. The entry holds its device for an RCU grace period.
        unsafe {
            let device = from_err_ptr(sys::rdma_read_gid_attr_ndev_rcu(self.as_raw())).ok()?;
            sys::dev_hold(device);
            LowerDevice::from_held(device)
        }
    }
}

impl PartialEq for SourceGid {
    /// On RoCE, an address that is removed and added again is another entry, and the old one stays
    /// useless. On InfiniBand the core replaces entries whenever it rereads the table.
    fn eq(&self, other: &Self) -> bool {
        self.raw == other.raw || (self.port.is_infiniband() && self.gid() == other.gid())
    }
}

impl Clone for SourceGid {
    fn clone(&self) -> Self {
        // SAFETY: We own a reference.
        unsafe { sys::rdma_hold_gid_attr(self.as_raw()) };
        Self {
            raw: self.raw,
            port: self.port.clone(),
        }
    }
}

impl Drop for SourceGid {
    fn drop(&mut self) {
        // SAFETY: We own a reference.
        unsafe { sys::rdma_put_gid_attr(self.as_raw()) }
    }
}

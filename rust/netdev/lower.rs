// SPDX-License-Identifier: GPL-2.0

//! Other drivers' devices, on which a driver may be stacked.

use core::{mem::ManuallyDrop, net::Ipv4Addr, ptr::NonNull};
use kernel::{fmt, prelude::*, str::BStr};

use crate::Rtnl;

/// A counted reference to a network namespace.
#[derive(PartialEq, Eq)]
pub struct Namespace(NonNull<sys::net>);

// SAFETY: The reference can be dropped on any thread.
unsafe impl Send for Namespace {}
// SAFETY: Its methods only read, or count atomically.
unsafe impl Sync for Namespace {}

impl Namespace {
    /// The initial namespace.
    pub fn initial() -> Self {
        // SAFETY: `init_net` lives forever, and `get_net` returns its argument.
        Self(unsafe { NonNull::new_unchecked(sys::get_net(&raw mut sys::init_net)) })
    }

    /// The one that the caller has open as `fd`.
    pub fn from_fd(fd: i32) -> Result<Self> {
        // SAFETY: Any number is allowed. The call returns a reference.
        let raw = kernel::error::from_err_ptr(unsafe { sys::get_net_ns_by_fd(fd) })?;
        NonNull::new(raw).map(Self).ok_or(EINVAL)
    }

    /// Takes a reference, unless the namespace is being destroyed.
    ///
    /// # Safety
    ///
    /// `raw` must not have been freed.
    pub unsafe fn from_raw(raw: *mut sys::net) -> Option<Self> {
        // SAFETY: By the caller's guarantee.
        NonNull::new(unsafe { sys::maybe_get_net(raw) }).map(Self)
    }

    /// Whether userspace can still reach it, by a process, a file or a name.
    pub fn is_active(&self) -> bool {
        // SAFETY: We own a reference.
        unsafe { sys::rs_net_is_active(self.as_raw()) }
    }

    /// It is valid for as long as `self` is.
    pub fn as_raw(&self) -> *mut sys::net {
        self.0.as_ptr()
    }
}

impl Clone for Namespace {
    fn clone(&self) -> Self {
        // SAFETY: We own a reference.
        unsafe { sys::get_net(self.as_raw()) };
        Self(self.0)
    }
}

impl Drop for Namespace {
    fn drop(&mut self) {
        // SAFETY: We own a reference.
        unsafe { sys::put_net(self.as_raw()) }
    }
}

/// Tells devices apart, without keeping one alive. Never zero.
pub type DeviceId = usize;

/// The name that a device had at some moment.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Name(pub(crate) [u8; sys::IFNAMSIZ as usize]);

impl Name {
    /// Its bytes, which need not be text.
    pub fn as_bytes(&self) -> &[u8] {
        self.0.split(|&byte| byte == 0).next().unwrap_or_default()
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(BStr::from_bytes(self.as_bytes()), f)
    }
}

/// A counted reference to a device. Its unregistration waits until this is dropped.
pub struct LowerDevice(NonNull<sys::net_device>);

// SAFETY: The reference can be dropped on any thread.
unsafe impl Send for LowerDevice {}

impl LowerDevice {
    /// Takes over a reference, unless `raw` is null.
    ///
    /// # Safety
    ///
    /// The caller must own a reference to a non-null `raw`.
    pub unsafe fn from_held(raw: *mut sys::net_device) -> Option<Self> {
        NonNull::new(raw).map(Self)
    }

    /// Gives the reference up to C.
    pub fn into_raw(self) -> *mut sys::net_device {
        ManuallyDrop::new(self).as_raw()
    }

    fn as_raw(&self) -> *mut sys::net_device {
        self.0.as_ptr()
    }

    /// The identity that [notifiers](crate::notifier) report.
    pub fn id(&self) -> DeviceId {
        self.0.addr().get()
    }

    /// The name.
    pub fn name(&self, _: &Rtnl) -> Name {
        // SAFETY: The device is valid, and the RTNL protects the field.
        Name(unsafe { (*self.as_raw()).name })
    }

    /// The MTU.
    pub fn mtu(&self, _: &Rtnl) -> u32 {
        // SAFETY: The device is valid, and the RTNL protects the field.
        unsafe { (*self.as_raw()).mtu }
    }

    /// The MAC address, if this is a registered Ethernet device.
    pub fn ethernet_address(&self, _: &Rtnl) -> Option<[u8; 6]> {
        let raw = self.as_raw();
        // SAFETY: The device is valid, `dev_addr` is long enough, and the RTNL protects all three.
        unsafe {
            let usable = u32::from((*raw).reg_state) == sys::NETREG_REGISTERED
                && u32::from((*raw).type_) == sys::ARPHRD_ETHER;
            usable.then(|| *(*raw).dev_addr.cast())
        }
    }

    /// Whether the device is up and has carrier.
    pub fn is_running(&self) -> bool {
        // SAFETY: The device is valid.
        unsafe { sys::netif_running(self.as_raw()) && sys::netif_carrier_ok(self.as_raw()) }
    }

    /// Whether this is a VLAN on `other`, in the same namespace.
    pub fn is_vlan_on(&self, _: &Rtnl, other: &Self) -> bool {
        let (raw, other) = (self.as_raw(), other.as_raw());
        // SAFETY: Both are valid, and a VLAN device holds the one below it until it is freed.
        unsafe {
            sys::is_vlan_dev(raw)
                && sys::vlan_dev_real_dev(raw) == other
                && sys::dev_net(raw) == sys::dev_net(other)
        }
    }

    /// The bond that this device is part of, or else itself.
    pub fn or_bond(self, _: &Rtnl) -> Self {
        let raw = self.as_raw();
        // SAFETY: The device is valid, and the RTNL keeps its master until that is held.
        let bond = unsafe {
            if !sys::netif_is_bond_slave(raw) {
                return self;
            }
            let bond = sys::netdev_master_upper_dev_get(raw);
            sys::dev_hold(bond);
            Self::from_held(bond)
        };
        bond.unwrap_or(self)
    }

    /// The namespace, unless that is being destroyed.
    pub fn namespace(&self, _: &Rtnl) -> Option<Namespace> {
        // SAFETY: A namespace is not freed while one of its devices is referenced, and the RTNL
        // keeps the device in it.
        unsafe { Namespace::from_raw(sys::dev_net(self.as_raw())) }
    }

    /// Joins an IPv4 group, which opens the device's filter and tells switches by IGMP.
    pub fn join(&self, _: &Rtnl, group: Ipv4Addr) -> Result<Membership> {
        // SAFETY: The device is valid.
        let inet = NonNull::new(unsafe { sys::in_dev_get(self.as_raw()) }).ok_or(ENODEV)?;
        let group = u32::from_ne_bytes(group.octets());
        let membership = Membership { inet, group };
        // SAFETY: The RTNL is held, so `inet` is still the device's. The list changes under it.
        let joined = unsafe {
            sys::ip_mc_inc_group(inet.as_ptr(), group);
            // That call reports nothing, not even a failed allocation.
            let mut entry = (*inet.as_ptr()).mc_list;
            while !entry.is_null() && (*entry).multiaddr != group {
                entry = (*entry).__bindgen_anon_1.next;
            }
            !entry.is_null()
        };
        joined.then_some(membership).ok_or(ENOMEM)
    }
}

impl Drop for LowerDevice {
    fn drop(&mut self) {
        // SAFETY: We own a reference.
        unsafe { sys::dev_put(self.as_raw()) }
    }
}

/// Membership of an IPv4 group. It holds the device as a [`LowerDevice`] does.
#[must_use = "the device stays in the group until `leave` is called"]
pub struct Membership {
    inet: NonNull<sys::in_device>,
    group: sys::__be32,
}

// SAFETY: The reference can be used and dropped on any thread.
unsafe impl Send for Membership {}

impl Membership {
    /// Leaves the group.
    pub fn leave(self, _: &Rtnl) {
        // SAFETY: We own a reference, and the RTNL is held. If the device has since lost IPv4,
        // its list is empty and this does nothing.
        unsafe { sys::ip_mc_dec_group(self.inet.as_ptr(), self.group) }
    }
}

impl Drop for Membership {
    fn drop(&mut self) {
        // SAFETY: We own a reference.
        unsafe { sys::in_dev_put(self.inet.as_ptr()) }
    }
}

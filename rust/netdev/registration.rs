// SPDX-License-Identifier: GPL-2.0

//! Making devices known to the stack, and removing them.
//!
//! A registered device holds its driver. A [`Registration`] owns a parent, and a parent owns its
//! children, which netlink can also delete. However a device goes, the core's destructor releases
//! the driver, after the RTNL has been dropped.

use core::ptr;
use kernel::{error::to_result, prelude::*, sync::Arc};

use crate::{kind::LinkKind, lower::Namespace, sysfs, Device, Driver, Rtnl};

/// What callbacks find in the private area of a registered device.
pub(crate) struct Private<T: Driver> {
    device: *const Device<T>,
    driver: Arc<T>,
    _files: sysfs::Group,
}

impl<T: Driver> Private<T> {
    /// # Safety
    ///
    /// `raw` must belong to a `Device<T>`.
    #[inline]
    unsafe fn of(raw: *mut sys::net_device) -> *mut Self {
        // SAFETY: The caller guarantees that `raw` is valid.
        unsafe { (&raw mut (*raw).priv_).cast() }
    }

    /// # Safety
    ///
    /// `raw` must belong to a `Device<T>` that is being or has been registered, and whose
    /// destructor does not run during `'a`.
    #[inline]
    pub(crate) unsafe fn get<'a>(raw: *mut sys::net_device) -> (&'a Arc<T>, &'a Device<T>) {
        // SAFETY: `register` wrote the area, and `driver` keeps `device` valid.
        unsafe {
            let private = &*Self::of(raw);
            (&private.driver, &*private.device)
        }
    }

    /// # Safety
    ///
    /// Only for the core to call, as `priv_destructor`.
    unsafe extern "C" fn destroy(raw: *mut sys::net_device) {
        // SAFETY: The last reference to the device, and so the last callback, has gone. The core
        // keeps its memory until this returns, even if the driver frees it.
        let private = unsafe {
            // Netlink sets this when a new link fails late.
            (*raw).needs_free_netdev = false;
            Self::of(raw).read()
        };
        private.driver.unregistered();
    }
}

/// Registers the device of `driver`, which can be tried once, after `place` has said where.
fn register<T: Driver>(
    rtnl: &Rtnl,
    driver: &Arc<T>,
    device: &Device<T>,
    place: impl FnOnce(&mut sys::net_device),
) -> Result {
    let (raw, files) = (device.as_raw(), sysfs::Group::new(driver.files())?);
    // SAFETY: The private area began zeroed, and the RTNL orders attempts to claim it, so the
    // fields are written on a device that the stack does not know.
    unsafe {
        let private = Private::<T>::of(raw);
        if !(*private).device.is_null() {
            return Err(EBUSY);
        }
        place(&mut *raw);
        (*raw).sysfs_groups[0] = files.as_raw();
        private.write(Private {
            device,
            driver: driver.clone(),
            _files: files,
        });
        let outcome = to_result(sys::register_netdevice(raw));
        // A late failure is undone as any unregistration is. After an early one, nothing calls us.
        if device.allocation.awaits_destructor(rtnl) {
            (*raw).priv_destructor = Some(Private::<T>::destroy);
        } else {
            drop(private.read());
        }
        outcome
    }
}

/// Where a device appears.
pub struct Placement<'a> {
    /// Its network namespace.
    pub namespace: Namespace,
    /// Its parent in sysfs.
    pub parent: Option<&'a kernel::device::Device>,
    /// Its number among the parent's ports, from zero.
    pub port: u16,
}

/// A device that the stack knows. Dropping it takes the RTNL, and stops and removes the device and
/// its children.
pub struct Registration<T: Driver> {
    driver: Arc<T>,
    device: *const Device<T>,
    _kind: Option<Arc<LinkKind<T>>>,
}

// SAFETY: `device` points into what `driver` keeps alive, and both are `Send + Sync`.
unsafe impl<T: Driver> Send for Registration<T> {}
// SAFETY: As above.
unsafe impl<T: Driver> Sync for Registration<T> {}

impl<T: Driver> Registration<T> {
    /// Registers the driver's device, which must be no child. Takes the RTNL.
    pub fn new(
        driver: Arc<T>,
        placement: Placement<'_>,
        kind: Option<Arc<LinkKind<T>>>,
    ) -> Result<Self> {
        let device = driver.device();
        if device.parent().is_some() {
            return Err(EINVAL);
        }
        let place = |dev: &mut sys::net_device| {
            // SAFETY: `placement` keeps the namespace and the parent alive until registration has
            // tied the device to them.
            unsafe { sys::dev_net_set(dev, placement.namespace.as_raw()) };
            // A `kernel::device::Device` is a transparent wrapper of `struct device`.
            let parent = placement.parent.map_or(ptr::null(), ptr::from_ref);
            dev.dev.parent = parent.cast_mut().cast();
            // Old tools look for the port in `dev_id`.
            (dev.dev_port, dev.dev_id) = (placement.port, placement.port);
            dev.rtnl_link_ops = kind.as_ref().map_or(ptr::null(), |kind| kind.as_raw());
        };
        Rtnl::with(|rtnl| register(rtnl, &driver, device, place))?;
        Ok(Self {
            device,
            driver,
            _kind: kind,
        })
    }

    /// The driver.
    pub fn driver(&self) -> &Arc<T> {
        &self.driver
    }
}

impl<T: Driver> Drop for Registration<T> {
    fn drop(&mut self) {
        let mut head = sys::list_head::default();
        let head = &raw mut head;
        // SAFETY: `driver` keeps the device. Nobody else unregisters it, since its kind neither
        // deletes a parent nor lets it die with a namespace. Its children are registered.
        Rtnl::with(|_| unsafe {
            let device = &*self.device;
            ((*head).next, (*head).prev) = (head, head);
            for child in device.children.lock().iter() {
                sys::unregister_netdevice_queue(child.raw, head);
            }
            sys::unregister_netdevice_queue(device.as_raw(), head);
            sys::unregister_netdevice_many(head);
        });
    }
}

/// An entry in a parent's list, which lasts from registration until `ndo_uninit`.
pub(crate) struct Child<T> {
    raw: *mut sys::net_device,
    driver: Arc<T>,
}

// SAFETY: A `net_device` is not tied to a thread.
unsafe impl<T: Driver> Send for Child<T> {}

impl<T: Driver> Device<T> {
    /// Registers the device of a driver that has a [parent](Self::parent). Unless netlink made it,
    /// it appears in the parent's namespace.
    pub fn register_child(rtnl: &Rtnl, driver: &Arc<T>) -> Result {
        let device = driver.device();
        let parent = device.parent().ok_or(EINVAL)?.device();
        if parent.parent().is_some() || !parent.is_staying(rtnl) {
            return Err(ENODEV);
        }
        // SAFETY: The parent is registered, so its namespace has not been freed.
        let namespace = unsafe { Namespace::from_raw(sys::dev_net(parent.as_raw())) };
        let namespace = namespace.ok_or(ENODEV)?;

        parent.children.lock().reserve(1, GFP_KERNEL)?;
        register(rtnl, driver, device, |dev| {
            if !device.allocation.is_from_netlink() {
                // SAFETY: Both are valid. The parent's kind outlives its children.
                unsafe {
                    sys::dev_net_set(dev, namespace.as_raw());
                    dev.rtnl_link_ops = (*parent.as_raw()).rtnl_link_ops;
                }
            }
        })?;
        let child = Child {
            raw: device.as_raw(),
            driver: driver.clone(),
        };
        let listed = parent.children.lock().push_within_capacity(child);
        Ok(listed.inspect_err(|_| device.unregister_child(rtnl))?)
    }

    /// Removes this device, if it is a child. [`Driver::unregistered`] follows, on this thread, as
    /// it releases the RTNL.
    pub fn unregister_child(&self, rtnl: &Rtnl) {
        if self.parent().is_some() && self.is_staying(rtnl) {
            // SAFETY: The device is registered, and the RTNL is held.
            unsafe { sys::unregister_netdevice_queue(self.as_raw(), ptr::null_mut()) };
        }
    }

    pub(crate) fn leave_parent(&self, _: &Rtnl) {
        if let Some(parent) = self.parent() {
            let mut children = parent.device().children.lock();
            children.retain(|child| child.raw != self.as_raw());
        }
    }

    /// The drivers of its children, oldest first.
    pub fn children<'a>(&'a self, _: &'a Rtnl) -> impl Iterator<Item = Arc<T>> + 'a {
        (0..).map_while(|index| Some(self.children.lock().get(index)?.driver.clone()))
    }

    /// Shows `visit` the same without the RTNL, which it must not take either.
    pub fn for_each_child(&self, mut visit: impl FnMut(&T)) {
        for child in self.children.lock().iter() {
            visit(&child.driver);
        }
    }
}

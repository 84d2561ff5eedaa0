// SPDX-License-Identifier: GPL-2.0

//! Kinds of link, as in `ip link add link PARENT type KIND`.

use core::marker::PhantomData;
use kernel::{error::to_result, prelude::*, sync::Arc, types::Opaque};

use crate::{allocation::Loan, registration::Private, Blank, Driver, Refusal, Rtnl};

/// How many attributes a kind has. Each is a `u16`, and they are numbered from one.
pub const ATTRIBUTES: usize = 3;

/// The attributes of a request, in the order of their numbers.
pub type Request = [Option<u16>; ATTRIBUTES];

/// A driver whose devices netlink can change, and give children.
pub trait Kind: Driver {
    /// The name of the kind.
    const KIND: &'static CStr;

    /// Makes a child of `blank`, and [registers](crate::Device::register_child) it. After a failure
    /// that leaves it unregistered, netlink waits under the RTNL until it has been dropped.
    fn add_child(
        self: &Arc<Self>,
        rtnl: &Rtnl,
        blank: Blank<Self>,
        request: Request,
    ) -> Result<(), Refusal>;

    /// Changes attributes.
    fn change(self: &Arc<Self>, rtnl: &Rtnl, request: Request) -> Result<(), Refusal>;

    /// The attributes. May not sleep.
    fn attributes(&self) -> [u16; ATTRIBUTES];
}

/// Ownership of a kind. While it lasts no other driver can register the kind, or is loaded for it.
///
/// Only devices of a `T` point to the table, so that is the precondition of every callback here.
pub struct LinkKind<T> {
    table: Pin<KBox<Opaque<sys::rtnl_link_ops>>>,
    _driver: PhantomData<fn(T)>,
}

// SAFETY: A kind can be unregistered from any thread.
unsafe impl<T> Send for LinkKind<T> {}
// SAFETY: A shared one gives out only the address of its table.
unsafe impl<T> Sync for LinkKind<T> {}

impl<T> LinkKind<T> {
    pub(crate) fn as_raw(&self) -> *const sys::rtnl_link_ops {
        self.table.get()
    }
}

impl<T: Kind> LinkKind<T> {
    const POLICY: &'static [sys::nla_policy; ATTRIBUTES + 1] = &[sys::nla_policy {
        type_: sys::NLA_U16 as u8,
        // SAFETY: Zero asks for no further check.
        ..unsafe { core::mem::zeroed() }
    }; ATTRIBUTES + 1];

    /// Claims the kind. Fails with `EEXIST` if it is taken.
    pub fn claim() -> Result<Arc<Self>> {
        let table = sys::rtnl_link_ops {
            kind: T::KIND.as_char_ptr(),
            netns_refund: true,
            maxtype: ATTRIBUTES as c_uint,
            policy: Self::POLICY.as_ptr(),
            alloc: Some(Self::alloc),
            newlink: Some(Self::newlink),
            changelink: Some(Self::changelink),
            dellink: Some(Self::dellink),
            get_size: Some(Self::get_size),
            fill_info: Some(Self::fill_info),
            ..Default::default()
        };
        let table = KBox::pin(Opaque::new(table), GFP_KERNEL)?;
        // SAFETY: The table is pinned, and `drop` unregisters it.
        to_result(unsafe { sys::rtnl_link_register(table.get()) })?;
        let _driver = PhantomData;
        Ok(Arc::new(Self { table, _driver }, GFP_KERNEL)?)
    }

    /// A device has one queue each way, whatever was asked for.
    ///
    /// # Safety
    ///
    /// Only for the core to call, as `alloc`.
    unsafe extern "C" fn alloc(
        _: *mut *mut sys::nlattr,
        name: *const c_char,
        name_origin: c_uchar,
        _tx_queues: c_uint,
        _rx_queues: c_uint,
    ) -> *mut sys::net_device {
        // SAFETY: The core gives a name that fits.
        unsafe { Blank::<T>::allocate(name, name_origin) }
    }

    /// # Safety
    ///
    /// `data` must be null, or have been parsed by [`Self::POLICY`].
    unsafe fn request(data: *mut *mut sys::nlattr) -> Request {
        // SAFETY: By the caller's guarantee.
        core::array::from_fn(|index| unsafe {
            let attribute = (!data.is_null()).then(|| *data.add(index + 1))?;
            (!attribute.is_null()).then(|| sys::nla_get_u16(attribute))
        })
    }

    /// # Safety
    ///
    /// The arguments must be those of `newlink`.
    unsafe fn parent(
        dev: *mut sys::net_device,
        params: *mut sys::rtnl_newlink_params,
        _: &Rtnl,
    ) -> Result<&Arc<T>, Refusal> {
        // SAFETY: The core has checked the attribute. The RTNL keeps the device that is found
        // registered, and one that has our table is a `T`'s.
        unsafe {
            let link = *(*params).tb.add(sys::IFLA_LINK as usize);
            if link.is_null() {
                return Err(Refusal(EINVAL, c"name the parent with 'link DEVICE'"));
            }
            let net = sys::rtnl_newlink_link_net(params);
            let parent = sys::__dev_get_by_index(net, sys::nla_get_u32(link) as c_int);
            if parent.is_null() || (*parent).rtnl_link_ops != (*dev).rtnl_link_ops {
                return Err(Refusal(ENODEV, c"the parent is not a link of this type"));
            }
            match Private::<T>::get(parent) {
                (driver, device) if device.parent().is_none() => Ok(driver),
                _ => Err(Refusal(EINVAL, c"a child cannot have children")),
            }
        }
    }

    /// # Safety
    ///
    /// The arguments must be those of `newlink`, which must return the result.
    unsafe fn adopt(
        dev: *mut sys::net_device,
        params: *mut sys::rtnl_newlink_params,
        rtnl: &Rtnl,
    ) -> Result<(), Refusal> {
        let loan = Loan::new()?;
        // SAFETY: The device comes from `alloc`. The core frees it only after a failure, and
        // defers that to the destructor if the device awaits one.
        let (parent, request, blank) = unsafe {
            (
                Self::parent(dev, params, rtnl)?,
                Self::request((*params).data),
                Blank::<T>::from_raw(dev, Some(loan.clone()))?,
            )
        };
        let allocation = blank.allocation.clone();
        let outcome = parent.add_child(rtnl, blank, request);
        if !allocation.awaits_destructor(rtnl) {
            drop(allocation);
            loan.await_return();
            return outcome.and(Err(EINVAL.into()));
        }
        loan.keep();
        // SAFETY: The device's destructor has yet to run.
        let (_, device) = unsafe { Private::<T>::get(dev) };
        if outcome.is_err() {
            device.unregister_child(rtnl);
        }
        outcome.and(device.is_staying(rtnl).then_some(()).ok_or(ENODEV.into()))
    }

    /// # Safety
    ///
    /// Only for the core to call, as `newlink`.
    unsafe extern "C" fn newlink(
        dev: *mut sys::net_device,
        params: *mut sys::rtnl_newlink_params,
        extack: *mut sys::netlink_ext_ack,
    ) -> c_int {
        // SAFETY: The core holds the RTNL, and lends `extack`.
        unsafe { Refusal::answer(Self::adopt(dev, params, &Rtnl::assume()), extack) }
    }

    /// # Safety
    ///
    /// Only for the core to call, as `changelink`.
    unsafe extern "C" fn changelink(
        dev: *mut sys::net_device,
        _: *mut *mut sys::nlattr,
        data: *mut *mut sys::nlattr,
        extack: *mut sys::netlink_ext_ack,
    ) -> c_int {
        // SAFETY: The device is registered. The core holds the RTNL, has parsed `data`, and lends
        // `extack`.
        unsafe {
            let (driver, _) = Private::<T>::get(dev);
            Refusal::answer(driver.change(&Rtnl::assume(), Self::request(data)), extack)
        }
    }

    /// A parent belongs to its `Registration`, and this callback has no way to refuse.
    ///
    /// # Safety
    ///
    /// Only for the core to call, as `dellink`.
    unsafe extern "C" fn dellink(dev: *mut sys::net_device, batch: *mut sys::list_head) {
        // SAFETY: The device is registered, and the core holds the RTNL and lends `batch`.
        unsafe {
            if Private::<T>::get(dev).1.parent().is_some() {
                sys::unregister_netdevice_queue(dev, batch);
            }
        }
    }

    extern "C" fn get_size(_: *const sys::net_device) -> usize {
        // SAFETY: There are no preconditions.
        ATTRIBUTES * unsafe { sys::nla_total_size(size_of::<u16>() as c_int) } as usize
    }

    /// # Safety
    ///
    /// Only for the core to call, as `fill_info`.
    unsafe extern "C" fn fill_info(reply: *mut sys::sk_buff, dev: *const sys::net_device) -> c_int {
        // SAFETY: The device's destructor has yet to run.
        let (driver, _) = unsafe { Private::<T>::get(dev.cast_mut()) };
        let statuses = (1..).zip(driver.attributes()).map(|(number, value)| {
            // SAFETY: The core lends the reply.
            unsafe { sys::nla_put_u16(reply, number, value) }
        });
        statuses.min().unwrap_or(0)
    }
}

impl<T> Drop for LinkKind<T> {
    fn drop(&mut self) {
        // SAFETY: `claim` registered it. Each `Registration` held `self`, so no device is left, and
        // the call waits for the destructors of children that others have deleted.
        unsafe { sys::rtnl_link_unregister(self.table.get()) }
    }
}

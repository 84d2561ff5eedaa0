// SPDX-License-Identifier: GPL-2.0

//! The memory of a `net_device`, and who frees it.

use core::{marker::PhantomData, ptr::NonNull};
use kernel::{
    prelude::*,
    sync::{
        atomic::{AtomicFlag, Relaxed},
        Arc, Completion,
    },
};

use crate::{ethtool, operations, registration::Private, Driver, Rtnl};

/// The terms on which netlink hands over a new device: it frees one that we fail to register.
#[pin_data]
pub(crate) struct Loan {
    is_recalled: AtomicFlag,
    #[pin]
    returned: Completion,
}

impl Loan {
    /// Makes a loan that is recalled, so that no early failure frees the device.
    pub(crate) fn new() -> Result<Arc<Self>> {
        let this = pin_init!(Self {
            is_recalled: AtomicFlag::new(true),
            returned <- Completion::new(),
        });
        Arc::pin_init(this, GFP_KERNEL)
    }

    /// Makes the device ours to free. The caller must still hold its [`Allocation`].
    pub(crate) fn keep(&self) {
        self.is_recalled.store(false, Relaxed);
    }

    /// Waits until the [`Allocation`] has been dropped.
    pub(crate) fn await_return(&self) {
        self.returned.wait_for_completion();
    }
}

/// An allocated `net_device` with one transmit queue, and room for a [`Private`].
pub(crate) struct Allocation {
    raw: NonNull<sys::net_device>,
    loan: Option<Arc<Loan>>,
}

// SAFETY: A `net_device` is not tied to a thread.
unsafe impl Send for Allocation {}
// SAFETY: The type has no operation on the device but handing out the pointer.
unsafe impl Sync for Allocation {}

impl Allocation {
    #[inline]
    pub(crate) fn as_raw(&self) -> *mut sys::net_device {
        self.raw.as_ptr()
    }

    /// Whether netlink made the device, and so has chosen its namespace and kind.
    pub(crate) fn is_from_netlink(&self) -> bool {
        self.loan.is_some()
    }

    /// How far registration has come. It can change at any time, unless the RTNL is held.
    pub(crate) fn state(&self) -> sys::netdev_reg_state {
        // SAFETY: The device is valid.
        unsafe { (&raw const (*self.as_raw()).reg_state).read_volatile() }.into()
    }

    /// Whether the core will run the destructor, now or once the device is unregistered.
    pub(crate) fn awaits_destructor(&self, _: &Rtnl) -> bool {
        matches!(
            self.state(),
            sys::NETREG_REGISTERED | sys::NETREG_UNREGISTERING
        )
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        match &self.loan {
            Some(loan) if loan.is_recalled.load(Relaxed) => loan.returned.complete_all(),
            // SAFETY: The device is ours. Its registration and each `Napi` keep `self` alive, so
            // none is left.
            _ => unsafe { sys::free_netdev(self.as_raw()) },
        }
    }
}

/// A `net_device` that has yet to become a [`Device`](crate::Device).
pub struct Blank<T: Driver> {
    pub(crate) allocation: Arc<Allocation>,
    _driver: PhantomData<T>,
}

impl<T: Driver> Blank<T> {
    /// Allocates one. In `name`, `%d` stands for the first free number.
    pub fn new(name: &CStr) -> Result<Self> {
        if name.count_bytes() >= sys::IFNAMSIZ as usize {
            return Err(EINVAL);
        }
        // SAFETY: The name fits, and nobody else has the new device.
        unsafe {
            let raw = Self::allocate(name.as_char_ptr(), sys::NET_NAME_UNKNOWN as u8);
            Self::from_raw(raw, None)
        }
    }

    /// # Safety
    ///
    /// `name` must be a C string that fits `IFNAMSIZ`.
    pub(crate) unsafe fn allocate(name: *const c_char, name_origin: u8) -> *mut sys::net_device {
        let private = size_of::<Private<T>>() as c_int;
        // SAFETY: By the caller's guarantee.
        unsafe { sys::rs_alloc_netdev(private, name, name_origin, Some(Self::setup)) }
    }

    /// # Safety
    ///
    /// `raw` must be null or come from [`Self::allocate`], and be in no other `Blank`. Nobody else
    /// may free it, except after a `loan` has been returned.
    pub(crate) unsafe fn from_raw(
        raw: *mut sys::net_device,
        loan: Option<Arc<Loan>>,
    ) -> Result<Self> {
        let raw = NonNull::new(raw).ok_or(ENOMEM)?;
        Ok(Self {
            allocation: Arc::new(Allocation { raw, loan }, GFP_KERNEL)?,
            _driver: PhantomData,
        })
    }

    /// Sets what netlink checks a request against, or lets it override.
    ///
    /// # Safety
    ///
    /// `dev` must be valid, and known to nobody else.
    unsafe extern "C" fn setup(dev: *mut sys::net_device) {
        const_assert!(size_of::<T::Address>() <= sys::MAX_ADDR_LEN as usize);
        // SAFETY: By the caller's guarantees.
        let dev = unsafe { &mut *dev };
        dev.netdev_ops = operations::Tables::<T>::DEVICE;
        dev.header_ops = operations::Tables::<T>::HEADER;
        dev.ethtool_ops = ethtool::Table::<T>::OPERATIONS;
        dev.addr_len = size_of::<T::Address>() as u8;
        dev.hard_header_len = size_of::<T::Header>() as u16;
        // A device that has no queue length when this returns gets no queueing discipline.
        dev.tx_queue_len = sys::DEFAULT_TX_QUEUE_LEN;
    }

    /// The MTU that its creator asked for.
    pub fn requested_mtu(&self) -> Option<u32> {
        // SAFETY: The device is valid, and nobody else uses it yet.
        Some(unsafe { (*self.allocation.as_raw()).mtu }).filter(|&mtu| mtu != 0)
    }

    /// The address that its creator asked for.
    pub fn requested_address(&self) -> Option<T::Address> {
        // SAFETY: The device is valid, and nobody else uses it yet. `dev_addr` has `MAX_ADDR_LEN`
        // bytes, any of which make a `T::Address`.
        unsafe {
            let dev = &*self.allocation.as_raw();
            (u32::from(dev.addr_assign_type) == sys::NET_ADDR_SET)
                .then(|| dev.dev_addr.cast::<T::Address>().read_unaligned())
        }
    }
}

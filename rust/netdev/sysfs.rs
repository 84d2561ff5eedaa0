// SPDX-License-Identifier: GPL-2.0

//! A driver's own files in `/sys/class/net/NAME`.

use core::ptr;
use kernel::{
    container_of,
    prelude::*,
    str::{as_char_ptr_in_const_context, CString},
    sync::Arc,
    time::{delay::fsleep, Delta},
};

use crate::{registration::Private, Device, Driver, Refusal, Rtnl};

/// Gives the line that a file holds.
pub type Show<T> = fn(&T) -> Result<CString>;

/// Takes what was written to a file, without the white space around it. It can get the RTNL only
/// from [`Device::with_rtnl_in_sysfs`].
pub type Store<T> = fn(&Arc<T>, &str) -> Result<(), Refusal>;

/// A file that anybody may read, and root may write.
pub struct File<T> {
    raw: sys::device_attribute,
    show: Option<Show<T>>,
    store: Option<Store<T>>,
}

// SAFETY: Nothing writes to it, and its pointers are to code and static strings.
unsafe impl<T> Sync for File<T> {}

impl<T: Driver> File<T> {
    /// Describes a file.
    pub const fn new(name: &'static CStr, show: Option<Show<T>>, store: Option<Store<T>>) -> Self {
        // SAFETY: Every field is optional, and zero is its absence.
        let mut raw: sys::device_attribute = unsafe { core::mem::zeroed() };
        raw.attr.name = as_char_ptr_in_const_context(name);
        if show.is_some() {
            raw.attr.mode |= 0o444;
            raw.__bindgen_anon_1.show = Some(Self::show);
        }
        if store.is_some() {
            raw.attr.mode |= 0o200;
            raw.__bindgen_anon_2.store = Some(Self::store);
        }
        Self { raw, show, store }
    }

    /// # Safety
    ///
    /// Only for sysfs to call, on a `File<T>` in the [`Group`] of a `Device<T>`.
    unsafe extern "C" fn show(
        device: *mut sys::device,
        raw: *mut sys::device_attribute,
        page: *mut c_char,
    ) -> isize {
        // SAFETY: By the caller's guarantees. Unregistration waits for this call.
        let (this, (driver, _)) = unsafe {
            let dev = sys::rs_to_net_dev(device);
            (&*container_of!(raw, Self, raw), Private::<T>::get(dev))
        };
        match this.show.ok_or(EIO).and_then(|show| show(driver)) {
            // SAFETY: sysfs lends the page, and the format takes a C string.
            Ok(line) => unsafe {
                sys::sysfs_emit(page, c"%s\n".as_char_ptr(), line.as_char_ptr()) as isize
            },
            Err(error) => error.to_errno() as isize,
        }
    }

    /// # Safety
    ///
    /// As for [`Self::show`].
    unsafe extern "C" fn store(
        device: *mut sys::device,
        raw: *mut sys::device_attribute,
        input: *const c_char,
        len: usize,
    ) -> isize {
        // SAFETY: As in `show`. sysfs lends `len` bytes.
        let (this, (driver, device), input) = unsafe {
            (
                &*container_of!(raw, Self, raw),
                Private::<T>::get(sys::rs_to_net_dev(device)),
                core::slice::from_raw_parts(input, len),
            )
        };
        // C programs often write the end of their string too.
        let text = core::str::from_utf8(input).map(|text| text.trim_end_matches('\0').trim());
        let outcome = match (this.store, text) {
            (Some(store), Ok(text)) => store(driver, text),
            _ => Err(EINVAL.into()),
        };
        match Refusal::log(outcome, device) {
            0 => len as isize,
            error => error as isize,
        }
    }
}

/// The files of one device. The core adds them before it announces the device.
pub(crate) struct Group {
    raw: KBox<sys::attribute_group>,
    _files: KVec<*mut sys::attribute>,
}

impl Group {
    pub(crate) fn new<T: Driver>(files: impl Iterator<Item = &'static File<T>>) -> Result<Self> {
        let mut list = KVec::new();
        for file in files {
            // SAFETY: The file is valid. The pointer stays good for all of it.
            let attribute = unsafe { &raw const (*ptr::from_ref(file)).raw.attr };
            list.push(attribute.cast_mut(), GFP_KERNEL)?;
        }
        list.push(ptr::null_mut(), GFP_KERNEL)?;
        let mut raw = KBox::new(sys::attribute_group::default(), GFP_KERNEL)?;
        raw.__bindgen_anon_2.attrs = list.as_mut_ptr();
        Ok(Self { raw, _files: list })
    }

    pub(crate) fn as_raw(&self) -> *const sys::attribute_group {
        &*self.raw
    }
}

impl<T: Driver> Device<T> {
    /// Runs `f` under the RTNL as soon as it returns something, unless the device goes or a signal
    /// comes first.
    ///
    /// Unregistration holds the RTNL while it waits for the device's files, so they cannot block on
    /// it. The core's way round that gives up the protection that keeps a module's code in place.
    pub fn with_rtnl_in_sysfs<R>(&self, mut f: impl FnMut(&Rtnl) -> Option<R>) -> Result<R> {
        let is_registered = || self.allocation.state() == sys::NETREG_REGISTERED;
        loop {
            if let Some(result) = Rtnl::try_with(|rtnl| is_registered().then(|| f(rtnl))?).flatten()
            {
                return Ok(result);
            }
            if !is_registered() {
                return Err(ENODEV);
            }
            if current!().signal_pending() {
                return Err(ERESTARTSYS);
            }
            fsleep(Delta::from_millis(1));
        }
    }
}

/// Whether the writer of a file may administer the host's network.
pub fn is_network_administrator() -> bool {
    // SAFETY: There are no preconditions.
    unsafe { sys::capable(sys::CAP_NET_ADMIN as c_int) }
}

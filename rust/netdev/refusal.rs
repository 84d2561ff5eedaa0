// SPDX-License-Identifier: GPL-2.0

//! Errors that tell an administrator why.

use kernel::{alloc::AllocError, prelude::*};

use crate::{Device, Driver, Level};

/// An error and its reason, of up to 79 characters. Where no reply can carry that, it is logged.
#[derive(Clone, Copy)]
pub struct Refusal(pub Error, pub &'static CStr);

impl Refusal {
    /// Gives netlink the outcome of a request.
    ///
    /// # Safety
    ///
    /// `extack` must be null, or valid for writes.
    pub(crate) unsafe fn answer(
        outcome: Result<(), Self>,
        extack: *mut sys::netlink_ext_ack,
    ) -> c_int {
        let Err(Self(error, reason)) = outcome else {
            return 0;
        };
        if !reason.is_empty() {
            // SAFETY: By the caller's guarantee.
            unsafe { sys::rs_set_extack(extack, reason.as_char_ptr()) };
        }
        error.to_errno()
    }

    /// The same for a request that can only be answered with a number.
    pub(crate) fn log<T: Driver>(outcome: Result<(), Self>, device: &Device<T>) -> c_int {
        let Err(Self(error, reason)) = outcome else {
            return 0;
        };
        if !reason.is_empty() && crate::ratelimit() {
            device.log(Level::Notice, fmt!("{reason}"));
        }
        error.to_errno()
    }
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        Self(error, c"")
    }
}

impl From<AllocError> for Refusal {
    fn from(error: AllocError) -> Self {
        Error::from(error).into()
    }
}

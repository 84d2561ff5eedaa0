// SPDX-License-Identifier: GPL-2.0

//! Kinds of link, as in `ip link add type KIND`.

use kernel::{error::to_result, prelude::*, types::Opaque};

/// Ownership of a kind. While it lasts no other driver can register the kind, or is loaded for it.
pub struct LinkKind(Pin<KBox<Opaque<sys::rtnl_link_ops>>>);

// SAFETY: A kind can be unregistered from any thread.
unsafe impl Send for LinkKind {}
// SAFETY: The type has no methods that take `&self`.
unsafe impl Sync for LinkKind {}

impl LinkKind {
    /// Claims `name`, for links that cannot be created. Fails with `EEXIST` if it is taken.
    pub fn claim(name: &'static CStr) -> Result<Self> {
        let ops = sys::rtnl_link_ops {
            kind: name.as_char_ptr(),
            ..Default::default()
        };
        let ops = KBox::pin(Opaque::new(ops), GFP_KERNEL)?;
        // SAFETY: The structure is pinned, and `drop` unregisters it.
        to_result(unsafe { sys::rtnl_link_register(ops.get()) })?;
        Ok(Self(ops))
    }
}

impl Drop for LinkKind {
    fn drop(&mut self) {
        // SAFETY: `claim` registered it.
        unsafe { sys::rtnl_link_unregister(self.0.get()) }
    }
}

// SPDX-License-Identifier: GPL-2.0

//! Tokens that prove the calling context. Safe code only ever borrows one.

use kernel::types::{NotThreadSafe, ScopeGuard};

/// Proof that this thread holds the RTNL.
pub struct Rtnl(NotThreadSafe);

impl Rtnl {
    /// Runs `f` with the RTNL held.
    pub fn with<R>(f: impl FnOnce(&Rtnl) -> R) -> R {
        // SAFETY: The lock is taken, and then given to `run_and_unlock`.
        unsafe {
            sys::rtnl_lock();
            Self::run_and_unlock(f)
        }
    }

    /// The same, unless somebody holds it.
    pub(crate) fn try_with<R>(f: impl FnOnce(&Rtnl) -> R) -> Option<R> {
        // SAFETY: As in `with`.
        unsafe { (sys::rtnl_trylock() != 0).then(|| Self::run_and_unlock(f)) }
    }

    /// # Safety
    ///
    /// The caller must hold the RTNL, and give it up.
    unsafe fn run_and_unlock<R>(f: impl FnOnce(&Rtnl) -> R) -> R {
        // SAFETY: By the caller's guarantee.
        let _unlock = ScopeGuard::new(|| unsafe { sys::rtnl_unlock() });
        f(&Self(NotThreadSafe))
    }

    /// # Safety
    ///
    /// The RTNL must be held for as long as the token lives.
    pub(crate) unsafe fn assume() -> Self {
        Self(NotThreadSafe)
    }
}

/// Proof that this is softirq context, or that bottom halves are disabled.
pub struct Softirq(NotThreadSafe);

impl Softirq {
    /// Runs `f` with bottom halves disabled.
    pub fn with<R>(f: impl FnOnce(&Softirq) -> R) -> R {
        // SAFETY: The guard below enables them again.
        unsafe { sys::local_bh_disable() };
        // SAFETY: They were disabled above.
        let _enable = ScopeGuard::new(|| unsafe { sys::local_bh_enable() });
        f(&Self(NotThreadSafe))
    }

    /// # Safety
    ///
    /// Bottom halves must be disabled for as long as the token lives.
    #[inline]
    pub(crate) unsafe fn assume() -> Self {
        Self(NotThreadSafe)
    }
}

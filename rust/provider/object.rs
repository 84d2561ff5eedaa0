// SPDX-License-Identifier: GPL-2.0

//! Rust data behind a structure of the RDMA core.
//!
//! The core allocates and frees its objects itself, at a size that the provider names, with its
//! own structure first.

/// The layout of such an allocation. Only raw pointers to it exist, since C changes `core` at will.
#[repr(C)]
pub(crate) struct Object<C, T> {
    core: C,
    data: T,
}

impl<C, T> Object<C, T> {
    /// How much the core must allocate.
    pub(crate) const SIZE: usize = size_of::<Self>();

    /// For the few objects that the provider allocates.
    pub(crate) fn new(core: C, data: T) -> Self {
        Self { core, data }
    }

    /// Stores the data.
    ///
    /// # Safety
    ///
    /// `core` must start an allocation of [`Self::SIZE`] bytes whose data nobody uses yet.
    pub(crate) unsafe fn init(core: *mut C, data: T) {
        // SAFETY: The caller guarantees the room, and exclusive access to it.
        unsafe { (&raw mut (*core.cast::<Self>()).data).write(data) }
    }

    /// Borrows the data.
    ///
    /// # Safety
    ///
    /// `core` must have its data, from [`Self::new`] or [`Self::init`], for all of `'a`.
    #[inline]
    pub(crate) unsafe fn get<'a>(core: *mut C) -> &'a T {
        // SAFETY: The caller guarantees that the data is there.
        unsafe { &(*core.cast::<Self>()).data }
    }

    /// Borrows the data exclusively.
    ///
    /// # Safety
    ///
    /// As for [`Self::get`], and nobody else may use the data during `'a`.
    pub(crate) unsafe fn get_mut<'a>(core: *mut C) -> &'a mut T {
        // SAFETY: The caller guarantees that the data is there, and is ours alone.
        unsafe { &mut (*core.cast::<Self>()).data }
    }

    /// Moves the data out.
    ///
    /// # Safety
    ///
    /// [`Self::init`] must have been called on `core`, and nobody may use the data again.
    pub(crate) unsafe fn take(core: *mut C) -> T {
        // SAFETY: The caller guarantees that the data is there, and that this is its last use.
        unsafe { (&raw const (*core.cast::<Self>()).data).read() }
    }
}

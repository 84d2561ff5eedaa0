// SPDX-License-Identifier: GPL-2.0

//! Packets to transmit.

use core::{mem::ManuallyDrop, ptr::NonNull};
use kernel::{error::to_result, prelude::*};

use crate::Softirq;

/// Why a packet was dropped, as tracing and drop monitors show it.
#[derive(Clone, Copy)]
#[repr(u32)]
pub enum DropReason {
    /// It is shorter than its link header.
    Truncated = sys::SKB_DROP_REASON_HDR_TRUNC,
    /// The link does not carry its protocol.
    Protocol = sys::SKB_DROP_REASON_UNHANDLED_PROTO,
    /// It exceeds the MTU.
    TooBig = sys::SKB_DROP_REASON_PKT_TOO_BIG,
    /// Memory or a DMA mapping could not be had.
    NoMemory = sys::SKB_DROP_REASON_NOMEM,
    /// No path leads to its destination.
    Unreachable = sys::SKB_DROP_REASON_NEIGH_FAILED,
    /// Too many others wait for a path.
    PathQueueFull = sys::SKB_DROP_REASON_NEIGH_QUEUEFULL,
    /// The link is down, or the adapter failed to send it.
    NotReady = sys::SKB_DROP_REASON_DEV_READY,
}

/// A part of a packet's data that lies in a page.
pub struct PageRange {
    /// The page, which the packet keeps alive.
    pub page: *mut sys::page,
    /// Where the data begins in it.
    pub offset: u32,
    /// How long the data is.
    pub len: u32,
}

/// An owned packet. It should end in [`Self::consume`] or [`Self::discard`].
///
/// # Invariants
///
/// The `sk_buff` is valid and unshared. Its data may be shared with clones, and is never written.
pub struct SkBuff(NonNull<sys::sk_buff>);

// SAFETY: A packet is not tied to a thread.
unsafe impl Send for SkBuff {}

impl SkBuff {
    /// # Safety
    ///
    /// The caller must own the only reference to `raw`, and give it up.
    #[inline]
    pub(crate) unsafe fn from_raw(raw: *mut sys::sk_buff) -> Self {
        // SAFETY: A packet that the caller owns is not null.
        Self(unsafe { NonNull::new_unchecked(raw) })
    }

    #[inline]
    fn into_raw(self) -> *mut sys::sk_buff {
        ManuallyDrop::new(self).0.as_ptr()
    }

    #[inline]
    fn raw(&self) -> &sys::sk_buff {
        // SAFETY: By the invariant.
        unsafe { self.0.as_ref() }
    }

    /// The part that clones share, and in which they change counts at any time.
    #[inline]
    fn shared(&self) -> *const sys::skb_shared_info {
        self.raw().head.wrapping_add(self.raw().end as usize).cast()
    }

    /// The length of the data.
    #[inline]
    #[allow(clippy::len_without_is_empty)]
    pub fn len(&self) -> usize {
        self.raw().len as usize
    }

    /// The memory that the packet takes.
    #[inline]
    pub fn true_size(&self) -> usize {
        self.raw().truesize as usize
    }

    /// The data before the first page.
    #[inline]
    pub fn head(&self) -> &[u8] {
        let raw = self.raw();
        // SAFETY: That is the linear part, which nobody writes while the packet is being sent.
        unsafe {
            core::slice::from_raw_parts(raw.data, raw.len.wrapping_sub(raw.data_len) as usize)
        }
    }

    /// The data after [`Self::head`]. A device is given no fragment lists, so that is all of it.
    #[inline]
    pub fn pages(&self) -> impl ExactSizeIterator<Item = PageRange> + '_ {
        let shared = self.shared();
        // SAFETY: The first `nr_frags` fragments are valid, and fixed while the data is shared.
        let fragments = unsafe {
            let first = (&raw const (*shared).frags).cast::<sys::skb_frag_t>();
            core::slice::from_raw_parts(first, (*shared).nr_frags.into())
        };
        fragments.iter().map(|fragment| PageRange {
            // SAFETY: The fragment is valid. A device is given no device memory unless it asks.
            page: unsafe { sys::skb_frag_page(fragment) },
            offset: fragment.offset,
            len: fragment.len,
        })
    }

    /// Whether the sender waits to hear that its pages are free.
    #[inline]
    pub fn is_zerocopy(&self) -> bool {
        // SAFETY: The shared part is valid.
        u32::from(unsafe { (*self.shared()).flags }) & sys::SKBFL_ZEROCOPY_ENABLE != 0
    }

    /// Removes a `T` from the front of [`Self::head`].
    #[inline]
    pub fn pull<T: FromBytes>(&mut self) -> Option<T> {
        let (value, _) = T::read_from_prefix(self.head()).ok()?;
        // SAFETY: By the invariant. The head is at least that long.
        let raw = unsafe { self.0.as_mut() };
        raw.data = raw.data.wrapping_add(size_of::<T>());
        raw.len = raw.len.wrapping_sub(size_of::<T>() as u32);
        Some(value)
    }

    /// Copies all the data to `to`.
    ///
    /// # Safety
    ///
    /// `to` must be valid for writes of [`Self::len`] bytes.
    #[inline]
    pub unsafe fn copy_to(&self, to: *mut u8) -> Result {
        // SAFETY: By the invariant, and the caller's guarantee.
        to_result(unsafe { sys::skb_copy_bits(self.0.as_ptr(), 0, to.cast(), self.len() as c_int) })
    }

    /// Moves all the data into [`Self::head`].
    pub fn linearize(&mut self) -> Result {
        // SAFETY: By the invariant.
        to_result(unsafe { sys::skb_linearize(self.0.as_ptr()) })
    }

    /// Lets go of the socket, route, connection and namespace, so that holding the packet holds
    /// nothing but its memory.
    #[inline]
    pub fn detach(&mut self) {
        let raw = self.0.as_ptr();
        // SAFETY: By the invariant.
        unsafe {
            sys::skb_orphan(raw);
            sys::skb_dst_drop(raw);
            sys::nf_reset_ct(raw);
            sys::skb_ext_reset(raw);
        }
    }

    /// Frees a packet that was sent, through the per-CPU cache that frees in batches.
    #[inline]
    pub fn consume(self, _: &Softirq) {
        // SAFETY: We own the packet. A nonzero budget says that bottom halves are off.
        unsafe { sys::napi_consume_skb(self.into_raw(), 1) }
    }

    /// Frees a packet that was not sent.
    pub fn discard(self, reason: DropReason) {
        // SAFETY: We own the packet.
        unsafe { sys::dev_kfree_skb_any_reason(self.into_raw(), reason as u32) }
    }
}

impl Drop for SkBuff {
    fn drop(&mut self) {
        // SAFETY: We own the packet. This call suits any context.
        unsafe {
            sys::dev_kfree_skb_any_reason(self.0.as_ptr(), sys::SKB_DROP_REASON_NOT_SPECIFIED)
        }
    }
}

// SPDX-License-Identifier: GPL-2.0

//! A received datagram, while it is still in its slot.

use core::ops::Range;
use kernel::prelude::*;
use netdev::{page_pool::Fragment, Softirq};

use super::{Buffers, Slot};
use crate::{dma::Owner, Gid};

/// The ends of a datagram, from its routing header.
pub struct Route {
    /// The port that sent it.
    pub source: Gid,
    /// The port or group that it was sent to.
    pub destination: Gid,
}

/// A received datagram. Its buffer is posted again, unless it is [taken](Self::take).
///
/// # Invariants
///
/// `completion` is that of a successful receive into `slot`, which the adapter has finished with.
/// It wrote at least `len` bytes of data there.
pub struct Datagram<'a> {
    completion: *const sys::ib_wc,
    len: usize,
    slot: &'a mut Slot,
    buffers: &'a mut Buffers,
}

impl<'a> Datagram<'a> {
    /// # Safety
    ///
    /// `completion` must be as the invariant says, and valid for `'a`.
    #[inline]
    pub(super) unsafe fn new(
        completion: *const sys::ib_wc,
        slot: &'a mut Slot,
        buffers: &'a mut Buffers,
    ) -> Self {
        let mut this = Self {
            completion,
            len: 0,
            slot,
            buffers,
        };
        this.len = this.wire_len().min(this.buffers.mtu);
        this.pass_to(Owner::Cpu);
        this
    }

    /// Synchronises the part of the buffer that was written.
    #[inline]
    fn pass_to(&self, owner: Owner) {
        let len = self.range().end;
        if let Some(device) = self.buffers.mapped_for.as_ref().filter(|_| len > 0) {
            // SAFETY: The pool mapped the buffer for this device, to receive.
            unsafe { owner.take(device, &self.slot.buffer, len) }
        }
    }

    #[inline]
    fn range(&self) -> Range<usize> {
        self.buffers.offset..self.buffers.offset.wrapping_add(self.len)
    }

    #[inline]
    fn wire_len(&self) -> usize {
        // SAFETY: A successful receive sets this field.
        (unsafe { (*self.completion).byte_len } as usize).saturating_sub(super::HEADER_LEN)
    }

    #[inline]
    fn flags(&self) -> c_int {
        // SAFETY: A successful receive sets this field.
        unsafe { (*self.completion).wc_flags }
    }

    /// The queue pair that sent it.
    #[inline]
    pub fn source_qpn(&self) -> u32 {
        // SAFETY: A successful receive sets this field.
        unsafe { (*self.completion).src_qp }
    }

    /// The LID that sent it. RoCE has none.
    #[inline]
    pub fn source_lid(&self) -> Option<u16> {
        // SAFETY: A successful receive on InfiniBand sets this field.
        (!self.buffers.is_roce).then(|| unsafe { (*self.completion).slid } as u16)
    }

    /// Whether it exceeds the MTU, and so has lost its end.
    #[inline]
    pub fn is_truncated(&self) -> bool {
        self.wire_len() > self.len
    }

    /// Whether the adapter has found its IP and its TCP or UDP checksum right.
    #[inline]
    pub fn is_verified(&self) -> bool {
        self.flags() & self.buffers.verified_flag != 0
    }

    /// The data.
    #[inline]
    pub fn bytes(&self) -> &[u8] {
        // SAFETY: By the invariant.
        unsafe {
            core::slice::from_raw_parts(
                self.slot.buffer.address().add(self.buffers.offset),
                self.len,
            )
        }
    }

    /// Whether it has a [`Self::route`]. Every multicast has, and so has all on RoCE.
    #[inline]
    pub fn has_route(&self) -> bool {
        self.flags() & sys::IB_WC_GRH as c_int != 0
    }

    /// Its ends.
    #[inline(never)]
    pub fn route(&self) -> Option<Route> {
        let header = self
            .slot
            .header
            .map_or(self.slot.buffer.address(), |cell| cell.cpu.as_ptr());
        // SAFETY: The adapter has written a routing header. An IPv4 one takes the last 20 bytes
        // and leaves the rest undefined, which the core knows how to tell from the other kinds.
        self.has_route().then(|| unsafe {
            let ipv4_at =
                |offset| Gid::from_ipv4(header.add(offset).cast::<[u8; 4]>().read().into());
            let gid_at = |offset| header.add(offset).cast::<Gid>().read();
            if self.buffers.is_roce && sys::ib_get_rdma_header_version(header.cast()) == 4 {
                Route {
                    source: ipv4_at(32),
                    destination: ipv4_at(36),
                }
            } else {
                Route {
                    source: gid_at(8),
                    destination: gid_at(24),
                }
            }
        })
    }

    /// Takes the buffer and the range of the data in it, if another can be had in its place. The
    /// queue thus never runs short.
    #[inline]
    pub fn take(self, softirq: &Softirq) -> Option<(Fragment, Range<usize>)> {
        let fresh = self.buffers.pool.try_allocate(softirq)?;
        let range = self.range();
        // The fresh buffer is the adapter's already.
        let mut this = core::mem::ManuallyDrop::new(self);
        Some((core::mem::replace(&mut this.slot.buffer, fresh), range))
    }
}

impl Drop for Datagram<'_> {
    #[inline]
    fn drop(&mut self) {
        self.pass_to(Owner::Adapter);
    }
}

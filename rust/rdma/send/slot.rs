// SPDX-License-Identifier: GPL-2.0

//! One place in the send queue: a work request, and what it holds while it is in flight.

use core::{
    mem::offset_of,
    num::{NonZeroU16, NonZeroU8},
};
use kernel::{prelude::*, sync::Arc};
use netdev::{page_pool::Fragment, skb::SkBuff};

use crate::{dma::Cell, AddressHandle};

/// A packet that the adapter reads.
pub(super) struct Held {
    pub(super) packet: SkBuff,
    /// How many of the queue's mappings are its.
    pub(super) mappings: u8,
}

/// What only some requests have.
#[derive(Default)]
pub(super) struct Burden {
    /// The packet that ends with this request.
    pub(super) held: Option<Held>,
    /// The copy that it sends, unless that is in its cell.
    pub(super) buffer: Option<Fragment>,
    /// The handle that earlier requests used and this one does not. A run of sends to one
    /// destination thus shares one reference.
    pub(super) previous_handle: Option<Arc<AddressHandle>>,
    pub(super) is_awaited: bool,
    pub(super) is_marker: bool,
}

/// The adapter reads `work` and its parts only while they are being posted.
///
/// # Invariants
///
/// The list of `work` points to `max_parts` parts, at least `MIN_PARTS`, which are this slot's.
pub(super) struct Slot {
    /// A connection looks only at the part that all requests have.
    pub(super) work: sys::ib_ud_wr,
    max_parts: c_int,
    /// For a header or a small packet.
    pub(super) cell: Cell,
    pub(super) burden: Option<Burden>,
}

// SAFETY: The pointers are only followed by the queue that owns what they point to.
unsafe impl Send for Slot {}

impl Slot {
    pub(super) const MIN_PARTS: usize = 2;

    /// # Safety
    ///
    /// `parts` must be as the invariant says, for as long as the slot is used.
    pub(super) unsafe fn new(cell: Cell, parts: &mut [sys::ib_sge], qkey: u32) -> Self {
        let mut work = sys::ib_ud_wr::default();
        work.wr.opcode = sys::IB_WR_SEND;
        work.wr.sg_list = parts.as_mut_ptr();
        work.remote_qkey = qkey;
        Self {
            work,
            max_parts: parts.len() as c_int,
            cell,
            burden: None,
        }
    }

    /// The request, as the verbs take it.
    #[inline]
    pub(super) fn as_raw(&mut self) -> *mut sys::ib_send_wr {
        (&raw mut self.work).cast()
    }

    #[inline]
    pub(super) fn burden(&mut self) -> &mut Burden {
        self.burden.get_or_insert_default()
    }

    /// Makes it send nothing, with these `IB_SEND_*` flags.
    #[inline]
    pub(super) fn clear(&mut self, flags: sys::ib_send_flags) {
        self.work.wr.num_sge = 0;
        self.work.wr.send_flags = flags as c_int;
    }

    /// Makes it a write, until it is freed. Where a datagram has its address handle and its header,
    /// a write has its address and its key, so a null handle leaves both zero.
    pub(super) fn make_write(&mut self) {
        const_assert!(size_of::<sys::ib_rdma_wr>() <= offset_of!(sys::ib_ud_wr, hlen));
        self.work.wr.opcode = sys::IB_WR_RDMA_WRITE;
    }

    /// Makes it send a header from its cell, and then data.
    #[inline]
    pub(super) fn set(
        &mut self,
        flags: sys::ib_send_flags,
        header_len: NonZeroU8,
        address: u64,
        len: NonZeroU16,
    ) {
        // SAFETY: By the invariant.
        let [header, data] = unsafe {
            &mut *self
                .work
                .wr
                .sg_list
                .cast::<[sys::ib_sge; Self::MIN_PARTS]>()
        };
        (header.addr, header.length) = (self.cell.dma, header_len.get().into());
        (data.addr, data.length) = (address, len.get().into());
        self.work.wr.num_sge = 2;
        self.work.wr.send_flags = flags as c_int;
    }

    /// Adds to what it sends. Empty parts are left out: some adapters read 2 GiB for one.
    #[inline]
    pub(super) fn add(&mut self, address: u64, len: usize) {
        let count = self.work.wr.num_sge;
        if count < self.max_parts && len > 0 {
            // SAFETY: By the invariant. The count starts at zero.
            let part = unsafe { &mut *self.work.wr.sg_list.add(count as usize) };
            (part.addr, part.length) = (address, len as u32);
            self.work.wr.num_sge = count + 1;
        }
    }
}

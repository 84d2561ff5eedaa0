// SPDX-License-Identifier: GPL-2.0

//! One place in the send queue: a work request, and what it holds while it is in flight.

use core::num::{NonZeroU16, NonZeroU8};
use kernel::{prelude::*, sync::Arc};
use netdev::{page_pool::Fragment, skb::SkBuff};

use crate::{dma::Cell, AddressHandle};

/// The most places that a send gathers from. A datagram is no larger than a page, so more are
/// rare, and allowing for them would enlarge every entry of the adapter's queue.
pub(in crate::ud) const MAX_PARTS: usize = 4;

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

/// The adapter reads `work` and `parts` only while they are being posted.
pub(super) struct Slot {
    pub(super) work: sys::ib_ud_wr,
    parts: [sys::ib_sge; MAX_PARTS],
    /// For a header or a small packet.
    pub(super) cell: Cell,
    pub(super) burden: Option<Burden>,
}

// SAFETY: The pointers are only followed by the queue that owns what they point to.
unsafe impl Send for Slot {}

impl Slot {
    pub(super) fn new(cell: Cell, lkey: u32, qkey: u32) -> Self {
        let mut work = sys::ib_ud_wr::default();
        work.wr.opcode = sys::IB_WR_SEND;
        work.remote_qkey = qkey;
        Self {
            work,
            parts: [sys::ib_sge {
                addr: 0,
                length: 0,
                lkey,
            }; MAX_PARTS],
            cell,
            burden: None,
        }
    }

    /// The request, as the verbs take it.
    #[inline]
    pub(super) fn as_raw(&mut self) -> *mut sys::ib_send_wr {
        self.work.wr.sg_list = self.parts.as_mut_ptr();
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

    /// Makes it send a header from its cell, and then data.
    #[inline]
    pub(super) fn set(
        &mut self,
        flags: sys::ib_send_flags,
        header_len: NonZeroU8,
        address: u64,
        len: NonZeroU16,
    ) {
        let [header, data, ..] = &mut self.parts;
        (header.addr, header.length) = (self.cell.dma, header_len.get().into());
        (data.addr, data.length) = (address, len.get().into());
        self.work.wr.num_sge = 2;
        self.work.wr.send_flags = flags as c_int;
    }

    /// Adds to what it sends. Empty parts are left out: some adapters read 2 GiB for one.
    #[inline]
    pub(super) fn add(&mut self, address: u64, len: usize) {
        let count = self.work.wr.num_sge;
        if let Some(part) = self.parts.get_mut(count as usize).filter(|_| len > 0) {
            (part.addr, part.length) = (address, len as u32);
            self.work.wr.num_sge = count + 1;
        }
    }
}

// SPDX-License-Identifier: GPL-2.0

//! One send work request.

use kernel::prelude::*;

/// The most places that a send gathers from. A datagram is no larger than a page, so more are
/// rare, and allowing for them would enlarge every entry of the adapter's queue.
pub(in crate::ud) const MAX_PARTS: usize = 4;

/// The adapter reads a request only while it is being posted.
#[derive(Default)]
pub(super) struct Request {
    pub(super) work: sys::ib_ud_wr,
    parts: [sys::ib_sge; MAX_PARTS],
}

// SAFETY: The pointers are only followed during a post, by the queue that owns what they point to.
unsafe impl Send for Request {}

impl Request {
    pub(super) fn new(local_key: u32, qkey: u32) -> Self {
        let mut this = Self::default();
        this.work.wr.opcode = sys::IB_WR_SEND;
        this.work.remote_qkey = qkey;
        for part in &mut this.parts {
            part.lkey = local_key;
        }
        this
    }

    /// Chains the request to `next`, and returns it as the verbs take it.
    #[inline]
    pub(super) fn link(&mut self, next: *mut sys::ib_send_wr) -> *mut sys::ib_send_wr {
        self.work.wr.next = next;
        self.work.wr.sg_list = self.parts.as_mut_ptr();
        (&raw mut self.work).cast()
    }

    /// Makes it send nothing, with these `IB_SEND_*` flags.
    #[inline]
    pub(super) fn clear(&mut self, flags: sys::ib_send_flags) {
        self.work.wr.num_sge = 0;
        self.work.wr.send_flags = flags as c_int;
    }

    /// Adds to what it sends. Empty parts are left out: some adapters read 2 GiB for one.
    #[inline]
    pub(super) fn add(&mut self, address: u64, len: usize) {
        let count = &mut self.work.wr.num_sge;
        if let Some(part) = self.parts.get_mut(*count as usize).filter(|_| len > 0) {
            (part.addr, part.length) = (address, len as u32);
            *count += 1;
        }
    }
}

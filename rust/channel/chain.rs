// SPDX-License-Identifier: GPL-2.0

//! Send requests: staging them, posting them together, and knowing which are done.

use core::ptr;
use kernel::{error::to_result, prelude::*};
use lnd_proto::fabric::Target;

/// Every kind begins with the common header.
#[repr(C)]
pub(crate) union Work {
    pub(crate) plain: sys::ib_send_wr,
    pub(crate) write: sys::ib_rdma_wr,
    pub(crate) register: sys::ib_reg_wr,
}

impl Work {
    #[inline]
    fn header(opcode: sys::ib_wr_opcode) -> sys::ib_send_wr {
        sys::ib_send_wr {
            opcode,
            ..Default::default()
        }
    }

    #[inline]
    pub(crate) fn send() -> Self {
        let plain = Self::header(sys::IB_WR_SEND);
        Self { plain }
    }

    pub(crate) fn write(to: Target) -> Self {
        let write = sys::ib_rdma_wr {
            wr: Self::header(sys::IB_WR_RDMA_WRITE),
            remote_addr: to.address,
            rkey: to.key,
        };
        Self { write }
    }

    pub(crate) fn register(mr: *mut sys::ib_mr, key: u32, access: sys::ib_access_flags) -> Self {
        let register = sys::ib_reg_wr {
            wr: Self::header(sys::IB_WR_REG_MR),
            mr,
            key,
            access: access as c_int,
        };
        Self { register }
    }

    pub(crate) fn invalidate(key: u32) -> Self {
        let mut plain = Self::header(sys::IB_WR_LOCAL_INV);
        plain.ex.invalidate_rkey = key;
        Self { plain }
    }
}

struct Request {
    work: Work,
    data: sys::ib_sge,
}

/// A count of requests, which never wraps. Each is also its request's ID.
pub(crate) type Mark = u64;

pub(crate) struct Chain {
    staged: KVVec<Request>,
    /// How many requests there have been.
    end: Mark,
    /// How many are known to have succeeded.
    succeeded: Mark,
}

impl Chain {
    pub(crate) fn new(capacity: u32) -> Result<Self> {
        Ok(Self {
            staged: KVVec::with_capacity(capacity as usize, GFP_KERNEL)?,
            end: 0,
            succeeded: 0,
        })
    }

    #[inline]
    pub(crate) fn end(&self) -> Mark {
        self.end
    }

    /// Whether all that came before `mark` has succeeded.
    #[inline]
    pub(crate) fn has_passed(&self, mark: Mark) -> bool {
        mark <= self.succeeded
    }

    pub(crate) fn note_success(&mut self, id: Mark) {
        self.succeeded = self.succeeded.max(id.saturating_add(1));
    }

    pub(crate) fn has_room(&self, count: usize) -> bool {
        self.staged.len() + count <= self.staged.capacity()
    }

    /// Returns the mark after the request.
    ///
    /// # Safety
    ///
    /// What the request names must stay until the chain has passed that mark, or will never be
    /// posted again and its queue pair is gone.
    #[inline]
    pub(crate) unsafe fn stage(&mut self, work: Work, data: Option<sys::ib_sge>) -> Result<Mark> {
        let data = data.unwrap_or_default();
        self.staged.push_within_capacity(Request { work, data })?;
        self.end += 1;
        Ok(self.end)
    }

    /// # Safety
    ///
    /// `pair` must be valid, and always the same. After an error the chain must not be posted
    /// again, since a later completion would vouch for requests that were left out.
    #[inline]
    pub(crate) unsafe fn post(
        &mut self,
        pair: *mut sys::ib_qp,
        mut is_signaled: impl FnMut() -> bool,
    ) -> Result {
        let mut first = ptr::null_mut();
        let mut link = &raw mut first;
        let ids = self.end - self.staged.len() as u64..;
        for (Request { work, data }, id) in self.staged.iter_mut().zip(ids) {
            let header = ptr::from_mut(work).cast::<sys::ib_send_wr>();
            // SAFETY: Every kind of work begins with the header. `link` is `first`, or in the
            // request before.
            unsafe {
                (*header).__bindgen_anon_1.wr_id = id;
                (*header).num_sge = (data.length > 0).into();
                (*header).sg_list = data;
                (*header).send_flags = c_int::from(is_signaled()) * sys::IB_SEND_SIGNALED as c_int;
                *link = header;
                link = &raw mut (*header).next;
            }
        }
        if first.is_null() {
            return Ok(());
        }
        // SAFETY: By the guarantees of the callers of this and of `stage`. Requests are copied.
        let status = unsafe { sys::ib_post_send(pair, first, ptr::null_mut()) };
        self.staged.clear();
        // Some providers return a positive errno.
        to_result(-status.abs())
    }
}

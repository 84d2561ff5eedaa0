// SPDX-License-Identifier: GPL-2.0

//! What queue pairs of every kind have in common.

use core::mem::MaybeUninit;
use kernel::{
    error::{from_err_ptr, to_result},
    prelude::*,
    sync::Arc,
};

use crate::{
    cm::Status, completion::CompletionQueue, rc::SharedQueue, CompletionHandler, ProtectionDomain,
};

/// One direction of a queue pair.
pub struct Direction {
    /// How many requests it holds: a power of two.
    pub size: u32,
    /// What its completions wake.
    pub handler: Arc<dyn CompletionHandler>,
}

/// What a queue pair is made from, and must not outlive. All are of one adapter.
#[derive(Clone)]
pub(crate) struct Parts {
    pub(crate) domain: Arc<ProtectionDomain>,
    pub(crate) send_completions: Arc<CompletionQueue>,
    pub(crate) receive_completions: Arc<CompletionQueue>,
    pub(crate) shared_queue: Option<Arc<SharedQueue>>,
    /// Where the queue pair of a connection reports its events.
    pub(crate) status: Option<Arc<Status>>,
}

/// The adapter's object: a connection if it has a status, and else for datagrams.
pub(crate) struct Pair {
    pub(crate) raw: *mut sys::ib_qp,
    pub(crate) capacity: sys::ib_qp_cap,
    pub(crate) parts: Parts,
}

// SAFETY: Verbs may be called from any thread.
unsafe impl Send for Pair {}
// SAFETY: Providers lock a queue pair to post to it and to modify it.
unsafe impl Sync for Pair {}

impl Pair {
    pub(crate) fn new(
        parts: Parts,
        mut capacity: sys::ib_qp_cap,
        create_flags: u32,
    ) -> Result<Arc<Self>> {
        let mut attributes = sys::ib_qp_init_attr {
            send_cq: parts.send_completions.raw,
            recv_cq: parts.receive_completions.raw,
            cap: capacity,
            sq_sig_type: sys::IB_SIGNAL_REQ_WR,
            qp_type: sys::IB_QPT_UD,
            create_flags,
            ..Default::default()
        };
        if let Some(status) = &parts.status {
            attributes.qp_type = sys::IB_QPT_RC;
            attributes.event_handler = Some(Status::queue_pair_event);
            attributes.qp_context = Arc::as_ptr(status).cast_mut().cast();
        }
        if let Some(queue) = &parts.shared_queue {
            attributes.srq = queue.raw;
        }
        let domain = &parts.domain;
        // SAFETY: All the parts are valid, and outlive the queue pair.
        let raw = unsafe { sys::ib_create_qp_kernel(domain.raw, &mut attributes, domain.owner()) };
        let raw = from_err_ptr(raw)?;
        // An adapter may grant more than it is asked for.
        if capacity.max_inline_data > 0 {
            capacity.max_inline_data = attributes.cap.max_inline_data;
        }
        let this = Self {
            raw,
            capacity,
            parts,
        };
        Ok(Arc::new(this, GFP_KERNEL)?)
    }

    #[inline]
    pub(crate) fn number(&self) -> u32 {
        // SAFETY: The queue pair is valid.
        unsafe { (*self.raw).qp_num }
    }

    /// # Safety
    ///
    /// If `mask` has `IB_QP_AV`, the source GID in `attributes` must be null or valid.
    pub(crate) unsafe fn modify_raw(
        &self,
        attributes: &mut sys::ib_qp_attr,
        mask: c_int,
    ) -> Result {
        // SAFETY: The queue pair is valid. By the caller's guarantee, so are the attributes.
        to_result(unsafe { sys::ib_modify_qp(self.raw, attributes, mask) })
    }

    /// Changes the state, and any attributes but addresses.
    pub(crate) fn modify(
        &self,
        state: sys::ib_qp_state,
        mask: sys::ib_qp_attr_mask,
        mut attributes: sys::ib_qp_attr,
    ) -> Result {
        attributes.qp_state = state;
        let mask = (mask | sys::IB_QP_STATE) & !(sys::IB_QP_AV | sys::IB_QP_ALT_PATH);
        // SAFETY: The mask has no address.
        unsafe { self.modify_raw(&mut attributes, mask as c_int) }
    }

    /// Makes the adapter forget every request. Returns whether it did, and warns if not.
    #[must_use = "without it, no buffer may be freed"]
    pub(crate) fn reset(&self) -> bool {
        self.modify(sys::IB_QPS_RESET, 0, Default::default())
            .inspect_err(|error| {
                pr_warn!(
                    "queue pair {:#x} cannot be reset: {error:?}\n",
                    self.number()
                )
            })
            .is_ok()
    }
}

impl Drop for Pair {
    fn drop(&mut self) {
        // SAFETY: The queue pair is ours.
        if let Err(error) = to_result(unsafe { sys::ib_destroy_qp(self.raw) }) {
            // It can still raise events.
            core::mem::forget(self.parts.status.take());
            pr_warn!("leaking a queue pair that cannot be destroyed: {error:?}\n");
        }
    }
}

/// One start of a queue pair. Request IDs carry it, so that a late completion retires nothing.
#[derive(Clone, Copy)]
pub(crate) struct Generation(pub(crate) u32);

impl Generation {
    /// That of a queue that is started once.
    pub(crate) const ONLY: Self = Self(0);

    #[inline]
    pub(crate) fn request_id(self, number: u32) -> u64 {
        (u64::from(self.0) << 32) | u64::from(number)
    }

    /// The number of the request that completed and whether it succeeded, if it is one of ours.
    ///
    /// # Safety
    ///
    /// `completion` must come from a poll. Only these two fields are always set in one.
    #[inline]
    pub(crate) unsafe fn outcome(
        self,
        completion: &MaybeUninit<sys::ib_wc>,
    ) -> Option<(u32, bool)> {
        let completion = completion.as_ptr();
        // SAFETY: By the caller's guarantee.
        let (id, status) = unsafe { ((*completion).__bindgen_anon_1.wr_id, (*completion).status) };
        ((id >> 32) as u32 == self.0).then_some((id as u32, status == sys::IB_WC_SUCCESS))
    }
}

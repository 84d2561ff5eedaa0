// SPDX-License-Identifier: GPL-2.0

//! The receiving end of a connection.

use kernel::{error::to_result, prelude::*, sync::Arc};

use super::{outbound::MAX_RNR_RETRIES, receive, Endpoint, ReceiveQueue, SharedQueue};
use crate::{
    cm::{Greeting, Id, Request},
    completion::CompletionQueue,
    pair::{Pair, Parts},
    Direction,
};

/// A sender that finds no buffer tries again after 10 ms.
const RNR_TIMER: u8 = 20;
const PSN_MASK: u32 = 0xff_ffff;

/// A connection that a peer has asked for. The peer sees nothing of it until [`Self::accept`].
pub struct Inbound {
    id: Id,
    pair: Arc<Pair>,
    /// The number of the packet that was next, when last seen.
    psn: u32,
}

impl Inbound {
    /// Makes one that takes its buffers from `queue`.
    pub fn sharing(request: Request, at: &Endpoint, queue: &Arc<SharedQueue>) -> Result<Self> {
        if !Arc::ptr_eq(&queue.domain, &at.domain) {
            return Err(EXDEV);
        }
        let completions = queue.completions.clone();
        Self::new(request, at, completions, Some(queue.clone()))
    }

    /// Makes one that has a queue of its own.
    pub fn alone(
        request: Request,
        at: &Endpoint,
        receive: Direction,
    ) -> Result<(KBox<ReceiveQueue>, Self)> {
        let completions = CompletionQueue::new(&at.domain, &at.source.port, receive)?;
        let this = Self::new(request, at, completions, None)?;
        let queue = ReceiveQueue::of_pair(this.pair.clone())?;
        Ok((queue, this))
    }

    fn new(
        Request { id, .. }: Request,
        at: &Endpoint,
        completions: Arc<CompletionQueue>,
        shared_queue: Option<Arc<SharedQueue>>,
    ) -> Result<Self> {
        if !Arc::ptr_eq(&id.device, &at.domain.device) {
            return Err(EXDEV);
        }
        // Nothing is sent, but not every adapter makes an empty queue.
        let mut capacity = sys::ib_qp_cap {
            max_send_wr: 1,
            max_send_sge: 1,
            ..Default::default()
        };
        if shared_queue.is_none() {
            capacity.max_recv_wr = completions.size;
            capacity.max_recv_sge = receive::parts_of(&id.device);
        }
        let parts = Parts {
            domain: at.domain.clone(),
            send_completions: completions.clone(),
            receive_completions: completions,
            shared_queue,
            status: Some(id.status.clone()),
        };
        let pair = Pair::new(parts, capacity, 0)?;
        id.apply(&pair, sys::IB_QPS_INIT, |attributes| {
            attributes.pkey_index = at.pkey_index;
            // For the empty writes that close a gap. The domain has no key that reaches memory.
            attributes.qp_access_flags = sys::IB_ACCESS_REMOTE_WRITE as c_int;
        })?;
        let psn = support::random_u64() as u32 & PSN_MASK;
        Ok(Self { id, pair, psn })
    }

    /// Lets the peer send. From now on a change in the connection raises `flag`.
    pub fn accept(&mut self, greeting: Greeting, flag: usize) -> Result {
        self.id.status.set_flag(flag);
        self.id.apply(&self.pair, sys::IB_QPS_RTR, |attributes| {
            attributes.rq_psn = self.psn;
            attributes.min_rnr_timer = RNR_TIMER;
            attributes.max_dest_rd_atomic = 0;
        })?;
        self.id.apply(&self.pair, sys::IB_QPS_RTS, |attributes| {
            attributes.max_rd_atomic = 0;
        })?;
        let mut reply = sys::ib_cm_rep_param {
            qp_num: self.pair.number(),
            starting_psn: self.psn,
            private_data: greeting.as_ptr().cast(),
            private_data_len: size_of::<Greeting>() as u8,
            rnr_retry_count: MAX_RNR_RETRIES,
            srq: self.pair.parts.shared_queue.is_some().into(),
            ..Default::default()
        };
        // SAFETY: The ID is valid, and the call copies the rest.
        to_result(unsafe { sys::ib_send_cm_rep(self.id.as_raw(), &mut reply) })
    }

    /// Whether the peer has gone, or the queue pair has failed.
    pub fn has_ended(&self) -> bool {
        self.id.status.has_ended()
    }

    /// Whether a packet has arrived since the last call. The adapter is asked, so that receiving
    /// need keep no account.
    pub fn has_received(&mut self) -> bool {
        let (mut attributes, mut initial) = Default::default();
        let mask = sys::IB_QP_RQ_PSN as c_int;
        // SAFETY: The queue pair is valid.
        let status =
            unsafe { sys::ib_query_qp(self.pair.raw, &mut attributes, mask, &mut initial) };
        let psn = attributes.rq_psn & PSN_MASK;
        status == 0 && core::mem::replace(&mut self.psn, psn) != psn
    }

    /// Takes no more messages.
    pub fn shut(&self) -> Result {
        self.pair.modify(sys::IB_QPS_ERR, 0, Default::default())
    }

    /// Whether, since [`Self::shut`], each buffer that it took from a shared queue has completed.
    /// Dropping the connection discards its completions, so those must be polled first.
    pub fn has_left_queue(&self) -> bool {
        self.id.status.has_left_queue()
    }
}

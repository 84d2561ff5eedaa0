// SPDX-License-Identifier: GPL-2.0

//! A connection's queue pair, its completion queue, and the buffers for its messages.

use core::{mem::MaybeUninit, ptr};
use kernel::{error::to_result, prelude::*, sync::Arc};
use lnd_proto::{
    fabric::{Completion, Shape},
    wire::MAX_MESSAGE,
};
use rdma::{Cells, CompletionQueue, Direction, Port, ProtectionDomain};

use crate::{
    chain::{Chain, Mark, Work},
    id::{Id, Status},
    named,
    regions::Regions,
    OWNER,
};

/// Set in the ID of a receive, beside its index.
const RECEIVE: u64 = 1 << 63;
const BATCH: usize = 32;

struct Receive {
    work: sys::ib_recv_wr,
    data: sys::ib_sge,
}

pub(crate) struct Queues {
    /// Null once it is destroyed.
    pair: *mut sys::ib_qp,
    /// Whether a request has failed or not been posted. From then on, nothing is posted or believed.
    has_failed: bool,
    pub(crate) chain: Chain,
    pub(crate) regions: Regions,
    receives: KVVec<Receive>,
    /// Those of the receives, then those of the sends.
    cells: Cells<MAX_MESSAGE>,
    /// For each of the latter, the end of the request that last used it.
    last_uses: KVec<Mark>,
    next_send: usize,
    batch: KVec<MaybeUninit<sys::ib_wc>>,
    completions: Arc<CompletionQueue>,
    status: Arc<Status>,
    domain: Arc<ProtectionDomain>,
}

// SAFETY: Verbs may be called from any thread, and nothing here is shared.
unsafe impl Send for Queues {}

impl Queues {
    /// Makes all but the queue pair. What does not fit the adapter gives `ENOMEM`.
    pub(crate) fn new(port: &Port, shape: Shape, status: Arc<Status>) -> Result<KBox<Self>> {
        let device = port.device();
        let size = shape.requests.saturating_add(shape.receives);
        let limits = device.limits();
        if i64::from(shape.requests.max(shape.receives)) > i64::from(limits.max_qp_wr)
            || i64::from(size) > i64::from(limits.max_cqe)
        {
            return Err(ENOMEM);
        }
        let domain = ProtectionDomain::new(device, OWNER)?;
        let handler = status.clone();
        let cells = Cells::new(device, shape.receives as usize + shape.messages as usize)?;
        let mut receives = KVVec::with_capacity(shape.receives as usize, GFP_KERNEL)?;
        for index in 0..shape.receives as usize {
            let mut work = sys::ib_recv_wr::default();
            (work.__bindgen_anon_1.wr_id, work.num_sge) = (RECEIVE | index as u64, 1);
            let data = sys::ib_sge {
                addr: cells.get(index).ok_or(EINVAL)?.dma,
                length: MAX_MESSAGE as u32,
                lkey: domain.local_key(),
            };
            receives.push_within_capacity(Receive { work, data })?;
        }
        let this = Self {
            pair: ptr::null_mut(),
            has_failed: true,
            chain: Chain::new(shape.requests)?,
            regions: Regions::new(domain.clone()),
            receives,
            cells,
            last_uses: KVec::from_elem(0, shape.messages as usize, GFP_KERNEL)?,
            next_send: 0,
            batch: KVec::from_elem(MaybeUninit::uninit(), BATCH, GFP_KERNEL)?,
            completions: CompletionQueue::new(&domain, port, Direction { size, handler })?,
            status,
            domain,
        };
        Ok(KBox::new(this, GFP_KERNEL)?)
    }

    /// Makes the queue pair.
    ///
    /// # Safety
    ///
    /// Neither may have one yet. If this succeeds, `id` must be dropped before [`Self::stop`] is
    /// called or `self` is dropped.
    pub(crate) unsafe fn attach(&mut self, id: &Id, shape: Shape) -> Result {
        let mut attributes = sys::ib_qp_init_attr {
            send_cq: self.completions.as_raw(),
            recv_cq: self.completions.as_raw(),
            cap: sys::ib_qp_cap {
                max_send_wr: shape.requests,
                max_recv_wr: shape.receives,
                max_send_sge: 1,
                max_recv_sge: 1,
                ..Default::default()
            },
            sq_sig_type: sys::IB_SIGNAL_REQ_WR,
            qp_type: sys::IB_QPT_RC,
            ..Default::default()
        };
        // SAFETY: All are valid, and ours outlive the queue pair. The call checks the adapter.
        self.pair = unsafe {
            to_result(sys::rdma_create_qp(
                id.as_raw(),
                self.domain.as_raw(),
                &mut attributes,
            ))?;
            (*id.as_raw()).qp
        };
        self.has_failed = false;
        Ok(())
    }

    /// Posts every receive. It is called once.
    pub(crate) fn start(&mut self) -> Result {
        self.completions.arm();
        self.post_receives(0..self.receives.len())
    }

    pub(crate) fn require_working(&self) -> Result {
        (!self.has_failed).then_some(()).ok_or(ENOTCONN)
    }

    /// Each of `indices` is one that the adapter does not have, and is given once.
    fn post_receives(&mut self, indices: impl Iterator<Item = usize>) -> Result {
        self.require_working()?;
        let (all, count) = (self.receives.as_mut_ptr(), self.receives.len());
        let mut first = ptr::null_mut();
        for index in indices.filter(|&index| index < count) {
            // SAFETY: The index is in bounds.
            unsafe {
                let receive = all.add(index);
                (*receive).work.sg_list = &raw mut (*receive).data;
                (*receive).work.next = first;
                first = &raw mut (*receive).work;
            }
        }
        if first.is_null() {
            return Ok(());
        }
        // SAFETY: The queue pair is working, so valid. The cells outlive it, or are leaked.
        let status = unsafe { sys::ib_post_recv(self.pair, first, ptr::null_mut()) };
        self.has_failed = status != 0;
        to_result(-status.abs())
    }

    #[inline]
    pub(crate) fn send(&mut self, fill: impl FnOnce(&mut [u8]) -> usize) -> Result {
        let last_use = self.last_uses.get_mut(self.next_send);
        let last_use = last_use.filter(|it| self.chain.has_passed(**it));
        let cell = self.cells.get(self.receives.len() + self.next_send);
        let (last_use, cell) = last_use.zip(cell).ok_or(ENOSPC)?;
        // SAFETY: The cell is initialised, and the adapter is done with it.
        let len = fill(unsafe { core::slice::from_raw_parts_mut(cell.cpu.as_ptr(), MAX_MESSAGE) });
        let data = sys::ib_sge {
            addr: cell.dma,
            length: len.min(MAX_MESSAGE) as u32,
            lkey: self.domain.local_key(),
        };
        // SAFETY: The cell is left alone until `last_use`, and outlives the queue pair.
        *last_use = unsafe { self.chain.stage(Work::send(), Some(data)) }?;
        self.next_send = (self.next_send + 1)
            .checked_rem(self.last_uses.len())
            .unwrap_or(0);
        Ok(())
    }

    #[inline]
    pub(crate) fn post(&mut self, is_signaled: impl FnMut() -> bool) -> Result {
        self.require_working()?;
        // SAFETY: The queue pair is working, so valid. After an error it is not working.
        let posted = unsafe { self.chain.post(self.pair, is_signaled) };
        self.has_failed = posted.is_err();
        posted
    }

    #[inline]
    pub(crate) fn poll(
        &mut self,
        mut each: impl FnMut(Completion<'_>) -> Result<(), lnd_proto::Error>,
    ) -> Result<(), lnd_proto::Error> {
        self.require_working().map_err(named)?;
        let (mut emptied, mut count) = ([0u16; BATCH], 0);
        let batch = self.completions.poll(&mut self.batch);
        let is_full = batch.len() == BATCH;
        // An early return leaves completions unread.
        self.has_failed = true;
        for completion in batch.iter().map(MaybeUninit::as_ptr) {
            // SAFETY: These two are set in every completion.
            let (id, status) =
                unsafe { ((*completion).__bindgen_anon_1.wr_id, (*completion).status) };
            if status != sys::IB_WC_SUCCESS {
                // SAFETY: It returns a constant of the RDMA core's, which outlives our module.
                let why = unsafe { CStr::from_char_ptr(sys::ib_wc_status_msg(status)) };
                let why = why.to_str().unwrap_or_default();
                return Err(lnd_proto::Error::LinkFailed { why });
            }
            if id & RECEIVE == 0 {
                self.chain.note_success(id);
                each(Completion::Sent(id as u32))?;
            } else if let Some((cell, place)) = self
                .cells
                .get(id as u16 as usize)
                .zip(emptied.get_mut(count))
            {
                (*place, count) = (id as u16, count + 1);
                // SAFETY: A receive that succeeds has a length. Its cell is ours until it is posted.
                each(Completion::Received(unsafe {
                    let len = MAX_MESSAGE.min((*completion).byte_len as usize);
                    core::slice::from_raw_parts(cell.cpu.as_ptr(), len)
                }))?;
            }
        }
        self.has_failed = false;
        let emptied = emptied.iter().take(count).map(|&index| index.into());
        self.post_receives(emptied).map_err(named)?;
        if is_full || self.completions.arm() {
            self.status.raise();
        }
        Ok(())
    }

    /// Destroys the queue pair and then the regions, or else leaks what they could reach.
    pub(crate) fn stop(&mut self) {
        self.has_failed = true;
        let pair = core::mem::replace(&mut self.pair, ptr::null_mut());
        // SAFETY: The queue pair is ours, and by the guarantee of `attach` its ID has gone.
        if !pair.is_null() && unsafe { sys::ib_destroy_qp(pair) } != 0 {
            pr_warn!("leaking a queue pair that cannot be destroyed\n");
            self.cells.leak();
            self.regions.leak();
        }
        // SAFETY: There is no queue pair, or no region.
        unsafe { self.regions.destroy() };
    }
}

impl Drop for Queues {
    fn drop(&mut self) {
        self.stop();
    }
}

// SPDX-License-Identifier: GPL-2.0

//! The receive queue: recycled buffers, posted in chains.
//!
//! A request scatters into up to three places. The 40-byte routing header goes to a cell, so that
//! the datagram fills a power-of-two fragment exactly. A datagram beyond the MTU spills into a
//! shared sink, so that it completes and can be counted, where it would otherwise vanish or fail
//! the queue pair. An adapter that cannot scatter gets one fragment for header and datagram.

use core::{mem::MaybeUninit, ptr};
use kernel::{error::to_result, prelude::*, sync::Arc};
use netdev::page_pool::{Fragment, PagePool, Purpose};

use super::{QueuePair, Settings};
use crate::{
    completion::{Batches, CompletionQueue},
    dma::{Cell, Cells},
    pair::Generation,
    Device, ReceiveInterrupt,
};

mod datagram;

pub use datagram::{Datagram, Route};

pub(super) const MAX_PARTS: usize = 3;

/// The space that every datagram is preceded by, whether or not it has a routing header.
const HEADER_LEN: usize = 40;
/// One cache line each.
const HEADER_CELL: usize = 64;
/// No link carries a longer datagram.
const LONGEST: usize = 4096;
/// Free pages kept for the bursts in which the stack returns them.
const SPARE_BYTES: usize = 512 << 10;
/// How many completions one poll takes, and how many buffers one post returns.
const BATCH: usize = 16;

struct Slot {
    work: sys::ib_recv_wr,
    parts: [sys::ib_sge; MAX_PARTS],
    /// For the routing header, unless that goes to the front of the buffer.
    header: Option<Cell>,
    buffer: Fragment,
    posted: bool,
}

// SAFETY: The pointers are only followed by the queue that owns what they point to.
unsafe impl Send for Slot {}

/// What all the buffers of a queue have in common.
struct Buffers {
    pool: PagePool,
    /// The adapter, unless it uses the CPU's addresses.
    mapped_for: Option<Arc<Device>>,
    /// Where the datagram begins in its buffer: after the header, if that has no cell.
    offset: usize,
    mtu: usize,
    /// The completion flag to believe about checksums, if any.
    verified_flag: c_int,
    is_roce: bool,
}

/// The receive queue of a started [`QueuePair`].
///
/// # Invariants
///
/// The adapter may write to the sink, and to the buffer and the header cell of each slot that is
/// `posted`. `idle` lists the other slots.
pub struct ReceiveQueue {
    slots: KVVec<Slot>,
    idle: KVVec<u32>,
    headers: Cells<HEADER_CELL>,
    sink: Cells<LONGEST>,
    buffers: Buffers,
    failed: bool,
    generation: Generation,
    completions: Arc<CompletionQueue>,
    pair: Arc<QueuePair>,
}

impl ReceiveQueue {
    pub(super) fn new(
        pair: &Arc<QueuePair>,
        generation: Generation,
        settings: &Settings,
    ) -> Result<KBox<Self>> {
        let device = &pair.domain().device;
        if settings.receive_size > pair.inner.capacity.max_recv_wr {
            return Err(EINVAL);
        }
        let size = settings.receive_size as usize;
        let offset = if pair.inner.capacity.max_recv_sge > 1 {
            0
        } else {
            HEADER_LEN
        };
        let mtu = settings.mtu.min(LONGEST);
        let mut this = Self {
            slots: KVVec::with_capacity(size, GFP_KERNEL)?,
            idle: KVVec::with_capacity(size, GFP_KERNEL)?,
            headers: Cells::new(device, size)?,
            sink: Cells::new(device, 1)?,
            buffers: Buffers {
                pool: PagePool::new(
                    offset + mtu,
                    SPARE_BYTES,
                    device.dma_device(),
                    Purpose::Receive,
                )?,
                mapped_for: device.dma_device().map(|_| device.clone()),
                offset,
                mtu,
                verified_flag: if pair.offloads_checksums() {
                    sys::IB_WC_IP_CSUM_OK as c_int
                } else {
                    0
                },
                is_roce: pair.port.is_roce_v2(),
            },
            failed: false,
            generation,
            completions: pair.inner.parts.receive_completions.clone(),
            pair: pair.clone(),
        };
        for index in 0..settings.receive_size {
            let slot = this.new_slot(index)?;
            this.slots.push_within_capacity(slot)?;
            this.idle.push_within_capacity(index)?;
        }
        Ok(KBox::new(this, GFP_KERNEL)?)
    }

    fn new_slot(&mut self, index: u32) -> Result<Slot> {
        let buffer = self.buffers.pool.allocate()?;
        let part = |addr, length: usize| sys::ib_sge {
            addr,
            length: length as u32,
            lkey: self.pair.domain().local_key(),
        };
        let cell = self.headers.get(index as usize).ok_or(EINVAL)?;
        let header = (self.buffers.offset == 0).then_some(cell);
        let data = part(0, buffer.size());
        let sink = part(self.sink.get(0).ok_or(EINVAL)?.dma, LONGEST);

        let needed = if buffer.size() < LONGEST { 3 } else { 2 };
        let mut work = sys::ib_recv_wr {
            num_sge: self.pair.inner.capacity.max_recv_sge.min(needed) as c_int,
            ..Default::default()
        };
        work.__bindgen_anon_1.wr_id = self.generation.request_id(index);
        Ok(Slot {
            work,
            parts: [
                header.map_or(data, |cell| part(cell.dma, HEADER_LEN)),
                data,
                sink,
            ],
            header,
            buffer,
            posted: false,
        })
    }

    pub(super) fn pair(&self) -> &Arc<QueuePair> {
        &self.pair
    }

    /// Whether the queue pair must be restarted.
    #[inline]
    pub fn has_failed(&self) -> bool {
        self.failed
    }

    /// The means to ask for a completion event.
    #[inline]
    pub fn interrupt(&self) -> ReceiveInterrupt {
        ReceiveInterrupt(self.completions.clone())
    }

    /// Posts every idle slot, as one chain.
    pub(super) fn post_all(&mut self) -> Result {
        let data_part = usize::from(self.buffers.offset == 0);
        let mut chain = ptr::null_mut();
        for &index in &self.idle {
            let slot = self.slots.get_mut(index as usize).ok_or(EINVAL)?;
            slot.parts[data_part].addr = slot.buffer.dma_address();
            slot.posted = true;
            slot.work.sg_list = slot.parts.as_mut_ptr();
            slot.work.next = chain;
            chain = &raw mut slot.work;
        }
        self.idle.clear();
        self.pair.receive_doorbells.add(1);
        let mut first_refused = ptr::null();
        // SAFETY: The memory of a `posted` slot stays until its completion or a reset, and there
        // are no more slots than the adapter's queue holds.
        to_result(unsafe { sys::ib_post_recv(self.pair.inner.raw, chain, &mut first_refused) })
    }

    /// Gives up to `budget` datagrams to `receive`, and returns how many completions that took.
    /// It is also told whether the datagram is the only one that there is.
    #[inline]
    pub fn poll(&mut self, budget: usize, mut receive: impl FnMut(Datagram<'_>, bool)) -> usize {
        let mut batches = Batches::<BATCH>::new(budget);
        let chain_len = batches.chain_len(self.slots.len());
        while let Some((completions, is_alone)) = batches.next(&self.completions) {
            for completion in completions {
                // SAFETY: It comes from a poll of our queue.
                if let Some(datagram) = unsafe { self.complete(completion) } {
                    receive(datagram, is_alone);
                }
            }
            if self.idle.len() >= chain_len && !self.failed {
                self.failed = self.post_all().is_err();
            }
        }
        batches.taken
    }

    /// Takes a slot back from the adapter.
    ///
    /// # Safety
    ///
    /// `completion` must come from a poll of the receive completion queue.
    #[inline]
    unsafe fn complete<'a>(
        &'a mut self,
        completion: &'a MaybeUninit<sys::ib_wc>,
    ) -> Option<Datagram<'a>> {
        // SAFETY: By the caller's guarantee.
        let (index, succeeded) = unsafe { self.generation.outcome(completion) }?;
        let slot = self
            .slots
            .get_mut(index as usize)
            .filter(|slot| slot.posted)?;
        slot.posted = false;
        if self.idle.push_within_capacity(index).is_err() || !succeeded {
            self.failed = true;
            return None;
        }
        // SAFETY: It succeeded, and is the first completion of this slot since it was posted.
        Some(unsafe { Datagram::new(completion.as_ptr(), slot, &mut self.buffers) })
    }

    /// Takes every slot back.
    ///
    /// # Safety
    ///
    /// The queue pair must have been reset since the last post, and nothing more may be posted.
    pub(super) unsafe fn reclaim(&mut self) {
        for slot in &mut self.slots {
            slot.posted = false;
        }
    }
}

impl Drop for ReceiveQueue {
    fn drop(&mut self) {
        let mut leaked = 0_u32;
        for slot in self.slots.drain_all().filter(|slot| slot.posted) {
            core::mem::forget(slot.buffer);
            leaked += 1;
        }
        if leaked > 0 {
            self.headers.leak();
            self.sink.leak();
            self.buffers.pool.leak();
            pr_warn!("leaking {leaked} receive buffers that the adapter may still write\n");
        }
    }
}

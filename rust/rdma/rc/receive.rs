// SPDX-License-Identifier: GPL-2.0

//! The buffers that connections receive into: one queue for all, or one for each.
//!
//! A request scatters into several pages. A message takes only those that it has filled.

use core::{
    mem::{ManuallyDrop, MaybeUninit},
    ptr,
};
use kernel::{
    error::{from_err_ptr, to_result},
    prelude::*,
    sync::Arc,
    time::{Delta, Instant, Monotonic},
};
use netdev::page_pool::{Fragment, PagePool, Purpose};

use super::{Endpoint, Message};
use crate::{
    completion::{Batches, CompletionQueue, ReceiveInterrupt},
    pair::{Generation, Pair},
    Device, Direction, ProtectionDomain,
};

pub(super) const PART_LEN: usize = 8192;
const MAX_PARTS: usize = 8;
/// Free pages kept for the bursts in which the stack returns them.
const SPARE_BYTES: usize = 4 << 20;
/// How many completions one poll takes, and how many requests one post returns.
const BATCH: usize = 8;
/// A request has been lost if the queue has gone round this often without it.
const LAPS_UNTIL_LOST: u64 = 4;
/// And if that lasts for longer than a sender goes on trying.
const TIME_UNTIL_LOST: Delta = Delta::from_secs(5);

/// How many parts a request has on `device`.
pub(super) fn parts_of(device: &Device) -> u32 {
    let limits = device.limits();
    let most = match device.has_shared_queues() {
        true => limits.max_srq_sge,
        false => limits.max_recv_sge,
    };
    most.min(MAX_PARTS as u32)
}

/// A shared receive queue, as the connections that use it see it.
pub struct SharedQueue {
    /// Null once it has been destroyed.
    pub(crate) raw: *mut sys::ib_srq,
    pub(super) completions: Arc<CompletionQueue>,
    pub(super) domain: Arc<ProtectionDomain>,
}

// SAFETY: Verbs may be called from any thread.
unsafe impl Send for SharedQueue {}
// SAFETY: Providers lock a queue to post to it.
unsafe impl Sync for SharedQueue {}

impl SharedQueue {
    /// Returns whether the adapter has let go of every buffer.
    fn destroy(&mut self) -> bool {
        let raw = core::mem::replace(&mut self.raw, ptr::null_mut());
        // SAFETY: The queue is ours. The core refuses if a queue pair could not be destroyed.
        !raw.is_null() && unsafe { sys::ib_destroy_srq_user(raw, ptr::null_mut()) } == 0
    }
}

impl Drop for SharedQueue {
    fn drop(&mut self) {
        self.destroy();
    }
}

enum Owner {
    Shared(Arc<SharedQueue>),
    Pair(Arc<Pair>),
}

struct Slot {
    work: sys::ib_recv_wr,
    parts: [sys::ib_sge; MAX_PARTS],
    buffers: KVec<Fragment>,
    /// While the adapter has it: how many requests had been posted before.
    posted: Option<u64>,
}

// SAFETY: The pointers are only followed by the queue that owns what they point to.
unsafe impl Send for Slot {}

/// The requests of a shared queue, or of one connection.
///
/// Dropping it frees their buffers, unless anything else still holds its [`SharedQueue`].
///
/// # Invariants
///
/// The adapter may write to the buffers of each slot that is `posted`. `idle` lists the others.
pub struct ReceiveQueue {
    slots: KVVec<Slot>,
    idle: KVVec<u32>,
    pool: PagePool,
    posts: u64,
    /// Since when half of the requests have seemed lost.
    short_since: Option<Instant<Monotonic>>,
    failed: bool,
    owner: ManuallyDrop<Owner>,
    completions: Arc<CompletionQueue>,
    domain: Arc<ProtectionDomain>,
}

impl ReceiveQueue {
    /// Makes a full queue for any number of connections.
    pub fn shared(at: &Endpoint, receive: Direction) -> Result<(KBox<Self>, Arc<SharedQueue>)> {
        let domain = at.domain.clone();
        let completions = CompletionQueue::new(&domain, &at.source.port, receive)?;
        let mut attributes = sys::ib_srq_init_attr {
            attr: sys::ib_srq_attr {
                max_wr: completions.size,
                max_sge: parts_of(&domain.device),
                srq_limit: 0,
            },
            srq_type: sys::IB_SRQT_BASIC,
            ..Default::default()
        };
        // SAFETY: The domain is valid, and outlives the queue.
        let raw = from_err_ptr(unsafe { sys::ib_create_srq(domain.raw, &mut attributes) })?;
        let shared = SharedQueue {
            raw,
            completions: completions.clone(),
            domain: domain.clone(),
        };
        let owner = Owner::Shared(Arc::new(shared, GFP_KERNEL)?);
        let this = Self::new(owner, completions, domain)?;
        let Owner::Shared(shared) = &*this.owner else {
            return Err(EINVAL);
        };
        let shared = shared.clone();
        Ok((this, shared))
    }

    /// Makes the one queue of `pair`, full.
    pub(super) fn of_pair(pair: Arc<Pair>) -> Result<KBox<Self>> {
        let parts = pair.parts.clone();
        Self::new(Owner::Pair(pair), parts.receive_completions, parts.domain)
    }

    fn new(
        owner: Owner,
        completions: Arc<CompletionQueue>,
        domain: Arc<ProtectionDomain>,
    ) -> Result<KBox<Self>> {
        let (size, device) = (completions.size, domain.device.dma_device());
        let mut this = Self {
            slots: KVVec::with_capacity(size as usize, GFP_KERNEL)?,
            idle: KVVec::with_capacity(size as usize, GFP_KERNEL)?,
            pool: PagePool::new(PART_LEN, SPARE_BYTES, device, Purpose::Receive)?,
            posts: 0,
            short_since: None,
            failed: false,
            owner: ManuallyDrop::new(owner),
            completions,
            domain,
        };
        for index in 0..size {
            let slot = this.new_slot(index)?;
            this.slots.push_within_capacity(slot)?;
            this.idle.push_within_capacity(index)?;
        }
        this.post_all()?;
        Ok(KBox::new(this, GFP_KERNEL)?)
    }

    fn new_slot(&mut self, index: u32) -> Result<Slot> {
        let count = parts_of(&self.domain.device) as usize;
        let mut buffers = KVec::with_capacity(count, GFP_KERNEL)?;
        for _ in 0..count {
            buffers.push_within_capacity(self.pool.allocate()?)?;
        }
        let mut work = sys::ib_recv_wr {
            num_sge: count as c_int,
            ..Default::default()
        };
        work.__bindgen_anon_1.wr_id = Generation::ONLY.request_id(index);
        let part = sys::ib_sge {
            addr: 0,
            length: PART_LEN as u32,
            lkey: self.domain.local_key(),
        };
        Ok(Slot {
            work,
            parts: [part; MAX_PARTS],
            buffers,
            posted: None,
        })
    }

    /// Whether a shared queue must be replaced. When a connection's own fails, that just ends.
    pub fn has_failed(&self) -> bool {
        self.failed && matches!(*self.owner, Owner::Shared(_))
    }

    fn fail(&mut self) {
        self.failed = true;
        if let Owner::Pair(pair) = &*self.owner {
            pair.parts.status.iter().for_each(|status| status.end());
        }
    }

    /// How many messages can be waiting in it.
    pub fn size(&self) -> usize {
        self.slots.len()
    }

    /// The means to ask for a completion event.
    #[inline]
    pub fn interrupt(&self) -> ReceiveInterrupt {
        ReceiveInterrupt(self.completions.clone())
    }

    /// Posts every idle slot, as one chain.
    fn post_all(&mut self) -> Result {
        let mut chain = ptr::null_mut();
        for &index in &self.idle {
            let slot = self.slots.get_mut(index as usize).ok_or(EINVAL)?;
            for (part, buffer) in slot.parts.iter_mut().zip(&slot.buffers) {
                part.addr = buffer.dma_address();
            }
            slot.posted = Some(self.posts);
            slot.work.sg_list = slot.parts.as_mut_ptr();
            slot.work.next = chain;
            chain = &raw mut slot.work;
        }
        self.posts += self.idle.len() as u64;
        self.idle.clear();
        let refused = &mut ptr::null();
        // SAFETY: The buffers of a `posted` slot stay until its completion, or until the adapter's
        // queue is reset or destroyed. There are no more slots than that holds.
        to_result(unsafe {
            match &*self.owner {
                Owner::Shared(queue) => sys::ib_post_srq_recv(queue.raw, chain, refused),
                Owner::Pair(pair) => sys::ib_post_recv(pair.raw, chain, refused),
            }
        })
    }

    /// A connection that stalls or ends in the middle of a message can keep its request for good.
    fn has_lost_too_many(&mut self) -> bool {
        let size = self.slots.len();
        let oldest = self.posts.saturating_sub(LAPS_UNTIL_LOST * size as u64);
        let posted = self.slots.iter().filter_map(|slot| slot.posted);
        let is_short = posted.filter(|&posted| posted < oldest).count() >= size / 2;
        self.short_since = is_short.then(|| self.short_since.unwrap_or_else(Instant::now));
        (self.short_since).is_some_and(|since| since.elapsed() > TIME_UNTIL_LOST)
    }

    fn refill(&mut self) {
        let lap = |this: &Self| this.posts.checked_div(this.slots.len() as u64);
        let before = lap(self);
        if self.post_all().is_err() || (lap(self) != before && self.has_lost_too_many()) {
            self.fail();
        }
    }

    /// Gives up to `budget` messages to `receive`, and returns how many completions that took.
    /// It is also told whether the message is the only one that there is.
    #[inline]
    pub fn poll(&mut self, budget: usize, mut receive: impl FnMut(Message<'_>, bool)) -> usize {
        let mut batches = Batches::<BATCH>::new(budget);
        let chain_len = batches.chain_len(self.slots.len());
        while let Some((completions, is_alone)) = batches.next(&self.completions) {
            for completion in completions {
                // SAFETY: It comes from a poll of our queue.
                if let Some(message) = unsafe { self.complete(completion) } {
                    receive(message, is_alone);
                }
            }
            if self.idle.len() >= chain_len && !self.failed {
                self.refill();
            }
        }
        batches.taken
    }

    /// Takes a slot back from the adapter.
    ///
    /// # Safety
    ///
    /// `completion` must come from a poll of our completion queue, which gets no sends.
    #[inline]
    unsafe fn complete(&mut self, completion: &MaybeUninit<sys::ib_wc>) -> Option<Message<'_>> {
        // SAFETY: By the caller's guarantee.
        let (index, succeeded) = unsafe { Generation::ONLY.outcome(completion) }?;
        self.slots.get_mut(index as usize)?.posted.take()?;
        self.idle.push_within_capacity(index).ok()?;
        if !succeeded {
            // A shared queue outlives the connection that has failed.
            if let Owner::Pair(_) = *self.owner {
                self.fail();
            }
            return None;
        }
        let completion = completion.as_ptr();
        // SAFETY: A successful receive sets these fields. A write with immediate data takes a
        // request too, but leaves its buffers as they were.
        let len = unsafe {
            match (*completion).opcode {
                sys::IB_WC_RECV => (*completion).byte_len as usize,
                _ => 0,
            }
        };
        let buffers = &mut self.slots.get_mut(index as usize)?.buffers;
        // SAFETY: The adapter has written that much, and has finished.
        Some(unsafe { Message::new(buffers, len, &mut self.pool, &self.domain.device) })
    }
}

impl Drop for ReceiveQueue {
    fn drop(&mut self) {
        // SAFETY: The field is not used again.
        let are_free = match unsafe { ManuallyDrop::take(&mut self.owner) } {
            Owner::Pair(pair) => pair.reset(),
            Owner::Shared(queue) => {
                Arc::into_unique_or_drop(queue).is_some_and(|mut queue| queue.destroy())
            }
        };
        let mut leaked = 0_u32;
        for mut slot in self.slots.drain_all() {
            if slot.posted.is_some() && !are_free {
                slot.buffers.drain_all().for_each(core::mem::forget);
                leaked += 1;
            }
        }
        if leaked > 0 {
            self.pool.leak();
            pr_warn!("leaking {leaked} receive buffers that the adapter may still write\n");
        }
    }
}

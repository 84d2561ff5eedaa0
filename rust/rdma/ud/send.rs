// SPDX-License-Identifier: GPL-2.0

//! The send queue: a [`Ring`] of packets, joined to the verbs.

use core::{mem::MaybeUninit, ptr};
use kernel::{prelude::*, sync::Arc};
use netdev::{
    page_pool::{PagePool, Purpose},
    skb::DropReason,
    Softirq,
};
use sendring::{Position, Rate, Ring, Signal, Urgency};
use support::Counter;

use super::{Generation, QueuePair, Settings};
use crate::{dma::Cells, AddressHandle};

mod cursor;
mod mappings;
mod slot;
mod stage;

use cursor::Cursor;
use mappings::Mappings;
use slot::{Burden, Held, Slot};
use stage::Outgoing;

pub(super) use slot::MAX_PARTS;
pub use stage::{Checksum, Destination, Headers};

/// Packets up to this size are copied and freed at once, which costs less than mapping them.
const CELL_SIZE: usize = 256;

/// How many completions one poll takes.
const POLL_BATCH: usize = 8;

/// What the send queues of one queue pair have done.
#[derive(Default)]
pub struct SendCounters {
    /// Work requests: packets and markers.
    pub posted: Counter,
    /// Those that asked for a completion.
    pub signaled: Counter,
    /// Packets that asked before their turn.
    pub forced_signals: Counter,
    /// Empty requests that closed a gap.
    pub markers: Counter,
    /// Completions polled.
    pub completions: Counter,
    /// Chains posted.
    pub doorbells: Counter,
    /// Packets that failed, or that nothing proves sent.
    pub errors: Counter,
    /// Requests that no completion has covered yet.
    pub in_flight: Counter,
    /// The memory of the packets among them.
    pub held_bytes: Counter,
}

/// The send queue of a started [`QueuePair`].
///
/// # Invariants
///
/// - A request in flight has its data in its own cell or buffer, and in a packet that is held by
///   it, by a later request or by `outgoing`. Likewise its address handle is held by a later
///   request or by `handle`.
/// - `mappings` are those of the held packets, in the same order.
/// - `cursor` is in the packet of `outgoing`, while there is one.
/// - The requests from `unposted` to the ring's head have not been given to the adapter.
/// - Each slot is chained to the next, except during a post. Its cell is one of `cells`.
pub struct SendQueue {
    ring: Ring,
    slots: KVVec<Slot>,
    cells: Cells<CELL_SIZE>,
    buffers: PagePool,
    mappings: Mappings,
    outgoing: Option<Outgoing>,
    cursor: KBox<Cursor>,
    unposted: Position,
    handle: Option<Arc<AddressHandle>>,
    /// Prompt requests in flight.
    awaited: u32,
    /// A completion reported an error.
    failed: bool,
    /// The adapter refused a post, so some requests will never complete.
    refused: bool,
    generation: Generation,
    loopback: Arc<AddressHandle>,
    pair: Arc<QueuePair>,
}

impl SendQueue {
    pub(super) fn new(
        pair: &Arc<QueuePair>,
        generation: Generation,
        settings: &Settings,
    ) -> Result<KBox<Self>> {
        if !Arc::ptr_eq(settings.loopback.domain(), &pair.domain) {
            return Err(EXDEV);
        }
        let size = pair.capacity.max_send_wr as usize;
        let cells = Cells::new(&pair.domain.device, size)?;
        let mut slots = KVVec::with_capacity(size, GFP_KERNEL)?;
        for index in 0..size {
            let cell = cells.get(index).ok_or(EINVAL)?;
            slots.push_within_capacity(Slot::new(cell, pair.domain.local_key(), settings.qkey))?;
        }
        let mut next = slots.first_mut().ok_or(EINVAL)?.as_raw();
        for slot in slots.iter_mut().rev() {
            slot.work.wr.next = next;
            next = slot.as_raw();
        }
        let this = Self {
            ring: Ring::new(pair.capacity.max_send_wr, settings.rate, 0).ok_or(EINVAL)?,
            slots,
            cells,
            buffers: PagePool::new(
                settings.mtu,
                size / 2 * settings.mtu,
                pair.domain.device.dma_device(),
                Purpose::Send,
            )?,
            mappings: Mappings::new(&pair.domain.device, size * MAX_PARTS)?,
            outgoing: None,
            cursor: KBox::new(Cursor::new(), GFP_KERNEL)?,
            unposted: 0,
            handle: None,
            awaited: 0,
            failed: false,
            refused: false,
            generation,
            loopback: settings.loopback.clone(),
            pair: pair.clone(),
        };
        Ok(KBox::new(this, GFP_KERNEL)?)
    }

    /// Its queue pair.
    pub fn pair(&self) -> &Arc<QueuePair> {
        &self.pair
    }

    /// Changes how many sends share a completion.
    pub fn set_rate(&mut self, rate: Rate) {
        self.ring.set_rate(rate);
    }

    /// The number of requests that no completion has covered.
    #[inline]
    pub fn in_flight(&self) -> u32 {
        self.ring.in_flight()
    }

    /// The position of the next request. It moves with every one.
    #[inline]
    pub fn head(&self) -> Position {
        self.ring.head()
    }

    /// Whether the queue takes no packet now.
    #[inline]
    pub fn is_stopped(&self) -> bool {
        self.ring.is_stopped() || self.has_failed() || self.is_segmenting()
    }

    /// Whether part of a packet has yet to be staged.
    #[inline]
    pub fn is_segmenting(&self) -> bool {
        self.outgoing.is_some()
    }

    /// Whether the queue pair must be restarted.
    #[inline]
    pub fn has_failed(&self) -> bool {
        self.failed || self.refused
    }

    /// Whether a completion will come for every request, given a marker and a working adapter.
    pub fn can_drain(&self) -> bool {
        !self.refused
    }

    /// Whether somebody waits for a completion: the sender of a packet, or a stopped queue.
    #[inline]
    pub fn is_awaited(&self) -> bool {
        self.awaited > 0 || self.ring.is_stopped()
    }

    /// The slot of the next request, if the ring has room for one.
    #[inline]
    fn head_slot(&mut self) -> Option<&mut Slot> {
        let slot = self.slots.get_mut(self.ring.index(self.ring.head()))?;
        (!self.ring.is_stopped()).then_some(slot)
    }

    /// Sends the next request, and those after it, by `handle`.
    #[inline]
    fn use_handle(&mut self, handle: &Arc<AddressHandle>) -> Result<(), DropReason> {
        match &self.handle {
            Some(current) if Arc::ptr_eq(current, handle) => Ok(()),
            _ => self.change_handle(handle).ok_or(DropReason::NotReady),
        }
    }

    fn change_handle(&mut self, handle: &Arc<AddressHandle>) -> Option<()> {
        if !Arc::ptr_eq(handle.domain(), &self.pair.domain) {
            return None;
        }
        self.head_slot()?;
        let previous = self.handle.replace(handle.clone());
        // If the slot has one already, no request has used `previous`.
        let kept = &mut self.head_slot()?.burden().previous_handle;
        *kept = kept.take().or(previous);
        Some(())
    }

    /// Takes in the request in the [head slot](Self::head_slot), by the handle in use.
    #[inline(always)]
    fn push(&mut self, to: Destination<'_>, urgency: Urgency) {
        let Some(ticket) = self.ring.push(urgency) else {
            return;
        };
        let Some(slot) = self.slots.get_mut(self.ring.index(ticket.position)) else {
            return;
        };
        slot.work.ah = to.handle.as_raw();
        slot.work.remote_qpn = to.qpn;
        slot.work.wr.__bindgen_anon_1.wr_id = self.generation.request_id(ticket.position);
        if ticket.signal == Signal::None {
            return;
        }

        slot.work.wr.send_flags |= sys::IB_SEND_SIGNALED as c_int;
        if urgency == Urgency::Prompt {
            slot.burden().is_awaited = true;
            self.awaited += 1;
        }
        let counters = &self.pair.send_counters;
        counters.signaled.add(1);
        if slot.burden.as_ref().is_some_and(|burden| burden.is_marker) {
            counters.markers.add(1);
        } else if ticket.signal == Signal::Forced {
            counters.forced_signals.add(1);
        }
    }

    /// Posts what has been staged, as one chain. Returns whether any of it is signaled.
    #[inline]
    pub fn post(&mut self) -> bool {
        let head = self.ring.head();
        let count = head.wrapping_sub(self.unposted);
        if count == 0 || self.refused {
            return false;
        }
        let ends = [self.unposted, head.wrapping_sub(1)];
        let [first, last] =
            ends.map(|end| self.slots.as_mut_ptr().wrapping_add(self.ring.index(end)));
        self.unposted = head;

        // SAFETY: There is a slot for each index. By the invariants, the data and the handle of
        // each request are held until a completion or a reset. The ring is no larger than the
        // adapter's queue.
        self.refused = unsafe {
            let next = ptr::replace(&raw mut (*last).work.wr.next, ptr::null_mut());
            let status = sys::ib_post_send(
                self.pair.raw,
                (&raw const (*first).work).cast(),
                &mut ptr::null(),
            );
            (*last).work.wr.next = next;
            status != 0
        };

        let counters = &self.pair.send_counters;
        counters.posted.add(count as usize);
        counters.doorbells.add(1);
        counters.in_flight.set(self.ring.in_flight().into());
        self.ring.gap() < count
    }

    /// Adds an empty, signaled datagram to this queue pair itself, which ends the packet that is
    /// being segmented, if any.
    fn push_marker(&mut self) -> Option<()> {
        let (handle, qpn) = (&self.loopback.clone(), self.pair.number());
        self.head_slot()?;
        self.use_handle(handle).ok()?;
        let held = self.outgoing.take().map(|outgoing| outgoing.held);
        let slot = self.head_slot()?;
        slot.clear(0);
        (slot.burden().held, slot.burden().is_marker) = (held, true);
        self.push(Destination { handle, qpn }, Urgency::Prompt);
        Some(())
    }

    /// Makes sure that a completion will cover every request, if need be by posting a marker.
    pub fn close_gap(&mut self) {
        if self.ring.gap() > 0 && !self.refused {
            self.push_marker();
        }
        self.post();
    }

    /// Frees what the completions so far prove finished.
    pub fn reap(&mut self, softirq: &Softirq) {
        let mut batch = [MaybeUninit::uninit(); POLL_BATCH];
        loop {
            let completions = self.pair.send_completions.poll(&mut batch);
            self.pair.send_counters.completions.add(completions.len());
            for completion in completions {
                // SAFETY: It comes from a poll.
                if let Some((position, succeeded)) = unsafe { self.generation.outcome(completion) }
                {
                    self.failed |= !succeeded;
                    let retired = self.ring.complete(position);
                    // A request that fails always completes, so those before this one were sent.
                    let sent = retired.len().saturating_sub((!succeeded).into());
                    // SAFETY: The queue executes in order, and the last of these has completed.
                    unsafe { self.free(retired, sent, softirq) };
                }
            }
            if completions.len() < POLL_BATCH {
                break;
            }
        }
    }

    /// Frees what requests hold, of which the first `sent` were sent.
    ///
    /// # Safety
    ///
    /// They must be the oldest in flight, and the adapter must have finished with them.
    #[inline]
    unsafe fn free(
        &mut self,
        retired: impl ExactSizeIterator<Item = Position>,
        sent: usize,
        softirq: &Softirq,
    ) {
        let mut errors = retired.len().saturating_sub(sent);
        for (count, position) in retired.enumerate() {
            let Some(slot) = self.slots.get_mut(self.ring.index(position)) else {
                continue;
            };
            if slot.burden.is_some() {
                let burden = slot.burden.take().unwrap_or_default();
                errors = errors.saturating_sub((count >= sent && burden.is_marker).into());
                // SAFETY: By the caller's guarantees.
                unsafe { self.release(burden, count < sent, softirq) };
            }
        }
        let counters = &self.pair.send_counters;
        counters.errors.add(errors);
        counters.in_flight.set(self.ring.in_flight().into());
        if self.ring.in_flight() == 0 {
            self.handle = None;
        }
    }

    /// # Safety
    ///
    /// The adapter must have finished with this request and all before it, which have been freed.
    #[inline]
    unsafe fn release(&mut self, burden: Burden, was_sent: bool, softirq: &Softirq) {
        let held_bytes = &self.pair.send_counters.held_bytes;
        self.awaited = self.awaited.wrapping_sub(burden.is_awaited.into());
        if let Some(buffer) = &burden.buffer {
            held_bytes.sub(buffer.size());
        }
        if let Some(Held { packet, mappings }) = burden.held {
            // SAFETY: This was the last request to read the packet.
            unsafe { self.mappings.release(mappings) };
            held_bytes.sub(packet.true_size());
            if was_sent && !burden.is_marker {
                packet.consume(softirq);
            } else {
                packet.discard(DropReason::NotReady);
            }
        }
    }

    /// Asks for a completion event, and returns whether to reap again instead of waiting for it.
    #[inline]
    pub fn arm(&self) -> bool {
        self.pair.send_completions.arm()
    }

    /// Frees everything.
    ///
    /// # Safety
    ///
    /// The queue pair must have been reset since the last post.
    pub(super) unsafe fn reclaim(&mut self) {
        let retired = self.ring.abandon();
        let held = self.outgoing.take().map(|outgoing| outgoing.held);
        self.pair.send_counters.errors.add(held.is_some().into());
        // SAFETY: By the caller's guarantee. The packet that was being segmented is the newest.
        Softirq::with(|softirq| unsafe {
            self.free(retired, 0, softirq);
            self.release(
                Burden {
                    held,
                    ..Default::default()
                },
                false,
                softirq,
            );
        });
    }
}

impl Drop for SendQueue {
    fn drop(&mut self) {
        core::mem::forget(self.outgoing.take());
        let leaked = self.ring.in_flight();
        if leaked > 0 {
            // Address handles are let go: they are no memory that the adapter could expose.
            for burden in self.slots.iter_mut().filter_map(|slot| slot.burden.take()) {
                core::mem::forget((burden.held, burden.buffer));
            }
            self.cells.leak();
            self.buffers.leak();
            self.pair.send_counters.in_flight.set(0);
            pr_warn!("leaking {leaked} sends that the adapter may still read\n");
        }
    }
}

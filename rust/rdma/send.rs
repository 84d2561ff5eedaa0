// SPDX-License-Identifier: GPL-2.0

//! The send queue of a queue pair of either kind: a [`Ring`] of packets, joined to the verbs.

use core::{mem::MaybeUninit, ptr};
use kernel::{prelude::*, sync::Arc};
use netdev::{
    page_pool::{PagePool, Purpose},
    skb::DropReason,
    Softirq,
};
use sendring::{Position, Rate, Ring, Signal, Urgency};
use support::Counter;

use crate::{
    dma::Cells,
    pair::{Generation, Pair},
    AddressHandle,
};

mod cursor;
mod mappings;
mod slot;
mod stage;

use cursor::Cursor;
use mappings::Mappings;
use slot::{Burden, Held, Slot};
use stage::Outgoing;

pub use stage::{Checksum, Destination, Headers};

/// Packets up to this size are copied and freed at once, which costs less than mapping them.
const CELL_SIZE: usize = 256;

/// The most places that a send can need to gather from: a header, and every piece of a packet.
pub(crate) const MAX_PARTS: u32 = sys::CONFIG_MAX_SKB_FRAGS + 2;

/// How many completions one poll takes.
const POLL_BATCH: usize = 8;

/// What some send queues have done. Their users must hold one lock, or counts are lost.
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

pub(crate) struct Settings {
    pub(crate) generation: Generation,
    /// How much of the adapter's queue to use.
    pub(crate) size: u32,
    pub(crate) rate: Rate,
    /// The longest request that can be copied.
    pub(crate) buffer_len: usize,
    pub(crate) counters: Arc<SendCounters>,
    /// Unless it is a connection: the key of its datagrams, and the way to its own port.
    pub(crate) datagrams: Option<(u32, Arc<AddressHandle>)>,
}

/// Requests that were posted with one doorbell.
#[derive(Clone, Copy)]
pub struct Chain {
    /// The position of the first.
    pub first: Position,
    /// How many there are.
    pub len: u32,
    /// Whether any asks for a completion.
    pub is_signaled: bool,
}

/// A completion that has been acted on.
#[derive(Clone, Copy)]
pub struct Completion {
    /// The position of its request.
    pub position: Position,
    /// How many requests it retired.
    pub retired: u32,
    /// Whether its own succeeded.
    pub succeeded: bool,
}

/// The send queue of a started queue pair.
///
/// # Invariants
///
/// - A request in flight has its data in its own cell or buffer, and in a packet that is held by
///   it, by a later request or by `outgoing`. Likewise its address handle is held by a later
///   request or by `handle`.
/// - `mappings` are those of the held packets, in the same order.
/// - `cursor` is in the packet of `outgoing`, while there is one.
/// - The requests from `unposted` to the ring's head have not been given to the adapter.
/// - Each slot is chained to the next, except during a post. Its cell is one of `cells`, and it
///   has its share of `_parts`.
pub struct SendQueue {
    ring: Ring,
    slots: KVVec<Slot>,
    _parts: KVVec<sys::ib_sge>,
    cells: Cells<CELL_SIZE>,
    buffers: PagePool,
    buffer_len: usize,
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
    /// Absent on a connection.
    loopback: Option<Arc<AddressHandle>>,
    counters: Arc<SendCounters>,
    /// Our share of the counter of requests in flight.
    counted_in_flight: u32,
    pair: Arc<Pair>,
}

impl SendQueue {
    /// `pair` must have no other send queue that posts.
    pub(crate) fn new(pair: &Arc<Pair>, settings: Settings) -> Result<KBox<Self>> {
        let domain = &pair.parts.domain;
        let (qkey, loopback) = settings.datagrams.unzip();
        if (loopback.iter()).any(|handle| !Arc::ptr_eq(handle.domain(), domain)) {
            return Err(EXDEV);
        }
        if settings.size > pair.capacity.max_send_wr {
            return Err(EINVAL);
        }
        let size = settings.size as usize;
        let cells = Cells::new(&domain.device, size)?;
        let parts_each = (pair.capacity.max_send_sge as usize).max(Slot::MIN_PARTS);
        let part = sys::ib_sge {
            lkey: domain.local_key(),
            ..Default::default()
        };
        let mut parts = KVVec::from_elem(part, size * parts_each, GFP_KERNEL)?;
        let mut slots = KVVec::with_capacity(size, GFP_KERNEL)?;
        for (index, parts) in parts.chunks_exact_mut(parts_each).enumerate() {
            let cell = cells.get(index).ok_or(EINVAL)?;
            // SAFETY: The parts do not move, are used by nothing else, and go with the slots.
            slots.push_within_capacity(unsafe { Slot::new(cell, parts, qkey.unwrap_or(0)) })?;
        }
        let mut next = slots.first_mut().ok_or(EINVAL)?.as_raw();
        for slot in slots.iter_mut().rev() {
            slot.work.wr.next = next;
            next = slot.as_raw();
        }
        // A connection rarely copies, and cannot copy a long request for want of a mapping.
        let (spare_buffers, mappings) = match loopback {
            Some(_) => (size / 2, size * parts_each),
            None => (1, size * MAX_PARTS as usize),
        };
        let this = Self {
            ring: Ring::new(settings.size, settings.rate, 0).ok_or(EINVAL)?,
            slots,
            _parts: parts,
            cells,
            buffers: PagePool::new(
                settings.buffer_len,
                spare_buffers * settings.buffer_len,
                domain.device.dma_device(),
                Purpose::Send,
            )?,
            buffer_len: settings.buffer_len,
            mappings: Mappings::new(&domain.device, mappings.next_power_of_two())?,
            outgoing: None,
            cursor: KBox::new(Cursor::new(), GFP_KERNEL)?,
            unposted: 0,
            handle: None,
            awaited: 0,
            failed: false,
            refused: false,
            generation: settings.generation,
            loopback,
            counters: settings.counters,
            counted_in_flight: 0,
            pair: pair.clone(),
        };
        Ok(KBox::new(this, GFP_KERNEL)?)
    }

    pub(crate) fn is_of(&self, pair: &Arc<Pair>) -> bool {
        Arc::ptr_eq(&self.pair, pair)
    }

    /// The number of its queue pair.
    #[inline]
    pub fn number(&self) -> u32 {
        self.pair.number()
    }

    #[inline]
    fn count_in_flight(&mut self, count: u32) {
        let before = core::mem::replace(&mut self.counted_in_flight, count);
        let change = (count as usize).wrapping_sub(before as usize);
        self.counters.in_flight.add(change);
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
    fn use_handle(&mut self, handle: Option<&Arc<AddressHandle>>) -> Result<(), DropReason> {
        match (&self.handle, handle) {
            (Some(current), Some(handle)) if Arc::ptr_eq(current, handle) => Ok(()),
            (_, None) if self.loopback.is_none() => Ok(()),
            _ => self.change_handle(handle).ok_or(DropReason::NotReady),
        }
    }

    fn change_handle(&mut self, handle: Option<&Arc<AddressHandle>>) -> Option<()> {
        let handle =
            handle.filter(|handle| Arc::ptr_eq(handle.domain(), &self.pair.parts.domain))?;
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
        slot.work.ah = to.handle.map_or(ptr::null_mut(), |handle| handle.as_raw());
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
        let counters = &self.counters;
        counters.signaled.add(1);
        if slot.burden.as_ref().is_some_and(|burden| burden.is_marker) {
            counters.markers.add(1);
        } else if ticket.signal == Signal::Forced {
            counters.forced_signals.add(1);
        }
    }

    /// Posts what has been staged, as one chain.
    #[inline]
    pub fn post(&mut self) -> Option<Chain> {
        let head = self.ring.head();
        let count = head.wrapping_sub(self.unposted);
        if count == 0 || self.refused {
            return None;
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

        let counters = &self.counters;
        counters.posted.add(count as usize);
        counters.doorbells.add(1);
        self.count_in_flight(self.ring.in_flight());
        Some(Chain {
            first: head.wrapping_sub(count),
            len: count,
            is_signaled: self.ring.gap() < count,
        })
    }

    /// Adds an empty, signaled request, which ends the packet that is being segmented, if any. It
    /// is a datagram to this queue pair itself, or a write, which the peer's software never sees.
    fn push_marker(&mut self) -> Option<()> {
        let loopback = self.loopback.clone();
        let to = loopback.as_ref().map_or(Destination::PEER, |handle| {
            Destination::datagram(handle, self.number())
        });
        self.head_slot()?;
        self.use_handle(to.handle).ok()?;
        let held = self.outgoing.take().map(|outgoing| outgoing.held);
        let slot = self.head_slot()?;
        slot.clear(0);
        if loopback.is_none() {
            slot.make_write();
        }
        (slot.burden().held, slot.burden().is_marker) = (held, true);
        self.push(to, Urgency::Prompt);
        Some(())
    }

    /// Makes sure that, after the next post, a completion will cover every request.
    pub fn close_gap(&mut self) {
        if self.ring.gap() > 0 && !self.refused {
            self.push_marker();
        }
    }

    /// Frees what the completions so far prove finished, and shows each to `seen`.
    #[inline]
    pub fn reap(&mut self, softirq: &Softirq, mut seen: impl FnMut(Completion)) {
        let mut batch = [MaybeUninit::uninit(); POLL_BATCH];
        loop {
            let completions = self.pair.parts.send_completions.poll(&mut batch);
            self.counters.completions.add(completions.len());
            for completion in completions {
                // SAFETY: It comes from a poll.
                if let Some((position, succeeded)) = unsafe { self.generation.outcome(completion) }
                {
                    self.failed |= !succeeded;
                    let retired = self.ring.complete(position);
                    seen(Completion {
                        position,
                        retired: retired.len() as u32,
                        succeeded,
                    });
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
                slot.work.wr.opcode = sys::IB_WR_SEND;
                errors = errors.saturating_sub((count >= sent && burden.is_marker).into());
                // SAFETY: By the caller's guarantees.
                unsafe { self.release(burden, count < sent, softirq) };
            }
        }
        self.counters.errors.add(errors);
        self.count_in_flight(self.ring.in_flight());
        if self.ring.in_flight() == 0 {
            self.handle = None;
        }
    }

    /// # Safety
    ///
    /// The adapter must have finished with this request and all before it, which have been freed.
    #[inline]
    unsafe fn release(&mut self, burden: Burden, was_sent: bool, softirq: &Softirq) {
        let held_bytes = &self.counters.held_bytes;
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
        self.pair.parts.send_completions.arm()
    }

    /// Frees everything.
    ///
    /// # Safety
    ///
    /// The queue pair must have been reset since the last post.
    pub(crate) unsafe fn reclaim(&mut self) {
        let retired = self.ring.abandon();
        let held = self.outgoing.take().map(|outgoing| outgoing.held);
        self.counters.errors.add(held.is_some().into());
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
            self.count_in_flight(0);
            pr_warn!("leaking {leaked} sends that the adapter may still read\n");
        }
    }
}

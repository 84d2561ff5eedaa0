// SPDX-License-Identifier: GPL-2.0

//! The send queue: a [`Ring`] of packets, joined to the verbs.

use core::{mem::MaybeUninit, ptr};
use kernel::{prelude::*, sync::Arc};
use netdev::{
    skb::{DropReason, SkBuff},
    Softirq,
};
use sendring::{Position, Rate, Ring, Signal, Urgency};
use support::Counter;

use super::{request::Request, Generation, QueuePair, Settings};
use crate::{dma::Cells, AddressHandle};

/// Packets up to this size are copied and freed at once, which costs less than mapping them.
const COPY_BREAK: usize = 256;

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

enum Payload {
    Marker,
    Copied,
    Mapped(SkBuff),
}

/// What a request in flight holds.
struct Send {
    payload: Payload,
    urgency: Urgency,
    /// The handle that earlier requests used and this one does not. A run of sends to one
    /// destination thus shares one reference.
    _previous_handle: Option<Arc<AddressHandle>>,
}

/// The send queue of a started [`QueuePair`].
///
/// # Invariants
///
/// - A request in flight has its data in its [`Payload::Mapped`] or in its own cell. Its address
///   handle is `handle`, or is held by a later request.
/// - The requests from `unposted` to the ring's head have not been given to the adapter.
pub struct SendQueue {
    ring: Ring<KVVec<Option<Send>>>,
    requests: KVVec<Request>,
    cells: Cells<COPY_BREAK>,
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
    ) -> Result<Self> {
        if !Arc::ptr_eq(settings.loopback.domain(), &pair.domain) {
            return Err(EXDEV);
        }
        let size = pair.capacity.max_send_wr as usize;
        let mut slots = KVVec::with_capacity(size, GFP_KERNEL)?;
        let mut requests = KVVec::with_capacity(size, GFP_KERNEL)?;
        for _ in 0..size {
            slots.push_within_capacity(None)?;
            requests.push_within_capacity(Request::new(pair.domain.local_key(), settings.qkey))?;
        }
        Ok(Self {
            ring: Ring::new(slots, settings.rate, 0).ok_or(EINVAL)?,
            requests,
            cells: Cells::new(&pair.domain.device, size)?,
            unposted: 0,
            handle: None,
            awaited: 0,
            failed: false,
            refused: false,
            generation,
            loopback: settings.loopback.clone(),
            pair: pair.clone(),
        })
    }

    pub(super) fn pair(&self) -> &Arc<QueuePair> {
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
        self.ring.is_stopped() || self.has_failed()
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

    /// Adds a packet to the chain that [`Self::post`] will post. On failure it is dropped.
    #[inline]
    pub fn stage(
        &mut self,
        mut packet: SkBuff,
        handle: &Arc<AddressHandle>,
        qpn: u32,
        softirq: &Softirq,
    ) -> Result<(), DropReason> {
        if self.is_stopped() || !Arc::ptr_eq(handle.domain(), &self.pair.domain) {
            packet.discard(DropReason::NotReady);
            return Err(DropReason::NotReady);
        }
        let Ok(copied) = self.load(&mut packet) else {
            packet.discard(DropReason::NoMemory);
            return Err(DropReason::NoMemory);
        };
        if copied {
            packet.consume(softirq);
            self.push(Payload::Copied, Urgency::Lazy, handle, qpn);
        } else {
            let urgency = if packet.is_zerocopy() {
                Urgency::Prompt
            } else {
                Urgency::Lazy
            };
            packet.detach();
            self.pair.send_counters.held_bytes.add(packet.true_size());
            self.push(Payload::Mapped(packet), urgency, handle, qpn);
        }
        Ok(())
    }

    /// Points the request at the ring's head, which is free, to the packet's data or to a copy.
    /// Returns whether it was copied.
    #[inline]
    fn load(&mut self, packet: &mut SkBuff) -> Result<bool> {
        let index = self.ring.index(self.ring.head());
        let request = self.requests.get_mut(index).ok_or(EINVAL)?;
        if packet.len() <= COPY_BREAK {
            let cell = self.cells.get(index).ok_or(EINVAL)?;
            // SAFETY: The packet fits, and no request in flight uses the cell.
            unsafe { packet.copy_to(cell.cpu.as_ptr()) }?;
            request.set_cell(cell, packet.len());
            return Ok(true);
        }
        if Request::parts_of(packet) > self.pair.capacity.max_send_sge as usize {
            packet.linearize()?;
        }
        request.map(&self.pair.domain.device, packet)?;
        Ok(false)
    }

    /// Completes the request at the head of the ring, which is not stopped, and takes it in.
    #[inline]
    fn push(&mut self, payload: Payload, urgency: Urgency, handle: &Arc<AddressHandle>, qpn: u32) {
        let is_marker = matches!(payload, Payload::Marker);
        let send = Send {
            payload,
            urgency,
            _previous_handle: match &self.handle {
                Some(current) if Arc::ptr_eq(current, handle) => None,
                _ => self.handle.replace(handle.clone()),
            },
        };
        let Ok(ticket) = self.ring.push(send, urgency) else {
            return;
        };
        let index = self.ring.index(ticket.position);
        let signaled = ticket.signal != Signal::None;
        if let Some(Request { work, .. }) = self.requests.get_mut(index) {
            work.ah = handle.as_raw();
            work.remote_qpn = qpn;
            work.wr.__bindgen_anon_1.wr_id = self.generation.request_id(ticket.position);
            work.wr.send_flags = if signaled {
                sys::IB_SEND_SIGNALED as c_int
            } else {
                0
            };
        }
        self.awaited += u32::from(urgency == Urgency::Prompt);

        if signaled {
            let counters = &self.pair.send_counters;
            counters.signaled.add(1);
            if is_marker {
                counters.markers.add(1);
            } else if ticket.signal == Signal::Forced {
                counters.forced_signals.add(1);
            }
        }
    }

    /// Posts what has been staged, as one chain. Returns whether any of it is signaled.
    #[inline]
    pub fn post(&mut self) -> bool {
        let count = self.ring.head().wrapping_sub(self.unposted);
        if count == 0 || self.refused {
            return false;
        }
        let mut chain = ptr::null_mut();
        for offset in (0..count).rev() {
            let index = self.ring.index(self.unposted.wrapping_add(offset));
            if let Some(request) = self.requests.get_mut(index) {
                chain = request.link(chain);
            }
        }
        self.unposted = self.ring.head();

        let mut first_refused = ptr::null();
        // SAFETY: By the invariants, the ring holds the data and the handle of each request until
        // a completion or a reset. The ring is no larger than the adapter's queue.
        self.refused = unsafe { sys::ib_post_send(self.pair.raw, chain, &mut first_refused) } != 0;

        let counters = &self.pair.send_counters;
        counters.posted.add(count as usize);
        counters.doorbells.add(1);
        counters.in_flight.set(self.ring.in_flight().into());
        self.ring.gap() < count
    }

    /// Makes sure that a completion will cover every request, if need be by posting a marker: an
    /// empty datagram to this queue pair itself.
    pub fn close_gap(&mut self) {
        if self.ring.gap() > 0 && !self.refused {
            let index = self.ring.index(self.ring.head());
            if let Some(request) = self.requests.get_mut(index) {
                request.set_empty();
            }
            let loopback = self.loopback.clone();
            self.push(
                Payload::Marker,
                Urgency::Prompt,
                &loopback,
                self.pair.number(),
            );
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
                    // A request that fails always completes, so those before this one were sent.
                    let was_sent = |retired| succeeded || retired != position;
                    // SAFETY: The queue executes in order, and this request has completed.
                    unsafe { self.retire(position, was_sent, softirq) };
                }
            }
            if completions.len() < POLL_BATCH {
                break;
            }
        }
    }

    /// # Safety
    ///
    /// The adapter must have finished with the requests up to and including `last`.
    #[inline]
    unsafe fn retire(
        &mut self,
        last: Position,
        was_sent: impl Fn(Position) -> bool,
        softirq: &Softirq,
    ) {
        let counters = &self.pair.send_counters;
        let mask = self.ring.size() - 1;
        self.ring.complete(last, |position, send| {
            let sent = was_sent(position);
            self.awaited -= u32::from(send.urgency == Urgency::Prompt);
            if !sent && !matches!(send.payload, Payload::Marker) {
                counters.errors.add(1);
            }
            let Payload::Mapped(packet) = send.payload else {
                return;
            };
            if let Some(request) = self.requests.get_mut((position & mask) as usize) {
                // SAFETY: `load` mapped this packet there, and the adapter has finished with it.
                unsafe { request.unmap(&self.pair.domain.device, &packet) };
            }
            counters.held_bytes.sub(packet.true_size());
            if sent {
                packet.consume(softirq);
            } else {
                packet.discard(DropReason::NotReady);
            }
        });
        counters.in_flight.set(self.ring.in_flight().into());
        if self.ring.in_flight() == 0 {
            self.handle = None;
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
        let last = self.ring.head().wrapping_sub(1);
        // SAFETY: By the caller's guarantee.
        Softirq::with(|softirq| unsafe { self.retire(last, |_| false, softirq) });
    }
}

impl Drop for SendQueue {
    fn drop(&mut self) {
        // Address handles are let go: they are no memory that the adapter could corrupt or expose.
        let leaked = self.ring.abandon(|_, send| core::mem::forget(send.payload));
        if leaked > 0 {
            self.cells.leak();
            self.pair.send_counters.in_flight.set(0);
            pr_warn!("leaking {leaked} sends that the adapter may still read\n");
        }
    }
}

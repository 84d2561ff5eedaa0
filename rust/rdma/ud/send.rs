// SPDX-License-Identifier: GPL-2.0

//! The send queue: a [`Ring`] of packets, joined to the verbs.

use core::{mem::MaybeUninit, ptr};
use kernel::{prelude::*, sync::Arc};
use netdev::{
    page_pool::{Fragment, PagePool, Purpose},
    skb::{DropReason, SkBuff},
    Softirq,
};
use sendring::{Position, Rate, Ring, Signal, Urgency};
use support::Counter;

use super::{Generation, QueuePair, Settings};
use crate::{dma::Cells, AddressHandle};

mod cursor;
mod mappings;
mod request;
mod stage;

use cursor::Cursor;
use mappings::Mappings;
use request::Request;
use stage::Outgoing;

pub(super) use request::MAX_PARTS;
pub use stage::{Checksum, Destination};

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

/// A packet that the adapter reads.
struct Held {
    packet: SkBuff,
    /// How many of the queue's mappings are its.
    mappings: u8,
}

/// What a request in flight holds.
#[derive(Default)]
struct Send {
    /// The packet that ends with this request.
    held: Option<Held>,
    /// The copy that it sends, unless that is in its cell.
    buffer: Option<Fragment>,
    /// The handle that earlier requests used and this one does not. A run of sends to one
    /// destination thus shares one reference.
    previous_handle: Option<Arc<AddressHandle>>,
    urgency: Urgency,
    is_marker: bool,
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
pub struct SendQueue {
    ring: Ring<KVVec<Option<Send>>>,
    requests: KVVec<Request>,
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
            buffers: PagePool::new(
                settings.mtu,
                size,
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
        })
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

    /// Completes the request at the head of the ring, which is not stopped, and takes it in.
    #[inline(always)]
    fn push(&mut self, mut send: Send, to: Destination<'_>) {
        if !self
            .handle
            .as_ref()
            .is_some_and(|current| Arc::ptr_eq(current, to.handle))
        {
            send.previous_handle = self.handle.replace(to.handle.clone());
        }
        let (urgency, is_marker) = (send.urgency, send.is_marker);
        let ticket = match self.ring.push(send, urgency) {
            Ok(ticket) => ticket,
            // Callers have checked. Requests in flight may still need what it holds.
            Err(send) => return core::mem::forget(send),
        };
        let signaled = ticket.signal != Signal::None;
        if let Some(Request { work, .. }) = self.requests.get_mut(self.ring.index(ticket.position))
        {
            work.ah = to.handle.as_raw();
            work.remote_qpn = to.qpn;
            work.wr.__bindgen_anon_1.wr_id = self.generation.request_id(ticket.position);
            work.wr.send_flags |= if signaled {
                sys::IB_SEND_SIGNALED as c_int
            } else {
                0
            };
        }
        self.awaited = self
            .awaited
            .wrapping_add((urgency == Urgency::Prompt).into());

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

    /// Adds an empty, signaled datagram to this queue pair itself. The ring is not stopped.
    fn push_marker(&mut self, held: Option<Held>) {
        if let Some(request) = self.requests.get_mut(self.ring.index(self.ring.head())) {
            request.clear(0);
        }
        let marker = Send {
            held,
            urgency: Urgency::Prompt,
            is_marker: true,
            ..Default::default()
        };
        let (handle, qpn) = (&self.loopback.clone(), self.pair.number());
        self.push(marker, Destination { handle, qpn });
    }

    /// Makes sure that a completion will cover every request, if need be by posting a marker.
    pub fn close_gap(&mut self) {
        if self.ring.gap() > 0 && !self.refused {
            self.push_marker(None);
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
        self.ring.complete(last, |position, send| {
            let sent = was_sent(position);
            self.awaited = self
                .awaited
                .wrapping_sub((send.urgency == Urgency::Prompt).into());
            if !sent && !send.is_marker {
                counters.errors.add(1);
            }
            if let Some(buffer) = &send.buffer {
                counters.held_bytes.sub(buffer.size());
            }
            if let Some(Held { packet, mappings }) = send.held {
                // SAFETY: This was the last request to read the packet.
                unsafe { self.mappings.release(mappings) };
                counters.held_bytes.sub(packet.true_size());
                if sent && !send.is_marker {
                    packet.consume(softirq);
                } else {
                    packet.discard(DropReason::NotReady);
                }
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
        Softirq::with(|softirq| loop {
            let last = self.ring.head().wrapping_sub(1);
            // SAFETY: By the caller's guarantee.
            unsafe { self.retire(last, |_| false, softirq) };
            let Some(Outgoing { held, .. }) = self.outgoing.take() else {
                break;
            };
            // The rest of a packet, as one request that is never posted.
            let _ = self.ring.push(
                Send {
                    held: Some(held),
                    ..Default::default()
                },
                Urgency::Lazy,
            );
        });
    }
}

impl Drop for SendQueue {
    fn drop(&mut self) {
        // Address handles are let go: they are no memory that the adapter could corrupt or expose.
        let leaked = self
            .ring
            .abandon(|_, send| core::mem::forget((send.held, send.buffer)));
        core::mem::forget(self.outgoing.take());
        if leaked > 0 {
            self.cells.leak();
            self.buffers.leak();
            self.pair.send_counters.in_flight.set(0);
            pr_warn!("leaking {leaked} sends that the adapter may still read\n");
        }
    }
}

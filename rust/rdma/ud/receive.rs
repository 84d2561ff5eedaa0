// SPDX-License-Identifier: GPL-2.0

//! The receive queue: recycled buffers, posted in chains.
//!
//! A request scatters into up to three places. The 40-byte routing header goes to a cell, so that
//! the datagram fills a power-of-two fragment exactly. A datagram beyond the MTU spills into a
//! shared sink, so that it completes and can be counted, where it would otherwise vanish or fail
//! the queue pair. An adapter that cannot scatter gets one fragment for header and datagram.

use core::{mem::MaybeUninit, ops::Range, ptr};
use kernel::{error::to_result, prelude::*, sync::Arc};
use netdev::{
    napi,
    page_pool::{Fragment, PagePool, Purpose},
    Softirq,
};

use super::{Generation, QueuePair, Settings};
use crate::{dma::Cells, Gid};

pub(super) const MAX_PARTS: usize = 3;

/// The space that every datagram is preceded by, whether or not it has a routing header.
const HEADER_LEN: usize = 40;
/// One cache line each.
const HEADER_CELL: usize = 64;
/// No link carries a longer datagram.
const LONGEST: usize = 4096;
/// How many completions one poll takes, and how many buffers one post returns.
const BATCH: usize = 16;

struct Slot {
    work: sys::ib_recv_wr,
    parts: [sys::ib_sge; MAX_PARTS],
    buffer: Fragment,
    posted: bool,
}

// SAFETY: The pointers are only followed during a post, by the queue that has just set them.
unsafe impl Send for Slot {}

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
    pool: PagePool,
    /// Where the datagram begins in its buffer: after the header, if that has no cell.
    offset: usize,
    mtu: usize,
    /// The completion flag to believe about checksums, if any.
    verified_flag: c_int,
    failed: bool,
    generation: Generation,
    pair: Arc<QueuePair>,
}

impl ReceiveQueue {
    pub(super) fn new(
        pair: &Arc<QueuePair>,
        generation: Generation,
        settings: &Settings,
    ) -> Result<Self> {
        let device = &pair.domain.device;
        let size = pair.capacity.max_recv_wr as usize;
        let offset = if pair.capacity.max_recv_sge > 1 {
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
            pool: PagePool::new(offset + mtu, size, device.dma_device(), Purpose::Receive)?,
            offset,
            mtu,
            verified_flag: if pair.offloads_checksums() {
                sys::IB_WC_IP_CSUM_OK as c_int
            } else {
                0
            },
            failed: false,
            generation,
            pair: pair.clone(),
        };
        for index in 0..pair.capacity.max_recv_wr {
            let slot = this.new_slot(index)?;
            this.slots.push_within_capacity(slot)?;
            this.idle.push_within_capacity(index)?;
        }
        Ok(this)
    }

    fn new_slot(&mut self, index: u32) -> Result<Slot> {
        let buffer = self.pool.allocate()?;
        let part = |addr, length: usize| sys::ib_sge {
            addr,
            length: length as u32,
            lkey: self.pair.domain.local_key(),
        };
        let header = part(
            self.headers.get(index as usize).ok_or(EINVAL)?.dma,
            HEADER_LEN,
        );
        let data = part(0, buffer.size());
        let sink = part(self.sink.get(0).ok_or(EINVAL)?.dma, LONGEST);

        let needed = if buffer.size() < LONGEST { 3 } else { 2 };
        let mut work = sys::ib_recv_wr {
            num_sge: self.pair.capacity.max_recv_sge.min(needed) as c_int,
            ..Default::default()
        };
        work.__bindgen_anon_1.wr_id = self.generation.request_id(index);
        Ok(Slot {
            work,
            parts: if self.offset == 0 {
                [header, data, sink]
            } else {
                [data; MAX_PARTS]
            },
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
        ReceiveInterrupt(self.pair.clone())
    }

    /// Posts every idle slot, as one chain.
    pub(super) fn post_all(&mut self) -> Result {
        let maps = self.pair.domain.device.dma_device().is_some();
        let mut chain = ptr::null_mut();
        while let Some(index) = self.idle.pop() {
            let slot = self.slots.get_mut(index as usize).ok_or(EINVAL)?;
            slot.parts[usize::from(self.offset == 0)].addr = if maps {
                slot.buffer.dma_address()
            } else {
                slot.buffer.address().expose_provenance() as u64
            };
            slot.posted = true;
            slot.work.sg_list = slot.parts.as_mut_ptr();
            slot.work.next = chain;
            chain = &raw mut slot.work;
        }
        self.pair.receive_doorbells.add(1);
        let mut first_refused = ptr::null();
        // SAFETY: The memory of a `posted` slot stays until its completion or a reset, and there
        // are no more slots than the adapter's queue holds.
        to_result(unsafe { sys::ib_post_recv(self.pair.raw, chain, &mut first_refused) })
    }

    /// Gives up to `budget` datagrams to `receive`, and returns how many completions that took.
    #[inline]
    pub fn poll(&mut self, budget: usize, mut receive: impl FnMut(Datagram<'_>)) -> usize {
        let mut batch = [MaybeUninit::uninit(); BATCH];
        // A small queue cannot spare a whole batch.
        let chain_len = (self.slots.len() / 4).clamp(1, BATCH);
        let mut done = 0;
        while done < budget {
            let wanted = (budget - done).min(BATCH);
            let completions = self.pair.receive_completions.poll(&mut batch[..wanted]);
            for completion in completions {
                // SAFETY: It comes from a poll of our queue.
                if let Some(datagram) = unsafe { self.complete(completion) } {
                    receive(datagram);
                }
            }
            if self.idle.len() >= chain_len && !self.failed {
                self.failed = self.post_all().is_err();
            }
            done += completions.len();
            if completions.len() < wanted {
                break;
            }
        }
        done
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
        self.failed |= self.idle.push_within_capacity(index).is_err() || !succeeded;
        if !succeeded {
            return None;
        }

        let completion = completion.as_ptr();
        // SAFETY: A successful receive sets these fields.
        let (total, source_qpn, flags) = unsafe {
            (
                (*completion).byte_len,
                (*completion).src_qp,
                (*completion).wc_flags,
            )
        };
        let source_lid = if self.pair.is_roce {
            0
        } else {
            // SAFETY: On InfiniBand it sets this one too.
            unsafe { (*completion).slid as u16 }
        };
        let len = (total as usize).saturating_sub(HEADER_LEN);
        let start = slot.buffer.address();
        let header = match self.offset {
            0 => self.headers.get(index as usize)?.cpu.as_ptr(),
            _ => start,
        };
        let datagram = Datagram {
            source_qpn,
            source_lid,
            is_verified: flags & self.verified_flag != 0,
            is_truncated: len > self.mtu,
            data: self.offset..self.offset + len.min(self.mtu),
            header: (flags & sys::IB_WC_GRH as c_int != 0).then_some(header),
            start,
            buffer: &mut slot.buffer,
            pool: &mut self.pool,
            pair: &self.pair,
        };
        datagram.synchronise(sys::ib_dma_sync_single_for_cpu);
        Some(datagram)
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
            self.pool.leak();
            pr_warn!("leaking {leaked} receive buffers that the adapter may still write\n");
        }
    }
}

/// Asks for a receive completion event.
pub struct ReceiveInterrupt(Arc<QueuePair>);

impl napi::Interrupt for ReceiveInterrupt {
    #[inline]
    fn unmask(self) -> bool {
        self.0.receive_completions.arm()
    }
}

/// The ends of a datagram, from its routing header.
pub struct Route {
    /// The port that sent it.
    pub source: Gid,
    /// The port or group that it was sent to.
    pub destination: Gid,
}

/// A received datagram. Its buffer is posted again, unless it is [taken](Self::take).
///
/// # Invariants
///
/// The adapter has written `data` of the buffer at `start`, and the 40 bytes at `header`. It has
/// finished with both.
pub struct Datagram<'a> {
    /// The queue pair that sent it.
    pub source_qpn: u32,
    /// The LID that sent it, on InfiniBand.
    pub source_lid: u16,
    /// Whether it exceeds the MTU, and so has lost its end.
    pub is_truncated: bool,
    /// Whether the adapter has found its IP and its TCP or UDP checksum right.
    pub is_verified: bool,
    data: Range<usize>,
    header: Option<*mut u8>,
    start: *mut u8,
    buffer: &'a mut Fragment,
    pool: &'a mut PagePool,
    pair: &'a QueuePair,
}

type Synchronise = unsafe extern "C" fn(*mut sys::ib_device, u64, usize, sys::dma_data_direction);

impl Datagram<'_> {
    /// Passes the part of the buffer that was written to the CPU, or back.
    #[inline]
    fn synchronise(&self, towards: Synchronise) {
        let device = &self.pair.domain.device;
        if device.dma_device().is_some() && self.data.end > 0 {
            // SAFETY: The pool mapped the buffer for this device, in this direction.
            unsafe {
                towards(
                    device.as_raw(),
                    self.buffer.dma_address(),
                    self.data.end,
                    sys::DMA_FROM_DEVICE,
                )
            };
        }
    }

    /// The data.
    #[inline]
    pub fn bytes(&self) -> &[u8] {
        // SAFETY: By the invariant.
        unsafe { core::slice::from_raw_parts(self.start.add(self.data.start), self.data.len()) }
    }

    /// Its ends. Every multicast has them, and so has all on RoCE.
    #[inline]
    pub fn route(&self) -> Option<Route> {
        let header = self.header?;
        // SAFETY: By the invariant. An IPv4 header takes the last 20 bytes and leaves the rest
        // undefined, which the core knows how to tell from an IPv6 or InfiniBand one.
        unsafe {
            let ipv4_at =
                |offset| Gid::from_ipv4(header.add(offset).cast::<[u8; 4]>().read().into());
            let gid_at = |offset| header.add(offset).cast::<Gid>().read();
            let is_ipv4 = self.pair.is_roce && sys::ib_get_rdma_header_version(header.cast()) == 4;
            let (source, destination) = if is_ipv4 {
                (ipv4_at(32), ipv4_at(36))
            } else {
                (gid_at(8), gid_at(24))
            };
            Some(Route {
                source,
                destination,
            })
        }
    }

    /// Takes the buffer and the range of the data in it, if another can be had in its place. The
    /// queue thus never runs short.
    #[inline]
    pub fn take(mut self, softirq: &Softirq) -> Option<(Fragment, Range<usize>)> {
        let fresh = self.pool.try_allocate(softirq)?;
        let data = core::mem::take(&mut self.data);
        Some((core::mem::replace(self.buffer, fresh), data))
    }
}

impl Drop for Datagram<'_> {
    #[inline]
    fn drop(&mut self) {
        self.synchronise(sys::ib_dma_sync_single_for_device);
    }
}

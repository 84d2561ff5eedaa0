// SPDX-License-Identifier: GPL-2.0

//! Turning packets into work requests.
//!
//! A small packet is copied to its request's cell. A larger one is sent from where it is, whole or
//! in segments, each behind a header in the cell. What the adapter cannot gather, or its owner may
//! yet change, is copied to a buffer.

use kernel::{prelude::*, sync::Arc};
use netdev::{
    checksum::Sum,
    skb::{DropReason, SkBuff},
    Softirq,
};
use sendring::Urgency;

use super::{Held, Send, SendQueue, CELL_SIZE};
use crate::AddressHandle;

/// Where a datagram goes.
#[derive(Clone, Copy)]
pub struct Destination<'a> {
    /// The way to its port or group.
    pub handle: &'a Arc<AddressHandle>,
    /// The queue pair there.
    pub qpn: u32,
}

/// Who computes a checksum that the stack has left undone.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Checksum {
    /// The CPU.
    Software,
    /// The adapter, which can for TCP and UDP directly in IPv4.
    Adapter,
}

/// The packet that the cursor is in.
pub(super) struct Outgoing {
    pub(super) held: Held,
    /// Whether the adapter may be pointed at it.
    is_lent: bool,
    checksum: Checksum,
}

impl Checksum {
    #[inline]
    fn flags(self) -> sys::ib_send_flags {
        match self {
            Self::Software => 0,
            Self::Adapter => sys::IB_SEND_IP_CSUM,
        }
    }
}

#[cold]
fn refuse(packet: SkBuff, reason: DropReason) -> Result<(), DropReason> {
    packet.discard(reason);
    Err(reason)
}

impl SendQueue {
    /// Adds a packet to the chain that [`Self::post`] will post. On failure it is dropped.
    #[inline]
    pub fn stage(
        &mut self,
        mut packet: SkBuff,
        to: Destination<'_>,
        checksum: Checksum,
        softirq: &Softirq,
    ) -> Result<(), DropReason> {
        if self.is_stopped() || !self.accepts(to) {
            return refuse(packet, DropReason::NotReady);
        }
        if packet.len() <= CELL_SIZE {
            if self.copy_to_cell(&packet, checksum).is_none() {
                return refuse(packet, DropReason::Truncated);
            }
            packet.consume(softirq);
            self.push(Send::default(), to);
            return Ok(());
        }
        if checksum == Checksum::Software && packet.complete_checksum().is_err() {
            return refuse(packet, DropReason::NoMemory);
        }
        let len = packet.len();
        self.begin(packet, 0, checksum, true);
        self.stage_next::<false>(to, 0, len, softirq, |_| &[])
    }

    #[inline]
    fn accepts(&self, to: Destination<'_>) -> bool {
        Arc::ptr_eq(to.handle.domain(), &self.pair.domain)
    }

    /// Fills in the request at the ring's head, which is free.
    #[inline]
    fn copy_to_cell(&mut self, packet: &SkBuff, checksum: Checksum) -> Option<()> {
        let index = self.ring.index(self.ring.head());
        let (request, cell) = (self.requests.get_mut(index)?, self.cells.get(index)?);
        // SAFETY: The cell was zeroed, is ours while no request uses it, and the adapter never
        // writes it.
        let room = unsafe { cell.cpu.cast::<[u8; CELL_SIZE]>().as_mut() };
        let copy = room.get_mut(..packet.len())?;
        packet.copy_to(copy).ok()?;
        if let (Some(wanted), Checksum::Software) = (packet.checksum_request(), checksum) {
            let covered = copy.get_mut(wanted.start..)?;
            let value = Sum::of(covered).nonzero_checksum();
            *covered.get_mut(wanted.offset..)?.first_chunk_mut()? = value.to_be_bytes();
        }

        if copy.len() <= self.pair.capacity.max_inline_data as usize {
            // The provider copies it into the request, from the CPU's address.
            request.clear(checksum.flags() | sys::IB_SEND_INLINE);
            request.add(cell.cpu.as_ptr().expose_provenance() as u64, copy.len());
        } else {
            request.clear(checksum.flags());
            request.add(cell.dma, copy.len());
        }
        Some(())
    }

    /// Takes in a packet to be sent by [`Self::stage_segment`], less its first `skip` bytes. Until
    /// the last of it is staged, the queue takes no other. On failure it is dropped.
    #[inline]
    pub fn begin_segments(
        &mut self,
        packet: SkBuff,
        skip: usize,
        checksum: Checksum,
    ) -> Result<(), DropReason> {
        if self.is_stopped() {
            return refuse(packet, DropReason::NotReady);
        }
        // A checksum must be of the very bytes that are sent.
        let is_stable = checksum == Checksum::Adapter || !packet.has_shared_pages();
        self.begin(
            packet,
            skip,
            checksum,
            is_stable && self.pair.capacity.max_send_sge > 1,
        );
        Ok(())
    }

    #[inline]
    fn begin(&mut self, mut packet: SkBuff, skip: usize, checksum: Checksum, lend: bool) {
        packet.detach();
        self.cursor.load(&packet);
        let mappings = match (lend, self.mappings.are_needed()) {
            (false, _) => None,
            (true, false) => Some(0),
            (true, true) => self
                .mappings
                .map(&packet, |index, address| {
                    self.cursor.set_dma_address(index, address)
                })
                .ok(),
        };
        self.cursor.advance(skip, |_, _| ());
        self.pair.send_counters.held_bytes.add(packet.true_size());
        self.outgoing = Some(Outgoing {
            held: Held {
                packet,
                mappings: mappings.unwrap_or(0),
            },
            is_lent: mappings.is_some(),
            checksum,
        });
    }

    /// How many bytes of the packet that was begun are left, if one more segment can be staged now.
    #[inline]
    pub fn segmentable(&self) -> Option<usize> {
        let can_go_on = self.outgoing.is_some() && !self.ring.is_stopped() && !self.has_failed();
        can_go_on.then(|| self.cursor.remaining())
    }

    /// Stages the next `len` bytes of the packet that was begun, behind a header of `header_len`.
    ///
    /// `header` makes that from the sum of the bytes, unless the adapter computes checksums. On
    /// failure the rest of the packet is dropped.
    #[inline]
    pub fn stage_segment<'h>(
        &mut self,
        to: Destination<'_>,
        header_len: u8,
        len: usize,
        softirq: &Softirq,
        header: impl FnOnce(Option<Sum>) -> &'h [u8],
    ) -> Result<(), DropReason> {
        if self.segmentable().is_none() {
            return Err(DropReason::NotReady);
        }
        if !self.accepts(to) {
            return self.abandon_outgoing(DropReason::NotReady);
        }
        self.stage_next::<true>(to, header_len, len, softirq, header)
    }

    #[inline(always)]
    fn stage_next<'h, const IS_SEGMENT: bool>(
        &mut self,
        to: Destination<'_>,
        header_len: u8,
        len: usize,
        softirq: &Softirq,
        header: impl FnOnce(Option<Sum>) -> &'h [u8],
    ) -> Result<(), DropReason> {
        const_assert!(CELL_SIZE >= u8::MAX as usize);
        let (header_len, len) = (usize::from(header_len), len.min(self.cursor.remaining()));
        let index = self.ring.index(self.ring.head());
        let (Some(outgoing), Some(request), Some(cell)) = (
            &self.outgoing,
            self.requests.get_mut(index),
            self.cells.get(index),
        ) else {
            return Err(DropReason::NotReady);
        };
        let (is_lent, needs_sum) = (
            outgoing.is_lent,
            IS_SEGMENT && outgoing.checksum == Checksum::Software,
        );
        let write_header = |to: *mut u8, sum: Sum| {
            let header = header(needs_sum.then_some(sum));
            // SAFETY: Both callers below have room for `header_len` bytes.
            unsafe { to.copy_from_nonoverlapping(header.as_ptr(), header.len().min(header_len)) };
        };
        request.clear(outgoing.checksum.flags());

        let mut send = Send::default();
        let parts = (self.pair.capacity.max_send_sge as usize).saturating_sub(IS_SEGMENT.into());
        if is_lent && self.cursor.fits(len, parts) {
            let mut sum = Sum::default();
            request.add(cell.dma, header_len);
            self.cursor.advance(len, |piece, offset| {
                request.add(piece.dma, piece.len);
                if needs_sum {
                    // SAFETY: `outgoing` holds the packet that the piece is of.
                    sum += unsafe { Sum::of_raw(piece.cpu, piece.len) }.at(offset);
                }
            });
            write_header(cell.cpu.as_ptr(), sum);
        } else {
            let total = header_len + len;
            let Some(buffer) = self
                .buffers
                .try_allocate(softirq)
                .filter(|buffer| buffer.size() >= total)
            else {
                return self.abandon_outgoing(DropReason::NoMemory);
            };
            let start = buffer.address();
            // SAFETY: The buffer is ours and long enough, and `outgoing` holds the packet.
            let sum = unsafe {
                let data = start.add(header_len);
                self.cursor.advance(len, |piece, offset| {
                    data.add(offset)
                        .copy_from_nonoverlapping(piece.cpu, piece.len)
                });
                if needs_sum {
                    Sum::of_raw(data, len)
                } else {
                    Sum::default()
                }
            };
            write_header(start, sum);

            let mut address = start.expose_provenance() as u64;
            if self.mappings.are_needed() {
                address = buffer.dma_address();
                let device = self.pair.domain.device.as_raw();
                // SAFETY: The pool mapped the buffer for this device, in this direction.
                unsafe {
                    sys::ib_dma_sync_single_for_device(
                        device,
                        address,
                        total,
                        sys::DMA_BIDIRECTIONAL,
                    )
                };
            }
            request.add(address, total);
            self.pair.send_counters.held_bytes.add(buffer.size());
            send.buffer = Some(buffer);
        }

        if let Some(Outgoing { held, .. }) = self.outgoing.take_if(|_| self.cursor.remaining() == 0)
        {
            if !is_lent {
                self.pair
                    .send_counters
                    .held_bytes
                    .sub(held.packet.true_size());
                held.packet.consume(softirq);
            } else {
                if held.packet.is_zerocopy() {
                    send.urgency = Urgency::Prompt;
                }
                send.held = Some(held);
            }
        }
        self.push(send, to);
        Ok(())
    }

    /// Earlier segments may be reading the packet, so a marker carries it to its end.
    #[cold]
    fn abandon_outgoing(&mut self, reason: DropReason) -> Result<(), DropReason> {
        let held = self.outgoing.take().map(|outgoing| outgoing.held);
        self.push_marker(held);
        Err(reason)
    }
}

// SPDX-License-Identifier: GPL-2.0

//! Turning packets into work requests.
//!
//! A small packet is copied to its request's cell. A larger one is sent from where it is, whole or
//! in segments, each behind a header in the cell. What the adapter cannot gather, or its owner may
//! yet change, is copied to a buffer; or, if it is too long for one, made contiguous.

use core::num::{NonZeroU16, NonZeroU8};
use kernel::{prelude::*, sync::Arc};
use netdev::{
    checksum::Sum,
    skb::{DropReason, SkBuff},
    Softirq,
};
use sendring::Urgency;

use super::{cursor::Piece, Held, SendQueue, CELL_SIZE};
use crate::AddressHandle;

/// Where a packet goes.
#[derive(Clone, Copy)]
pub struct Destination<'a> {
    /// The way to the port or group of a datagram.
    pub handle: Option<&'a Arc<AddressHandle>>,
    /// The queue pair there.
    pub qpn: u32,
}

impl<'a> Destination<'a> {
    /// The other end of a connection.
    pub const PEER: Self = Self {
        handle: None,
        qpn: 0,
    };

    /// That of a datagram.
    #[inline]
    pub fn datagram(handle: &'a Arc<AddressHandle>, qpn: u32) -> Self {
        let handle = Some(handle);
        Self { handle, qpn }
    }
}

/// Who computes a checksum that the stack has left undone.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Checksum {
    /// The CPU.
    Software,
    /// The adapter, which can for TCP and UDP directly in IPv4 without options.
    Adapter,
}

/// Makes the headers of the segments of a packet, in order.
pub trait Headers {
    /// The length of each.
    fn header_len(&self) -> u8;

    /// The header of the next segment, which has `len` bytes of payload. `sum` is theirs, unless
    /// the adapter computes checksums.
    fn next(&mut self, len: u16, is_last: bool, sum: Option<Sum>) -> &[u8];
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
        if self.is_stopped() || self.use_handle(to.handle).is_err() {
            return refuse(packet, DropReason::NotReady);
        }
        if packet.len() <= CELL_SIZE {
            if self.copy_to_cell(&packet, checksum).is_none() {
                return refuse(packet, DropReason::Truncated);
            }
            packet.consume(softirq);
            self.push(to, Urgency::Lazy);
            return Ok(());
        }
        if checksum == Checksum::Software && packet.complete_checksum().is_err() {
            return refuse(packet, DropReason::NoMemory);
        }
        let len = packet.len();
        if len > self.buffer_len && !self.can_gather(&packet, 0) && packet.linearize().is_err() {
            return refuse(packet, DropReason::NoMemory);
        }
        self.begin(packet, 0, checksum, true);
        self.stage_next::<false>(to, 0, len, softirq, |_| &[])
    }

    /// Whether one request can have all the pieces of `packet`, and `extra` more.
    fn can_gather(&self, packet: &SkBuff, extra: usize) -> bool {
        1 + packet.pages().len() + extra <= self.pair.capacity.max_send_sge as usize
    }

    /// Fills in the head slot.
    #[inline]
    fn copy_to_cell(&mut self, packet: &SkBuff, checksum: Checksum) -> Option<()> {
        let inline_len = self.pair.capacity.max_inline_data as usize;
        let request = self.head_slot()?;
        let cell = request.cell;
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

        if copy.len() <= inline_len {
            // The provider copies it into the request, from the CPU's address.
            request.clear(checksum.flags() | sys::IB_SEND_INLINE);
            request.add(cell.cpu.as_ptr().expose_provenance() as u64, copy.len());
        } else {
            request.clear(checksum.flags());
            request.add(cell.dma, copy.len());
        }
        Some(())
    }

    /// Takes in a packet to be sent by [`Self::stage_segments`], less its first `skip` bytes, in
    /// requests of up to `longest`. Until the last of it is staged, the queue takes no other. On
    /// failure it is dropped.
    #[inline]
    pub fn begin_segments(
        &mut self,
        mut packet: SkBuff,
        skip: usize,
        longest: usize,
        checksum: Checksum,
    ) -> Result<(), DropReason> {
        if self.is_stopped() {
            return refuse(packet, DropReason::NotReady);
        }
        if skip >= packet.len() {
            return refuse(packet, DropReason::Truncated);
        }
        if longest > self.buffer_len
            && (packet.has_shared_pages() || !self.can_gather(&packet, 1))
            && packet.linearize().is_err()
        {
            return refuse(packet, DropReason::NoMemory);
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
        self.counters.held_bytes.add(packet.true_size());
        self.outgoing = Some(Outgoing {
            held: Held {
                packet,
                mappings: mappings.unwrap_or(0),
            },
            is_lent: mappings.is_some(),
            checksum,
        });
    }

    /// Whether [`Self::stage_segments`] would stage any.
    #[inline]
    pub fn can_segment(&self) -> bool {
        self.is_segmenting() && !self.ring.is_stopped() && !self.has_failed()
    }

    /// Cuts segments of `len` bytes from the packet that was begun, until it ends or the ring is
    /// full. On failure the rest of the packet is dropped.
    #[inline]
    pub fn stage_segments(
        &mut self,
        to: Destination<'_>,
        len: NonZeroU16,
        headers: &mut impl Headers,
        softirq: &Softirq,
    ) -> Result<(), DropReason> {
        if !self.can_segment() {
            return Ok(());
        }
        self.use_handle(to.handle)
            .inspect_err(|_| self.abandon_outgoing())?;
        let (header_len, full_len) = (headers.header_len(), usize::from(len.get()));
        while !self.ring.is_stopped() {
            let Some(&Outgoing {
                is_lent, checksum, ..
            }) = self.outgoing.as_ref()
            else {
                break;
            };
            // Most segments lie within a page, and are not the last.
            if let Some(header_len) = NonZeroU8::new(header_len).filter(|_| is_lent) {
                while let Some(slot) = self.slots.get_mut(self.ring.index(self.ring.head())) {
                    let Some(piece) = self.cursor.take_contiguous(full_len) else {
                        break;
                    };
                    slot.set(checksum.flags(), header_len, piece.dma, len);
                    // SAFETY: `outgoing` holds the packet that the piece is of, which is stable if
                    // it is lent. The ring is not stopped, so the cell is free. Any header fits.
                    unsafe {
                        let sum = (checksum == Checksum::Software).then(|| piece.sum());
                        write_header(
                            slot.cell.cpu.as_ptr(),
                            header_len.get(),
                            headers.next(len.get(), false, sum),
                        );
                    }
                    self.push(to, Urgency::Lazy);
                    if self.ring.is_stopped() {
                        return Ok(());
                    }
                }
            }
            let len = full_len.min(self.cursor.remaining());
            let is_last = len == self.cursor.remaining();
            self.stage_next::<true>(to, header_len, len, softirq, |sum| {
                headers.next(len as u16, is_last, sum)
            })?;
        }
        Ok(())
    }

    /// Stages the next `len` bytes of `outgoing` in the head slot, behind a header.
    #[inline(never)]
    fn stage_next<'h, const IS_SEGMENT: bool>(
        &mut self,
        to: Destination<'_>,
        header_len: u8,
        len: usize,
        softirq: &Softirq,
        header: impl FnOnce(Option<Sum>) -> &'h [u8],
    ) -> Result<(), DropReason> {
        let index = self.ring.index(self.ring.head());
        let (Some(outgoing), Some(slot)) = (&self.outgoing, self.slots.get_mut(index)) else {
            return Err(DropReason::NotReady);
        };
        let is_lent = outgoing.is_lent;
        let needs_sum = IS_SEGMENT && outgoing.checksum == Checksum::Software;
        let held_bytes = &self.counters.held_bytes;
        slot.clear(outgoing.checksum.flags());

        let parts = (self.pair.capacity.max_send_sge as usize).saturating_sub(IS_SEGMENT.into());
        if is_lent && self.cursor.fits(len, parts) {
            let mut sum = Sum::default();
            slot.add(slot.cell.dma, header_len.into());
            self.cursor.advance(len, |piece, offset| {
                slot.add(piece.dma, piece.len);
                if needs_sum {
                    // SAFETY: `outgoing` holds the packet that the piece is of.
                    sum += unsafe { piece.sum() }.at(offset);
                }
            });
            // SAFETY: A cell has room for any header.
            unsafe {
                write_header(
                    slot.cell.cpu.as_ptr(),
                    header_len,
                    header(needs_sum.then_some(sum)),
                )
            };
        } else {
            let total = usize::from(header_len) + len;
            let buffer = self.buffers.try_allocate(softirq);
            let Some(buffer) = buffer.filter(|buffer| buffer.size() >= total) else {
                self.abandon_outgoing();
                return Err(DropReason::NoMemory);
            };
            let start = buffer.address();
            // SAFETY: The buffer is ours and long enough, and `outgoing` holds the packet.
            unsafe {
                let data = start.add(header_len.into());
                self.cursor.advance(len, |piece, offset| {
                    data.add(offset)
                        .copy_from_nonoverlapping(piece.cpu, piece.len)
                });
                write_header(
                    start,
                    header_len,
                    header(needs_sum.then(|| Sum::of(core::slice::from_raw_parts(data, len)))),
                );
            }

            let address = buffer.dma_address();
            if self.mappings.are_needed() {
                let device = self.pair.parts.domain.device.as_raw();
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
            slot.add(address, total);
            held_bytes.add(buffer.size());
            slot.burden().buffer = Some(buffer);
        }

        let mut urgency = Urgency::Lazy;
        if let Some(Outgoing { held, .. }) = self.outgoing.take_if(|_| self.cursor.remaining() == 0)
        {
            if is_lent {
                if held.packet.is_zerocopy() {
                    urgency = Urgency::Prompt;
                }
                slot.burden().held = Some(held);
            } else {
                held_bytes.sub(held.packet.true_size());
                held.packet.consume(softirq);
            }
        }
        self.push(to, urgency);
        Ok(())
    }

    /// Earlier segments may be reading the packet, so a marker carries it to its end.
    #[cold]
    fn abandon_outgoing(&mut self) {
        self.push_marker();
    }
}

/// # Safety
///
/// `to` must be valid for writes of `room` bytes.
#[inline]
unsafe fn write_header(to: *mut u8, room: u8, header: &[u8]) {
    const_assert!(CELL_SIZE >= u8::MAX as usize);
    // SAFETY: By the caller's guarantee. One that is too short must not let stale bytes out.
    unsafe {
        match header.get(..room.into()) {
            Some(header) => to.copy_from_nonoverlapping(header.as_ptr(), header.len()),
            None => to.write_bytes(0, room.into()),
        }
    }
}

impl Piece {
    /// # Safety
    ///
    /// Its packet must be alive, and have no pages that can change.
    #[inline]
    unsafe fn sum(&self) -> Sum {
        // SAFETY: By the caller's guarantee.
        unsafe { Sum::of(core::slice::from_raw_parts(self.cpu, self.len)) }
    }
}

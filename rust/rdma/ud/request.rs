// SPDX-License-Identifier: GPL-2.0

//! One send work request, and the DMA mappings of its data.

use kernel::prelude::*;
use netdev::skb::SkBuff;

use crate::{dma::Cell, Device};

/// The most places that a send gathers from. A datagram is no larger than a page, so more are
/// rare, and allowing for them would enlarge every entry of the adapter's queue.
pub(super) const MAX_PARTS: usize = 4;

/// The adapter copies a request when it is posted. `parts` then remains as the record of what to
/// unmap.
#[derive(Default)]
pub(super) struct Request {
    pub(super) work: sys::ib_ud_wr,
    parts: [sys::ib_sge; MAX_PARTS],
}

// SAFETY: The pointers are only followed during a post, by the queue that has just set them.
unsafe impl Send for Request {}

impl Request {
    pub(super) fn new(local_key: u32, qkey: u32) -> Self {
        let mut this = Self::default();
        this.work.wr.opcode = sys::IB_WR_SEND;
        this.work.remote_qkey = qkey;
        for part in &mut this.parts {
            part.lkey = local_key;
        }
        this
    }

    /// Chains the request to `next`, and returns it as the verbs take it.
    #[inline]
    pub(super) fn link(&mut self, next: *mut sys::ib_send_wr) -> *mut sys::ib_send_wr {
        self.work.wr.next = next;
        self.work.wr.sg_list = self.parts.as_mut_ptr();
        (&raw mut self.work).cast()
    }

    /// Makes it send nothing. A part of length zero would mean 2 GiB to some adapters.
    #[inline]
    pub(super) fn set_empty(&mut self) {
        self.work.wr.num_sge = 0;
    }

    /// Makes it send the first `len` bytes of `cell`.
    #[inline]
    pub(super) fn set_cell(&mut self, cell: Cell, len: usize) {
        self.parts[0].addr = cell.dma;
        self.parts[0].length = len as u32;
        self.work.wr.num_sge = c_int::from(len > 0);
    }

    /// How many parts `packet` takes.
    #[inline]
    pub(super) fn parts_of(packet: &SkBuff) -> usize {
        usize::from(!packet.head().is_empty()) + packet.pages().len()
    }

    /// Makes it send `packet`, which must then stay as it is until [`Self::unmap`].
    #[inline]
    pub(super) fn map(&mut self, device: &Device, packet: &SkBuff) -> Result {
        let raw = device.as_raw();
        self.set_empty();
        if Self::parts_of(packet) > MAX_PARTS {
            return Err(E2BIG);
        }
        let head = Some(packet.head())
            .filter(|head| !head.is_empty())
            .map(|head| {
                let start = head.as_ptr().cast_mut().cast();
                // SAFETY: The head of a packet is in the linear map, and the adapter only reads it.
                let address =
                    unsafe { sys::ib_dma_map_single(raw, start, head.len(), sys::DMA_TO_DEVICE) };
                (address, head.len() as u32)
            });
        let pages = packet.pages().map(|range| {
            let (offset, len) = (range.offset as usize, range.len as usize);
            // SAFETY: The packet holds the page, and the adapter only reads it.
            let address =
                unsafe { sys::ib_dma_map_page(raw, range.page, offset, len, sys::DMA_TO_DEVICE) };
            (address, range.len)
        });

        for (index, (address, len)) in Iterator::chain(head.into_iter(), pages).enumerate() {
            // SAFETY: The device is valid.
            let failed = unsafe { sys::ib_dma_mapping_error(raw, address) } != 0;
            let Some(part) = self.parts.get_mut(index).filter(|_| !failed) else {
                // SAFETY: The parts so far are mappings of this packet, and were never posted.
                unsafe { self.unmap(device, packet) };
                return Err(ENOMEM);
            };
            (part.addr, part.length) = (address, len);
            self.work.wr.num_sge = index as c_int + 1;
        }
        Ok(())
    }

    /// # Safety
    ///
    /// The request was last given to [`Self::map`], with these arguments, and the adapter has
    /// finished with it.
    #[inline]
    pub(super) unsafe fn unmap(&mut self, device: &Device, packet: &SkBuff) {
        if device.dma_device().is_none() {
            return;
        }
        let mapped = self.parts.iter().take(self.work.wr.num_sge as usize);
        for (index, part) in mapped.enumerate() {
            let is_head = index == 0 && !packet.head().is_empty();
            let unmap = if is_head {
                sys::ib_dma_unmap_single
            } else {
                sys::ib_dma_unmap_page
            };
            // SAFETY: By the caller's guarantees.
            unsafe {
                unmap(
                    device.as_raw(),
                    part.addr,
                    part.length as usize,
                    sys::DMA_TO_DEVICE,
                )
            };
        }
    }
}

// SPDX-License-Identifier: GPL-2.0

//! The DMA mappings of the packets in flight, oldest first.
//!
//! Each fragment of a packet is mapped once, however many segments are cut from it.

use kernel::{prelude::*, sync::Arc};
use netdev::skb::SkBuff;

use crate::Device;

#[derive(Clone, Copy, Default)]
struct Mapping {
    address: u64,
    len: u32,
    is_page: bool,
}

pub(super) struct Mappings {
    /// A ring. Empty for a software adapter, which maps nothing.
    entries: KVVec<Mapping>,
    oldest: usize,
    len: usize,
    device: Arc<Device>,
}

impl Mappings {
    /// `capacity` is a power of two.
    pub(super) fn new(device: &Arc<Device>, capacity: usize) -> Result<Self> {
        let capacity = device.dma_device().map_or(0, |_| capacity);
        Ok(Self {
            entries: KVVec::from_elem(Mapping::default(), capacity, GFP_KERNEL)?,
            oldest: 0,
            len: 0,
            device: device.clone(),
        })
    }

    /// Whether the adapter uses other addresses than the CPU.
    #[inline]
    pub(super) fn are_needed(&self) -> bool {
        !self.entries.is_empty()
    }

    fn entry(&mut self, age: usize) -> Option<&mut Mapping> {
        let index = self.oldest.wrapping_add(age) & self.entries.len().wrapping_sub(1);
        self.entries.get_mut(index)
    }

    /// Maps the head and then each page of `packet`, or nothing. Gives each address to `mapped`,
    /// and returns how many there are.
    pub(super) fn map(
        &mut self,
        packet: &SkBuff,
        mut mapped: impl FnMut(usize, u64),
    ) -> Result<u8> {
        let (raw, head) = (self.device.as_raw(), packet.head());
        let count = 1 + packet.pages().len();
        if head.is_empty() || self.len + count > self.entries.len() {
            return Err(ENOSPC);
        }
        let start = head.as_ptr().cast_mut().cast();
        let head = core::iter::once_with(|| Mapping {
            // SAFETY: The head of a packet is in the linear map, and the adapter only reads it.
            address: unsafe { sys::ib_dma_map_single(raw, start, head.len(), sys::DMA_TO_DEVICE) },
            len: head.len() as u32,
            is_page: false,
        });
        let pages = packet.pages().map(|range| Mapping {
            // SAFETY: The packet holds the page, and the adapter only reads it.
            address: unsafe {
                sys::ib_dma_map_page(
                    raw,
                    range.page,
                    range.offset as usize,
                    range.len as usize,
                    sys::DMA_TO_DEVICE,
                )
            },
            len: range.len,
            is_page: true,
        });

        for (index, mapping) in Iterator::chain(head, pages).enumerate() {
            // SAFETY: The device is valid.
            if unsafe { sys::ib_dma_mapping_error(raw, mapping.address) } != 0 {
                // SAFETY: These were made above, and never posted.
                (self.len..self.len + index).for_each(|age| unsafe { self.unmap(age) });
                return Err(ENOMEM);
            }
            *self.entry(self.len + index).ok_or(EINVAL)? = mapping;
            mapped(index, mapping.address);
        }
        self.len += count;
        Ok(count as u8)
    }

    /// # Safety
    ///
    /// The entry must be a mapping that the adapter has finished with.
    unsafe fn unmap(&mut self, age: usize) {
        let raw = self.device.as_raw();
        if let Some(&mut Mapping {
            address,
            len,
            is_page,
        }) = self.entry(age)
        {
            // SAFETY: By the caller's guarantee.
            unsafe {
                if is_page {
                    sys::ib_dma_unmap_page(raw, address, len as usize, sys::DMA_TO_DEVICE);
                } else {
                    sys::ib_dma_unmap_single(raw, address, len as usize, sys::DMA_TO_DEVICE);
                }
            }
        }
    }

    /// Undoes the oldest [`Self::map`], which returned `count`.
    ///
    /// # Safety
    ///
    /// The adapter must have finished with that packet.
    #[inline]
    pub(super) unsafe fn release(&mut self, count: u8) {
        for _ in 0..usize::from(count).min(self.len) {
            // SAFETY: By the caller's guarantee.
            unsafe { self.unmap(0) };
            self.oldest = self.oldest.wrapping_add(1);
            self.len -= 1;
        }
    }
}

// SPDX-License-Identifier: GPL-2.0

//! Building packets for the stack.

use core::{mem::ManuallyDrop, ops::Range, ptr::NonNull};
use kernel::prelude::*;
use zerocopy::Immutable;

use crate::{
    checksum::Sum,
    napi::Context,
    page_pool::{Fragment, PagePool, Purpose},
    skb::Segmentation,
};

/// To whom a packet was addressed.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u8)]
pub enum PacketType {
    /// To us.
    Host = sys::PACKET_HOST as u8,
    /// To all.
    Broadcast = sys::PACKET_BROADCAST as u8,
    /// To a group.
    Multicast = sys::PACKET_MULTICAST as u8,
}

/// A packet that has yet to be delivered.
///
/// # Invariants
///
/// The `sk_buff` is valid and known to nobody else. It is marked to return its pages to their pool.
pub struct Received(NonNull<sys::sk_buff>);

// SAFETY: A packet is not tied to a thread.
unsafe impl Send for Received {}

impl Received {
    /// The longest head. The rest of that room is for the stack to pull headers into.
    pub const MAX_HEAD: usize = 256;
    /// For the link header, and a longer one if the packet is forwarded.
    const HEADROOM: usize = 64;

    /// Makes the pool of the memory that heads are in. Unlike a slab's, it is not zeroed each time.
    pub(crate) fn pool() -> Result<PagePool> {
        const SPARE: usize = 128 << 10;
        let shared = size_of::<sys::skb_shared_info>().next_multiple_of(sys::RS_SMP_CACHE_BYTES);
        PagePool::new(
            Self::HEADROOM + Self::MAX_HEAD + shared,
            SPARE,
            None,
            Purpose::Receive,
        )
    }

    /// Makes a packet that has a link header and, from its network header on, a copy of `head`.
    #[inline]
    pub fn new<H: IntoBytes + Immutable>(
        context: &Context,
        link_header: H,
        ethertype: u16,
        kind: PacketType,
        head: &[u8],
    ) -> Option<Self> {
        const_assert!(size_of::<H>() <= Self::HEADROOM);
        if head.len() > Self::MAX_HEAD {
            return None;
        }
        let memory = context.allocate_head()?;
        // SAFETY: We are in a poll, and the memory is ours, with room for the shared part.
        let raw = unsafe { sys::napi_build_skb(memory.address().cast(), memory.size() as c_uint) };
        let raw = NonNull::new(raw)?;
        core::mem::forget(memory);
        // SAFETY: The packet is ours and empty, and has room for `HEADROOM` and `MAX_HEAD` bytes.
        // It is marked to return its head to the pool.
        unsafe {
            sys::skb_mark_for_recycle(raw.as_ptr());
            let skb = &mut *raw.as_ptr();
            skb.data = skb.data.add(Self::HEADROOM);
            skb.data.copy_from_nonoverlapping(head.as_ptr(), head.len());
            skb.len = head.len() as u32;
            skb.tail = (Self::HEADROOM + head.len()) as u32;

            let start = skb.data.sub(size_of::<H>());
            start.cast::<H>().write_unaligned(link_header);
            let fields = skb.__bindgen_anon_4.headers.as_mut();
            fields.mac_header = start.offset_from(skb.head) as u16;
            fields.protocol = ethertype.to_be();
            fields.set_pkt_type(kind as u8);
        }
        Some(Self(raw))
    }

    #[inline]
    fn parts(&mut self) -> (&mut sys::sk_buff, &mut sys::skb_shared_info) {
        // SAFETY: By the invariant. The shared part follows the data.
        unsafe {
            let skb = self.0.as_mut();
            let shared = &mut *skb.head.add(skb.end as usize).cast();
            (skb, shared)
        }
    }

    /// Whether it has no room for another fragment.
    #[inline]
    pub fn is_full(&mut self) -> bool {
        let (_, shared) = self.parts();
        usize::from(shared.nr_frags) >= shared.frags.len()
    }

    /// Adds `range` of a buffer to the end.
    #[inline]
    pub fn append(&mut self, buffer: Fragment, range: Range<usize>) -> Result {
        if self.is_full() || range.is_empty() || range.end > buffer.size() {
            return Err(EINVAL);
        }
        // Its reference moves to the packet.
        let buffer = ManuallyDrop::new(buffer);
        let (skb, shared) = self.parts();
        let len = range.len() as u32;
        if let Some(fragment) = shared.frags.get_mut(usize::from(shared.nr_frags)) {
            // A reference to ordinary memory is the address of its page.
            fragment.netmem = buffer.page.as_ptr().expose_provenance();
            (fragment.offset, fragment.len) = (buffer.offset.wrapping_add(range.start as u32), len);
        }
        shared.nr_frags += 1;
        skb.len = skb.len.wrapping_add(len);
        skb.data_len = skb.data_len.wrapping_add(len);
        skb.truesize = skb.truesize.wrapping_add(buffer.size() as u32);
        if buffer.is_from_reserve {
            skb.set_pfmemalloc(1);
        }
        Ok(())
    }

    /// The part that was copied.
    #[inline]
    pub fn head_mut(&mut self) -> &mut [u8] {
        let (skb, _) = self.parts();
        // SAFETY: That is the linear part, which `new` wrote.
        unsafe {
            core::slice::from_raw_parts_mut(skb.data, skb.len.wrapping_sub(skb.data_len) as usize)
        }
    }

    /// Says that its TCP or UDP checksum is right.
    #[inline]
    pub fn set_verified(&mut self) {
        // SAFETY: Both members of the union have the same layout.
        let fields = unsafe { self.parts().0.__bindgen_anon_4.headers.as_mut() };
        fields.set_ip_summed(sys::CHECKSUM_UNNECESSARY as u8);
    }

    /// Gives the stack the sum of all of it, from its network header on, to verify checksums with.
    #[inline]
    pub fn set_sum(&mut self, sum: Sum) {
        // SAFETY: Both members of the union have the same layout.
        let fields = unsafe { self.parts().0.__bindgen_anon_4.headers.as_mut() };
        fields.set_ip_summed(sys::CHECKSUM_COMPLETE as u8);
        fields.__bindgen_anon_1.csum = sum.fold().to_be().into();
    }

    /// Says that it was merged from `count` verified segments, and how to make those again. Its
    /// checksum field must hold the sum of the pseudo-header.
    #[inline]
    pub fn set_merged(&mut self, how: &Segmentation, count: u16) -> Result {
        let (field, kind) = (
            how.transport.checksum_offset(),
            how.transport.gso_type(how.is_ipv6),
        );
        let field_end = how.transport_offset.saturating_add(field + 2);
        if field_end > self.head_mut().len() {
            return Err(EINVAL);
        }
        let (skb, shared) = self.parts();
        (shared.gso_type, shared.gso_size, shared.gso_segs) = (kind, how.segment_len.get(), count);
        let start = (skb.data.addr() - skb.head.addr() + how.transport_offset).try_into()?;
        // SAFETY: Both members of the union have the same layout.
        let fields = unsafe { skb.__bindgen_anon_4.headers.as_mut() };
        fields.set_ip_summed(sys::CHECKSUM_PARTIAL as u8);
        fields.transport_header = start;
        fields.__bindgen_anon_1.__bindgen_anon_1.csum_start = start;
        fields.__bindgen_anon_1.__bindgen_anon_1.csum_offset = field as u16;
        Ok(())
    }

    /// Hands it to the stack, by way of GRO unless it is known to have nothing to merge with.
    #[inline]
    pub fn deliver(mut self, context: &Context, is_alone: bool) {
        let is_merged = self.parts().1.gso_size != 0;
        let skb = ManuallyDrop::new(self).0.as_ptr();
        // SAFETY: We own the packet, and are in this instance's poll.
        unsafe {
            (*skb)
                .__bindgen_anon_1
                .__bindgen_anon_1
                .__bindgen_anon_1
                .dev = (*context.as_raw()).dev;
            let gro = &(*context.as_raw()).gro;
            // It must not overtake any that GRO still has.
            if is_alone && gro.bitmask == 0 && gro.rx_count == 0 {
                sys::skb_mark_napi_id(skb, context.as_raw());
                sys::netif_receive_skb(skb);
            } else {
                context.gro_receive(skb, is_merged);
            }
        }
    }
}

impl Drop for Received {
    fn drop(&mut self) {
        // SAFETY: We own the packet. This call suits any context.
        unsafe { sys::dev_kfree_skb_any_reason(self.0.as_ptr(), sys::SKB_DROP_REASON_NOMEM) }
    }
}

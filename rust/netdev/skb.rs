// SPDX-License-Identifier: GPL-2.0

//! Packets to transmit.

use core::{mem::ManuallyDrop, num::NonZeroU16, ptr::NonNull};
use kernel::{error::to_result, prelude::*};

use crate::{checksum::Sum, Softirq};

/// Why a packet was dropped, as tracing and drop monitors show it.
#[derive(Clone, Copy)]
#[repr(u32)]
pub enum DropReason {
    /// It is shorter than its link header.
    Truncated = sys::SKB_DROP_REASON_HDR_TRUNC,
    /// The link does not carry its protocol.
    Protocol = sys::SKB_DROP_REASON_UNHANDLED_PROTO,
    /// It exceeds the MTU.
    TooBig = sys::SKB_DROP_REASON_PKT_TOO_BIG,
    /// Memory or a DMA mapping could not be had.
    NoMemory = sys::SKB_DROP_REASON_NOMEM,
    /// No path leads to its destination.
    Unreachable = sys::SKB_DROP_REASON_NEIGH_FAILED,
    /// Too many others wait for a path.
    PathQueueFull = sys::SKB_DROP_REASON_NEIGH_QUEUEFULL,
    /// Its destination has long had no room for it.
    RingFull = sys::SKB_DROP_REASON_FULL_RING,
    /// The link is down, or the adapter failed to send it.
    NotReady = sys::SKB_DROP_REASON_DEV_READY,
}

/// A part of a packet's data that lies in a page.
pub struct PageRange {
    /// The page, which the packet keeps alive.
    pub page: *mut sys::page,
    /// Where the data begins in it.
    pub offset: u32,
    /// How long the data is.
    pub len: u32,
}

impl PageRange {
    /// Where the CPU finds the data.
    #[inline]
    pub fn address(&self) -> *mut u8 {
        // SAFETY: On a 64-bit kernel this is arithmetic, which does not follow the pointer.
        let page = unsafe { sys::rs_page_address(self.page) };
        page.cast::<u8>().wrapping_add(self.offset as usize)
    }
}

/// A protocol whose packets can be segmented and merged.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Transport {
    /// TCP.
    Tcp,
    /// UDP.
    Udp,
}

impl Transport {
    /// Where its header has the checksum.
    #[inline]
    pub fn checksum_offset(self) -> usize {
        match self {
            Self::Tcp => 16,
            Self::Udp => 6,
        }
    }

    /// The one whose header has the checksum at `offset`.
    #[inline]
    pub fn with_checksum_at(offset: usize) -> Option<Self> {
        [Self::Tcp, Self::Udp]
            .into_iter()
            .find(|transport| transport.checksum_offset() == offset)
    }

    #[inline]
    pub(crate) fn gso_type(self, is_ipv6: bool) -> u32 {
        let kind = match (self, is_ipv6) {
            (Self::Tcp, false) => sys::SKB_GSO_TCPV4,
            (Self::Tcp, true) => sys::SKB_GSO_TCPV6,
            (Self::Udp, _) => sys::SKB_GSO_UDP_L4,
        };
        kind as u32
    }
}

/// How a large packet divides into those on the wire.
pub struct Segmentation {
    /// Whether it is IPv6, and not IPv4.
    pub is_ipv6: bool,
    /// Its transport protocol.
    pub transport: Transport,
    /// Where that protocol's header is.
    pub transport_offset: usize,
    /// The payload of each segment but the last.
    pub segment_len: NonZeroU16,
}

/// A checksum that the stack has left for the driver to complete.
pub struct ChecksumRequest {
    /// Where the data that it covers begins.
    pub start: usize,
    /// Where in that its field is, which holds the sum of the pseudo-header.
    pub offset: usize,
}

/// An owned packet. It should end in [`Self::consume`] or [`Self::discard`].
///
/// # Invariants
///
/// The `sk_buff` is valid and unshared. Its data may be shared with clones.
pub struct SkBuff(NonNull<sys::sk_buff>);

// SAFETY: A packet is not tied to a thread.
unsafe impl Send for SkBuff {}

impl SkBuff {
    /// # Safety
    ///
    /// The caller must own the only reference to `raw`, and give it up.
    #[inline]
    pub(crate) unsafe fn from_raw(raw: *mut sys::sk_buff) -> Self {
        // SAFETY: A packet that the caller owns is not null.
        Self(unsafe { NonNull::new_unchecked(raw) })
    }

    /// Lends `f` a packet that others may be reading too.
    ///
    /// # Safety
    ///
    /// `raw` must be valid, and not change during the call.
    #[inline]
    pub(crate) unsafe fn with_borrowed<R>(raw: *mut sys::sk_buff, f: impl FnOnce(&Self) -> R) -> R {
        // SAFETY: Methods that take `&self` only read, and the packet is not dropped.
        f(&ManuallyDrop::new(unsafe { Self::from_raw(raw) }))
    }

    #[inline]
    fn into_raw(self) -> *mut sys::sk_buff {
        ManuallyDrop::new(self).0.as_ptr()
    }

    #[inline]
    fn raw(&self) -> &sys::sk_buff {
        // SAFETY: By the invariant.
        unsafe { self.0.as_ref() }
    }

    /// The part that clones share, and in which they change counts at any time.
    #[inline]
    fn shared(&self) -> *const sys::skb_shared_info {
        self.raw().head.wrapping_add(self.raw().end as usize).cast()
    }

    /// The length of the data.
    #[inline]
    #[allow(clippy::len_without_is_empty)]
    pub fn len(&self) -> usize {
        self.raw().len as usize
    }

    /// The memory that the packet takes.
    #[inline]
    pub fn true_size(&self) -> usize {
        self.raw().truesize as usize
    }

    /// The data before the first page.
    #[inline]
    pub fn head(&self) -> &[u8] {
        let raw = self.raw();
        // SAFETY: That is the linear part, which nobody writes while the packet is being sent.
        unsafe {
            core::slice::from_raw_parts(raw.data, raw.len.wrapping_sub(raw.data_len) as usize)
        }
    }

    /// The data after [`Self::head`]. A device is given no fragment lists, so that is all of it.
    #[inline]
    pub fn pages(&self) -> impl ExactSizeIterator<Item = PageRange> + '_ {
        let shared = self.shared();
        // SAFETY: The first `nr_frags` fragments are valid, and fixed while the data is shared.
        let fragments = unsafe {
            let first = (&raw const (*shared).frags).cast::<sys::skb_frag_t>();
            core::slice::from_raw_parts(first, (*shared).nr_frags.into())
        };
        fragments.iter().map(|fragment| PageRange {
            // SAFETY: The fragment is valid. A device is given no device memory unless it asks.
            page: unsafe { sys::skb_frag_page(fragment) },
            offset: fragment.offset,
            len: fragment.len,
        })
    }

    /// Whether the sender waits to hear that its pages are free.
    #[inline]
    pub fn is_zerocopy(&self) -> bool {
        // SAFETY: The shared part is valid.
        u32::from(unsafe { (*self.shared()).flags }) & sys::SKBFL_ZEROCOPY_ENABLE != 0
    }

    /// Whether somebody else, such as the writer of a file, can still change its pages.
    #[inline]
    pub fn has_shared_pages(&self) -> bool {
        // SAFETY: By the invariant.
        unsafe { sys::skb_has_shared_frag(self.0.as_ptr()) }
    }

    /// The checksum that is still to be computed, if any.
    #[inline]
    pub fn checksum_request(&self) -> Option<ChecksumRequest> {
        let raw = self.raw();
        // SAFETY: The members of the outer union have the same layout, and any bytes are valid for
        // those of the inner one.
        let (fields, position) = unsafe {
            let fields = raw.__bindgen_anon_4.headers.as_ref();
            (fields, fields.__bindgen_anon_1.__bindgen_anon_1)
        };
        let headroom = raw.data.addr().wrapping_sub(raw.head.addr());
        (u32::from(fields.ip_summed()) == sys::CHECKSUM_PARTIAL).then(|| ChecksumRequest {
            start: usize::from(position.csum_start).wrapping_sub(headroom),
            offset: position.csum_offset.into(),
        })
    }

    /// Computes the checksum that is still to be, first copying any shared pages.
    #[inline]
    pub fn complete_checksum(&mut self) -> Result {
        let Some(wanted) = self.checksum_request() else {
            return Ok(());
        };
        // A packet socket can ask for any place.
        let field = wanted.start.saturating_add(wanted.offset);
        if field.saturating_add(2) > self.head().len() {
            return Err(EINVAL);
        }
        if self.has_shared_pages() {
            self.linearize()?;
        }
        let head = self.head().get(wanted.start..).ok_or(EINVAL)?;
        let (mut sum, mut offset) = (Sum::of(head), head.len());
        for range in self.pages() {
            // SAFETY: The packet holds the page, which is not shared with a writer.
            let data = unsafe { core::slice::from_raw_parts(range.address(), range.len as usize) };
            sum += Sum::of(data).at(offset);
            offset = offset.wrapping_add(data.len());
        }
        // SAFETY: By the invariant. The field is within the head, which is first made ours alone.
        // Both members of the union have the same layout.
        unsafe {
            to_result(sys::skb_ensure_writable(
                self.0.as_ptr(),
                field as c_uint + 2,
            ))?;
            let raw = self.0.as_mut();
            let value = sum.nonzero_checksum().to_be_bytes();
            raw.data.add(field).cast::<[u8; 2]>().write(value);
            let fields = raw.__bindgen_anon_4.headers.as_mut();
            fields.set_ip_summed(sys::CHECKSUM_NONE as u8);
        }
        Ok(())
    }

    /// Copies all of its pages to its head.
    pub fn linearize(&mut self) -> Result {
        // SAFETY: By the invariant.
        to_result(unsafe { sys::skb_linearize(self.0.as_ptr()) })
    }

    /// Makes later packets on its route, if it has one, no longer than `mtu`.
    pub fn lower_route_mtu(&mut self, mtu: u32) {
        // SAFETY: By the invariant.
        unsafe { sys::skb_dst_update_pmtu_no_confirm(self.0.as_ptr(), mtu) }
    }

    /// Whether it stands for several packets on the wire.
    #[inline]
    pub fn is_gso(&self) -> bool {
        // SAFETY: The shared part is valid.
        unsafe { (*self.shared()).gso_size != 0 }
    }

    /// How to segment it, if it is plain TCP or UDP with its checksum still to be computed.
    #[inline]
    pub fn segmentation(&self) -> Option<Segmentation> {
        // The first changes nothing in the segments. The second asks for CWR in the first only. The
        // core passes on the third only if the administrator has allowed IDs to be changed.
        const IGNORED: u32 =
            (sys::SKB_GSO_DODGY | sys::SKB_GSO_TCP_ECN | sys::SKB_GSO_TCP_FIXEDID) as u32;
        // SAFETY: The shared part is valid, and both members of the union have the same layout.
        let (kind, segment_len, fields) = unsafe {
            let shared = self.shared();
            (
                (*shared).gso_type,
                (*shared).gso_size,
                self.raw().__bindgen_anon_4.headers.as_ref(),
            )
        };
        let wanted = self.checksum_request()?;
        let transport = Transport::with_checksum_at(wanted.offset)?;
        let is_ipv6 = u32::from(u16::from_be(fields.protocol)) == sys::ETH_P_IPV6;
        let is_plain =
            kind & !IGNORED == transport.gso_type(is_ipv6) && fields.encapsulation() == 0;
        is_plain.then_some(Segmentation {
            is_ipv6,
            transport,
            transport_offset: wanted.start,
            segment_len: NonZeroU16::new(segment_len)?,
        })
    }

    /// Removes a `T` from the front of [`Self::head`].
    #[inline]
    pub fn pull<T: FromBytes>(&mut self) -> Option<T> {
        let (value, _) = T::read_from_prefix(self.head()).ok()?;
        // SAFETY: By the invariant. The head is at least that long.
        let raw = unsafe { self.0.as_mut() };
        raw.data = raw.data.wrapping_add(size_of::<T>());
        raw.len = raw.len.wrapping_sub(size_of::<T>() as u32);
        Some(value)
    }

    /// Fills `to` from the start of the data.
    #[inline]
    pub fn copy_to(&self, to: &mut [u8]) -> Result {
        if let Some(head) = self.head().get(..to.len()) {
            to.copy_from_slice(head);
            return Ok(());
        }
        let len = to.len().try_into()?;
        // SAFETY: By the invariant. The call fails if the packet is shorter.
        to_result(unsafe { sys::skb_copy_bits(self.0.as_ptr(), 0, to.as_mut_ptr().cast(), len) })
    }

    /// Lets go of the socket, route, connection and namespace, so that holding the packet holds
    /// nothing but its memory.
    #[inline]
    pub fn detach(&mut self) {
        let raw = self.0.as_ptr();
        // SAFETY: By the invariant.
        unsafe {
            sys::skb_orphan(raw);
            sys::skb_dst_drop(raw);
            sys::nf_reset_ct(raw);
            sys::skb_ext_reset(raw);
        }
    }

    /// Frees a packet that was sent, through the per-CPU cache that frees in batches.
    #[inline]
    pub fn consume(self, _: &Softirq) {
        // SAFETY: We own the packet. A nonzero budget says that bottom halves are off.
        unsafe { sys::napi_consume_skb(self.into_raw(), 1) }
    }

    /// Frees a packet that exceeds `mtu`, and tells its source so by ICMP if it still has its
    /// route. That transmits, so the lock of a transmit queue must not be held.
    pub fn answer_too_big(self, mtu: u32) {
        let raw = self.0.as_ptr();
        // SAFETY: By the invariant. A packet has a route only if the stack has checked its network
        // header, and the route holds the device.
        Softirq::with(|_| unsafe {
            let protocol = u16::from_be(self.raw().__bindgen_anon_4.headers.as_ref().protocol);
            match u32::from(protocol) {
                _ if !sys::skb_valid_dst(raw) => (),
                sys::ETH_P_IP => {
                    let (kind, code) = (sys::ICMP_DEST_UNREACH, sys::ICMP_FRAG_NEEDED);
                    sys::icmp_ndo_send(raw, kind as c_int, code as c_int, mtu.to_be())
                }
                sys::ETH_P_IPV6 => sys::icmpv6_ndo_send(raw, sys::ICMPV6_PKT_TOOBIG as u8, 0, mtu),
                _ => (),
            }
        });
        self.discard(DropReason::TooBig);
    }

    /// Frees a packet that was not sent.
    pub fn discard(self, reason: DropReason) {
        // SAFETY: We own the packet.
        unsafe { sys::dev_kfree_skb_any_reason(self.into_raw(), reason as u32) }
    }
}

impl Drop for SkBuff {
    fn drop(&mut self) {
        // SAFETY: We own the packet. This call suits any context.
        unsafe {
            sys::dev_kfree_skb_any_reason(self.0.as_ptr(), sys::SKB_DROP_REASON_NOT_SPECIFIED)
        }
    }
}

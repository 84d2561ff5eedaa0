// SPDX-License-Identifier: GPL-2.0

//! The headers of the segments of a large TCP or UDP packet.
//!
//! Transmit makes them. Receive merges a segment only if its headers are the very ones that would
//! be made, which both verifies its checksums and guarantees that the merged packet segments back.

use netdev::{checksum::Sum, skb::Transport};

use crate::wire::Encapsulation;

/// Offsets from the start of the datagram.
const NETWORK: usize = Encapsulation::LEN;
const IPV4_LENGTH: usize = NETWORK + 2;
const IPV4_ID: usize = NETWORK + 4;
const IPV4_FRAGMENT: usize = NETWORK + 6;
const IPV4_PROTOCOL: usize = NETWORK + 9;
const IPV4_CHECKSUM: usize = NETWORK + 10;
const IPV4_ADDRESSES: usize = NETWORK + 12;
const IPV4_END: usize = NETWORK + 20;
const IPV6_LENGTH: usize = NETWORK + 4;
const IPV6_NEXT_HEADER: usize = NETWORK + 6;
const IPV6_ADDRESSES: usize = NETWORK + 8;
const IPV6_END: usize = NETWORK + 40;

/// Offsets from the start of the transport header.
const TCP_SEQUENCE: usize = 4;
const TCP_FLAGS: usize = 12;
const TCP_END: usize = 20;
const UDP_LENGTH: usize = 4;
const UDP_END: usize = 8;

const DONT_FRAGMENT: u16 = 0x4000;
const FIN: u16 = 0x01;
const PSH: u16 = 0x08;
const ACK: u16 = 0x10;
const ECE: u16 = 0x40;
const CWR: u16 = 0x80;

const TCP: u8 = 6;
const UDP: u8 = 17;

#[inline]
fn field<const N: usize>(bytes: &[u8], at: usize) -> Option<[u8; N]> {
    bytes.get(at..)?.first_chunk().copied()
}

#[inline]
fn word(bytes: &[u8], at: usize) -> Option<u16> {
    field(bytes, at).map(u16::from_be_bytes)
}

/// The start of a datagram. It is longer than any `u8` offset plus that of a field, so reading one
/// needs no check.
pub(crate) type Front = [u8; 256 + 32];

/// Where the headers of a datagram are. They end within 255 bytes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Layout {
    pub(crate) is_ipv6: bool,
    pub(crate) transport: Transport,
    pub(crate) transport_offset: u8,
    pub(crate) len: u8,
}

impl Layout {
    /// The layout of a whole, unfragmented packet with `transport` at `offset`.
    ///
    /// IPv6 extension headers need no looking into: every segment repeats them.
    #[inline]
    pub(crate) fn with_transport(
        datagram: &[u8],
        transport: Transport,
        offset: usize,
    ) -> Option<Self> {
        let (version_and_len, ethertype) = (*datagram.get(NETWORK)?, word(datagram, 0)?);
        let is_ipv6 = match (ethertype, version_and_len >> 4) {
            (Encapsulation::IPV6, 6) if offset >= IPV6_END => true,
            (Encapsulation::IPV4, 4)
                if offset >= IPV4_END
                    && offset == NETWORK + 4 * usize::from(version_and_len & 0xf)
                    && *datagram.get(IPV4_PROTOCOL)? == protocol_number(transport)
                    && word(datagram, IPV4_FRAGMENT)? & !DONT_FRAGMENT == 0 =>
            {
                false
            }
            _ => return None,
        };
        let transport_offset = u8::try_from(offset).ok()?;
        let header_len = match transport {
            Transport::Tcp => Some((*datagram.get(offset + TCP_FLAGS)? >> 4) * 4)
                .filter(|&len| len >= TCP_END as u8)?,
            Transport::Udp => UDP_END as u8,
        };
        let len = transport_offset.checked_add(header_len)?;
        (usize::from(len) <= datagram.len()).then_some(Self {
            is_ipv6,
            transport,
            transport_offset,
            len,
        })
    }

    /// The layout of TCP or UDP with neither IP options nor extension headers.
    #[inline]
    pub(crate) fn plain(datagram: &[u8]) -> Option<Self> {
        let (protocol, offset) = match word(datagram, 0)? {
            Encapsulation::IPV6 => (IPV6_NEXT_HEADER, IPV6_END),
            _ => (IPV4_PROTOCOL, IPV4_END),
        };
        let transport = match *datagram.get(protocol)? {
            TCP => Transport::Tcp,
            UDP => Transport::Udp,
            _ => return None,
        };
        Self::with_transport(datagram, transport, offset)
    }

    /// Whether it is IPv4 without options. A source route among those changes the pseudo-header.
    #[inline]
    pub(crate) fn is_bare_ipv4(&self) -> bool {
        !self.is_ipv6 && usize::from(self.transport_offset) == IPV4_END
    }

    /// The source and destination addresses, one after the other.
    #[inline]
    pub(crate) fn addresses<'a>(&self, datagram: &'a [u8]) -> Option<&'a [u8]> {
        datagram.get(if self.is_ipv6 {
            IPV6_ADDRESSES..IPV6_END
        } else {
            IPV4_ADDRESSES..IPV4_END
        })
    }

    /// The source and destination ports.
    #[inline]
    pub(crate) fn ports(&self, datagram: &[u8]) -> Option<[u8; 4]> {
        field(datagram, self.transport_offset.into())
    }

    /// A number that is the same for all packets of a flow, and seldom for others.
    #[inline]
    pub(crate) fn flow_key(&self, datagram: &Front) -> Option<u64> {
        let source_end = if self.is_ipv6 {
            IPV6_ADDRESSES + 16
        } else {
            IPV4_ADDRESSES + 4
        };
        let [source, ports] =
            [field(datagram, source_end - 4)?, self.ports(datagram)?].map(u32::from_ne_bytes);
        Some((u64::from(source) << 32) | u64::from(ports))
    }

    #[inline]
    fn tcp_flags(&self, datagram: &[u8]) -> Option<u16> {
        match self.transport {
            Transport::Tcp => word(datagram, usize::from(self.transport_offset) + TCP_FLAGS),
            Transport::Udp => None,
        }
    }

    /// Whether the sender has asked for what has come so far to be delivered.
    #[inline]
    pub(crate) fn is_pushed(&self, datagram: &Front) -> bool {
        self.tcp_flags(datagram)
            .is_some_and(|flags| flags & PSH != 0)
    }

    #[inline]
    fn checksum_at(&self) -> usize {
        usize::from(self.transport_offset) + self.transport.checksum_offset()
    }
}

fn protocol_number(transport: Transport) -> u8 {
    match transport {
        Transport::Tcp => TCP,
        Transport::Udp => UDP,
    }
}

/// One segment of a packet.
#[derive(Clone, Copy, Default)]
pub(crate) struct Segment {
    /// How many come before it.
    pub(crate) index: u16,
    /// How much payload they have.
    pub(crate) offset: u32,
    /// How much it has.
    pub(crate) len: u16,
    pub(crate) is_last: bool,
}

/// The headers of a packet, with all that varies between its segments taken out of the sums.
pub(crate) struct Template {
    bytes: Front,
    layout: Layout,
    checksum_at: u8,
    id: u16,
    sequence: u32,
    flags: u16,
    ip_sum: Sum,
    /// The pseudo-header, without its length.
    pseudo_sum: Sum,
    transport_sum: Sum,
    /// The length and the flags that `bytes` has, and the sums with those. In a long packet only
    /// the first and the last segment change them.
    shape: u64,
    shaped_ip_sum: Sum,
    shaped_pseudo_sum: Sum,
    shaped_sum: Sum,
}

impl Template {
    pub(crate) fn new() -> Self {
        Self {
            bytes: [0; size_of::<Front>()],
            layout: Layout {
                is_ipv6: false,
                transport: Transport::Udp,
                transport_offset: 0,
                len: 0,
            },
            id: 0,
            sequence: 0,
            flags: 0,
            ip_sum: Sum::default(),
            pseudo_sum: Sum::default(),
            transport_sum: Sum::default(),
            shape: 0,
            checksum_at: 0,
            shaped_ip_sum: Sum::default(),
            shaped_pseudo_sum: Sum::default(),
            shaped_sum: Sum::default(),
        }
    }

    #[inline]
    pub(crate) fn layout(&self) -> &Layout {
        &self.layout
    }

    #[inline]
    fn put<const N: usize>(&mut self, at: usize, value: [u8; N]) {
        if let Some(field) = self.bytes.get_mut(at..).and_then(<[u8]>::first_chunk_mut) {
            *field = value;
        }
    }

    /// Returns a field, and zeroes it.
    #[inline]
    fn take<const N: usize>(&mut self, at: usize) -> [u8; N] {
        let value = field(&self.bytes, at).unwrap_or([0; N]);
        self.put(at, [0; N]);
        value
    }

    /// Returns the checksum field.
    #[inline]
    fn load(&mut self, datagram: &[u8], layout: Layout) -> Option<u16> {
        let (transport, len) = (
            usize::from(layout.transport_offset),
            usize::from(layout.len),
        );
        self.bytes
            .get_mut(..len)?
            .copy_from_slice(datagram.get(..len)?);
        (self.layout, self.shape) = (layout, 0);
        self.checksum_at = layout.checksum_at().try_into().ok()?;
        if !layout.is_ipv6 {
            self.id = u16::from_be_bytes(self.take(IPV4_ID));
            self.take::<2>(IPV4_LENGTH);
            self.take::<2>(IPV4_CHECKSUM);
            self.ip_sum = Sum::of(self.bytes.get(NETWORK..transport)?);
        }
        match layout.transport {
            Transport::Tcp => {
                self.sequence = u32::from_be_bytes(self.take(transport + TCP_SEQUENCE));
                self.flags = u16::from_be_bytes(self.take(transport + TCP_FLAGS));
            }
            Transport::Udp => self.put(transport + UDP_LENGTH, [0; 2]),
        }
        let checksum = u16::from_be_bytes(self.take(layout.checksum_at()));
        self.transport_sum = Sum::of(self.bytes.get(transport..len)?);
        Some(checksum)
    }

    /// Takes the headers of a packet of `total_len` bytes that the stack wants segmented.
    ///
    /// The stack has summed the pseudo-header for us, minding any source route.
    #[inline]
    pub(crate) fn load_outgoing(
        &mut self,
        head: &[u8],
        layout: Layout,
        total_len: usize,
    ) -> Option<()> {
        let transport = usize::from(layout.transport_offset);
        let covered = match layout.transport {
            // It may exceed 16 bits.
            Transport::Tcp => {
                Sum::from(u32::try_from(total_len.checked_sub(transport)?).ok()?).fold()
            }
            Transport::Udp => word(head, transport + UDP_LENGTH)?,
        };
        self.pseudo_sum = Sum::from(self.load(head, layout)?) - covered;
        Some(())
    }

    /// Takes the headers of a received segment, if they are of a kind that others could follow.
    #[inline]
    pub(crate) fn load_incoming(&mut self, datagram: &[u8], layout: Layout) -> Option<()> {
        let checksum = self.load(datagram, layout)?;
        self.pseudo_sum =
            Sum::of(layout.addresses(datagram)?) + u16::from(protocol_number(layout.transport));
        let is_ordinary = match layout.transport {
            Transport::Tcp => self.flags & 0xff & !(PSH | ECE) == ACK,
            Transport::Udp => checksum != 0,
        };
        // Whichever segment is the last may have it.
        self.flags |= PSH;
        is_ordinary.then_some(())
    }

    /// Writes the fields that depend on the length of the payload, and the TCP flags.
    #[inline(never)]
    fn reshape(&mut self, payload_len: u16, flags: u16) {
        let layout = self.layout;
        let transport = usize::from(layout.transport_offset);
        let total = payload_len.wrapping_add(layout.len.into());
        let length_from = |start: usize| total.wrapping_sub(start as u16);

        if layout.is_ipv6 {
            self.put(IPV6_LENGTH, length_from(IPV6_END).to_be_bytes());
        } else {
            self.put(IPV4_LENGTH, length_from(NETWORK).to_be_bytes());
            self.shaped_ip_sum = self.ip_sum + length_from(NETWORK);
        }
        let (at, value) = match layout.transport {
            Transport::Tcp => (TCP_FLAGS, flags),
            Transport::Udp => (UDP_LENGTH, length_from(transport)),
        };
        self.put(transport + at, value.to_be_bytes());
        self.shaped_pseudo_sum = self.pseudo_sum + length_from(transport);
        self.shaped_sum = self.shaped_pseudo_sum + self.transport_sum + value;
        self.shape = shape(payload_len, flags);
    }

    /// Writes all of the headers of `segment` but the TCP or UDP checksum.
    #[inline(always)]
    fn prepare(&mut self, segment: Segment) {
        let not_first = if segment.index > 0 { CWR } else { 0 };
        let not_last = if segment.is_last { 0 } else { FIN | PSH };
        let flags = self.flags & !(not_first | not_last);
        if self.shape != shape(segment.len, flags) {
            self.reshape(segment.len, flags);
        }
        if !self.layout.is_ipv6 {
            let id = self.id.wrapping_add(segment.index);
            self.put(IPV4_ID, id.to_be_bytes());
            self.put(
                IPV4_CHECKSUM,
                (self.shaped_ip_sum + id).checksum().to_be_bytes(),
            );
        }
        if self.layout.transport == Transport::Tcp {
            let at = usize::from(self.layout.transport_offset) + TCP_SEQUENCE;
            self.put(at, self.sequence.wrapping_add(segment.offset).to_be_bytes());
        }
    }

    /// The TCP or UDP checksum of the segment that was last prepared.
    #[inline(always)]
    fn checksum(&self, segment: Segment, payload_sum: Sum) -> u16 {
        let sum = payload_sum + self.shaped_sum;
        match self.layout.transport {
            Transport::Tcp => (sum + self.sequence.wrapping_add(segment.offset)).checksum(),
            Transport::Udp => sum.nonzero_checksum(),
        }
    }

    /// The headers of `segment`. Without the sum of its payload, the checksum is left for the
    /// adapter or the stack to complete.
    #[inline(always)]
    pub(crate) fn headers(&mut self, segment: Segment, payload_sum: Option<Sum>) -> &[u8] {
        self.prepare(segment);
        let checksum = match payload_sum {
            Some(sum) => self.checksum(segment, sum),
            None => self.shaped_pseudo_sum.fold(),
        };
        self.put(self.checksum_at.into(), checksum.to_be_bytes());
        &self.bytes[..self.layout.len.into()]
    }

    /// Whether `datagram` has the headers of `segment`. The sum of its payload is asked for only
    /// if all else agrees. Without one, the checksum is taken on trust.
    #[inline(always)]
    pub(crate) fn matches(
        &mut self,
        datagram: &Front,
        segment: Segment,
        payload_sum: impl FnOnce() -> Option<Sum>,
    ) -> bool {
        self.prepare(segment);
        let checksum = word(datagram, self.checksum_at.into()).unwrap_or(0);
        self.put(self.checksum_at.into(), checksum.to_be_bytes());
        are_equal(datagram, &self.bytes, self.layout.len)
            && match payload_sum() {
                Some(sum) => checksum == self.checksum(segment, sum),
                // UDP without a checksum would gain one when it is segmented again.
                None => checksum != 0,
            }
    }
}

/// A length of payload and TCP flags, as one number that is never zero.
#[inline]
fn shape(payload_len: u16, flags: u16) -> u64 {
    (1 << 32) | (u64::from(payload_len) << 16) | u64::from(flags)
}

/// Whether the first `len` bytes are, which are no fewer than the shortest headers. `memcmp()`
/// takes thrice as long.
#[inline(always)]
fn are_equal(a: &Front, b: &Front, len: u8) -> bool {
    const BLOCK: u8 = (IPV4_END + UDP_END) as u8;
    let is_equal_at = |at: u8| {
        let is_equal = |word: usize| {
            let read = |bytes| field(bytes, usize::from(at) + 8 * word).map(u64::from_ne_bytes);
            read(a) == read(b)
        };
        is_equal(0) && is_equal(1) && is_equal(2) && is_equal(3)
    };
    let mut at = len.saturating_sub(BLOCK);
    while at > 0 {
        if !is_equal_at(at) {
            return false;
        }
        at = at.saturating_sub(BLOCK);
    }
    is_equal_at(0)
}

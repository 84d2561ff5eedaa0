// SPDX-License-Identifier: GPL-2.0

//! Checksum offload for IP over InfiniBand datagrams.
//!
//! As on real adapters, it covers TCP and UDP that directly follow an IP header and are not
//! fragmented, and the IPv4 header.

use crate::mad::Field;
use core::ops::Range;

/// The length of the header of RFC 4391, which starts with an EtherType.
const ENCAPSULATION: usize = 4;
const TCP: u64 = 6;
const UDP: u64 = 17;

/// A run of bytes with a checksum in it.
struct Covered {
    bytes: Range<usize>,
    /// Where the checksum is among those bytes.
    field: Field,
    pseudo_header: u64,
}

fn add_words(bytes: &[u8]) -> u64 {
    let word = |pair: &[u8]| (Field(0, 8).get(pair) << 8) | Field(8, 8).get(pair);
    bytes.chunks(2).map(word).sum()
}

impl Covered {
    /// The sum in one's complement, which is zero if the checksum is right.
    fn sum(&self, bytes: &[u8]) -> u64 {
        (self.pseudo_header + add_words(bytes)) % 0xffff
    }
}

/// Finds the IPv4 header, if there is one, and the TCP or UDP segment, if there is one.
fn parse(datagram: &[u8]) -> Option<(Option<Covered>, Option<Covered>)> {
    let ip = datagram.get(ENCAPSULATION..)?;
    let (header, total, addresses, protocol) = match Field(0, 16).get(datagram) {
        0x0800 => {
            let fragment = Field(50, 14).get(ip) != 0;
            let protocol = (!fragment).then(|| Field(72, 8).get(ip));
            (
                Field(4, 4).get(ip) * 4,
                Field(16, 16).get(ip),
                12..20,
                protocol,
            )
        }
        0x86dd => (
            40,
            40 + Field(32, 16).get(ip),
            8..40,
            Some(Field(48, 8).get(ip)),
        ),
        _ => return None,
    };
    let (header, total) = (header as usize, total as usize);
    if header < addresses.end || total < header || total > ip.len() {
        return None;
    }
    let ipv4 = (addresses.start == 12).then_some(Covered {
        bytes: ENCAPSULATION..ENCAPSULATION + header,
        field: Field(80, 16),
        pseudo_header: 0,
    });
    let (protocol, field) = match (protocol, total - header) {
        (Some(TCP), 20..) => (TCP, Field(128, 16)),
        (Some(UDP), 8..) => (UDP, Field(48, 16)),
        _ => return Some((ipv4, None)),
    };
    let segment = Covered {
        bytes: ENCAPSULATION + header..ENCAPSULATION + total,
        field,
        pseudo_header: add_words(ip.get(addresses)?) + protocol + (total - header) as u64,
    };
    Some((ipv4, Some(segment)))
}

/// Fills in the checksums, whatever their fields held.
pub(crate) fn insert(datagram: &mut [u8]) {
    let (ipv4, segment) = parse(datagram).unwrap_or_default();
    for covered in [ipv4, segment].iter().flatten() {
        let bytes = datagram.get_mut(covered.bytes.clone()).unwrap_or_default();
        covered.field.set(bytes, 0u8);
        // Never zero, which in UDP would mean that there is no checksum.
        covered.field.set(bytes, 0xffff - covered.sum(bytes));
    }
}

/// Whether this is TCP or UDP, and all its checksums are right.
pub(crate) fn verify(datagram: &[u8]) -> bool {
    let right = |covered: &Covered| {
        let bytes = datagram.get(covered.bytes.clone());
        bytes.is_some_and(|bytes| covered.sum(bytes) == 0)
    };
    matches!(parse(datagram), Some((ipv4, Some(segment))) if ipv4.iter().all(right) && right(&segment))
}

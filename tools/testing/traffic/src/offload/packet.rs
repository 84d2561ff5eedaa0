// SPDX-License-Identifier: GPL-2.0

//! TCP and UDP packets, made with none of the driver's code.

use clap::ValueEnum;
use nix::libc::{IPPROTO_DSTOPTS, IPPROTO_HOPOPTS, IPPROTO_ROUTING};
use rand::{RngExt, rngs::SmallRng};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

pub const FIN: u16 = 0x01;
pub const PSH: u16 = 0x08;
pub const ACK: u16 = 0x10;
pub const ECE: u16 = 0x40;
pub const CWR: u16 = 0x80;

/// No node has these addresses, so nothing answers.
const SOURCE_V4: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 100);
const SOURCE_V6: Ipv6Addr = Ipv6Addr::new(0x2001, 0xdb8, 1, 0, 0, 0, 0, 100);

/// One of a few addresses beyond the peer, in 192.0.2.128/25 or 2001:db8:2::/64.
pub fn remote_address(rng: &mut SmallRng, is_ipv6: bool) -> IpAddr {
    let host = rng.random_range(200..204);
    match is_ipv6 {
        true => Ipv6Addr::new(0x2001, 0xdb8, 2, 0, 0, 0, 0, host.into()).into(),
        false => Ipv4Addr::new(192, 0, 2, host).into(),
    }
}

/// Whether an IP packet is one of those made here.
pub fn is_ours(packet: &[u8]) -> bool {
    packet.get(12..16) == Some(&SOURCE_V4.octets())
        || packet.get(8..24) == Some(&SOURCE_V6.octets())
}

pub fn random_bytes(rng: &mut SmallRng, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    rng.fill(&mut bytes[..]);
    bytes
}

fn octets(address: IpAddr) -> Vec<u8> {
    match address {
        IpAddr::V4(address) => address.octets().into(),
        IpAddr::V6(address) => address.octets().into(),
    }
}

/// The ones' complement sum of RFC 1071.
fn sum(bytes: &[u8]) -> u16 {
    bytes.chunks(2).fold(0, |sum, pair| {
        let word = u16::from_be_bytes([pair[0], *pair.get(1).unwrap_or(&0)]);
        let (sum, carry) = sum.overflowing_add(word);
        sum + u16::from(carry)
    })
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum Transport {
    Tcp = 6,
    Udp = 17,
}

impl Transport {
    pub fn checksum_offset(self) -> usize {
        match self {
            Self::Tcp => 16,
            Self::Udp => 6,
        }
    }
}

/// Where a bit has flipped.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Damage {
    Payload,
    Checksum,
    IpChecksum,
}

/// The fields of the other IP version and of the other transport are ignored.
#[derive(Clone, Debug)]
pub struct Headers {
    pub destination: IpAddr,
    /// With a source route, the destination that the checksum covers.
    pub routed_to: Option<IpAddr>,
    /// Options that mean nothing: this many times 4 bytes in IPv4, and 8 in IPv6.
    pub ip_options: u8,
    pub class: u8,
    pub label: u16,
    pub ttl: u8,
    pub id: u16,
    pub dont_fragment: bool,
    pub transport: Transport,
    pub ports: [u16; 2],
    pub sequence: u32,
    pub acknowledged: u32,
    pub flags: u16,
    pub window: u16,
    pub tcp_options: Vec<u8>,
}

impl Headers {
    /// Without IP options. The identification and the sequence number are about to wrap.
    pub fn random(rng: &mut SmallRng, transport: Transport, destination: IpAddr) -> Self {
        let option_words = rng.random_range(0..=10);
        Self {
            destination,
            routed_to: None,
            ip_options: 0,
            class: rng.random(),
            label: rng.random(),
            ttl: rng.random_range(2..=255),
            id: u16::MAX - rng.random_range(0..8),
            dont_fragment: rng.random(),
            transport,
            ports: rng.random(),
            sequence: u32::MAX - rng.random_range(0..4000),
            acknowledged: rng.random(),
            flags: ACK,
            window: rng.random(),
            tcp_options: random_bytes(rng, 4 * option_words),
        }
    }

    /// Becomes the headers of the segment after one with `len` bytes of payload.
    pub fn advance(&mut self, len: usize) {
        self.id = self.id.wrapping_add(1);
        self.sequence = self.sequence.wrapping_add(len as u32);
    }

    pub fn transport_offset(&self) -> usize {
        self.network(0).len()
    }

    pub fn payload_offset(&self) -> usize {
        self.transport_offset() + self.transport(0).len()
    }

    pub fn checksum_offset(&self) -> usize {
        self.transport_offset() + self.transport.checksum_offset()
    }

    /// The packet as the stack hands it down, with the pseudo-header's sum for a checksum.
    pub fn unfinished(&self, payload: &[u8]) -> Vec<u8> {
        let transport = self.transport(payload.len());
        let len = transport.len() + payload.len();
        let pseudo_header = [
            &octets(self.source())[..],
            &octets(self.routed_to.unwrap_or(self.destination)),
            &[0, self.transport as u8],
            &(len as u16).to_be_bytes(),
        ];
        let mut packet = [&self.network(len), &transport, payload].concat();
        self.set_checksum(&mut packet, sum(&pseudo_header.concat()));
        packet
    }

    /// The packet as it is on the wire.
    pub fn finished(&self, payload: &[u8]) -> Vec<u8> {
        let mut packet = self.unfinished(payload);
        let checksum = match !sum(&packet[self.transport_offset()..]) {
            0 if self.transport == Transport::Udp => u16::MAX,
            checksum => checksum,
        };
        self.set_checksum(&mut packet, checksum);
        packet
    }

    pub fn set_checksum(&self, packet: &mut [u8], checksum: u16) {
        packet[self.checksum_offset()..][..2].copy_from_slice(&checksum.to_be_bytes());
    }

    /// What can happen to a packet with these headers and a payload.
    pub fn damages(&self) -> &'static [Damage] {
        match self.destination {
            IpAddr::V4(_) => &[Damage::Payload, Damage::Checksum, Damage::IpChecksum],
            IpAddr::V6(_) => &[Damage::Payload, Damage::Checksum],
        }
    }

    pub fn damage(&self, packet: &mut [u8], damage: Damage) {
        let at = match damage {
            Damage::Payload => packet.len() - 1,
            Damage::Checksum => self.checksum_offset(),
            Damage::IpChecksum => 10,
        };
        packet[at] ^= 1;
    }

    fn source(&self) -> IpAddr {
        match self.destination {
            IpAddr::V4(_) => SOURCE_V4.into(),
            IpAddr::V6(_) => SOURCE_V6.into(),
        }
    }

    fn network(&self, transport_len: usize) -> Vec<u8> {
        match self.destination {
            IpAddr::V4(_) => self.ipv4(transport_len),
            IpAddr::V6(_) => self.ipv6(transport_len),
        }
    }

    fn ipv4(&self, transport_len: usize) -> Vec<u8> {
        const NO_OPERATION: u8 = 1;
        const LOOSE_ROUTE: [u8; 4] = [NO_OPERATION, 131, 7, 4];
        let mut options = vec![NO_OPERATION; 4 * usize::from(self.ip_options)];
        if let Some(address) = self.routed_to {
            options.extend(LOOSE_ROUTE.into_iter().chain(octets(address)));
        }
        let len = 20 + options.len();
        let mut header = [
            &[0x40 | (len / 4) as u8, self.class][..],
            &((len + transport_len) as u16).to_be_bytes(),
            &self.id.to_be_bytes(),
            &[u8::from(self.dont_fragment) << 6, 0],
            &[self.ttl, self.transport as u8, 0, 0],
            &octets(self.source()),
            &octets(self.destination),
            &options,
        ]
        .concat();
        let checksum = !sum(&header);
        header[10..12].copy_from_slice(&checksum.to_be_bytes());
        header
    }

    fn ipv6(&self, transport_len: usize) -> Vec<u8> {
        const EXPERIMENTAL_OPTION: u8 = 0x1e;
        // From the inside out, as each header names the one after it.
        let (mut next, mut extensions) = (self.transport as u8, Vec::new());
        let mut options_kind = IPPROTO_DSTOPTS;
        if let Some(address) = self.routed_to {
            extensions = [vec![next, 2, 2, 1, 0, 0, 0, 0], octets(address)].concat();
            (next, options_kind) = (IPPROTO_ROUTING as u8, IPPROTO_HOPOPTS);
        }
        if let Some(further) = self.ip_options.checked_sub(1) {
            let first = vec![next, further, EXPERIMENTAL_OPTION, 4, 0, 0, 0, 0];
            let rest = [EXPERIMENTAL_OPTION, 6, 0, 0, 0, 0, 0, 0].repeat(further.into());
            extensions = [first, rest, extensions].concat();
            next = options_kind as u8;
        }
        [
            &[0x60 | (self.class >> 4), self.class << 4][..],
            &self.label.to_be_bytes(),
            &((extensions.len() + transport_len) as u16).to_be_bytes(),
            &[next, self.ttl],
            &octets(self.source()),
            &octets(self.destination),
            &extensions,
        ]
        .concat()
    }

    fn transport(&self, payload_len: usize) -> Vec<u8> {
        let ports = self.ports.map(u16::to_be_bytes).concat();
        let tcp_words = 5 + self.tcp_options.len() as u16 / 4;
        match self.transport {
            Transport::Udp => {
                [&ports[..], &(8 + payload_len as u16).to_be_bytes(), &[0; 2]].concat()
            }
            Transport::Tcp => [
                &ports[..],
                &self.sequence.to_be_bytes(),
                &self.acknowledged.to_be_bytes(),
                &((tcp_words << 12) | self.flags).to_be_bytes(),
                &self.window.to_be_bytes(),
                &[0; 4],
                &self.tcp_options,
            ]
            .concat(),
        }
    }
}

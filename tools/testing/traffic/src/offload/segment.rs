// SPDX-License-Identifier: GPL-2.0

//! Random GSO packets, whose segments must be the same whoever makes them.
//!
//! No safe call sets `PACKET_VNET_HDR`, so the caller supplies a packet socket that has it. The
//! peer must not merge.

use super::Tally;
use super::link::{INTERFACE, LINK_HEADER_LEN, Link, MTU, Peer, Tap, WINDOW, describe};
use super::packet::{CWR, ECE, FIN, Headers, PSH, Transport, random_bytes, remote_address};
use crate::namespace::within;
use anyhow::{Context, Result, ensure};
use clap::Args;
use rand::{RngExt, SeedableRng, rngs::SmallRng};
use std::{io, os::fd::AsFd};

/// The kernel's `TCP_MIN_GSO_SIZE`.
const MIN_SEGMENT_LEN: usize = 8;
/// The smallest send ring, and the kernel's `UDP_MAX_SEGMENTS`.
const RING: usize = 128;

#[derive(Args)]
pub struct Segment {
    #[command(flatten)]
    peer: Peer,
    /// What decides the packets.
    #[arg(long)]
    seed: u64,
    /// How many packets to send.
    #[arg(long)]
    count: usize,
}

struct Large {
    headers: Headers,
    payload: Vec<u8>,
    segment_len: usize,
    /// How much of the payload is to lie before the first page.
    linear: usize,
}

/// Protocols and source routes come by turns, so that even a short run has every combination.
fn random_headers(rng: &mut SmallRng, number: usize) -> Headers {
    let transport = [Transport::Tcp, Transport::Udp][number % 2];
    let is_ipv6 = number % 4 >= 2;
    let destination = remote_address(rng, is_ipv6);
    let mut headers = Headers::random(rng, transport, destination);
    headers.flags |= rng.random::<u16>() & (FIN | PSH | ECE | CWR);
    headers.routed_to = (number % 5 == 4).then(|| remote_address(rng, is_ipv6));
    if rng.random_ratio(1, 3) {
        headers.ip_options = rng.random_range(1..=if is_ipv6 { 40 } else { 8 });
    }
    headers
}

impl Large {
    /// The costly extremes come once in every 32 packets, and the first time early.
    fn random(rng: &mut SmallRng, number: usize) -> Self {
        let headers = random_headers(rng, number);
        let is_udp = headers.transport == Transport::Udp;
        let full = MTU - headers.payload_offset();
        let tiny = rng.random_range(MIN_SEGMENT_LEN..40);
        let (count, segment_len) = match number % 32 {
            // TCP, as the kernel allows no more for UDP.
            2 => (RING + rng.random_range(1..10), tiny),
            // Behind another packet, so that the ring fills halfway through.
            5 => (RING, tiny),
            8 | 9 => (32, full),
            10..=13 => (1, rng.random_range(1..300)),
            14..=17 => (rng.random_range(2..6), tiny),
            _ => (
                rng.random_range(1..7),
                rng.random_range(MIN_SEGMENT_LEN..=full),
            ),
        };
        let len = count * segment_len - rng.random_range(0..segment_len) * rng.random_range(0..=1);
        let mut this = Self {
            headers,
            payload: random_bytes(rng, len),
            segment_len,
            linear: rng.random_range(0..len.min(3000)),
        };
        if is_udp && segment_len.min(len) >= 2 && rng.random_ratio(1, 4) {
            this.make_first_checksum_zero();
        }
        this
    }

    /// UDP must send that as all ones.
    fn make_first_checksum_zero(&mut self) {
        self.payload[..2].fill(0);
        let first = &self.segments()[0];
        self.payload[..2].copy_from_slice(&first[self.headers.checksum_offset()..][..2]);
    }

    fn count(&self) -> usize {
        self.payload.len().div_ceil(self.segment_len)
    }

    fn segments(&self) -> Vec<Vec<u8>> {
        let mut headers = self.headers.clone();
        let chunks = self.payload.chunks(self.segment_len).enumerate();
        chunks
            .map(|(index, payload)| {
                let not_first = if index > 0 { CWR } else { 0 };
                let not_last = if index + 1 < self.count() {
                    FIN | PSH
                } else {
                    0
                };
                headers.flags = self.headers.flags & !(not_first | not_last);
                let segment = headers.finished(payload);
                headers.advance(payload.len());
                segment
            })
            .collect()
    }

    /// The `struct virtio_net_hdr` that asks for the checksum and the segments.
    fn request(&self) -> Vec<u8> {
        const NEEDS_CHECKSUM: u8 = 1;
        const GSO_NONE: u8 = 0;
        const GSO_TCPV4: u8 = 1;
        const GSO_TCPV6: u8 = 4;
        const GSO_UDP_L4: u8 = 5;
        const GSO_ECN: u8 = 0x80;
        let headers = &self.headers;
        let ecn = if headers.flags & CWR != 0 { GSO_ECN } else { 0 };
        let kind = match headers.transport {
            _ if self.count() == 1 => GSO_NONE,
            Transport::Udp => GSO_UDP_L4,
            Transport::Tcp if headers.destination.is_ipv6() => GSO_TCPV6 | ecn,
            Transport::Tcp => GSO_TCPV4 | ecn,
        };
        let fields = [
            LINK_HEADER_LEN + headers.payload_offset() + self.linear,
            self.segment_len,
            LINK_HEADER_LEN + headers.transport_offset(),
            headers.transport.checksum_offset(),
        ];
        let fields = fields.map(|field| (field as u16).to_ne_bytes()).concat();
        [vec![NEEDS_CHECKSUM, kind], fields].concat()
    }

    fn expect_on(&self, wire: &mut Tap) -> Result<()> {
        for (index, expected) in self.segments().iter().enumerate() {
            let actual = wire.read()?;
            ensure!(
                actual == expected,
                "segment {index} differs\nexpected {}\n     got {}",
                describe(expected),
                describe(actual)
            );
        }
        Ok(())
    }

    /// Counts what the stack has left to the driver.
    fn note_work(&self, handed_down: &mut Tap, tally: &mut Tally) -> Result<()> {
        let mut is_whole = false;
        for segment in self.segments() {
            let packet = handed_down.read()?;
            *tally.of("unfinished") += usize::from(packet != segment);
            is_whole = packet.len() > segment.len();
            if is_whole {
                let most = tally.of("most_segments");
                *most = self.count().max(*most);
                break;
            }
        }
        let transport = format!("{:?}", self.headers.transport).to_lowercase();
        let place = if is_whole { "driver" } else { "stack" };
        *tally.of(&format!("{transport}_in_{place}")) += usize::from(self.count() > 1);
        *tally.of("segments") += self.count();
        Ok(())
    }
}

impl Segment {
    pub(super) fn run(&self) -> Result<Tally> {
        let link = Link::through(io::stdin().as_fd().try_clone_to_owned()?.into(), &self.peer)?;
        let mut handed_down = Tap::new(INTERFACE)?;
        let mut wire = within(&self.peer.namespace, || Tap::new(INTERFACE))?;
        let mut rng = SmallRng::seed_from_u64(self.seed);
        let packets: Vec<_> = (0..self.count)
            .map(|number| Large::random(&mut rng, number))
            .collect();

        let mut tally = Tally::default();
        let (mut unsent, mut in_flight) = (packets.iter().peekable(), 0);
        for (number, packet) in packets.iter().enumerate() {
            while let Some(next) = unsent.next_if(|next| in_flight + next.count() <= WINDOW) {
                link.send_behind(&next.request(), &next.headers.unfinished(&next.payload))?;
                in_flight += next.count();
            }
            (packet.expect_on(&mut wire))
                .with_context(|| format!("packet {number}: {:?}", packet.headers))?;
            packet.note_work(&mut handed_down, &mut tally)?;
            in_flight -= packet.count();
        }
        Ok(tally)
    }
}

// SPDX-License-Identifier: GPL-2.0

//! RoCEv2 unreliable datagrams with any payload, such as no driver would send.

use anyhow::{Context, Result, ensure};
use clap::Args;
use nix::libc::{IPPROTO_RAW, IPPROTO_UDP};
use socket2::{Domain, Socket, Type};
use std::net::{Ipv4Addr, SocketAddrV4};

const ROCE_PORT: u16 = 4791;
const UD_SEND_ONLY: u8 = 0x64;
const DEFAULT_PKEY: u16 = 0xffff;
const SOURCE_QPN: u32 = 0xabcd;

const IP_LEN: usize = 20;
const UDP_LEN: usize = 8;
const BTH_LEN: usize = 12;
const DETH_LEN: usize = 8;
const ICRC_LEN: usize = 4;

#[derive(Args)]
pub struct Inject {
    /// The sender's address on the Ethernet.
    source: Ipv4Addr,
    /// The receiver's address on the Ethernet.
    destination: Ipv4Addr,
    /// The receiver's queue pair.
    qpn: u32,
    /// That queue pair's Q_Key.
    qkey: u32,
    /// The payload of each datagram, in hexadecimal.
    #[arg(required = true)]
    payloads: Vec<String>,
}

impl Inject {
    pub fn run(&self) -> Result<()> {
        let socket = Socket::new(Domain::IPV4, Type::RAW, Some(IPPROTO_RAW.into()))?;
        let destination = SocketAddrV4::new(self.destination, 0).into();
        for payload in &self.payloads {
            socket.send_to(&self.packet(&from_hex(payload)?)?, &destination)?;
        }
        Ok(())
    }

    fn packet(&self, payload: &[u8]) -> Result<Vec<u8>> {
        let pad = payload.len().wrapping_neg() % 4;
        let udp_len = UDP_LEN + BTH_LEN + DETH_LEN + payload.len() + pad + ICRC_LEN;
        let ip_len = u16::try_from(IP_LEN + udp_len).context("the payload is too long")?;
        let mut packet = [
            // IPv4. The kernel fills in the checksum, and would replace an identification of 0.
            &[0x45, 0][..],
            &ip_len.to_be_bytes(),
            &[0, 1, 0x40, 0, 64, IPPROTO_UDP as u8, 0, 0],
            &self.source.octets(),
            &self.destination.octets(),
            // UDP, without a checksum.
            &ROCE_PORT.to_be_bytes(),
            &ROCE_PORT.to_be_bytes(),
            &(udp_len as u16).to_be_bytes(),
            &[0; 2],
            // Base transport header, with sequence number 0.
            &[UD_SEND_ONLY, (pad as u8) << 4],
            &DEFAULT_PKEY.to_be_bytes(),
            &self.qpn.to_be_bytes(),
            &[0; 4],
            // Datagram extended transport header.
            &self.qkey.to_be_bytes(),
            &SOURCE_QPN.to_be_bytes(),
            payload,
            &[0; 3][..pad],
        ]
        .concat();
        packet.extend(invariant_crc(&packet).to_le_bytes());
        Ok(packet)
    }
}

/// The CRC-32 of the packet, with ones for InfiniBand's local header and for what routers change.
fn invariant_crc(packet: &[u8]) -> u32 {
    let mut masked = packet.to_vec();
    // Type of service, time to live, both checksums, and the congestion bits.
    for variant in [1, 8, 10, 11, IP_LEN + 6, IP_LEN + 7, IP_LEN + UDP_LEN + 4] {
        masked[variant] = 0xff;
    }
    !([0xff; 8].iter().chain(&masked)).fold(!0, |crc, &byte| {
        (0..8).fold(crc ^ u32::from(byte), |crc, _| {
            (crc >> 1) ^ ((crc & 1) * 0xedb8_8320)
        })
    })
}

fn from_hex(text: &str) -> Result<Vec<u8>> {
    ensure!(
        text.len().is_multiple_of(2) && text.bytes().all(|digit| digit.is_ascii_hexdigit()),
        "{text:?} is not pairs of hexadecimal digits"
    );
    (0..text.len())
        .step_by(2)
        .map(|at| Ok(u8::from_str_radix(&text[at..at + 2], 16)?))
        .collect()
}

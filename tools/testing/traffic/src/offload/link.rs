// SPDX-License-Identifier: GPL-2.0

//! Packet sockets, which put packets on an IPoIB link and watch what an interface carries.

use super::packet::is_ours;
use crate::checked::PATIENCE;
use anyhow::{Context, Result};
use clap::Args;
use nix::ifaddrs::getifaddrs;
use nix::libc::{ETH_P_ALL, ETH_P_IP, ETH_P_IPV6};
use nix::sys::socket::{bind, setsockopt, sockopt::RcvBufForce};
use socket2::{Domain, SockAddr, Socket, Type};
use std::io::Read;
use std::os::fd::{AsFd, AsRawFd};

pub const INTERFACE: &str = "ib0";
pub const MTU: usize = 2044;
/// The destination's address and the header of RFC 4391.
pub const LINK_HEADER_LEN: usize = 24;
/// The link has no flow control, so no more than this may be on their way to a receive ring.
pub const WINDOW: usize = 200;

/// Lets a socket queue a whole window, and gives its reads an end.
pub fn prepare_to_receive(socket: &impl AsFd) -> Result<()> {
    setsockopt(socket, RcvBufForce, &(16 << 20))?;
    Ok(socket2::SockRef::from(socket).set_read_timeout(Some(PATIENCE))?)
}

fn packet_socket(interface: &str, kind: Type, ethertype: i32) -> Result<Socket> {
    let protocol = i32::from((ethertype as u16).to_be());
    let socket = Socket::new(Domain::PACKET, kind, Some(protocol.into()))?;
    let address = getifaddrs()?
        .filter(|entry| entry.interface_name == interface)
        .find_map(|entry| entry.address.filter(|it| it.as_link_addr().is_some()))
        .with_context(|| format!("no interface named {interface}"))?;
    bind(socket.as_raw_fd(), &address)?;
    Ok(socket)
}

/// The start of a packet, for a message.
pub fn describe(packet: &[u8]) -> String {
    let start: Vec<_> = packet
        .iter()
        .take(128)
        .map(|it| format!("{it:02x}"))
        .collect();
    format!("{} bytes: {}", packet.len(), start.concat())
}

/// Sees our IP packets as they pass between the stack and an interface's driver.
pub struct Tap {
    socket: Socket,
    buffer: Vec<u8>,
}

impl Tap {
    pub fn new(interface: &str) -> Result<Self> {
        let socket = packet_socket(interface, Type::DGRAM, ETH_P_ALL)?;
        prepare_to_receive(&socket)?;
        let buffer = vec![0; u16::MAX.into()];
        Ok(Self { socket, buffer })
    }

    pub fn read(&mut self) -> Result<&[u8]> {
        loop {
            let len = self
                .socket
                .read(&mut self.buffer)
                .context("a packet was lost")?;
            if is_ours(&self.buffer[..len]) {
                return Ok(&self.buffer[..len]);
            }
        }
    }
}

#[derive(Args)]
pub struct Peer {
    /// The other end's namespace.
    pub namespace: String,
    /// The other end's hardware address.
    hardware_address: String,
}

/// The way to a peer that bypasses IP.
pub struct Link {
    socket: Socket,
    destination: Vec<u8>,
    ipv4: SockAddr,
    ipv6: SockAddr,
}

impl Link {
    pub fn to(peer: &Peer) -> Result<Self> {
        Self::through(packet_socket(INTERFACE, Type::RAW, 0)?, peer)
    }

    pub fn through(socket: Socket, peer: &Peer) -> Result<Self> {
        // No safe call makes a link-layer address, but a bound socket tells its own.
        let address = |ethertype| -> Result<_> {
            Ok(packet_socket(INTERFACE, Type::RAW, ethertype)?.local_addr()?)
        };
        let octets = peer.hardware_address.split(':');
        Ok(Self {
            socket,
            destination: octets
                .map(|octet| u8::from_str_radix(octet, 16))
                .collect::<Result<_, _>>()?,
            ipv4: address(ETH_P_IP)?,
            ipv6: address(ETH_P_IPV6)?,
        })
    }

    pub fn send(&self, packet: &[u8]) -> Result<()> {
        self.send_behind(&[], packet)
    }

    /// `prefix` is for a socket that has `PACKET_VNET_HDR`.
    pub fn send_behind(&self, prefix: &[u8], packet: &[u8]) -> Result<()> {
        let (ethertype, address) = match packet[0] >> 4 {
            6 => (ETH_P_IPV6, &self.ipv6),
            _ => (ETH_P_IP, &self.ipv4),
        };
        let ethertype = (ethertype as u16).to_be_bytes();
        let frame = [prefix, &self.destination, &ethertype, &[0; 2], packet].concat();
        self.socket.send_to(&frame, address)?;
        Ok(())
    }
}

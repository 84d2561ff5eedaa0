// SPDX-License-Identifier: GPL-2.0

//! Traffic in which every byte must arrive, unchanged and in order.

use crate::namespace::within;
use anyhow::{Context, Result, bail, ensure};
use clap::Args;
use nix::net::if_::if_nametoindex;
use rand::{Rng, SeedableRng, rngs::SmallRng};
use socket2::{Domain, InterfaceIndexOrAddress, SockRef, Socket, Type};
use std::io::{Read, Write};
use std::net::{IpAddr, SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::num::NonZeroUsize;
use std::time::Duration;
use std::{error, fmt, iter, thread};

/// How long to wait before calling something lost.
pub const PATIENCE: Duration = Duration::from_secs(30);
const GROUP_PORT: u16 = 5000;
const KIB: usize = 1024;

/// What no fault of a network excuses, as it does a loss.
#[derive(Debug)]
pub struct Changed;

impl fmt::Display for Changed {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("it arrived changed")
    }
}

impl error::Error for Changed {}

/// Pseudo-random bytes, which differ for each `seed`.
pub fn payload(seed: usize, size: usize) -> Vec<u8> {
    let mut bytes = vec![0; size];
    SmallRng::seed_from_u64(seed as u64).fill_bytes(&mut bytes);
    bytes
}

/// An unbound UDP socket that can send to `address`.
pub fn udp_socket_for(address: IpAddr) -> Result<UdpSocket> {
    let domain = Domain::for_address(SocketAddr::new(address, 0));
    Ok(Socket::new(domain, Type::DGRAM, None)?.into())
}

/// Receives one datagram, which must be `expected`, and returns its sender.
fn expect_datagram(socket: &UdpSocket, expected: &[u8]) -> Result<SocketAddr> {
    let size = expected.len();
    let mut buffer = vec![0; size + 1];
    socket.set_read_timeout(Some(PATIENCE))?;
    let (received, sender) = socket
        .recv_from(&mut buffer)
        .with_context(|| format!("a datagram of {size} bytes was lost"))?;
    ensure!(
        buffer[..received] == *expected,
        "a datagram of {size} bytes arrived changed, or out of turn"
    );
    Ok(sender)
}

#[derive(Args)]
pub struct Tcp {
    /// The other end's namespace.
    peer: String,
    /// The other end's address.
    address: IpAddr,
    /// How much to send each way.
    #[arg(long)]
    kib: usize,
    /// How much to write at a time.
    #[arg(long, default_value = "64")]
    block_kib: NonZeroUsize,
}

impl Tcp {
    pub fn run(&self) -> Result<()> {
        let stream = Stream {
            seed: 0,
            kib: self.kib,
            block_kib: self.block_kib.get(),
            patience: PATIENCE,
        };
        stream.exchange(&self.peer, self.address)
    }
}

/// The bytes of one TCP connection.
pub struct Stream {
    pub seed: usize,
    pub kib: usize,
    pub block_kib: usize,
    pub patience: Duration,
}

impl Stream {
    pub fn exchange(&self, peer: &str, address: IpAddr) -> Result<()> {
        let listener = within(peer, || Ok(TcpListener::bind((address, 0))?))?;
        SockRef::from(&listener).set_read_timeout(Some(self.patience))?;
        let near = TcpStream::connect_timeout(&listener.local_addr()?, self.patience)?;
        let (far, _) = listener.accept()?;
        let (out, back) = (self.seed, self.seed + self.kib);
        let mut results = thread::scope(|scope| {
            [
                scope.spawn(|| self.receive(&far, out)),
                scope.spawn(|| self.receive(&near, back)),
                scope.spawn(|| self.send(&near, out)),
                scope.spawn(|| self.send(&far, back)),
            ]
            .map(|thread| thread.join().expect("a thread panicked"))
        });
        // A stall in one direction must not hide damage in the other.
        results.sort_by_key(|result| !result.as_ref().is_err_and(|error| error.is::<Changed>()));
        results.into_iter().collect()
    }

    fn blocks(&self, seed: usize) -> impl Iterator<Item = Vec<u8>> + '_ {
        (0..self.kib)
            .step_by(self.block_kib)
            .map(move |at| payload(seed + at, self.block_kib.min(self.kib - at) * KIB))
    }

    fn send(&self, mut stream: &TcpStream, seed: usize) -> Result<()> {
        stream.set_write_timeout(Some(self.patience))?;
        self.blocks(seed)
            .try_for_each(|block| stream.write_all(&block))
            .context("the stream stalled")
    }

    fn receive(&self, mut stream: &TcpStream, seed: usize) -> Result<()> {
        stream.set_read_timeout(Some(self.patience))?;
        for (number, expected) in self.blocks(seed).enumerate() {
            let mut block = vec![0; expected.len()];
            stream
                .read_exact(&mut block)
                .with_context(|| format!("block {number} did not arrive"))?;
            if block != expected {
                return Err(Changed).with_context(|| format!("block {number}"));
            }
        }
        Ok(())
    }
}

#[derive(Args)]
struct Datagrams {
    /// The size of each datagram.
    #[arg(long, required = true, value_delimiter = ',')]
    sizes: Vec<usize>,
    /// How often to go through the sizes.
    #[arg(long, default_value_t = 1)]
    rounds: usize,
}

impl Datagrams {
    fn payloads(&self) -> impl Iterator<Item = Vec<u8>> + '_ {
        iter::repeat_n(&self.sizes, self.rounds)
            .flatten()
            .enumerate()
            .map(|(seed, &size)| payload(seed, size))
    }
}

#[derive(Args)]
pub struct Udp {
    /// The other end's namespace.
    peer: String,
    /// The other end's address.
    address: IpAddr,
    #[command(flatten)]
    datagrams: Datagrams,
    /// Send nothing back.
    #[arg(long)]
    one_way: bool,
}

impl Udp {
    pub fn run(&self) -> Result<()> {
        let far = within(&self.peer, || Ok(UdpSocket::bind((self.address, 0))?))?;
        let near = udp_socket_for(self.address)?;
        for datagram in self.datagrams.payloads() {
            near.send_to(&datagram, far.local_addr()?)?;
            let sender = expect_datagram(&far, &datagram).context("on the way out")?;
            if !self.one_way {
                far.send_to(&datagram, sender)?;
                expect_datagram(&near, &datagram).context("on the way back")?;
            }
        }
        Ok(())
    }
}

#[derive(Args)]
pub struct Group {
    /// The group's address.
    address: IpAddr,
    /// The namespaces that must each receive every datagram once.
    #[arg(required = true)]
    members: Vec<String>,
    /// The interface's name in every namespace.
    #[arg(long, default_value = "ib0")]
    interface: String,
    #[command(flatten)]
    datagrams: Datagrams,
}

impl Group {
    pub fn run(&self) -> Result<()> {
        let members = self
            .members
            .iter()
            .map(|name| Ok((name, within(name, || self.join(GROUP_PORT))?)))
            .collect::<Result<Vec<_>>>()?;
        let sender = group_socket(self.address, &self.interface)?;
        sender.set_broadcast(true)?;
        if self.address.is_multicast() {
            for name in &self.members {
                self.await_delivery(&sender, name)?;
            }
        }
        for datagram in self.datagrams.payloads() {
            sender.send_to(&datagram, (self.address, GROUP_PORT))?;
            for (name, member) in &members {
                expect_datagram(member, &datagram).with_context(|| format!("at {name}"))?;
            }
        }
        Ok(())
    }

    /// On InfiniBand a join takes effect later, once the subnet manager has told the switches.
    fn await_delivery(&self, sender: &UdpSocket, member: &str) -> Result<()> {
        const PROBE_PORT: u16 = GROUP_PORT + 1;
        const ATTEMPTS: u32 = 150;
        let socket = within(member, || self.join(PROBE_PORT))?;
        socket.set_read_timeout(Some(PATIENCE / ATTEMPTS))?;
        for _ in 0..ATTEMPTS {
            sender.send_to(&[0], (self.address, PROBE_PORT))?;
            if socket.recv(&mut [0]).is_ok() {
                return Ok(());
            }
        }
        bail!("nothing reaches {member}")
    }

    fn join(&self, port: u16) -> Result<UdpSocket> {
        join(SocketAddr::new(self.address, port), &self.interface)
    }
}

/// An unbound socket that sends to `group` through `interface`.
pub fn group_socket(group: IpAddr, interface: &str) -> Result<UdpSocket> {
    let socket = udp_socket_for(group)?;
    SockRef::from(&socket).bind_device(Some(interface.as_bytes()))?;
    Ok(socket)
}

/// A socket that receives what is sent to a multicast or broadcast address.
pub fn join(address: SocketAddr, interface: &str) -> Result<UdpSocket> {
    let socket = group_socket(address.ip(), interface)?;
    let options = SockRef::from(&socket);
    let index = if_nametoindex(interface)?;
    options.bind(&address.into())?;
    match address.ip() {
        IpAddr::V4(group) if group.is_multicast() => {
            options.join_multicast_v4_n(&group, &InterfaceIndexOrAddress::Index(index))?
        }
        IpAddr::V4(_broadcast) => (),
        IpAddr::V6(group) => options.join_multicast_v6(&group, index)?,
    }
    Ok(socket)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn deliver(sent: &[u8], expected: &[u8]) -> Result<SocketAddr> {
        let socket = UdpSocket::bind("127.0.0.1:0")?;
        socket.send_to(sent, socket.local_addr()?)?;
        expect_datagram(&socket, expected)
    }

    #[test]
    fn only_the_very_datagram_passes() {
        let datagram = payload(1, 100);
        assert!(deliver(&datagram, &datagram).is_ok());
        assert!(deliver(&payload(2, 100), &datagram).is_err());
        assert!(deliver(&datagram[..99], &datagram).is_err());
        assert!(deliver(&datagram, &datagram[..99]).is_err());
    }
}

// SPDX-License-Identifier: GPL-2.0

//! UDP: batches in one direction, and requests with responses.

use crate::{
    namespace::within,
    window::{Task, Window},
};
use anyhow::Result;
use clap::Args;
use nix::{
    errno::Errno,
    sys::socket::{
        MsgFlags, MultiHeaders, SockaddrStorage, recvmmsg, sendmmsg, setsockopt,
        sockopt::{RcvBufForce, UdpGroSegment, UdpGsoSegment},
    },
};
use serde_json::Value;
use std::{
    fs,
    io::{IoSlice, IoSliceMut},
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket},
    os::fd::AsRawFd,
    path::Path,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

const PORT: u16 = 5001;
/// Ethernet, IPv4 and UDP.
const PKTGEN_HEADERS: usize = 14 + 20 + 8;
/// Messages for each `sendmmsg` or `recvmmsg`.
const BATCH: usize = 32;
/// Enough that the receiver's socket drops nothing while the sender has the CPU.
const RECEIVE_BUFFER: usize = 64 << 20;
/// What has not arrived this long after the last send is lost.
const PATIENCE: Duration = Duration::from_millis(10);

#[derive(Args)]
pub struct Datagrams {
    /// The receiver's namespace.
    namespace: String,
    /// Its addresses, which are used in turn, or an IPv4 group.
    #[arg(required = true)]
    addresses: Vec<IpAddr>,
    /// The size of a datagram.
    #[arg(long, value_parser = clap::value_parser!(u16).range(1..))]
    size: u16,
    /// Datagrams in a message. With more than one, UDP_SEGMENT sends to UDP_GRO.
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u8).range(1..))]
    segments: u8,
    /// The sender's address, for the receiver to connect to.
    #[arg(long)]
    source: Option<IpAddr>,
    /// Has pktgen send, from this device, for which it is set up already.
    #[arg(long)]
    pktgen: Option<String>,
    #[command(flatten)]
    window: Window,
}

impl Datagrams {
    pub fn run(&self) -> Result<Value> {
        let all_sent = Arc::new(AtomicBool::new(false));
        let receiver = self.receiver(all_sent.clone())?;
        let mut send = match &self.pktgen {
            Some(device) => self.generator(device),
            None => self.sender(),
        }?;
        let sender = Box::new(move |count| {
            all_sent.store(false, Relaxed);
            send(count).inspect(|_| all_sent.store(true, Relaxed))
        });
        self.window.measure(vec![receiver, sender])
    }

    fn message_size(&self) -> usize {
        usize::from(self.size) * usize::from(self.segments)
    }

    fn generator(&self, device: &str) -> Result<Task> {
        let directory = Path::new("/proc/net/pktgen");
        let settings = directory.join(device);
        for setting in [
            format!("dst {}", self.addresses[0]),
            format!("udp_src_min {PORT}"),
            format!("udp_src_max {PORT}"),
            format!("udp_dst_min {PORT}"),
            format!("udp_dst_max {PORT}"),
            format!("pkt_size {}", self.message_size() + PKTGEN_HEADERS),
        ] {
            fs::write(&settings, setting + "\n")?;
        }
        Ok(Box::new(move |count| {
            fs::write(&settings, format!("count {count}\n"))?;
            fs::write(directory.join("pgctrl"), "start\n")?;
            Ok(0)
        }))
    }

    fn sender(&self) -> Result<Task> {
        let socket = bind(self.addresses[0], PORT)?;
        if self.segments > 1 {
            setsockopt(&socket, UdpGsoSegment, &self.size.into())?;
        }
        let destinations: Vec<Option<SockaddrStorage>> = match self.addresses[..] {
            [only] => socket.connect((only, PORT)).map(|()| vec![None; BATCH])?,
            _ => (self.addresses.iter())
                .map(|&address| Some(SocketAddr::new(address, PORT).into()))
                .collect(),
        };
        let message = vec![1; self.message_size()];
        Ok(Box::new(move |count| {
            let mut headers = MultiHeaders::preallocate(BATCH, None);
            let messages = [[IoSlice::new(&message)]; BATCH];
            let mut left = count as usize;
            for batch in destinations.chunks(BATCH).cycle() {
                if left == 0 {
                    break;
                }
                let batch = &batch[..batch.len().min(left)];
                let (fd, flags) = (socket.as_raw_fd(), MsgFlags::empty());
                left -= sendmmsg(fd, &mut headers, &messages, batch, [], flags)?.count();
            }
            Ok(0)
        }))
    }

    fn receiver(&self, all_sent: Arc<AtomicBool>) -> Result<Task> {
        let address = self.addresses[0];
        let socket = within(&self.namespace, || bind(address, PORT))?;
        socket.set_read_timeout(Some(PATIENCE))?;
        setsockopt(&socket, RcvBufForce, &RECEIVE_BUFFER)?;
        setsockopt(&socket, UdpGroSegment, &(self.segments > 1))?;
        if let Some(source) = self.source {
            socket.connect((source, PORT))?;
        }
        match address {
            IpAddr::V4(group) if group.is_multicast() => {
                socket.join_multicast_v4(&group, &Ipv4Addr::UNSPECIFIED)?
            }
            _ => (),
        }

        let size = self.message_size();
        // Merging can make a message as large as any datagram.
        let room = if self.segments > 1 { 1 << 16 } else { size };
        let mut buffer = vec![1; room * BATCH];
        Ok(Box::new(move |count| {
            let mut headers = MultiHeaders::preallocate(BATCH, None);
            let mut bytes = 0;
            while bytes < count as usize * size {
                match receive_batch(&socket, &mut headers, &mut buffer) {
                    Ok(more) => bytes += more,
                    Err(Errno::EAGAIN) if all_sent.load(Relaxed) => break,
                    Err(Errno::EAGAIN) => (),
                    Err(error) => return Err(error.into()),
                }
            }
            Ok((bytes / size) as u64)
        }))
    }
}

/// Returns the number of bytes.
fn receive_batch(
    socket: &UdpSocket,
    headers: &mut MultiHeaders<SockaddrStorage>,
    buffer: &mut [u8],
) -> nix::Result<usize> {
    let room = buffer.len() / BATCH;
    let mut slots: Vec<_> = (buffer.chunks_mut(room))
        .map(|slot| [IoSliceMut::new(slot)])
        .collect();
    let flags = MsgFlags::MSG_WAITFORONE;
    let messages = recvmmsg(socket.as_raw_fd(), headers, &mut slots, flags, None)?;
    Ok(messages.map(|message| message.bytes).sum())
}

#[derive(Args)]
pub struct Exchange {
    /// The responder's namespace.
    namespace: String,
    /// The responder's address.
    address: IpAddr,
    #[command(flatten)]
    window: Window,
}

impl Exchange {
    /// Counts a request and its response as two messages delivered.
    pub fn run(&self) -> Result<Value> {
        let responder = within(&self.namespace, || bind(self.address, PORT))?;
        let requester = bind(self.address, 0)?;
        requester.connect((self.address, PORT))?;
        responder.connect(requester.local_addr()?)?;
        self.window.measure(vec![
            Box::new(move |count| {
                for _ in 0..count {
                    requester.send(&[1])?;
                    requester.recv(&mut [0])?;
                }
                Ok(count)
            }),
            Box::new(move |count| {
                for _ in 0..count {
                    responder.recv(&mut [0])?;
                    responder.send(&[1])?;
                }
                Ok(count)
            }),
        ])
    }
}

/// Binds to every local address of the family of `like`.
fn bind(like: IpAddr, port: u16) -> Result<UdpSocket> {
    let any = match like {
        IpAddr::V4(_) => IpAddr::from(Ipv4Addr::UNSPECIFIED),
        IpAddr::V6(_) => IpAddr::from(Ipv6Addr::UNSPECIFIED),
    };
    Ok(UdpSocket::bind((any, port))?)
}

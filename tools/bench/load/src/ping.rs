// SPDX-License-Identifier: GPL-2.0

//! Round-trip time. The kernel answers each echo and stamps its return, so no scheduler is in it.
//!
//! `ping` itself will not do: it spins between closely spaced echoes.

use crate::tcp;
use anyhow::{Context, Result, bail};
use clap::Args;
use nix::{
    cmsg_space,
    sys::{
        socket::{ControlMessageOwned, MsgFlags, recvmsg, setsockopt, sockopt::ReceiveTimestampns},
        time::TimeSpec,
    },
};
use serde_json::{Value, json};
use socket2::{Domain, Protocol, Socket, Type};
use std::{
    net::{Ipv4Addr, SocketAddr},
    os::fd::AsRawFd,
    thread,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

/// With its checksum, and no payload.
const ECHO_REQUEST: [u8; 8] = [8, 0, 0xf7, 0xff, 0, 0, 0, 0];
const WARM_UP: Duration = Duration::from_millis(50);

#[derive(Args)]
pub struct Ping {
    /// The responder's namespace.
    namespace: String,
    /// The responder's address.
    address: Ipv4Addr,
    /// How many echoes to time.
    #[arg(long)]
    count: u32,
    /// Microseconds between a reply and the next request.
    #[arg(long)]
    pause: u64,
    /// Streams TCP to the responder meanwhile.
    #[arg(long)]
    beside_bulk: bool,
}

impl Ping {
    pub fn run(&self) -> Result<Value> {
        let socket = Socket::new(Domain::IPV4, Type::RAW, Some(Protocol::ICMPV4))?;
        socket.connect(&SocketAddr::from((self.address, 0)).into())?;
        socket.set_read_timeout(Some(Duration::from_secs(2)))?;
        setsockopt(&socket, ReceiveTimestampns, &true)?;
        let mut bulk = Vec::new();
        if self.beside_bulk {
            for mut task in tcp::stream(&self.namespace, self.address.into())? {
                bulk.push(thread::spawn(move || task(u64::MAX)));
            }
        }
        thread::sleep(WARM_UP);
        round_trip(&socket)?;

        let mut times = Vec::new();
        for _ in 0..self.count {
            thread::sleep(Duration::from_micros(self.pause));
            times.push(round_trip(&socket)?.as_nanos() as u64);
        }
        if bulk.iter().any(|end| end.is_finished()) {
            bail!("the bulk flow has failed");
        }
        Ok(json!({ "round_trips_ns": times }))
    }
}

fn round_trip(socket: &Socket) -> Result<Duration> {
    let mut control = cmsg_space!(TimeSpec);
    let sent = SystemTime::now().duration_since(UNIX_EPOCH)?;
    socket.send(&ECHO_REQUEST)?;
    let (fd, flags) = (socket.as_raw_fd(), MsgFlags::empty());
    let reply = recvmsg::<()>(fd, &mut [], Some(&mut control), flags).context("no reply")?;
    match reply.cmsgs()?.next() {
        Some(ControlMessageOwned::ScmTimestampns(stamp)) => Ok(Duration::from(stamp) - sent),
        _ => bail!("the reply has no timestamp"),
    }
}

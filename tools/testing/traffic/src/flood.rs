// SPDX-License-Identifier: GPL-2.0

//! Load, with no regard for what arrives.

use crate::checked::udp_socket_for;
use anyhow::Result;
use clap::Args;
use nix::sys::socket::{setsockopt, sockopt::UdpGsoSegment};
use std::{net::IpAddr, thread, time::Duration};

const DISCARD_PORT: u16 = 9;

#[derive(Args)]
pub struct Flood {
    /// Where to send.
    address: IpAddr,
    /// How many sends to make. Without it, goes on until killed, even while there is no route.
    #[arg(long)]
    count: Option<u64>,
    /// The size of a datagram.
    #[arg(long, default_value_t = 64)]
    size: u16,
    /// Datagrams per send, by way of UDP_SEGMENT.
    #[arg(long, default_value_t = 1)]
    burst: usize,
}

impl Flood {
    pub fn run(&self) -> Result<()> {
        let socket = udp_socket_for(self.address)?;
        if self.burst > 1 {
            setsockopt(&socket, UdpGsoSegment, &self.size.into())?;
        }
        let bytes = vec![0; usize::from(self.size) * self.burst];
        let send = || socket.send_to(&bytes, (self.address, DISCARD_PORT));
        match self.count {
            Some(count) => Ok((0..count).try_for_each(|_| send().map(drop))?),
            None => loop {
                if send().is_err() {
                    thread::sleep(Duration::from_millis(10));
                }
            },
        }
    }
}

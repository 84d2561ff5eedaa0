// SPDX-License-Identifier: GPL-2.0

//! Load on many destinations, and what it costs.

use crate::checked::udp_socket_for;
use anyhow::Result;
use clap::Args;
use std::net::Ipv6Addr;
use std::thread;
use std::time::{Duration, Instant};

const DISCARD_PORT: u16 = 9;

#[derive(Args)]
pub struct Spread {
    /// The lowest address.
    first: Ipv6Addr,
    /// How many consecutive addresses take turns.
    #[arg(long)]
    addresses: u32,
    /// How many datagrams to send in all.
    #[arg(long)]
    count: u32,
    /// How long to sleep after each.
    #[arg(long, default_value_t = 0)]
    pause_us: u64,
}

impl Spread {
    pub fn run(&self) -> Result<()> {
        let socket = udp_socket_for(self.first.into())?;
        let began = Instant::now();
        for offset in (0..self.addresses).cycle().take(self.count as usize) {
            let address = Ipv6Addr::from_bits(self.first.to_bits() + u128::from(offset));
            socket.send_to(&[0; 64], (address, DISCARD_PORT))?;
            thread::sleep(Duration::from_micros(self.pause_us));
        }
        println!("{}", (began.elapsed() / self.count.max(1)).as_nanos());
        Ok(())
    }
}

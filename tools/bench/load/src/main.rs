// SPDX-License-Identifier: GPL-2.0

//! Fixed amounts of traffic between the network namespaces of a guest, and the time they take.

mod idle;
#[path = "../../../testing/traffic/src/namespace.rs"]
mod namespace;
mod ping;
mod tcp;
mod udp;
mod window;

use clap::Parser;

/// Sends a fixed amount of traffic from the current network namespace, and reports in JSON.
#[derive(Parser)]
enum Command {
    /// Streams messages of 128 KiB over TCP.
    Tcp(tcp::Streams),
    /// Sends datagrams in batches.
    Udp(udp::Datagrams),
    /// Sends datagrams of one byte back and forth, one at a time.
    Exchange(udp::Exchange),
    /// Times ICMP echoes.
    Ping(ping::Ping),
}

fn main() -> anyhow::Result<()> {
    let report = match Command::parse() {
        Command::Tcp(command) => command.run(),
        Command::Udp(command) => command.run(),
        Command::Exchange(command) => command.run(),
        Command::Ping(command) => command.run(),
    }?;
    println!("{report}");
    Ok(())
}

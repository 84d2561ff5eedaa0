// SPDX-License-Identifier: GPL-2.0

//! Test traffic between the network namespaces of a guest.
//!
//! One process holds both ends, so a sender never has to wait for its receiver to start.

mod checked;
mod endure;
mod flood;
mod namespace;
mod offload;
mod roce;
mod spread;
mod zerocopy;

use clap::Parser;

/// Test traffic between network namespaces. It is sent from the current one.
#[derive(Parser)]
enum Command {
    /// Streams checked bytes over TCP, both ways at once.
    Tcp(checked::Tcp),
    /// Sends checked datagrams, and has each one sent back.
    Udp(checked::Udp),
    /// Sends checked datagrams to a multicast or broadcast address.
    Group(checked::Group),
    /// Keeps checked traffic going through outages, until killed or until a byte arrives changed.
    Endure(endure::Endure),
    /// Sends datagrams as fast as it can, to nobody.
    Flood(flood::Flood),
    /// Sends datagrams to many addresses in turn, and prints the nanoseconds that each took.
    Spread(spread::Spread),
    /// Sends with MSG_ZEROCOPY on standard input, and waits for every notification.
    Zerocopy(zerocopy::Zerocopy),
    /// Sends hand-made RoCEv2 datagrams.
    Inject(roce::Inject),
    /// Checks segmenting and merging, byte for byte.
    #[command(subcommand)]
    Offload(offload::Command),
}

fn main() -> anyhow::Result<()> {
    match Command::parse() {
        Command::Tcp(command) => command.run(),
        Command::Udp(command) => command.run(),
        Command::Group(command) => command.run(),
        Command::Endure(command) => command.run(),
        Command::Flood(command) => command.run(),
        Command::Spread(command) => command.run(),
        Command::Zerocopy(command) => command.run(),
        Command::Inject(command) => command.run(),
        Command::Offload(command) => command.run(),
    }
}

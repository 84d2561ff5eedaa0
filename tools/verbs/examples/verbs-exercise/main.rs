// SPDX-License-Identifier: GPL-2.0

//! Tries windows and event acks on a connection from an address to itself, and prints what it saw
//! as JSON. The tests and the benchmark run it.

mod acks;
mod loopback;
mod windows;

use std::net::Ipv4Addr;

use anyhow::Result;
use clap::Parser;

use loopback::Loopback;

#[derive(Clone, Copy, clap::ValueEnum)]
enum Exercise {
    /// Writes that a grant should and should not allow
    Access,
    /// The time to grant and revoke 1 MiB
    GrantCost,
    /// Dropping connections with events that are not acknowledged
    Teardown,
    /// The time and the acks for each event
    AckCost,
}

#[derive(Parser)]
struct Arguments {
    exercise: Exercise,
    /// A local address with an RDMA device
    address: Ipv4Addr,
}

fn main() -> Result<()> {
    let arguments = Arguments::parse();
    let loopback = Loopback::at(arguments.address)?;
    let findings = match arguments.exercise {
        Exercise::Access => windows::access(&loopback),
        Exercise::GrantCost => windows::cost(&loopback),
        Exercise::Teardown => acks::teardown(&loopback),
        Exercise::AckCost => acks::cost(&loopback),
    };
    println!("{}", findings?);
    Ok(())
}

// SPDX-License-Identifier: GPL-2.0

//! Traffic that shows whether segmenting and merging change anything.

mod deliver;
mod forward;
mod link;
mod packet;
mod scatter;
mod segment;

use anyhow::Result;
use clap::Subcommand;
use std::collections::BTreeMap;

#[derive(Subcommand)]
pub enum Command {
    /// Sends random GSO packets on standard input, and checks the segments that arrive.
    Segment(segment::Segment),
    /// Sends UDP_SEGMENT packets whose data lie in many places.
    Scatter(scatter::Scatter),
    /// Sends random trains of segments through a router, and checks what comes out.
    Forward(forward::Forward),
    /// Sends trains of segments, some of them damaged, to the peer's own stack.
    Deliver(deliver::Deliver),
}

/// Counts for the caller to judge.
#[derive(Default)]
struct Tally(BTreeMap<String, usize>);

impl Tally {
    fn of(&mut self, name: &str) -> &mut usize {
        self.0.entry(name.into()).or_default()
    }
}

impl Command {
    /// Reports on standard error, since standard output may be a socket.
    pub fn run(&self) -> Result<()> {
        let Tally(counts) = match self {
            Self::Segment(command) => command.run(),
            Self::Scatter(command) => command.run(),
            Self::Forward(command) => command.run(),
            Self::Deliver(command) => command.run(),
        }?;
        for (name, count) in counts {
            eprintln!("{name}: {count}");
        }
        Ok(())
    }
}

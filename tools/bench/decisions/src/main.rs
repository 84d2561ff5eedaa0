// SPDX-License-Identifier: GPL-2.0

//! Times the gang scheduler alone, with a steady number of gangs waiting.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

use clap::Parser;
use lnd_proto::{
    Nid,
    fabric::Memory,
    gang::{Kind, MemberId, Plan, Scheduler, Slots},
};

const SERVERS: u64 = 4;
const SLOTS: Slots = Slots {
    open: 8,
    at_most: 8,
};
/// Of every gang. Were some shorter, a long queue would have those go first.
const TRANSFERS: u64 = 48;
const TRANSFER_TIME: Duration = Duration::from_micros(100);
const TIMED_GANGS: u32 = 5000;

/// Prints the nanoseconds that scheduling takes for each gang
#[derive(Parser)]
struct Args {
    /// How many gangs there are at any time
    gangs: u32,
}

struct Heap;

impl Memory for Heap {
    type Vector<T> = Vec<T>;
    type Buffer = Vec<u8>;

    fn allocate(_: usize) -> Option<Vec<u8>> {
        None
    }
}

#[derive(Default)]
struct Client {
    scheduler: Scheduler<Heap, ()>,
    in_flight: VecDeque<MemberId>,
    now: Duration,
    random: u64,
}

impl Client {
    fn with_gangs(count: u32) -> Self {
        let mut this = Self::default();
        (0..count).for_each(|_| this.open());
        this
    }

    /// Opens a gang on a random set of servers.
    fn open(&mut self) {
        self.random = self
            .random
            .wrapping_mul(6364136223846793005)
            .wrapping_add(1);
        let set = 1 + (self.random >> 32) % ((1 << SERVERS) - 1);
        let servers = (0..SERVERS).filter(|server| set & (1 << server) != 0);
        let each = TRANSFERS / u64::from(set.count_ones());
        let members: Vec<_> = servers.map(|server| (Nid(server), each)).collect();
        let opened = self.scheduler.open(
            (Plan::default(), Kind::Planned),
            &members,
            |_| Ok(SLOTS),
            (),
        );
        let gang = opened.expect("too many gangs");
        for member in 0..members.len() {
            self.scheduler.drive(gang, member, u64::MAX);
        }
    }

    /// Completes transfers until a gang ends, and opens another.
    fn replace_one(&mut self) {
        while self.scheduler.next_ended().is_none() {
            self.now += TRANSFER_TIME;
            self.scheduler.advance(self.now);
            while let Some(ticket) = self.scheduler.next_ticket() {
                self.in_flight.push_back(ticket.member);
            }
            let oldest = self.in_flight.pop_front().expect("a deadlock");
            self.scheduler.finished(oldest, Ok(()));
        }
        self.open();
    }
}

fn main() {
    let mut client = Client::with_gangs(Args::parse().gangs.max(1));
    (0..TIMED_GANGS).for_each(|_| client.replace_one());
    let start = Instant::now();
    (0..TIMED_GANGS).for_each(|_| client.replace_one());
    println!("{}", (start.elapsed() / TIMED_GANGS).as_nanos());
}

#[test]
fn the_number_of_gangs_is_steady() {
    let mut client = Client::with_gangs(10);
    (0..100).for_each(|_| client.replace_one());
    assert_eq!(client.scheduler.list(0).count(), 10);
    assert!(client.now >= TRANSFER_TIME * 100 * TRANSFERS as u32);
}

// SPDX-License-Identifier: GPL-2.0

//! The gang scheduler, on the kernel's allocator.

use core::time::Duration;
use kernel::prelude::*;
use lnd_proto::{
    fabric::Memory,
    gang::{GangId, Kind, Plan, Scheduler, Slots, Ticket, PATIENCE, STALL},
    Error, Nid,
};

use crate::vector::Table;

const SLOTS: Slots = Slots {
    open: 4,
    at_most: 4,
};

struct Heap;

impl Memory for Heap {
    type Vector<T> = Table<T>;
    type Buffer = KVec<u8>;

    fn allocate(_: usize) -> Option<KVec<u8>> {
        None
    }
}

#[derive(Default)]
struct Client {
    scheduler: Scheduler<Heap, ()>,
    now: Duration,
    tickets: KVec<Ticket>,
    successes: usize,
    failures: usize,
}

impl Client {
    fn start(&mut self, priority: u8, slots: u16, members: &[(Nid, u64)]) -> Result<GangId, Error> {
        let plan = Plan {
            priority,
            slots: Some(slots),
            transfer_size: 4096,
        };
        let gang = self
            .scheduler
            .open((plan, Kind::Planned), members, |_| Ok(SLOTS), ());
        let gang = gang.map_err(|it| it.0.error)?;
        for member in 0..members.len() {
            self.scheduler.drive(gang, member, u64::MAX);
        }
        self.turn();
        Ok(gang)
    }

    fn turn(&mut self) {
        self.scheduler.advance(self.now);
        while let Some(ticket) = self.scheduler.next_ticket() {
            self.tickets.push(ticket, GFP_KERNEL).unwrap();
        }
        while let Some(((), outcome)) = self.scheduler.next_ended() {
            self.successes += usize::from(outcome.is_ok());
            self.failures += usize::from(outcome.is_err());
        }
    }

    /// Ends the oldest transfer that does not go to `silent`, if there is one.
    fn complete(&mut self, silent: Option<Nid>, outcome: Result<(), Error>) -> bool {
        let Some(index) = self.tickets.iter().position(|it| Some(it.peer) != silent) else {
            return false;
        };
        let ticket = self.tickets.remove(index).unwrap();
        self.scheduler.finished(ticket.member, outcome);
        self.turn();
        true
    }

    /// The slots that a gang has reserved, and the transfers that it has sent.
    fn progress(&self, gang: GangId) -> (u32, u64) {
        let status = self.scheduler.status(gang).unwrap();
        (status.reserved, status.sent)
    }

    fn are_slots_counted_once(&self, peer: Nid) -> bool {
        let usage = self.scheduler.usage(peer);
        let out = self.tickets.iter().filter(|it| it.peer == peer).count() as u32;
        usage.in_flight == out && out.max(usage.reserved) <= SLOTS.open
    }
}

const A: Nid = Nid(1);
const B: Nid = Nid(2);
const C: Nid = Nid(3);

#[kunit_tests(lnd_rs_gangs)]
mod tests {
    use super::*;

    #[test]
    fn a_gang_reserves_all_or_nothing_and_is_skipped() {
        let mut client = Client::default();
        client.start(2, 3, &[(A, 100)]).unwrap();
        let wide = client.start(1, 2, &[(B, 100), (A, 100)]).unwrap();
        let narrow = client.start(0, 4, &[(B, 100)]).unwrap();
        assert_eq!(
            (client.progress(wide), client.progress(narrow)),
            ((0, 0), (4, 4))
        );
        let never = Error::NeverFits {
            wanted: 5,
            limit: 4,
        };
        assert_eq!(client.start(0, 5, &[(A, 1)]), Err(never));
    }

    #[test]
    fn a_ring_of_overlapping_gangs_ends_and_loses_no_slot() {
        let mut client = Client::default();
        for (round, (one, other)) in (0..60).zip([(A, B), (B, C), (C, A)].into_iter().cycle()) {
            let members = [(one, 1 + round % 7), (other, 1 + round % 11)];
            client
                .start(round as u8 % 2, 1 + round as u16 % 4, &members)
                .unwrap();
        }
        while client.complete(None, Ok(())) {
            assert!([A, B, C]
                .into_iter()
                .all(|it| client.are_slots_counted_once(it)));
        }
        assert_eq!((client.successes, client.scheduler.is_empty()), (60, true));
    }

    #[test]
    fn a_lowly_gang_is_preempted_but_gets_a_slice() {
        let mut client = Client::default();
        let lowly = client.start(0, 4, &[(A, 100)]).unwrap();
        client.start(9, 4, &[(A, 100)]).unwrap();
        for _ in 0..20 {
            client.complete(None, Ok(()));
        }
        assert_eq!(client.progress(lowly), (0, 4));
        client.now += 2 * PATIENCE;
        client.complete(None, Ok(()));
        assert_eq!(client.progress(lowly), (4, 5));
    }

    #[test]
    fn a_gang_on_a_dead_peer_yields_and_fails_once() {
        let mut client = Client::default();
        let stuck = client.start(9, 4, &[(A, 100), (B, 100)]).unwrap();
        client.start(0, 4, &[(B, 10)]).unwrap();
        client.now += STALL;
        while client.complete(Some(A), Ok(())) {}
        assert_eq!((client.successes, client.progress(stuck)), (1, (0, 8)));
        while client.complete(None, Err(Error::TimedOut)) {}
        assert_eq!((client.failures, client.scheduler.is_empty()), (1, true));
    }
}

// SPDX-License-Identifier: GPL-2.0

//! The gang scheduler alone, against accounts that the test keeps for itself.

mod lone;

use std::{collections::BTreeMap, time::Duration};

use lnd_proto::{control::GangStatus, fabric::Instant, gang::*, Error, Nid};

use crate::rig::{
    cluster::nid,
    memory::{self, Heap},
    random::{for_seeds, Random},
};

const MILLISECOND: Duration = Duration::from_millis(1);

/// What the test knows of a gang.
struct Record {
    id: GangId,
    plan: Plan,
    kind: Kind,
    peers: Vec<usize>,
    unsent: Vec<u64>,
    /// Nothing for a member that has not been started.
    ready: Vec<Option<u64>>,
    is_doomed: bool,
    sent_at: Instant,
}

#[derive(Default)]
struct Model {
    scheduler: Scheduler<Heap, usize>,
    slots: Vec<u32>,
    now: Instant,
    gangs: BTreeMap<usize, Record>,
    opened: usize,
    /// With the gang and the peer of each, oldest first.
    tickets: Vec<(Ticket, usize, usize)>,
    /// The peer of each lone transfer that is counted.
    counted: Vec<usize>,
    ended: Vec<(usize, Result<(), Fault>)>,
}

fn supply(slots: &[u32]) -> impl Fn(Nid) -> Result<Slots, Error> + '_ {
    |peer| match slots[(peer.0 - nid(0).0) as usize] {
        0 => Err(Error::Disconnected),
        open => Ok(Slots {
            open,
            at_most: open,
        }),
    }
}

fn plan(priority: u8, slots: Option<u16>) -> Plan {
    Plan {
        priority,
        slots,
        transfer_size: 4096,
    }
}

impl Model {
    fn new(slots: &[u32]) -> Self {
        memory::fail_one_in(0, 0);
        let slots = slots.to_vec();
        Self {
            slots,
            ..Self::default()
        }
    }

    fn open(
        &mut self,
        plan: Plan,
        kind: Kind,
        peers: &[usize],
        transfers: u64,
    ) -> Result<usize, Fault> {
        let members: Vec<_> = peers.iter().map(|&it| (nid(it), transfers)).collect();
        self.opened += 1;
        let id = self
            .scheduler
            .open((plan, kind), &members, supply(&self.slots), self.opened);
        let record = Record {
            id: id.map_err(|it| it.0)?,
            plan,
            kind,
            peers: peers.to_vec(),
            unsent: vec![transfers; peers.len()],
            ready: vec![None; peers.len()],
            is_doomed: false,
            sent_at: self.now,
        };
        self.gangs.insert(self.opened, record);
        Ok(self.opened)
    }

    fn drive(&mut self, gang: usize, member: usize, transfers: u64) {
        let record = self.gangs.get_mut(&gang).unwrap();
        let ready = record.ready[member].unwrap_or(0).saturating_add(transfers);
        record.ready[member] = Some(ready.min(record.unsent[member]));
        self.scheduler.drive(record.id, member, transfers);
    }

    /// Opens a gang that has all its transfers ready, and takes no ticket yet.
    fn submit(&mut self, plan: Plan, kind: Kind, peers: &[usize], transfers: u64) -> usize {
        let gang = self.open(plan, kind, peers, transfers).unwrap();
        (0..peers.len()).for_each(|member| self.drive(gang, member, u64::MAX));
        gang
    }

    fn start(&mut self, plan: Plan, peers: &[usize], transfers: u64) -> usize {
        let gang = self.submit(plan, Kind::Planned, peers, transfers);
        self.turn();
        gang
    }

    /// Takes every ticket, and every gang that has ended.
    fn turn(&mut self) {
        self.scheduler.advance(self.now);
        while let Some(ticket) = self.scheduler.next_ticket() {
            let (&mut gang, member) = self.scheduler.owner(ticket.member).unwrap();
            let record = self.gangs.get_mut(&gang).unwrap();
            assert!(!record.is_doomed && !record.ready.contains(&None));
            let peer = record.peers[member];
            assert_eq!(ticket.peer, nid(peer));
            *record.ready[member].as_mut().unwrap() -= 1;
            record.unsent[member] -= 1;
            record.sent_at = self.now;
            self.tickets.push((ticket, gang, peer));
            let own = self
                .tickets
                .iter()
                .filter(|it| (it.1, it.2) == (gang, peer));
            assert!(own.count() <= record.plan.slots.unwrap_or(u16::MAX).into());
            let backlog = match record.kind {
                Kind::Lone => lone_backlog(record.plan.transfer_size),
                _ => 0,
            };
            assert!(self.in_flight(peer) <= self.slots[peer] + backlog);
        }
        while let Some((gang, outcome)) = self.scheduler.next_ended() {
            let record = self.gangs.remove(&gang).expect("a second end");
            assert!(self.tickets.iter().all(|it| it.1 != gang));
            assert!(outcome.is_err() || record.unsent.iter().all(|&it| it == 0));
            self.ended.push((gang, outcome));
        }
    }

    fn in_flight(&self, peer: usize) -> u32 {
        let peers = self.tickets.iter().map(|it| &it.2).chain(&self.counted);
        peers.filter(|&&it| it == peer).count() as u32
    }

    /// Starts a lone transfer, as a node does.
    fn lone(&mut self, peer: usize, transfer_size: u32) -> Admission {
        let admission = self.scheduler.admit(nid(peer), transfer_size);
        let plan = Plan {
            transfer_size,
            ..Plan::default()
        };
        match admission {
            Admission::Free => (),
            Admission::Counted => self.counted.push(peer),
            Admission::Deferred => {
                if let Ok(gang) = self.open(plan, Kind::Lone, &[peer], 1) {
                    self.drive(gang, 0, 1);
                }
            }
        }
        admission
    }

    fn complete_counted(&mut self, index: usize) {
        let peer = self.counted.remove(index);
        self.scheduler.lone_finished(nid(peer));
    }

    fn complete_any(&mut self, random: &mut Random, outcome: Result<(), Error>) {
        let index = random.below(self.tickets.len() + self.counted.len());
        match index.checked_sub(self.tickets.len()) {
            Some(index) => self.complete_counted(index),
            None => self.complete(index, outcome),
        }
    }

    fn is_busy(&self) -> bool {
        !(self.tickets.is_empty() && self.counted.is_empty())
    }

    fn complete(&mut self, index: usize, outcome: Result<(), Error>) {
        let (ticket, gang, _) = self.tickets.remove(index);
        self.gangs.get_mut(&gang).unwrap().is_doomed |= outcome.is_err();
        self.scheduler.finished(ticket.member, outcome);
    }

    /// Completes the oldest transfer to one of `peers`, after a millisecond.
    fn serve(&mut self, peers: &[usize]) {
        self.now += MILLISECOND;
        if let Some(index) = self.tickets.iter().position(|it| peers.contains(&it.2)) {
            self.complete(index, Ok(()));
        }
        self.turn();
    }

    /// Completes all in order, with no time passing, and returns the gangs as they end.
    fn drain(&mut self) -> Vec<usize> {
        while !self.tickets.is_empty() {
            self.complete(0, Ok(()));
            self.turn();
        }
        self.ended.drain(..).map(|it| it.0).collect()
    }

    fn status(&self, gang: usize) -> GangStatus {
        self.scheduler.status(self.gangs[&gang].id).unwrap()
    }

    fn state(&self, gang: usize) -> String {
        self.status(gang).state.to_string()
    }

    /// Each gang has all of its shares or none, and each slot is counted once.
    fn audit(&self) {
        let (mut reserved, mut is_claimed) = (0, vec![false; self.slots.len()]);
        for (&gang, record) in &self.gangs {
            let status = self.status(gang);
            reserved += status.reserved;
            if status.state.as_str() != "running" {
                assert_eq!(status.reserved, 0);
                continue;
            }
            let mut least = 0;
            for (&peer, ready) in record.peers.iter().zip(&record.ready) {
                let wanted = record.plan.slots.map_or(self.slots[peer], u32::from);
                let need = ready.unwrap().min(wanted.into()) as u32;
                assert!(self.scheduler.usage(nid(peer)).reserved >= need);
                is_claimed[peer] |= need > 0;
                least += need;
            }
            assert!(status.reserved >= least.max(1));
        }
        for (peer, &slots) in self.slots.iter().enumerate() {
            let usage = self.scheduler.usage(nid(peer));
            assert_eq!(usage.in_flight, self.in_flight(peer));
            assert!(usage.reserved <= slots);
            assert_eq!(usage.reserved > 0, is_claimed[peer]);
            assert!(
                usage.reserved == 0 || usage.in_flight > 0,
                "slots stand empty"
            );
            reserved -= usage.reserved;
        }
        assert_eq!(reserved, 0);
    }

    fn open_any(&mut self, random: &mut Random) {
        let mut peers: Vec<_> = (0..self.slots.len()).filter(|_| random.one_in(2)).collect();
        peers.push(random.below(self.slots.len()));
        peers.sort();
        peers.dedup();
        let plan = plan(
            random.pick(&[0, 0, 1, 255]),
            random.pick(&[None, None, Some(1), Some(2), Some(3)]),
        );
        let Ok(gang) = self.open(plan, Kind::Planned, &peers, random.pick(&[0, 1, 2, 5, 40]))
        else {
            return;
        };
        for member in 0..peers.len() - usize::from(random.one_in(5)) {
            self.drive(
                gang,
                member,
                random.pick(&[0, 1, u64::MAX, u64::MAX, u64::MAX]),
            );
        }
    }

    fn any_step(&mut self, random: &mut Random, has_faults: bool) {
        let gangs: Vec<_> = self.gangs.keys().copied().collect();
        match random.below(if has_faults { 43 } else { 40 }) {
            0..=3 => self.open_any(random),
            4 => self.now += random.pick(&[MILLISECOND, SLICE, PATIENCE, STALL]),
            5..=9 if !gangs.is_empty() => {
                let gang = random.pick(&gangs);
                let member = random.below(self.gangs[&gang].peers.len());
                self.drive(gang, member, random.pick(&[1, 3, u64::MAX]));
            }
            10..=12 => {
                let size = random.pick(&[0, 4096, 1 << 19, 1 << 20]);
                self.lone(random.below(self.slots.len()), size);
            }
            40 if !gangs.is_empty() => {
                let record = self.gangs.get_mut(&random.pick(&gangs)).unwrap();
                record.is_doomed = true;
                self.scheduler.cancel(record.id);
            }
            41 => {
                let peer = random.below(self.slots.len());
                self.slots[peer] = random.pick(&[0, 2, 4, 8, 8]);
                self.scheduler.review(supply(&self.slots));
            }
            step if self.is_busy() => {
                let outcome = if step == 42 {
                    Err(Error::TimedOut)
                } else {
                    Ok(())
                };
                self.complete_any(random, outcome);
            }
            _ => (),
        }
    }
}

/// Returns how many gangs succeed and how many fail. They all end without the help of a timer.
fn churn(random: &mut Random, has_faults: bool, failing_allocations: usize) -> (usize, usize) {
    let slots: Vec<_> = (0..random.within(1..=6))
        .map(|_| random.pick(&[3, 4, 8]))
        .collect();
    let mut model = Model::new(&slots);
    memory::fail_one_in(failing_allocations, random.word());
    for _ in 0..400 {
        model.any_step(random, has_faults);
        if random.one_in(2) {
            model.turn();
            model.audit();
        }
    }
    let members = model
        .gangs
        .iter()
        .flat_map(|(&gang, it)| (0..it.peers.len()).map(move |it| (gang, it)));
    for (gang, member) in Vec::from_iter(members) {
        model.drive(gang, member, u64::MAX);
    }
    model.turn();
    while model.is_busy() {
        model.complete_any(random, Ok(()));
        model.turn();
    }
    assert!(
        model.gangs.is_empty() && model.scheduler.is_empty(),
        "a deadlock"
    );
    model.audit();
    assert_eq!(model.scheduler.alarm(), None);
    let successes = model.ended.iter().filter(|it| it.1.is_ok()).count();
    (successes, model.ended.len() - successes)
}

#[test]
fn overlapping_gangs_get_all_or_nothing_and_all_end() {
    for_seeds(60, |random| {
        assert!(matches!(churn(random, false, 0), (20.., 0)))
    });
}

#[test]
fn so_they_do_amid_failures_cancellations_and_lost_peers() {
    for_seeds(60, |random| assert!(churn(random, true, 0).1 > 0));
}

#[test]
fn and_when_allocations_fail() {
    for_seeds(60, |random| assert_ne!(churn(random, true, 4), (0, 0)));
}

#[test]
fn waiting_is_bounded_under_a_flood_of_better_gangs() {
    for_seeds(6, |random| {
        let (mut model, all) = (Model::new(&[4; 3]), [0, 1, 2]);
        let lowly: Vec<_> = (0..5)
            .map(|it| model.start(plan(0, None), &all[it % 3..], 1000))
            .collect();
        let mut better = Vec::new();
        for _ in 0..3000 {
            better.retain(|it| model.gangs.contains_key(it));
            while better.len() < 6 {
                better.push(model.start(plan(9, None), &all, random.within(1..=20).into()));
            }
            model.serve(&all);
            let bound = (PATIENCE + 2 * SLICE) * (lowly.len() + better.len() + 1) as u32;
            assert!(lowly
                .iter()
                .all(|it| model.now - model.gangs[it].sent_at <= bound));
        }
        let sent: u64 = lowly.iter().map(|&it| model.status(it).sent).sum();
        assert!(
            sent < 450,
            "the lowly gangs have had {sent} of 3000 transfers"
        );
    });
}

#[test]
fn priority_comes_first_then_size_then_arrival() {
    let mut model = Model::new(&[2, 2]);
    let [long, first, second, short, urgent] = [(0, 64), (0, 8), (0, 8), (0, 2), (1, 64)]
        .map(|(priority, transfers)| model.start(plan(priority, None), &[0, 1], transfers));
    assert_eq!(model.drain(), [urgent, short, first, second, long]);
}

#[test]
fn first_come_first_served_keeps_every_slot_busy_in_order() {
    let mut model = Model::new(&[4]);
    let order =
        [64, 1, 3, 9, 1].map(|transfers| model.submit(plan(0, None), Kind::Fifo, &[0], transfers));
    model.turn();
    for left in (1..=78).rev() {
        assert_eq!(model.tickets.len(), left.min(4));
        assert!(model.tickets.is_sorted_by_key(|it| it.1));
        model.now += PATIENCE;
        model.serve(&[0]);
    }
    assert_eq!(model.drain(), order);
}

#[test]
fn a_gang_that_does_not_fit_is_skipped() {
    let mut model = Model::new(&[4, 4]);
    model.start(plan(2, Some(3)), &[0], 100);
    let wide = model.start(plan(1, Some(2)), &[0, 1], 100);
    let narrow = [0, 1].map(|peer| model.start(plan(0, Some(1)), &[peer], 100));
    assert_eq!(
        (model.state(wide), model.status(wide).waits_for),
        ("waiting".into(), Some(nid(0)))
    );
    assert_eq!(
        (
            model.status(wide).sent,
            narrow.map(|it| model.status(it).sent)
        ),
        (0, [1, 1])
    );
}

#[test]
fn a_gang_that_fits_is_found_behind_many_that_do_not() {
    let mut model = Model::new(&[2, 2]);
    model.start(plan(3, None), &[0], 4);
    model.start(plan(3, None), &[1], 10_000);
    for _ in 0..5 * LOOKS {
        model.start(plan(2, None), &[0, 1], 10);
    }
    let narrow = model.start(plan(1, None), &[0], 10_000);
    for _ in 0..400 {
        model.complete(0, Ok(()));
        model.turn();
    }
    assert_eq!(model.state(narrow), "running");
}

#[test]
fn preemption_takes_no_more_gangs_than_it_needs_and_no_posted_send() {
    let mut model = Model::new(&[6, 6]);
    let gangs = [3, 1, 2].map(|priority| model.start(plan(priority, Some(2)), &[0, 1], 100));
    let urgent = model.start(plan(9, Some(2)), &[0], 100);
    assert_eq!(
        gangs.map(|it| model.state(it)),
        ["running", "waiting", "running"]
    );
    assert_eq!(
        (model.status(gangs[1]).in_flight, model.status(urgent).sent),
        (4, 0)
    );
    (0..12).for_each(|_| model.serve(&[0, 1]));
    assert_eq!(
        (model.status(gangs[1]).sent, model.status(urgent).in_flight),
        (4, 2)
    );
}

#[test]
fn a_slice_expires_only_if_somebody_needs_the_slots() {
    let mut model = Model::new(&[2]);
    let lowly = model.start(plan(0, None), &[0], 1000);
    let urgent = model.start(plan(1, None), &[0], 1000);
    (0..101).for_each(|_| model.serve(&[0]));
    assert_eq!(
        [lowly, urgent].map(|it| model.state(it)),
        ["running", "waiting"]
    );
    model.scheduler.cancel(model.gangs[&urgent].id);
    (0..300).for_each(|_| model.serve(&[0]));
    assert_eq!(
        (model.state(lowly), model.status(lowly).preemptions),
        ("running".into(), 1)
    );
}

#[test]
fn a_gang_forms_yields_and_is_driven_again() {
    let mut model = Model::new(&[2, 2]);
    let gang = model
        .open(plan(9, None), Kind::Planned, &[0, 1], 4)
        .unwrap();
    model.drive(gang, 0, 1);
    model.turn();
    assert_eq!(
        (model.state(gang), model.tickets.len()),
        ("forming".into(), 0)
    );
    model.drive(gang, 1, 1);
    model.turn();
    assert_eq!(
        (model.state(gang), model.scheduler.alarm()),
        ("idle".into(), None)
    );
    let other = model.start(plan(0, None), &[0, 1], 10);
    assert_eq!(model.drain(), [other]);
    (0..2).for_each(|member| model.drive(gang, member, 3));
    model.turn();
    assert_eq!(model.drain(), [gang]);
}

#[test]
fn a_silent_peer_holds_up_only_its_own_gangs() {
    let mut model = Model::new(&[2, 2]);
    let stuck: Vec<_> = (0..100)
        .map(|_| model.start(plan(9, None), &[0, 1], 10_000))
        .collect();
    let other = model.start(plan(0, None), &[1], 100_000);
    (0..700).for_each(|_| model.serve(&[1]));
    let before = model.status(other).sent;
    (0..500).for_each(|_| model.serve(&[1]));
    assert_eq!(model.status(other).sent, before + 500);
    assert!(stuck.iter().all(|&it| model.state(it) == "stalled"));
    assert_eq!(
        model.scheduler.usage(nid(0)),
        Usage {
            reserved: 0,
            in_flight: 2
        }
    );
    model.serve(&[0]);
    assert_eq!(model.state(other), "waiting");
}

#[test]
fn a_gang_that_can_never_run_is_refused_at_once() {
    let mut model = Model::new(&[8, 4, 0]);
    let mut refusal = |slots, peers: &[usize]| {
        model
            .open(plan(0, slots), Kind::Planned, peers, 1)
            .unwrap_err()
    };
    let too_wide = refusal(Some(5), &[0, 1]);
    assert_eq!(
        (too_wide.peer, too_wide.error),
        (
            Some(nid(1)),
            Error::NeverFits {
                wanted: 5,
                limit: 4
            }
        )
    );
    assert_eq!(refusal(None, &[0, 2]).error, Error::Disconnected);
    for (slots, peers) in [
        (Some(0), &[0][..]),
        (None, &[]),
        (None, &[0, 1, 0]),
        (None, &Vec::from_iter(0..33)),
    ] {
        assert_eq!(refusal(slots, peers).error.name(), "invalid");
    }
    assert!(model.scheduler.is_empty());
}

#[test]
fn the_limit_on_gangs() {
    let mut scheduler = Scheduler::<Heap, ()>::default();
    let mut open = || {
        scheduler.open(
            (plan(0, None), Kind::Planned),
            &[(nid(0), 1)],
            supply(&[1]),
            (),
        )
    };
    assert!((0..MAX_GANGS).all(|_| open().is_ok()));
    assert_eq!(open().unwrap_err().0.error, Error::QueueFull);
}

#[test]
fn a_decision_examines_few_gangs_however_many_wait() {
    let (mut model, mut random) = (Model::new(&[4; 4]), Random(1));
    for _ in 0..10_000 {
        let first = random.below(4);
        let peers = [first, (first + 1 + random.below(3)) % 4];
        model.start(
            plan(0, random.pick(&[None, Some(3)])),
            &peers,
            random.within(1..=9).into(),
        );
    }
    for _ in 0..3000 {
        let before = model.scheduler.examined();
        model.complete(random.below(model.tickets.len()), Ok(()));
        model.turn();
        assert!(model.scheduler.examined() - before <= 10 * LOOKS as u64);
    }
}

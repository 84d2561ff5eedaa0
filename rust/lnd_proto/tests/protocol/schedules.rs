// SPDX-License-Identifier: GPL-2.0

//! Nodes with unlike settings, under random schedules and faults. The rig checks the limits of the
//! queues, the data, and that each operation ends once.

use lnd_proto::{control::Settings, transport::Confirmation, wire::MAX_IMMEDIATE};

use crate::rig::{
    cluster::*,
    memory,
    random::{for_seeds, Random},
};

pub const VERBS: [Verb; 5] = [
    Verb::Put(Confirmation::Copied),
    Verb::Put(Confirmation::Delivered),
    PUT,
    Verb::Get,
    Verb::Get,
];

pub fn any_cluster(random: &mut Random, size: usize) -> Cluster {
    let any_settings = |_| Settings {
        peer_credits: random.pick(&[None, Some(4), Some(5), Some(16), Some(255)]),
        peer_credits_hiw: random.pick(&[None, Some(1), Some(255)]),
        concurrent_sends: random.pick(&[None, Some(1), Some(1000)]),
        map_on_demand: random.pick(&[None, Some(1), Some(32), Some(256)]),
        conns_per_peer: random.pick(&[None, None, Some(3)]),
        cksum: random.one_in(8),
        ..Settings::default()
    };
    let settings: Vec<_> = (0..size).map(any_settings).collect();
    Cluster::new(random.word(), &settings)
}

pub fn any_size(random: &mut Random) -> u32 {
    let any = random.within(1..=9000);
    random.pick(&[0, 1, 100, MAX_IMMEDIATE, MAX_IMMEDIATE + 1, 4097, any])
}

/// Starts bursts between random members, and returns each operation's token and size.
fn traffic(cluster: &mut Cluster, mut disturb: impl FnMut(&mut Cluster)) -> Vec<(u64, u32)> {
    let (mut random, members) = (Random(cluster.random.word()), cluster.members.len());
    let mut started = Vec::new();
    for _ in 0..12 {
        let from = random.below(members);
        let to = (from + 1 + random.below(members - 1)) % members;
        let usual = (random.pick(&VERBS), any_size(&mut random));
        for _ in 0..random.pick(&[1, 3, 24]) {
            let any = (random.pick(&VERBS), any_size(&mut random));
            let (verb, size) = random.pick(&[usual, usual, any]);
            started.push((cluster.start(from, to, verb, size), size));
        }
        // A node that lags lets the others use up every credit.
        let laggard = random.below(members);
        cluster.members[laggard].is_frozen = random.one_in(2);
        for _ in 0..random.pick(&[0, 5, 40, 300]) {
            cluster.step();
        }
        cluster.members[laggard].is_frozen = false;
        disturb(cluster);
    }
    started
}

fn pairs(cluster: &Cluster) -> Vec<(usize, usize)> {
    let all = 0..cluster.members.len();
    let pairs = all.clone().flat_map(|a| all.clone().map(move |b| (a, b)));
    pairs.filter(|(a, b)| a != b).collect()
}

fn assert_no_credit_is_lost(cluster: &Cluster) {
    for (a, b) in pairs(cluster) {
        let (ours, theirs) = (cluster.peer(a, b), cluster.peer(b, a));
        assert_eq!((ours.queued, ours.connections), (0, theirs.connections));
        let all = ours.connections * u32::from(ours.queue_depth);
        assert_eq!(ours.credits + theirs.credits_owed, all);
        assert!(ours.counters.peak_sends <= ours.concurrent_sends.into());
    }
}

/// Once the faults are over, a keepalive finds each dead connection and all works again.
fn assert_recovery(cluster: &mut Cluster) {
    cluster.drain();
    cluster.run_for(110 * SECOND);
    for (a, b) in pairs(cluster) {
        cluster.settle();
        assert_eq!(cluster.peer(a, b).queued, 0);
        assert_eq!(cluster.transfer(a, b, PUT, 5000), Ok(5000));
        assert_eq!(cluster.transfer(a, b, Verb::Get, 5000), Ok(5000));
    }
}

/// Runs traffic under `disturb`, which must make some of it fail and leave the rest whole.
fn survive(disturb: impl Fn(&mut Cluster), mend: impl Fn(&mut Cluster)) {
    let (failures, successes) = (std::cell::Cell::new(0), std::cell::Cell::new(0));
    for_seeds(40, |random| {
        let size = 2 + random.below(2);
        let mut cluster = any_cluster(random, size);
        let started = traffic(&mut cluster, &disturb);
        cluster.drain();
        for (token, size) in started {
            let outcome = cluster.outcome(token).unwrap();
            assert_eq!(outcome.unwrap_or(size), size);
            let count = outcome.map_or(&failures, |_| &successes);
            count.set(count.get() + 1);
        }
        mend(&mut cluster);
        assert_recovery(&mut cluster);
    });
    assert!(failures.get() > 100 && successes.get() > 100);
}

#[test]
fn all_succeeds_without_a_timer_and_no_credit_is_lost() {
    for_seeds(100, |random| {
        let size = 2 + random.below(3);
        let mut cluster = any_cluster(random, size);
        let declined = cluster.start_at(0, nid(1), VERBS[1], 5000, (STORE + 1, 0));
        let started = traffic(&mut cluster, |_| ());
        cluster.settle();
        assert_eq!(cluster.outcome(declined), Some(Ok(0)));
        for &(token, size) in &started {
            assert_eq!(cluster.outcome(token), Some(Ok(size)));
        }
        let served = cluster.members.iter().flat_map(|it| &it.ledger.served);
        let mut served: Vec<_> = served.map(|it| (it.0, it.1.unwrap())).collect();
        served.sort();
        assert_eq!(served, started);
        assert_no_credit_is_lost(&cluster);
    });
}

#[test]
fn queue_pairs_fail() {
    let fail_one = |cluster: &mut Cluster| {
        let open = Vec::from_iter(cluster.network.borrow().open.clone());
        if !open.is_empty() {
            let end = cluster.random.pick(&open);
            cluster.network.borrow_mut().fail(end);
        }
    };
    survive(fail_one, |_| ());
}

#[test]
fn cables_are_pulled() {
    let pull = |cluster: &mut Cluster| {
        cluster.host(0).is_unplugged = false;
        if cluster.random.one_in(3) {
            cluster.host(0).is_unplugged = true;
        }
        if cluster.random.one_in(4) {
            cluster.run_for(3 * SECOND);
        }
    };
    survive(pull, |cluster| cluster.host(0).is_unplugged = false);
}

#[test]
fn nodes_restart() {
    let restart = |cluster: &mut Cluster| {
        if cluster.random.one_in(3) {
            let index = cluster.random.below(cluster.members.len());
            let says_goodbye = cluster.random.one_in(2);
            cluster.restart(index, says_goodbye);
        }
    };
    survive(restart, |_| ());
}

#[test]
fn allocations_and_registrations_fail() {
    let starve = |cluster: &mut Cluster| {
        memory::fail_one_in(cluster.random.pick(&[0, 3, 10, 50]), cluster.random.word());
    };
    survive(starve, |_| memory::fail_one_in(0, 0));
}

#[test]
fn crossing_connects_both_succeed() {
    for_seeds(100, |random| {
        let mut cluster = any_cluster(random, 2);
        let first = cluster.start(0, 1, PUT, 5000);
        for _ in 0..random.below(12) {
            cluster.step();
        }
        let second = cluster.start(1, 0, Verb::Get, 5000);
        cluster.settle();
        assert_eq!(
            [first, second].map(|it| cluster.outcome(it)),
            [Some(Ok(5000)); 2]
        );
        assert_no_credit_is_lost(&cluster);
    });
}

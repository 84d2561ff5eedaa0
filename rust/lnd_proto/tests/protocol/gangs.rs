// SPDX-License-Identifier: GPL-2.0

//! Gangs on whole nodes: member 0 is the client.

use lnd_proto::{
    bench::Kind,
    control::{Report, Settings, Stripes},
    gang::{Fault, GangId, Plan},
    Error,
};

use crate::{
    control::totals,
    rig::{
        cluster::*,
        memory,
        random::{for_seeds, Random},
    },
    schedules::{any_cluster, any_size, VERBS},
};

pub fn stripes(servers: &[usize], count: u64) -> Stripes {
    Stripes {
        nids: servers.iter().map(|&it| nid(it)).collect(),
        kind: Kind::Put,
        size: 4000,
        count,
        verify: true,
        ..Stripes::default()
    }
}

fn submit(cluster: &mut Cluster, stripes: Stripes) -> Reports {
    let reports = Reports::default();
    cluster.node(0).stripes(&stripes, reports.clone());
    reports
}

/// Each stripe's error, which is empty for one that is whole.
fn errors(reports: &Reports) -> Vec<String> {
    let error = |report: &Report| match report {
        Report::Stripe(stripe) => Some(stripe.error.unwrap_or_default().to_string()),
        _ => None,
    };
    reports.0.borrow().iter().filter_map(error).collect()
}

/// Opens a gang of the application's, each of whose members has `count` transfers.
fn open(
    cluster: &mut Cluster,
    token: u64,
    servers: &[usize],
    count: u64,
    verb: Verb,
) -> Result<GangId, Fault> {
    let members: Vec<_> = servers.iter().map(|&it| (nid(it), count)).collect();
    let gang = cluster
        .node(0)
        .open_gang(Plan::default(), &members, token)?;
    cluster.members[0].ledger.gangs.insert(token, verb);
    Ok(gang)
}

/// Runs loads, gangs of the application's and lone transfers, and counts the gangs that fail.
fn mingle(random: &mut Random, disturb: impl Fn(&mut Cluster)) -> usize {
    let mut cluster = any_cluster(random, 5);
    let (mut loads, mut lone, mut failures) = (Vec::new(), Vec::new(), 0);
    for token in 0..12 {
        let first = 1 + random.below(4);
        let servers = Vec::from_iter(first..=first + random.below(5 - first));
        let count = random.pick(&[1, 3, 12]);
        if random.one_in(2) {
            let load = Stripes {
                kind: random.pick(&[Kind::Put, Kind::Get]),
                size: any_size(random),
                slots: random.pick(&[None, Some(1), Some(2)]),
                priority: random.pick(&[0, 1]),
                fifo: random.one_in(4),
                ..stripes(&servers, count)
            };
            loads.push((submit(&mut cluster, load), servers.len(), count));
        } else if let Ok(gang) = open(&mut cluster, token, &servers, count, random.pick(&VERBS)) {
            (0..servers.len()).for_each(|member| cluster.node(0).drive(gang, member, count));
        }
        lone.push(cluster.start(0, first, random.pick(&VERBS), 5000));
        lone.push(cluster.start(first, 0, random.pick(&VERBS), 5000));
        for _ in 0..random.pick(&[0, 30, 200]) {
            cluster.step();
        }
        disturb(&mut cluster);
    }
    cluster.drain();
    for (reports, width, count) in loads {
        match cluster.finish(&reports) {
            Ok(()) => assert_eq!(
                (errors(&reports).len(), totals(&reports).completed),
                (width, count * width as u64)
            ),
            Err(_) => failures += 1,
        }
    }
    cluster.settle();
    assert_eq!(cluster.node(0).gangs(0).count(), 0);
    let gangs = cluster.members[0].ledger.ended_gangs.values();
    failures
        + gangs.filter(|it| it.is_err()).count()
        + lone
            .iter()
            .filter(|&&it| cluster.outcome(it) != Some(Ok(5000)))
            .count()
}

#[test]
fn every_kind_of_gang_succeeds_under_any_schedule() {
    for_seeds(25, |random| assert_eq!(mingle(random, |_| ()), 0));
}

#[test]
fn each_ends_once_amid_restarts_and_failed_allocations() {
    let failures = std::cell::Cell::new(0);
    for_seeds(50, |random| {
        let failed = mingle(random, |cluster| match cluster.random.below(10) {
            index @ 0..=2 => cluster.restart(index, index == 1),
            odds => memory::fail_one_in(if odds < 7 { 0 } else { odds }, 1),
        });
        failures.set(failures.get() + failed);
    });
    assert!(failures.get() > 100);
}

#[test]
fn a_dead_server_fails_its_gangs_and_delays_no_other() {
    let mut cluster = Cluster::of(5);
    let doomed = [9, 9, 0].map(|priority| {
        submit(
            &mut cluster,
            Stripes {
                priority,
                ..stripes(&[1, 2, 3, 4], 40)
            },
        )
    });
    let other = submit(&mut cluster, stripes(&[1, 2, 3], 80));
    cluster.run_until(|it| it.peer(0, 4).counters.completed > 0);
    cluster.members[4].is_frozen = true;
    cluster.run_for(SECOND);
    assert_eq!(other.outcome(), Some(Ok(())));
    let gangs = cluster
        .node(0)
        .gangs(0)
        .map(|(_, it)| (it.state.to_string(), it.waits_for));
    assert_eq!(
        Vec::from_iter(gangs),
        vec![("stalled".into(), Some(nid(4))); 3]
    );
    for reports in &doomed {
        assert_eq!(cluster.finish(reports), Err("timed_out".into()));
    }
    assert_eq!(errors(&doomed[0]), ["", "", "", "timed_out"]);
}

#[test]
fn a_gang_sends_nothing_unless_every_peer_connects() {
    let mut cluster = Cluster::of(3);
    cluster.host(2).is_listening = false;
    for (absent, error) in [(2, "no_listener"), (3, "unreachable")] {
        let reports = submit(&mut cluster, stripes(&[1, absent], 5));
        assert_eq!(cluster.transfer(0, 1, PUT, 1), Ok(1));
        assert_eq!(cluster.finish(&reports), Err(error.into()));
        assert_eq!(totals(&reports).started, 0);
        assert_eq!(errors(&reports), ["cancelled", error]);
    }
}

#[test]
fn too_many_slots_are_refused_as_soon_as_that_is_known() {
    let mut cluster = Cluster::new(
        0,
        &[
            settings(|it| it.peer_credits = Some(32)),
            Settings::default(),
        ],
    );
    let mut outcome = |slots| {
        let reports = submit(
            &mut cluster,
            Stripes {
                slots: Some(slots),
                ..stripes(&[1], 20)
            },
        );
        (reports.outcome().is_some(), cluster.finish(&reports))
    };
    let refused = Err("never_fits".to_string());
    assert_eq!(outcome(33), (true, refused.clone()));
    assert_eq!(outcome(17), (false, refused.clone()));
    assert_eq!(outcome(17), (true, refused));
    assert_eq!(outcome(16), (false, Ok(())));
}

#[test]
fn answers_and_credits_do_not_wait_for_an_urgent_gang_but_lone_transfers_do() {
    let mut cluster = Cluster::of(2);
    let urgent = submit(
        &mut cluster,
        Stripes {
            priority: 9,
            ..stripes(&[1], 300)
        },
    );
    cluster.run_until(|it| it.peer(0, 1).counters.completed > 0);
    let lone = cluster.start(0, 1, PUT, 1);
    for (verb, size) in [(PUT, 1), (PUT, 5000), (Verb::Get, 1), (Verb::Get, 5000)] {
        assert_eq!(cluster.transfer(1, 0, verb, size), Ok(size));
    }
    assert_eq!((urgent.outcome(), cluster.outcome(lone)), (None, None));
    assert_eq!(cluster.wait(lone), Ok(1));
    assert!(cluster.peer(0, 1).counters.completed > 290);
}

#[test]
fn lone_transfers_pass_a_long_gang_and_give_its_slots_back() {
    let mut cluster = Cluster::of(3);
    let long = submit(&mut cluster, stripes(&[1, 2], 1000));
    cluster.run_until(|it| it.peer(0, 1).counters.completed > 0);
    for verb in VERBS.repeat(10) {
        assert_eq!(cluster.transfer(0, 1, verb, 5000), Ok(5000));
    }
    let (_, gang) = cluster.node(0).gangs(0).next().unwrap();
    assert_eq!(gang.preemptions, 0);
    assert_eq!(cluster.finish(&long), Ok(()));
}

#[test]
fn a_lone_transfer_that_is_refused_keeps_no_slot() {
    let mut cluster = Cluster::of(2);
    assert_eq!(cluster.transfer(0, 1, PUT, 1), Ok(1));
    open(&mut cluster, 1, &[1], 1, PUT).unwrap();
    for _ in 0..20 {
        assert_eq!(
            cluster.transfer(0, 1, PUT, (1 << 20) + 1),
            Err(Error::TOO_LONG)
        );
    }
    let next = submit(&mut cluster, stripes(&[1], 10));
    assert_eq!(cluster.finish(&next), Ok(()));
}

#[test]
fn a_lone_transfer_that_dials_again_hides_no_lost_peer() {
    let mut cluster = Cluster::of(2);
    cluster.host(1).is_listening = false;
    cluster.members[0].ledger.retries = 10;
    let doomed = submit(&mut cluster, stripes(&[1], 1000));
    cluster.start(0, 1, PUT, 1);
    assert_eq!(cluster.finish(&doomed), Err("no_listener".into()));
    assert_eq!(cluster.members[0].ledger.retries, 9);
}

#[test]
fn lone_transfers_do_not_make_a_healthy_peer_look_stalled() {
    for is_connected in [true, false] {
        let mut cluster = Cluster::of(2);
        if is_connected {
            assert_eq!(cluster.transfer(0, 1, PUT, 1), Ok(1));
        }
        let gang = open(&mut cluster, 1, &[1], 1000, PUT).unwrap();
        cluster.network.borrow_mut().now += SECOND;
        for _ in 0..40 {
            cluster.start(0, 1, PUT, 1);
        }
        cluster.run_until(|it| it.peer(0, 1).connections > 0);
        cluster.node(0).drive(gang, 0, u64::MAX);
        let (_, status) = cluster.node(0).gangs(0).next().unwrap();
        assert_eq!(status.state.as_str(), "running");
    }
}

#[test]
fn a_gang_ends_when_it_is_cancelled_or_its_client_has_gone() {
    let mut cluster = Cluster::of(3);
    let gang = open(&mut cluster, 1, &[1, 2], u64::MAX, PUT).unwrap();
    (0..2).for_each(|member| cluster.node(0).drive(gang, member, u64::MAX));
    cluster.run_until(|it| it.peer(0, 1).counters.completed > 10);
    cluster.node(0).cancel_gang(gang);
    cluster.settle();
    assert_eq!(
        cluster.members[0].ledger.ended_gangs[&1],
        Err(Error::Cancelled.into())
    );

    drop(submit(&mut cluster, stripes(&[1, 2], u64::MAX)));
    cluster.run_until(|it| it.peer(0, 1).counters.completed > 100);
    cluster.network.borrow_mut().now += SECOND / 4;
    cluster.settle();
    assert_eq!(cluster.node(0).gangs(0).count(), 0);
}

// SPDX-License-Identifier: GPL-2.0

//! Making, keeping and losing connections. `LU-` names a bug that Lustre has had.

use std::time::Duration;

use lnd_proto::{
    control::Settings,
    fabric::Link,
    wire::{Reason, Reject, Terms},
    Error,
};

use crate::rig::{cluster::*, network::LINK_FAILED, raw::*};

fn tuned(peer_credits: i32, map_on_demand: Option<i32>) -> Settings {
    settings(|it| (it.peer_credits, it.map_on_demand) = (Some(peer_credits), map_on_demand))
}

fn terms(cluster: &Cluster, of: usize, with: usize) -> (u16, u16) {
    let peer = cluster.peer(of, with);
    (peer.queue_depth, peer.max_frags)
}

fn reject(reason: Reason) -> [u8; 24] {
    let (stamp, limits) = (77, Terms::default());
    Reject {
        reason,
        stamp,
        limits,
    }
    .to_bytes()
}

/// The whole seconds that `token` takes to fail with `error`.
fn seconds_to_fail(cluster: &mut Cluster, token: u64, error: Error) -> u64 {
    let start = cluster.now();
    assert_eq!(cluster.wait(token), Err(error));
    (cluster.now() - start).as_secs()
}

#[test]
fn lu_3322_both_lowered_values_survive_the_retries() {
    let mut cluster = Cluster::new(0, &[tuned(32, Some(256)), tuned(8, Some(32))]);
    let token = cluster.start(0, 1, PUT, 5000);
    cluster.settle();
    assert_eq!(cluster.outcome(token), Some(Ok(5000)));
    assert_eq!([terms(&cluster, 0, 1), terms(&cluster, 1, 0)], [(8, 32); 2]);
    assert_eq!(cluster.peer(0, 1).counters.rejects, 2);
}

#[test]
fn lu_15094_an_unset_node_retries_with_fewer_fragments() {
    let mut cluster = Cluster::new(0, &[tuned(8, None), tuned(8, Some(0))]);
    assert_eq!(cluster.transfer(0, 1, PUT, 5000), Ok(5000));
    assert_eq!(terms(&cluster, 0, 1), (8, 256));
}

#[test]
fn a_failed_negotiation_names_both_values_on_both_sides() {
    let mut cluster = Cluster::new(0, &[tuned(8, Some(0)), tuned(8, Some(32))]);
    let insisting = Error::WeInsistOnFragments {
        ours: 256,
        theirs: 32,
    };
    assert_eq!(cluster.transfer(0, 1, PUT, 1), Err(insisting));
    let refused = Error::PeerInsistsOnFragments {
        ours: 32,
        theirs: 256,
    };
    assert_eq!(cluster.transfer(1, 0, PUT, 1), Err(refused));
    assert_eq!(cluster.host(0).complaints, [(nid(1), insisting); 2]);
}

#[test]
fn lu_10459_a_burst_fits_a_depth_far_below_the_setting() {
    let mut cluster = Cluster::new(0, &[tuned(255, Some(32)), tuned(4, None)]);
    for (verb, size) in [(PUT, 5000), (Verb::Get, 5000), (PUT, 1)].repeat(100) {
        cluster.start(0, 1, verb, size);
    }
    cluster.settle();
    let peer = cluster.peer(0, 1);
    assert_eq!((peer.counters.completed, peer.concurrent_sends), (300, 8));
}

#[test]
fn lu_12901_a_depth_that_does_not_fit_is_lowered_and_advertised() {
    for short_side in [0, 1] {
        let mut cluster = Cluster::new(0, &[tuned(128, None); 2]);
        cluster.host(short_side).max_receives = 40;
        assert_eq!(cluster.transfer(0, 1, PUT, 5000), Ok(5000));
        assert_eq!(
            [terms(&cluster, 0, 1), terms(&cluster, 1, 0)],
            [(16, 257); 2]
        );
    }
    let mut cluster = Cluster::of(2);
    cluster.host(0).max_receives = 9;
    assert_eq!(cluster.transfer(0, 1, PUT, 1), Err(Error::NoMemory));
}

#[test]
fn lu_7646_a_node_that_is_stuck_dialling_accepts_the_crossing_request() {
    let mut cluster = Cluster::of(1);
    let mut raw = Raw::new(&cluster);
    cluster.start(0, RAW, PUT, 1);
    let _unanswered = raw.next_request(&mut cluster);
    raw.dial(&mut cluster, raw.draft(CONNREQ).terms(8, 257))
        .unwrap();
    assert_eq!(raw.receive(&mut cluster)[0][6], IMMEDIATE);
}

#[test]
fn lu_7569_the_loser_of_a_race_is_paced_and_keeps_no_dead_connection() {
    let mut cluster = Cluster::of(1);
    let mut raw = Raw::new(&cluster);
    cluster.start(0, RAW, PUT, 1);
    for _ in 0..20 {
        raw.next_request(&mut cluster)
            .link
            .reject(&reject(Reason::RACE));
        assert_eq!(cluster.node(0).status().connections, 1);
    }
    let dials = cluster.host(0).dials.clone();
    let pauses: Vec<_> = dials.windows(2).map(|it| it[1] - it[0]).collect();
    assert!(pauses[1..]
        .iter()
        .all(|&it| it >= Duration::from_millis(50)));
    assert!(pauses[6..].iter().all(|it| it.as_secs() == 1), "{pauses:?}");
    raw.accept(&mut cluster, raw.draft(CONNACK).terms(8, 257));
    assert_eq!(raw.receive(&mut cluster)[0][6], IMMEDIATE);
}

#[test]
fn a_retry_quotes_the_stamp_of_the_reject() {
    let mut cluster = Cluster::of(1);
    let mut raw = Raw::new(&cluster);
    let token = cluster.start(0, RAW, PUT, 1);
    for (stamp, reason) in [(0, Reason::STALE), (77, Reason::NO_RESOURCES)] {
        let request = raw.next_request(&mut cluster);
        assert_eq!(field(&request.greeting, 40, 8), stamp);
        request.link.reject(&reject(reason));
    }
    assert_eq!(cluster.wait(token).unwrap_err().name(), "refused");
}

#[test]
fn lu_17480_dialling_a_dead_node_ends_in_a_quarter_of_the_timeout() {
    let mut cluster = Cluster::of(1);
    let token = cluster.start(0, 1, PUT, 1);
    assert_eq!(seconds_to_fail(&mut cluster, token, Error::Unreachable), 13);
    let token = cluster.start(0, 1, PUT, 1);
    cluster.settle();
    cluster.restart(0, true);
    assert_eq!(cluster.outcome(token), Some(Err(Error::ShutDown)));
}

#[test]
fn lu_8303_data_establishes_a_connection_whose_last_packet_is_lost() {
    let mut cluster = Cluster::of(2);
    cluster.network.borrow_mut().loses_ready = true;
    let token = cluster.start(0, 1, PUT, 5000);
    cluster.settle();
    assert_eq!(cluster.outcome(token), Some(Ok(5000)));
    cluster.run_for(60 * SECOND);
    assert_eq!(cluster.peer(1, 0).connections, 1);
}

#[test]
fn a_port_that_is_closed_is_dialled_at_a_pace() {
    let mut cluster = Cluster::of(2);
    cluster.host(1).is_listening = false;
    let end = cluster.now() + 10 * SECOND;
    while cluster.now() < end {
        assert_eq!(cluster.transfer(0, 1, PUT, 1), Err(Error::NoListener));
        assert!(cluster.host(0).dials.len() < 20);
    }
    cluster.host(1).is_listening = true;
    assert_eq!(cluster.transfer(0, 1, PUT, 1), Ok(1));
}

#[test]
fn a_missed_deadline_closes_the_connection() {
    let stalls: [fn(&mut Cluster); 2] = [
        |cluster| cluster.members[1].is_frozen = true,
        |cluster| cluster.host(0).is_wedged = true,
    ];
    for stall in stalls {
        let mut cluster = Cluster::new(0, &[settings(|it| it.timeout = Some(20)); 2]);
        cluster.transfer(0, 1, PUT, 1).unwrap();
        cluster.run_for(10 * SECOND);
        stall(&mut cluster);
        let token = cluster.start(0, 1, Verb::Get, 5000);
        assert!((20..=21).contains(&seconds_to_fail(&mut cluster, token, Error::TimedOut)));
        assert_eq!(cluster.peer(0, 1).connections, 0);
    }
}

#[test]
fn an_ack_that_is_given_late_has_a_deadline_too() {
    let mut cluster = Cluster::new(0, &[settings(|it| it.keepalive = Some(0))]);
    cluster.members[0].ledger.kept_receipts = Some(Vec::new());
    let mut raw = Raw::connected(&mut cluster, 257);
    for _ in 0..9 {
        raw.send(&mut cluster, raw.draft(IMMEDIATE).put(&[1; 16], 1, 0, 0));
    }
    cluster.run_for(10 * SECOND);
    for receipt in cluster.members[0].ledger.kept_receipts.take().unwrap() {
        cluster.node(0).acknowledge(receipt, 0);
    }
    cluster.run_for(52 * SECOND);
    assert_eq!(cluster.host(0).complaints, [(nid(RAW), Error::TimedOut)]);
}

#[test]
fn what_matches_nothing_fails_alone() {
    let mut cluster = Cluster::of(2);
    let cases = [
        (Verb::Get, 5000, Error::NoMatch),
        (Verb::Get, 1, Error::NoAnswer),
        (PUT, 5000, Error::NoAnswer),
    ];
    for (verb, size, error) in cases {
        let token = cluster.start_at(0, nid(1), verb, size, (STORE + 1, 0));
        assert_eq!(cluster.wait(token), Err(error));
    }
    let peer = cluster.peer(1, 0);
    assert_eq!(
        (
            peer.counters.dropped,
            peer.counters.connects,
            peer.connections
        ),
        (3, 1, 1)
    );
}

#[test]
fn a_keepalive_comes_after_silence_and_finds_a_dead_peer() {
    let mut cluster = Cluster::new(
        0,
        &[Settings::default(), settings(|it| it.keepalive = Some(0))],
    );
    cluster.transfer(0, 1, PUT, 1).unwrap();
    let noops = |it: &Cluster| [it.peer(0, 1), it.peer(1, 0)].map(|it| it.counters.noops_sent);
    cluster.run_for(99 * SECOND);
    assert_eq!(noops(&cluster), [0, 0]);
    cluster.run_for(420 * SECOND);
    assert_eq!(noops(&cluster), [5, 0]);
    cluster.host(1).is_unplugged = true;
    cluster.run_for(102 * SECOND);
    assert_eq!(cluster.host(0).complaints, [(nid(1), LINK_FAILED)]);
}

#[test]
fn a_node_at_rest_keeps_no_alarm_peer_or_buffer() {
    let mut cluster = Cluster::of(2);
    cluster.transfer(0, 1, PUT, 5000).unwrap();
    cluster.restart(0, true);
    cluster.run_for(40 * SECOND);
    let status = cluster.node(1).status();
    assert_eq!(
        (status.peers, status.connections, status.buffer_bytes),
        (0, 0, 0)
    );
    assert_eq!(cluster.node(1).turn(&mut ()), None);
}

#[test]
fn a_restarted_peer_replaces_its_old_connections() {
    let mut cluster = Cluster::of(2);
    cluster.transfer(0, 1, PUT, 1).unwrap();
    cluster.members[1].is_frozen = true;
    let token = cluster.start(0, 1, Verb::Get, 5000);
    cluster.settle();
    cluster.restart(1, false);
    assert_eq!(cluster.transfer(1, 0, PUT, 1), Ok(1));
    assert_eq!(cluster.outcome(token), Some(Err(Error::Restarted)));
    assert_eq!(cluster.peer(0, 1).connections, 1);
}

#[test]
fn conns_per_peer_are_dialled_at_once_and_take_turns() {
    let many = settings(|it| (it.conns_per_peer, it.peer_credits) = (Some(4), Some(16)));
    let mut cluster = Cluster::new(0, &[many, Settings::default()]);
    cluster.transfer(0, 1, PUT, 1).unwrap();
    cluster.settle();
    assert_eq!(
        [cluster.peer(0, 1), cluster.peer(1, 0)].map(|it| it.connections),
        [4; 2]
    );
    cluster.members[1].is_frozen = true;
    for _ in 0..4 {
        cluster.start(0, 1, Verb::Get, 5000);
    }
    cluster.settle();
    let network = cluster.network.borrow();
    assert_eq!(
        network
            .ends
            .iter()
            .filter(|it| it.regions.len() == 1)
            .count(),
        4
    );
}

#[test]
fn a_listener_can_refuse_a_port_or_a_peer() {
    let mut cluster = Cluster::new(0, &[settings(|it| it.require_privileged_port = true)]);
    let mut raw = Raw::new(&cluster);
    for (port, refuses_peers, is_accepted) in [
        (1024, false, false),
        (1023, true, false),
        (1023, false, true),
    ] {
        raw.port().host().source_port = port;
        cluster.members[0].ledger.refuses_peers = refuses_peers;
        let answer = raw.dial(&mut cluster, raw.draft(CONNREQ).terms(8, 257));
        assert_eq!(answer.is_ok(), is_accepted);
    }
}

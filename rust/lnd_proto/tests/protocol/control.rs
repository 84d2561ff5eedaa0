// SPDX-License-Identifier: GPL-2.0

//! The records of the control interface, and the jobs that they ask for.

use lnd_proto::{bench::Kind, control::*, wire::Writer, Error};

use crate::rig::cluster::*;

pub fn encoded((command, record): (u8, &dyn Record)) -> (u8, Vec<u8>) {
    let mut buffer = [0; MAX_ATTRIBUTES];
    let mut out = Writer::new(&mut buffer);
    record.write(&mut out);
    (command, out.finish().expect("too long").to_vec())
}

/// Each kind, at its longest.
pub fn reports() -> Vec<Report> {
    let mut cluster = Cluster::new(0, &[settings(|it| it.map_on_demand = Some(32)); 2]);
    cluster.transfer(0, 1, PUT, 5000).unwrap();
    let long = "\u{e9}".repeat(500);
    let mut peer = cluster.peer(0, 1);
    (peer.last_error, peer.state) = (Some(Text::of(&long)), Text::of(&long));
    vec![
        Report::End(Cursor {
            next: Some(nid(1)),
            gang: 1,
        }),
        Report::Failure(Failure::new(&long, &long)),
        Report::Network(cluster.node(0).status()),
        Report::Peer(peer),
        Report::Pong(Pong {
            nids: (0..40).map(nid).collect(),
            ..Pong::default()
        }),
        Report::Gang(GangStatus {
            nids: (0..40).map(nid).collect(),
            waits_for: Some(nid(1)),
            ..GangStatus::default()
        }),
        Report::Stripe(StripeResult {
            error: Some(Text::of(&long)),
            ..StripeResult::default()
        }),
        Report::Progress(Progress {
            bytes: u64::MAX,
            ..Progress::default()
        }),
    ]
}

pub fn load(kind: Kind, size: u32, count: u64) -> Load {
    Load {
        nid: nid(1),
        kind,
        size,
        offset: 4095,
        count,
        concurrency: 12,
        verify: true,
        selftest: false,
    }
}

pub fn bench(cluster: &mut Cluster, load: Load) -> Reports {
    let reports = Reports::default();
    cluster.node(0).bench(load, reports.clone());
    reports
}

pub fn totals(reports: &Reports) -> Progress {
    match reports.0.borrow().iter().rev().nth(1) {
        Some(Report::Progress(progress)) => *progress,
        other => panic!("{other:?}"),
    }
}

#[test]
fn records_fit_and_come_back_the_same() {
    for report in reports() {
        let (command, bytes) = encoded(report.parts());
        assert_eq!(Report::decode(command, &bytes), Some(report));
    }
    let network = NewNetwork {
        nid: nid(0),
        interface: Text::of("ib0"),
        settings: settings(|it| (it.keepalive, it.cksum) = (Some(-1), true)),
    };
    for request in [
        Request::AddNetwork(network),
        Request::Stripes(crate::gangs::stripes(&Vec::from_iter(0..32), 1)),
        Request::Bench(load(Kind::Get, 1, 2)),
    ] {
        let (command, bytes) = encoded(request.parts());
        assert_eq!(Request::decode(command, &bytes), Some(request));
    }
}

#[test]
fn an_unknown_attribute_is_ignored_and_a_misshapen_one_refused() {
    let attribute = |len: u16, id: u16| [len, id, 0, 0].map(u16::to_ne_bytes).concat();
    let ping = Request::Ping(Destination { nid: nid(1) });
    let (command, bytes) = encoded(ping.parts());
    assert_eq!(
        Request::decode(command, &[attribute(5, 99), bytes].concat()),
        Some(ping)
    );
    for (len, id) in [(8, 1), (3, 99), (9, 99)] {
        assert_eq!(Request::decode(command, &attribute(len, id)), None);
    }
}

#[test]
fn no_explanation_is_cut_off() {
    let (ours, theirs) = (u16::MAX, u16::MAX);
    for error in [
        Error::WeInsistOnFragments { ours, theirs },
        Error::PeerInsistsOnFragments { ours, theirs },
    ] {
        assert_eq!(Failure::from(error).message.as_str(), error.to_string());
    }
}

#[test]
fn a_ping_lists_the_peer_or_says_why_not() {
    let mut cluster = Cluster::of(2);
    let [found, lost] = [1, 2].map(|peer| {
        let reports = Reports::default();
        cluster.node(0).ping(nid(peer), reports.clone());
        reports
    });
    assert_eq!(cluster.finish(&lost), Err("unreachable".into()));
    assert!(
        matches!(found.0.borrow()[..], [Report::Pong(pong), Report::End(_)] if *pong.nids == [nid(1)])
    );
}

#[test]
fn a_load_counts_what_it_has_moved() {
    let mut cluster = Cluster::of(2);
    for kind in [Kind::Put, Kind::Get, Kind::Ping] {
        for (size, count, verify) in [
            (0, 3, true),
            (100, 30, false),
            (9000, 30, true),
            (1, 0, true),
        ] {
            let reports = bench(
                &mut cluster,
                Load {
                    verify,
                    ..load(kind, size, count)
                },
            );
            assert_eq!(cluster.finish(&reports), Ok(()));
            let bytes = if kind == Kind::Ping {
                0
            } else {
                count * u64::from(size)
            };
            let totals = totals(&reports);
            assert_eq!((totals.completed, totals.bytes), (count, bytes));
        }
    }
    let reports = bench(&mut cluster, load(Kind::Put, (1 << 20) + 1, 1));
    assert_eq!(reports.outcome(), Some(Err("too_long".into())));
}

#[test]
fn a_load_notices_a_changed_byte() {
    for kind in [Kind::Put, Kind::Get] {
        let mut cluster = Cluster::of(2);
        let reports = bench(&mut cluster, load(kind, 9000, 5));
        cluster.run_until(|cluster| {
            for end in &mut cluster.network.borrow_mut().ends {
                end.regions
                    .values_mut()
                    .for_each(|it| it.buffer[8000..8008].fill(0));
            }
            reports.outcome().is_some()
        });
        assert_eq!(reports.outcome(), Some(Err("corrupt".into())));
    }
}

#[test]
fn a_load_ends_with_its_client_its_peer_or_its_node() {
    let endless = |cluster: &mut Cluster| {
        let reports = bench(cluster, load(Kind::Put, 5000, u64::MAX));
        cluster.run_until(|it| it.peer(0, 1).counters.completed > 20);
        reports
    };
    for (index, error) in [(0, "shut_down"), (1, "link_failed")] {
        let mut cluster = Cluster::of(2);
        let reports = endless(&mut cluster);
        cluster.restart(index, false);
        assert_eq!(cluster.finish(&reports), Err(error.into()));
        let totals = totals(&reports);
        assert_eq!(totals.started, totals.completed + totals.failed);
    }
    let mut cluster = Cluster::of(2);
    drop(endless(&mut cluster));
    cluster.network.borrow_mut().now += SECOND;
    cluster.settle();
    assert_eq!(cluster.peer(0, 1).queued, 0);
}

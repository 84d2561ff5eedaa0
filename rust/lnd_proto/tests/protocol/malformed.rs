// SPDX-License-Identifier: GPL-2.0

//! A peer that breaks the protocol loses its own connection, and nothing else.

use lnd_proto::{wire::Reason, Error, Violation};

use crate::rig::{cluster::*, raw::*};

/// Has a raw peer do `breach` beside honest traffic.
#[track_caller]
fn expect(violation: Violation, breach: impl Fn(&mut Cluster, &mut Raw)) {
    let mut cluster = Cluster::of(2);
    let mut raw = Raw::connected(&mut cluster, 257);
    breach(&mut cluster, &mut raw);
    let honest = [
        cluster.start(0, 1, PUT, 5000),
        cluster.start(1, 0, Verb::Get, 5000),
    ];
    cluster.settle();
    assert!(raw.is_disconnected());
    assert_eq!(cluster.host(0).complaints, [(nid(RAW), violation.into())]);
    assert_eq!(honest.map(|it| cluster.outcome(it)), [Some(Ok(5000)); 2]);
    let ledger = &cluster.members[0].ledger;
    assert!(ledger.pending.is_empty() && ledger.serving.is_empty());
}

#[track_caller]
fn expect_of(violation: Violation, message: impl Fn(&Raw) -> Draft) {
    expect(violation, |_, raw| raw.post(message(raw)));
}

fn small_put(raw: &Raw) -> Draft {
    raw.draft(IMMEDIATE).put(&NO_HANDLE, 1, 0, 4).bytes(b"data")
}

fn bulk_put(raw: &Raw) -> Draft {
    raw.draft(PUT_REQ).put(&NO_HANDLE, 1, 0, 5000).number(8, 1)
}

fn bulk_get(raw: &Raw, fragments: &[(u32, u64)]) -> Draft {
    let get = raw.draft(GET_REQ).get(&NO_HANDLE, STORE, 1, 5000);
    get.number(8, 1).descriptor(1, fragments)
}

#[test]
fn each_wrong_field() {
    for (offset, len, value, violation) in [
        (0, 4, 0x0be9_1b92, Violation::Magic),
        (4, 2, 0x11, Violation::Version),
        (6, 1, 0xd8, Violation::Kind),
        (7, 1, 1, Violation::Credits),
        (8, 4, 125, Violation::Length),
        (8, 4, 123, Violation::Length),
        (8, 4, 0, Violation::Length),
        (12, 4, 1, Violation::Checksum),
        (16, 8, nid(1).0, Violation::Identity),
        (24, 8, 78, Violation::Identity),
        (32, 8, nid(1).0, Violation::Identity),
        (40, 8, 0, Violation::Identity),
        (48, 8, nid(1).0, Violation::Header),
        (72, 4, 4, Violation::Header),
        (72, 4, 0, Violation::Header),
        (72, 4, 2, Violation::Header),
        (76, 4, 5, Violation::Length),
        (76, 4, (1 << 20) + 1, Violation::Header),
    ] {
        expect_of(violation, |raw| small_put(raw).set(offset, len, value));
    }
}

#[test]
fn each_type_cut_short() {
    let minimums = [48, 120, 128, 60, 72, 60, 136, 60];
    for (kind, len) in (NOOP..=GET_DONE).zip(minimums) {
        expect_of(Violation::Length, |raw| {
            raw.draft(kind).bytes(&[0; 100]).set(8, 4, len - 1)
        });
    }
    expect_of(Violation::Length, |raw| {
        let mut nothing = raw.draft(NOOP);
        nothing.bytes.clear();
        nothing
    });
}

#[test]
fn a_message_of_the_wrong_kind() {
    for kind in [CONNREQ, CONNACK] {
        expect_of(Violation::Kind, |raw| raw.draft(kind).terms(8, 257));
    }
    expect_of(Violation::Header, |raw| {
        raw.draft(PUT_REQ)
            .get(&NO_HANDLE, STORE, 1, 5000)
            .number(8, 1)
    });
    expect_of(Violation::Header, |raw| {
        bulk_get(raw, &[(5000, 0)]).set(72, 4, 1)
    });
}

#[test]
fn bad_descriptors() {
    expect_of(Violation::Descriptor, |raw| bulk_get(raw, &[]));
    expect_of(Violation::Descriptor, |raw| bulk_get(raw, &[(20, 0); 258]));
    expect_of(Violation::Descriptor, |raw| bulk_get(raw, &[(4999, 0)]));
    expect_of(Violation::Length, |raw| {
        bulk_get(raw, &[(5000, 0)]).set(132, 4, 2)
    });
    for fragments in [&[(5001, 0)][..], &[(u32::MAX, 0), (2, 0)]] {
        expect(Violation::Descriptor, |cluster, raw| {
            cluster.start(0, RAW, PUT, 5000);
            let request = raw.receive(cluster).remove(0);
            let ack = raw.draft(PUT_ACK).bytes(&request[120..]).number(8, 1);
            raw.post(ack.descriptor(1, fragments));
        });
    }
}

#[test]
fn cookies_that_nothing_awaits() {
    for kind in [PUT_NAK, PUT_DONE, GET_DONE] {
        expect_of(Violation::Cookie, |raw| raw.draft(kind).ending(&[0; 8], 0));
    }
    expect(Violation::Cookie, |cluster, raw| {
        cluster.start(0, RAW, Verb::Get, 5000);
        let get = raw.receive(cluster).remove(0);
        raw.post(raw.draft(PUT_DONE).ending(&get[120..128], 0));
    });
    expect(Violation::Cookie, |cluster, raw| {
        let ack = raw.send(cluster, bulk_put(raw)).remove(0);
        let done = raw.draft(PUT_DONE).ending(&ack[56..64], 5000);
        raw.post(done.clone());
        raw.post(done);
    });
}

#[test]
fn the_cookie_of_another_connection() {
    let mut cluster = Cluster::of(1);
    let mut owner = Raw::connected(&mut cluster, 257);
    let token = cluster.start(0, RAW, Verb::Get, 5000);
    let get = owner.receive(&mut cluster).remove(0);
    let done = owner.draft(GET_DONE).ending(&get[120..128], 0);
    let mut other = Raw::connected(&mut cluster, 257);
    other.send(&mut cluster, done.clone());
    assert!(other.is_disconnected() && cluster.outcome(token).is_none());
    owner.post(done);
    assert_eq!(cluster.wait(token), Ok(0));
}

#[test]
fn a_claim_to_have_written_more_than_the_sink() {
    expect(Violation::Length, |cluster, raw| {
        cluster.start(0, RAW, Verb::Get, 5000);
        let get = raw.receive(cluster).remove(0);
        raw.post(raw.draft(GET_DONE).ending(&get[120..128], 5001));
    });
}

#[test]
fn more_requests_than_credits() {
    expect(Violation::Credits, |_, raw| {
        (0..9).for_each(|_| raw.post(bulk_put(raw)))
    });
}

#[test]
fn each_bad_request_to_connect_is_rejected_with_our_stamp_and_limits() {
    let mut cluster = Cluster::of(1);
    let mut raw = Raw::new(&cluster);
    for (offset, len, value, reason) in [
        (0, 4, 0, Reason::FATAL),
        (4, 2, 0x13, Reason::FATAL),
        (6, 1, CONNACK.into(), Reason::FATAL),
        (8, 4, 57, Reason::FATAL),
        (16, 8, nid(1).0, Reason::FATAL),
        (16, 8, u64::MAX, Reason::FATAL),
        (32, 8, nid(1).0, Reason::FATAL),
        (40, 8, 1, Reason::STALE),
        (48, 2, 0, Reason::QUEUE_DEPTH),
        (48, 2, 9, Reason::QUEUE_DEPTH),
        (50, 2, 0, Reason::FATAL),
        (50, 2, 258, Reason::FRAGMENTS),
        (52, 4, 4097, Reason::FATAL),
    ] {
        let request = raw.draft(CONNREQ).terms(8, 257).set(offset, len, value);
        let reject = raw.dial(&mut cluster, request).unwrap_err();
        assert_eq!(
            (reject.reason, reject.stamp),
            (reason, cluster.members[0].stamp)
        );
        assert_eq!(
            (reject.limits.queue_depth, reject.limits.max_frags),
            (8, 257)
        );
    }
    let status = cluster.node(0).status();
    assert_eq!(
        (status.peers, status.connections, status.refusals),
        (0, 0, 13)
    );
}

#[test]
fn each_bad_acceptance_fails_what_waited() {
    for (offset, len, value, violation) in [
        (4, 2, 0x11, Violation::Version),
        (6, 1, CONNREQ.into(), Violation::Kind),
        (16, 8, nid(1).0, Violation::Identity),
        (40, 8, 1, Violation::Identity),
        (48, 2, 9, Violation::Terms),
        (50, 2, 0, Violation::Terms),
        (50, 2, 258, Violation::Terms),
        (52, 4, 4097, Violation::Length),
    ] {
        let mut cluster = Cluster::of(1);
        let mut raw = Raw::new(&cluster);
        let token = cluster.start(0, RAW, PUT, 1);
        raw.accept(
            &mut cluster,
            raw.draft(CONNACK).terms(8, 257).set(offset, len, value),
        );
        assert_eq!(cluster.outcome(token), Some(Err(Error::from(violation))));
    }
}

#[test]
fn the_ack_of_a_sink_that_was_never_written_betrays_no_earlier_data() {
    const SEED: u64 = 9;
    let mut cluster = Cluster::of(1);
    let mut raw = Raw::connected(&mut cluster, 257);
    let mut data = vec![0; 5000];
    lnd_proto::pattern::fill(&mut data, SEED);
    for (written, accepted) in [(Some(data), 5000), (None, 0)] {
        let put = raw.draft(PUT_REQ).put(&[1; 16], SEED, 0, 5000);
        let put = put.set(112, 4, lnd_proto::bench::PORTAL.into());
        let grant = raw.send(&mut cluster, put.bytes(&[0; 8])).remove(0);
        if let Some(data) = written {
            raw.write(&grant[64..], data);
        }
        let done = raw.draft(PUT_DONE).ending(&grant[56..64], 5000);
        let ack = raw.send(&mut cluster, done).remove(0);
        assert_eq!(field(&ack, 104, 4), accepted);
    }
}

// SPDX-License-Identifier: GPL-2.0

//! What Lustre may do, and a node of ours never does.

use lnd_proto::{
    fabric::{Link, Target},
    transport::Confirmation,
    wire::MAX_PAYLOAD,
    Error,
};

use crate::rig::{cluster::*, raw::*};

const COOKIE: [u8; 8] = [1, 2, 3, 4, 5, 6, 7, 8];
const HANDLE: [u8; 16] = *b"an opaque handle";
const DELIVERED: Verb = Verb::Put(Confirmation::Delivered);

fn only(mut messages: Vec<Vec<u8>>, kind: u8) -> Vec<u8> {
    messages.retain(|it| it[6] != NOOP);
    assert_eq!(Vec::from_iter(messages.iter().map(|it| it[6])), [kind]);
    messages.remove(0)
}

fn status(ending: &[u8]) -> i32 {
    field(ending, 56, 4) as i32
}

/// Cuts a sink into `count` fragments, to be filled from the last to the first.
fn scattered(sink: Target, len: u32, count: u32) -> Vec<(u32, u64)> {
    let edge = |index: u32| u64::from(len) * u64::from(index) / u64::from(count);
    let piece = |index| {
        (
            (edge(index + 1) - edge(index)) as u32,
            sink.address + edge(index),
        )
    };
    (0..count).rev().map(piece).collect()
}

fn gathered(raw: &mut Raw, sink: Target, fragments: &[(u32, u64)]) -> Vec<u8> {
    let contents = raw.contents(sink);
    let piece = |&(length, address): &(u32, u64)| {
        &contents[(address - sink.address) as usize..][..length as usize]
    };
    fragments.iter().map(piece).collect::<Vec<_>>().concat()
}

/// The negotiated count, the sink's, and the length.
const SINKS: [(u16, u32, u32); 6] = [
    (2, 2, 5000),
    (2, 3, 5000),
    (32, 32, 9999),
    (32, 33, 9999),
    (256, 257, 9999),
    (257, 257, MAX_PAYLOAD),
];

#[test]
fn a_get_fills_as_many_fragments_as_were_negotiated_and_no_more() {
    for (allowed, count, len) in SINKS {
        let mut cluster = Cluster::of(1);
        let mut raw = Raw::connected(&mut cluster, allowed);
        let (_, sink) = raw.sink(len);
        let fragments = scattered(sink, len, count);
        let get = raw
            .draft(GET_REQ)
            .get(&HANDLE, STORE, 5, len)
            .bytes(&COOKIE);
        let done = only(
            raw.send(&mut cluster, get.descriptor(sink.key, &fragments)),
            GET_DONE,
        );
        let (expected, writes, data) = match count <= allowed.into() {
            true => (len as i32, count, patterned(5, len)),
            false => (-90, 0, vec![0; len as usize]),
        };
        assert_eq!((&done[48..56], status(&done)), (&COOKIE[..], expected));
        assert!(gathered(&mut raw, sink, &fragments) == data);
        assert_eq!(cluster.peer(0, RAW).counters.rdma_writes, writes.into());
        assert!(!raw.is_disconnected());
    }
}

#[test]
fn so_does_a_put() {
    for (allowed, count, len) in SINKS {
        let mut cluster = Cluster::of(1);
        let mut raw = Raw::connected(&mut cluster, allowed);
        let token = cluster.start(0, RAW, DELIVERED, len);
        let request = only(raw.receive(&mut cluster), PUT_REQ);
        let (_, sink) = raw.sink(len);
        let fragments = scattered(sink, len, count);
        let ack = raw.draft(PUT_ACK).bytes(&request[120..]).bytes(&COOKIE);
        let done = only(
            raw.send(&mut cluster, ack.descriptor(sink.key, &fragments)),
            PUT_DONE,
        );
        assert_eq!(done[48..56], COOKIE);
        if count <= allowed.into() {
            assert_eq!((status(&done), cluster.wait(token)), (len as i32, Ok(len)));
            assert!(gathered(&mut raw, sink, &fragments) == patterned(token, len));
        } else {
            assert_eq!(
                (status(&done), cluster.wait(token)),
                (-90, Err(Error::TooManyFragments))
            );
        }
    }
}

#[test]
fn a_sink_may_decline_a_put_or_fail_it() {
    let mut cluster = Cluster::of(1);
    let mut raw = Raw::connected(&mut cluster, 257);
    for (status, outcome) in [(0, Ok(0)), (-5, Err(Error::Remote { errno: 5 }))] {
        let token = cluster.start(0, RAW, DELIVERED, 5000);
        let request = only(raw.receive(&mut cluster), PUT_REQ);
        raw.post(raw.draft(PUT_NAK).ending(&request[120..], status));
        assert_eq!(cluster.wait(token), outcome);
    }
}

#[test]
fn a_small_get_takes_a_bulk_reply_on_any_connection() {
    let mut cluster = Cluster::of(1);
    let mut first = Raw::connected(&mut cluster, 257);
    let token = cluster.start(0, RAW, Verb::Get, 100);
    let get = only(first.receive(&mut cluster), IMMEDIATE);
    let mut raw = Raw::connected(&mut cluster, 257);
    let reply = raw.draft(PUT_REQ).reply(&get[80..96], 5000).bytes(&COOKIE);
    let ack = only(raw.send(&mut cluster, reply), PUT_ACK);
    assert_eq!((field(&ack, 68, 4), field(&ack, 72, 4)), (1, 100));
    raw.write(&ack[64..], patterned(token, 100));
    raw.post(raw.draft(PUT_DONE).ending(&ack[56..64], 100));
    assert_eq!(cluster.wait(token), Ok(100));
}

#[test]
fn a_large_get_in_an_immediate_is_given_a_bulk_reply() {
    let mut cluster = Cluster::of(1);
    let mut raw = Raw::connected(&mut cluster, 257);
    let get = raw.draft(IMMEDIATE).get(&HANDLE, STORE, 5, 9000);
    let reply = only(raw.send(&mut cluster, get), PUT_REQ);
    assert_eq!((field(&reply, 72, 4), field(&reply, 76, 4)), (3, 9000));
    assert_eq!(reply[80..96], HANDLE);
    let (_, sink) = raw.sink(9000);
    let ack = raw.draft(PUT_ACK).bytes(&reply[120..]).bytes(&COOKIE);
    let ack = ack.descriptor(sink.key, &[(9000, sink.address)]);
    assert_eq!(status(&only(raw.send(&mut cluster, ack), PUT_DONE)), 9000);
    assert!(raw.contents(sink) == patterned(5, 9000));
}

#[test]
fn any_byte_order_and_checksum_is_understood() {
    for is_big_endian in [false, true] {
        for has_signed_char in [false, true] {
            let mut cluster = Cluster::of(1);
            let mut raw = Raw::new(&cluster);
            raw.is_big_endian = is_big_endian;
            let request = raw
                .draft(CONNREQ)
                .terms(6, 40)
                .with_checksum(has_signed_char);
            assert_eq!(
                raw.dial(&mut cluster, request).unwrap()[48..52],
                [6, 0, 40, 0]
            );

            let put = raw.draft(PUT_REQ).put(&HANDLE, 9, !9, 5000).bytes(&COOKIE);
            let ack = only(
                raw.send(&mut cluster, put.with_checksum(has_signed_char)),
                PUT_ACK,
            );
            assert_eq!(ack[48..56], COOKIE);
            raw.write(&ack[64..], patterned(9, 5000));
            let done = raw.draft(PUT_DONE).ending(&ack[56..64], 5000);
            let ack = only(
                raw.send(&mut cluster, done.with_checksum(has_signed_char)),
                IMMEDIATE,
            );
            assert_eq!((&ack[80..96], field(&ack, 104, 4)), (&HANDLE[..], 5000));

            let (_, sink) = raw.sink(5000);
            let get = raw
                .draft(GET_REQ)
                .get(&HANDLE, STORE, 5, 5000)
                .bytes(&COOKIE);
            only(
                raw.send(
                    &mut cluster,
                    get.descriptor(sink.key, &[(5000, sink.address)]),
                ),
                GET_DONE,
            );
            assert!(raw.contents(sink) == patterned(5, 5000));
        }
    }
}

#[test]
fn a_ping_is_answered_in_either_form() {
    let mut cluster = Cluster::of(1);
    let mut raw = Raw::connected(&mut cluster, 257);
    let words = [
        0x70696e67,
        6,
        12345,
        2,
        0,
        0x9_0000,
        1,
        0,
        0xc000_0201,
        0x5_0000,
        0x15aac0de,
        0,
    ];
    let record = words.map(u32::to_le_bytes).concat();
    for (wanted, len) in [(3960, 48), (272, 48), (20, 20)] {
        let ping = raw.draft(IMMEDIATE).get(&HANDLE, 0, 1 << 63, wanted);
        assert_eq!(
            only(raw.send(&mut cluster, ping), IMMEDIATE)[120..],
            record[..len]
        );
    }
    let (_, sink) = raw.sink(8192);
    let ping = raw
        .draft(GET_REQ)
        .get(&HANDLE, 0, 1 << 63, 8192)
        .bytes(&COOKIE);
    let ping = ping.descriptor(sink.key, &[(8192, sink.address)]);
    assert_eq!(status(&only(raw.send(&mut cluster, ping), GET_DONE)), 48);
    assert_eq!(raw.contents(sink)[..48], record);
}

#[test]
fn a_message_for_a_router_and_a_late_answer_are_dropped() {
    let mut cluster = Cluster::of(1);
    let mut raw = Raw::connected(&mut cluster, 257);
    let token = cluster.start(0, RAW, PUT, 10);
    let put = only(raw.receive(&mut cluster), IMMEDIATE);
    assert_eq!(cluster.wait(token), Err(Error::NoAnswer));
    raw.post(raw.draft(IMMEDIATE).ack(&put[80..96], token, 10));
    let routed = raw
        .draft(IMMEDIATE)
        .get(&HANDLE, STORE, 5, 10)
        .set(52, 2, 1);
    assert!(raw.send(&mut cluster, routed).is_empty());
    assert_eq!(cluster.peer(0, RAW).counters.dropped, 2);
    assert!(!raw.is_disconnected());
}

#[test]
fn a_sink_is_closed_to_the_peer_once_its_transfer_has_ended() {
    let mut cluster = Cluster::of(1);
    let mut raw = Raw::connected(&mut cluster, 257);
    let token = cluster.start(0, RAW, Verb::Get, 5000);
    let get = only(raw.receive(&mut cluster), GET_REQ);
    raw.write(&get[128..], patterned(token, 4000));
    raw.post(raw.draft(GET_DONE).ending(&get[120..128], 4000));
    assert_eq!(cluster.wait(token), Ok(4000));
    raw.write(&get[128..], vec![1]);
    raw.link().post(|| true).unwrap();
    cluster.settle();
    assert!(raw.link().end().has_failed);
}

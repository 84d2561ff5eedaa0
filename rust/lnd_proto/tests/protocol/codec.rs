// SPDX-License-Identifier: GPL-2.0

//! The codec, against messages that are laid out by hand.

use lnd_proto::{ping, wire::*, Nid, NidError, Violation};

use crate::rig::{cluster::*, raw::*};

const HANDLE: [u8; 16] = [1, 0, 0, 0, 0, 0, 0, 0, 2, 0, 0, 0, 0, 0, 0, 0];
const COOKIE: [u8; 8] = [3, 0, 0, 0, 0, 0, 0, 0];
const ENTRIES: [u8; 24] = [
    5, 0, 0, 0, 6, 0, 0, 0, 0, 0, 0, 0, 7, 0, 0, 0, 8, 0, 0, 0, 0, 0, 0, 0x90,
];

fn ends() -> [Incarnation; 2] {
    [(RAW, 77), (0, 1000)].map(|(index, stamp)| Incarnation {
        nid: nid(index),
        stamp,
    })
}

/// One message of each kind, with its length and its meaning.
pub fn specimens(is_big_endian: bool) -> Vec<(Draft, usize, Body<'static>)> {
    let draft = |kind| Draft::new(kind, ends(), is_big_endian);
    let header = |action, length| Header {
        destination: nid(0).into(),
        source: nid(RAW).into(),
        length,
        handle: Handle(1, 2),
        action,
    };
    let at = Match {
        portal: STORE,
        bits: 9,
        offset: 0,
    };
    let (put, get) = (
        Action::Put { to: at, data: 10 },
        Action::Get {
            from: at,
            wanted: 12,
        },
    );
    let small = |action, payload: &'static [u8]| Body::Immediate {
        header: header(action, payload.len() as u32),
        payload,
    };
    let terms = Terms {
        queue_depth: 8,
        max_frags: 257,
    };
    let ending = Ending {
        cookie: 3,
        status: -61,
    };
    let (sink, fragments) = (
        Descriptor::new(4, &ENTRIES),
        [(5, 6), (7, 8 | (0x90 << 56))],
    );
    vec![
        (
            draft(CONNREQ).terms(8, 257),
            56,
            Body::ConnectRequest(terms),
        ),
        (draft(CONNACK).terms(8, 257), 56, Body::ConnectAck(terms)),
        (draft(NOOP), 48, Body::Noop),
        (
            draft(IMMEDIATE).put(&HANDLE, 9, 10, 2).bytes(b"hi"),
            122,
            small(put, b"hi"),
        ),
        (
            draft(IMMEDIATE).get(&HANDLE, STORE, 9, 12),
            120,
            small(get, b""),
        ),
        (
            draft(IMMEDIATE).reply(&HANDLE, 2).bytes(b"hi"),
            122,
            small(Action::Reply, b"hi"),
        ),
        (
            draft(IMMEDIATE).ack(&HANDLE, 9, 11),
            120,
            small(
                Action::Ack {
                    bits: 9,
                    accepted: 11,
                },
                b"",
            ),
        ),
        (
            draft(PUT_REQ).put(&HANDLE, 9, 10, 5000).bytes(&COOKIE),
            128,
            Body::PutRequest {
                header: header(put, 5000),
                cookie: 3,
            },
        ),
        (
            draft(PUT_NAK).ending(&COOKIE, -61),
            60,
            Body::PutNak(ending),
        ),
        (
            draft(PUT_ACK).bytes(&HANDLE).descriptor(4, &fragments),
            96,
            Body::PutAck {
                source_cookie: 1,
                sink_cookie: 2,
                sink,
            },
        ),
        (
            draft(PUT_DONE).ending(&COOKIE, -61),
            60,
            Body::PutDone(ending),
        ),
        (
            draft(GET_REQ)
                .get(&HANDLE, STORE, 9, 12)
                .bytes(&COOKIE)
                .descriptor(4, &fragments),
            160,
            Body::GetRequest {
                header: header(get, 0),
                cookie: 3,
                sink,
            },
        ),
        (
            draft(GET_DONE).ending(&COOKIE, -61),
            60,
            Body::GetDone(ending),
        ),
    ]
}

pub fn encoded(message: &Message<'_>, with_checksum: bool) -> Vec<u8> {
    let mut buffer = vec![0xee; MAX_MESSAGE];
    let len = message.encode(&mut buffer, with_checksum).unwrap();
    buffer.truncate(len);
    buffer
}

#[test]
fn each_message_has_its_layout() {
    for ((draft, len, body), (swapped, ..)) in specimens(false).into_iter().zip(specimens(true)) {
        let (draft, swapped) = (draft.set(7, 1, 200), swapped.set(7, 1, 200));
        let [source, destination] = ends();
        let message = Message {
            credits: 200,
            source,
            destination,
            body,
        };
        assert_eq!(draft.bytes.len(), len);
        assert_eq!(encoded(&message, false), draft.bytes);
        assert_eq!(
            encoded(&message, true),
            draft.clone().with_checksum(false).bytes
        );
        assert_eq!(message.encode(&mut vec![0; len - 1], false), None);

        assert_eq!(
            Message::decode(&[&draft.bytes[..], &[0xee; 9]].concat()),
            Ok(message)
        );
        assert_eq!(
            encoded(&Message::decode(&swapped.bytes).unwrap(), false),
            draft.bytes
        );
        for shorter in 0..len {
            assert_eq!(
                Message::decode(&draft.bytes[..shorter]),
                Err(Violation::Length)
            );
        }
    }
}

#[test]
fn the_offset_of_a_put_and_of_a_get() {
    for (index, offset) in [(3, 116), (4, 108)] {
        let bytes = specimens(false).remove(index).0.set(offset, 4, 1234).bytes;
        let message = Message::decode(&bytes).unwrap();
        let Body::Immediate { header, .. } = message.body else {
            panic!("{message:?}");
        };
        assert!(
            matches!(header.action, Action::Put { to: at, .. } | Action::Get { from: at, .. } if at.offset == 1234)
        );
        assert_eq!(encoded(&message, false), bytes);
    }
}

#[test]
fn a_checksum_covers_every_byte() {
    let whole = specimens(false).remove(3).0.with_checksum(false).bytes;
    for offset in 0..whole.len() {
        let mut damaged = whole.clone();
        damaged[offset] ^= 0x10;
        assert!(Message::decode(&damaged).is_err(), "at {offset}");
    }
}

#[test]
fn a_reject_has_its_layout() {
    let limits = Terms {
        queue_depth: 8,
        max_frags: 257,
    };
    let reject = Reject {
        reason: Reason::QUEUE_DEPTH,
        stamp: 5,
        limits,
    };
    let little = b"\x91\x1b\xe9\x0b\x12\0\x07\0\x05\0\0\0\0\0\0\0\x08\0\x01\x01\0\x10\0\0";
    let big = b"\x0b\xe9\x1b\x91\0\x12\x07\0\0\0\0\0\0\0\0\x05\0\x08\x01\x01\0\0\x10\0";
    assert_eq!(&reject.to_bytes(), little);
    for bytes in [little, big, &[b"cirE", &little[4..], &[0; 32]].concat()[..]] {
        assert_eq!(Reject::decode(bytes), Ok(reject));
    }
    assert_eq!(Reject::decode(&[0; 56]), Err(Violation::Magic));
}

#[test]
fn a_ping_record_is_read_to_its_count() {
    let mut bytes = [0xee; 64];
    ping::write_record(nid(0), &mut bytes);
    let record = ping::Record::decode(&bytes).unwrap();
    assert_eq!(
        (Vec::from_iter(record.nids()), record.is_lustre()),
        (vec![nid(0)], false)
    );
    assert_eq!(
        ping::Record::decode(&bytes[..47]).err(),
        Some(Violation::Record)
    );
}

#[test]
fn nids_as_people_type_them() {
    for text in ["192.0.2.1@o2ib", " 192.0.2.1 @ O2IB0\n"] {
        assert_eq!(text.parse(), Ok(Nid(0x0005_0000_c000_0201)));
    }
    assert_eq!(Nid(0x0005_0007_c000_0201).to_string(), "192.0.2.1@o2ib7");
    for (text, error) in [
        ("192.0.2.1", NidError::NoNetwork),
        ("192.0.2@o2ib", NidError::Address),
        ("192.0.2.1@tcp", NidError::Network),
        ("192.0.2.1@o2ib65536", NidError::Network),
        ("192.0.2.1@o2i\u{e9}", NidError::Network),
    ] {
        assert_eq!(text.parse::<Nid>(), Err(error));
    }
}

// SPDX-License-Identifier: GPL-2.0

//! Damaged and misplaced messages, for the decoders and for a node.

use lnd_proto::{
    control::{Report, Request},
    ping,
    wire::{Message, Reject},
};

use crate::{
    codec::{encoded, specimens},
    control,
    rig::{
        cluster::*,
        random::{for_seeds, Random},
        raw::*,
    },
    schedules::{any_size, VERBS},
};

fn damage(random: &mut Random, bytes: &mut Vec<u8>) {
    for _ in 0..random.within(1..=3) {
        let (offset, any) = (random.below(bytes.len().max(1)), random.word() as u8);
        match bytes.get_mut(offset) {
            Some(byte) if !random.one_in(10) => *byte = random.pick(&[0, 1, 0x80, 0xff, any]),
            _ => bytes.truncate(offset),
        }
    }
}

#[test]
fn what_decodes_encodes_to_the_same() {
    let specimens = [specimens(false), specimens(true)].concat();
    for_seeds(10, |random| {
        let mut decoded = 0;
        for _ in 0..2000 {
            let mut bytes = specimens[random.below(specimens.len())].0.bytes.clone();
            damage(random, &mut bytes);
            let _ = (Reject::decode(&bytes), ping::Record::decode(&bytes));
            if let Ok(message) = Message::decode(&bytes) {
                let once = encoded(&message, false);
                assert_eq!(encoded(&Message::decode(&once).unwrap(), false), once);
                decoded += 1;
            }
        }
        assert!((500..1900).contains(&decoded));
    });
}

#[test]
fn so_do_control_records() {
    let reports = control::reports();
    for_seeds(2000, |random| {
        let (command, mut bytes) = control::encoded(random.pick(&reports).parts());
        damage(random, &mut bytes);
        Request::decode(random.pick(Request::COMMANDS), &bytes);
        if let Some(report) = Report::decode(command, &bytes) {
            let (_, again) = control::encoded(report.parts());
            assert_eq!(Report::decode(command, &again), Some(report));
        }
    });
}

/// A request, or more often an answer that quotes what the node has said.
fn any_message(random: &mut Random, raw: &mut Raw, heard: &mut Vec<Vec<u8>>) -> Draft {
    let (size, handle) = (any_size(random), random.pick(&[NO_HANDLE, [1; 16]]));
    let (_, sink) = raw.sink(9000);
    let cut = random.within(0..=size);
    let fragments = [(cut, sink.address), (size - cut, sink.address)];
    let (status, small) = (random.pick(&[0, 0, -5, i32::MIN]), size.min(3976));
    let payload = vec![0; small as usize];
    let quoted = (!heard.is_empty()).then(|| heard.swap_remove(random.below(heard.len())));
    let quoted = quoted.unwrap_or(vec![0; 7]);
    let draft = |kind| raw.draft(kind);
    let message = match (quoted[6], random.below(4)) {
        (PUT_REQ, 0) => draft(PUT_NAK).ending(&quoted[120..], status),
        (PUT_REQ, 1) => draft(IMMEDIATE).ack(&quoted[80..96], 0, size),
        (PUT_REQ, _) => draft(PUT_ACK)
            .bytes(&quoted[120..])
            .number(8, 1)
            .descriptor(sink.key, &fragments),
        (PUT_ACK, _) => draft(PUT_DONE).ending(&quoted[56..64], status),
        (GET_REQ, 0) | (IMMEDIATE, 0) => draft(PUT_REQ).reply(&quoted[80..96], size).number(8, 1),
        (GET_REQ, _) => draft(GET_DONE).ending(&quoted[120..128], status),
        (IMMEDIATE, 1) => draft(IMMEDIATE)
            .reply(&quoted[80..96], small)
            .bytes(&payload),
        (IMMEDIATE, _) => draft(IMMEDIATE).ack(&quoted[80..96], 0, size),
        (_, 0) => draft(IMMEDIATE).put(&handle, 1, 0, small).bytes(&payload),
        (_, 1) => draft(IMMEDIATE).get(&handle, STORE, 1, size),
        (_, 2) => draft(PUT_REQ).put(&handle, 1, 0, size).number(8, 1),
        (_, _) => draft(GET_REQ)
            .get(&handle, STORE, 1, size)
            .number(8, 1)
            .descriptor(sink.key, &fragments),
    };
    message.set(
        7,
        1,
        [IMMEDIATE, PUT_REQ, GET_REQ].contains(&quoted[6]).into(),
    )
}

#[test]
fn a_node_outlasts_any_peer() {
    for_seeds(40, |random| {
        let mut cluster = Cluster::new(random.word(), &[Default::default(); 2]);
        cluster.members[0].ledger.accepts_any_data = true;
        let mut raw = Raw::connected(&mut cluster, 2);
        let (mut heard, mut honest) = (Vec::new(), Vec::new());
        for _ in 0..100 {
            match random.below(12) {
                0..=3 => drop(cluster.start(0, RAW, random.pick(&VERBS), any_size(random))),
                4 => honest.push(cluster.start(1, 0, random.pick(&VERBS), 4000)),
                _ => (),
            }
            let mut message = any_message(random, &mut raw, &mut heard);
            if random.one_in(12) {
                damage(random, &mut message.bytes);
            }
            raw.post(message);
            if random.one_in(2) {
                heard.extend(raw.receive(&mut cluster));
            }
            if raw.is_disconnected() || raw.link().end().has_failed {
                heard.truncate(random.below(2));
                raw = Raw::connected(&mut cluster, 2);
            }
        }
        cluster.drain();
        cluster.run_for(60 * SECOND);
        assert!(honest
            .iter()
            .all(|&it| cluster.outcome(it) == Some(Ok(4000))));
        assert_eq!(cluster.peer(0, RAW).queued, 0);
        assert!(cluster.members[0].ledger.serving.is_empty());
    });
}

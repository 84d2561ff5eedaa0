// SPDX-License-Identifier: GPL-2.0

//! Each stated limit, from both sides.

use lnd_proto::{
    control::Settings,
    pool::Pool,
    transport::{
        Confirmation, MAX_BYTES_PER_PEER, MAX_CONNECTIONS_PER_PEER, MAX_TRANSFERS_PER_PEER,
    },
    wire::{Reason, MAX_IMMEDIATE, MAX_PAYLOAD},
    Error, NetworkName, Nid,
};

use crate::rig::{cluster::*, memory::Heap, raw::*};

#[test]
fn payloads_around_each_boundary() {
    let mut cluster = Cluster::of(2);
    for size in [
        0,
        1,
        MAX_IMMEDIATE,
        MAX_IMMEDIATE + 1,
        4096,
        4097,
        MAX_PAYLOAD,
    ] {
        for verb in [PUT, Verb::Get] {
            assert_eq!(cluster.transfer(0, 1, verb, size), Ok(size));
        }
    }
    assert_eq!(
        cluster.transfer(0, 1, PUT, MAX_PAYLOAD + 1),
        Err(Error::TOO_LONG)
    );
}

#[test]
fn the_shorter_of_two_buffers_is_transferred() {
    let mut cluster = Cluster::of(2);
    for (ours, theirs) in [
        (100, 10),
        (10, 100),
        (9000, 10),
        (9000, 5000),
        (10, 9000),
        (5000, 9000),
    ] {
        for verb in [PUT, Verb::Get] {
            let token = cluster.start_at(0, nid(1), verb, ours, (STORE, theirs));
            assert_eq!(cluster.wait(token), Ok(ours.min(theirs)));
        }
    }
}

#[test]
fn another_network_is_refused_at_once() {
    let mut cluster = Cluster::of(2);
    let elsewhere = Nid::new(NetworkName(1), nid(1).address());
    let token = cluster.start_at(0, elsewhere, PUT, 1, (STORE, 0));
    assert_eq!(cluster.outcome(token), Some(Err(Error::OtherNetwork)));
}

#[test]
fn transfers_to_one_peer() {
    let mut cluster = Cluster::of(2);
    for _ in 0..MAX_TRANSFERS_PER_PEER {
        cluster.start(0, 1, PUT, 1);
    }
    assert_eq!(cluster.transfer(0, 1, PUT, 1), Err(Error::QueueFull));
    cluster.drain();
    assert_eq!(
        cluster.peer(0, 1).counters.completed,
        MAX_TRANSFERS_PER_PEER.into()
    );
}

#[test]
fn transfers_from_a_peer_that_returns_no_credits() {
    let mut cluster = Cluster::of(1);
    let mut raw = Raw::connected(&mut cluster, 257);
    let get = raw.draft(IMMEDIATE).get(&NO_HANDLE, STORE, 1, 1);
    for _ in 0..MAX_TRANSFERS_PER_PEER + 8 {
        raw.send(&mut cluster, get.clone());
    }
    assert_eq!(cluster.peer(0, RAW).queued, MAX_TRANSFERS_PER_PEER);
    raw.send(&mut cluster, get);
    assert_eq!(cluster.host(0).complaints, [(nid(RAW), Error::QueueFull)]);
}

#[test]
fn bytes_that_one_peer_holds() {
    let mut cluster = Cluster::new(0, &[settings(|it| it.peer_credits = Some(255))]);
    let mut answers = Vec::new();
    let mut raws = [Raw::new(&cluster), Raw::new(&cluster)];
    for raw in &mut raws {
        raw.dial(&mut cluster, raw.draft(CONNREQ).terms(255, 257))
            .unwrap();
        let put = raw
            .draft(PUT_REQ)
            .put(&NO_HANDLE, 0, 0, MAX_PAYLOAD)
            .number(8, 1);
        (0..129).for_each(|_| raw.post(put.clone()));
        answers.extend(raw.receive(&mut cluster));
    }
    let (granted, refused) = answers.split_at((MAX_BYTES_PER_PEER / MAX_PAYLOAD) as usize);
    assert!(granted.iter().all(|it| it[6] == PUT_ACK));
    let refused = refused.iter().map(|it| (it[6], field(it, 56, 4) as i32));
    assert_eq!(Vec::from_iter(refused), [(PUT_NAK, -105); 2]);
}

#[test]
fn connections_of_one_peer() {
    let mut cluster = Cluster::of(2);
    let connect = |_| Raw::connected(&mut cluster, 257);
    let _open: Vec<_> = (0..MAX_CONNECTIONS_PER_PEER).map(connect).collect();
    let mut raw = Raw::new(&cluster);
    let answer = raw.dial(&mut cluster, raw.draft(CONNREQ).terms(8, 257));
    assert_eq!(answer.unwrap_err().reason, Reason::NO_RESOURCES);
    assert_eq!(cluster.transfer(1, 0, PUT, 1), Ok(1));
}

#[test]
fn max_connections() {
    let mut all = [Settings::default(); 4];
    all[0].max_connections = Some(2);
    let mut cluster = Cluster::new(0, &all);
    assert_eq!([1, 2].map(|it| cluster.transfer(it, 0, PUT, 1)), [Ok(1); 2]);
    assert_eq!(cluster.transfer(0, 3, PUT, 1), Err(Error::TooManyPeers));
    assert_eq!(
        cluster.transfer(3, 0, PUT, 1).unwrap_err().name(),
        "refused"
    );
    // A peer that has left keeps nobody out.
    cluster.restart(1, true);
    cluster.settle();
    assert_eq!(cluster.transfer(3, 0, PUT, 1), Ok(1));
}

#[test]
fn a_pool_frees_its_spares_before_it_refuses() {
    let mut pool = Pool::<Heap>::new(3 * 4096);
    let mut large = pool.scratch(1, 8192).unwrap();
    assert_eq!(pool.scratch(0, 1).err(), Some(Error::Busy));
    large.bytes_mut().fill(1);
    pool.give(large);
    let reused = pool.zeros(0, 9000).unwrap();
    assert!(reused.bytes() == [0; 9000]);
    pool.give(reused);
    assert!(pool.scratch(0, 1).is_ok());
    assert_eq!(pool.bytes(), 4096);
}

#[test]
fn a_stream_of_small_puts_shares_completions_and_doorbells() {
    let mut cluster = Cluster::new(0, &[settings(|it| it.peer_credits = Some(64)); 2]);
    for _ in 0..1000 {
        cluster.start(0, 1, Verb::Put(Confirmation::Copied), 8);
    }
    cluster.drain();
    let (sender, receiver) = (cluster.peer(0, 1).counters, cluster.peer(1, 0).counters);
    assert!(
        sender.send_completions < 125 && sender.doorbells < 125,
        "{sender:?}"
    );
    assert!(receiver.noops_sent <= 1000 / 32);
}

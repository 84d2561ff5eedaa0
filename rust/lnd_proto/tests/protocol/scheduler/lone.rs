// SPDX-License-Identifier: GPL-2.0

//! Lone transfers among gangs.

use std::collections::VecDeque;

use super::*;

#[test]
fn lone_transfers_among_gangs_allocate_nothing() {
    let mut model = Model::new(&[2, 2]);
    model.start(plan(0, None), &[0], 100_000);
    let mut allocations = || {
        for _ in 0..100 {
            assert_eq!(model.lone(0, 1), Admission::Counted);
            model.complete_counted(0);
            let lone = model.submit(plan(0, None), Kind::Lone, &[0], 1);
            (0..3).for_each(|_| model.serve(&[0]));
            assert!(!model.gangs.contains_key(&lone));
        }
        memory::attempts()
    };
    assert_eq!(allocations(), allocations());
}

#[test]
fn a_lone_transfer_takes_the_next_slot_of_a_worse_gang_without_a_decision() {
    let mut model = Model::new(&[2, 2, 2]);
    assert_eq!(model.lone(0, 1), Admission::Free);
    let long = model.start(plan(0, None), &[0, 1], 1000);
    let examined = model.scheduler.examined();
    assert_eq!(
        [0, 2].map(|peer| model.lone(peer, 1)),
        [Admission::Counted, Admission::Free]
    );
    model.serve(&[0]);
    assert_eq!(model.status(long).sent, 4);
    model.complete_counted(0);
    model.turn();
    let status = model.status(long);
    assert_eq!((status.sent, status.preemptions), (5, 0));
    assert_eq!(model.scheduler.examined(), examined);
}

#[test]
fn a_mebibyte_of_lone_transfers_can_wait_at_a_connection() {
    for (size, most) in [(0, 256), (4096, 256), (65536, 16), (1 << 20, 1)] {
        let mut model = Model::new(&[2]);
        model.start(plan(0, None), &[0], 100_000);
        while model.lone(0, size) == Admission::Counted {}
        model.turn();
        assert_eq!(model.in_flight(0), 2 + most);
    }
}

#[test]
fn a_lone_transfer_takes_nothing_from_a_better_gang() {
    let mut model = Model::new(&[3, 2, 2]);
    model.start(plan(1, Some(2)), &[0], 100);
    model.complete(0, Ok(()));
    assert_eq!(
        [0, 0].map(|peer| model.lone(peer, 1)),
        [Admission::Counted, Admission::Deferred]
    );

    model.start(plan(2, Some(1)), &[1], 100);
    model.start(plan(1, None), &[1], 100);
    assert_eq!(model.lone(1, 1), Admission::Deferred);

    model.start(plan(0, None), &[2], 8);
    assert_eq!(
        [1 << 20, 1].map(|size| model.lone(2, size)),
        [Admission::Deferred, Admission::Counted]
    );
    model.turn();
    assert_eq!([0, 1, 2].map(|it| model.in_flight(it)), [3, 2, 3]);
}

#[test]
fn a_flood_of_lone_transfers_starves_no_gang_and_is_seldom_deferred() {
    let mut model = Model::new(&[4]);
    let long = model.open(plan(0, None), Kind::Planned, &[0], 1 << 20);
    let (long, mut deferred, mut started) = (long.unwrap(), 0, 0);
    for step in 0..30_000 {
        // By then the connection has been full for longer than a stall takes.
        if step == 10_000 {
            model.drive(long, 0, u64::MAX);
        }
        while model.counted.len() + model.gangs.len() <= 32 {
            started += 1;
            deferred += usize::from(model.lone(0, 1) == Admission::Deferred);
        }
        model.turn();
        model.now += MILLISECOND / 10;
        model.scheduler.advance(model.now);
        match model.tickets.is_empty() {
            true => model.complete_counted(0),
            false => model.complete(0, Ok(())),
        }
        let silence = model.now
            - model.gangs[&long]
                .sent_at
                .max(1000 * MILLISECOND)
                .min(model.now);
        assert!(silence <= PATIENCE + 2 * SLICE);
    }
    assert!(deferred < started / 20, "{deferred} of {started}");
}

/// Keeps `depth` lone transfers under way on peer 0, whose transfers end `pace` apart and in order.
/// Any other peer is as quick. Returns the longest that a gang on all peers sends nothing to peer 0.
fn longest_silence(peers: usize, depth: usize, pace: Duration) -> Duration {
    let mut model = Model::new(&vec![8; peers]);
    let long = model.start(plan(0, None), &Vec::from_iter(0..peers), 1 << 20);
    let (mut last_sent, mut longest) = (model.now, Duration::ZERO);
    // Whether each transfer at the connection has a ticket.
    let mut connection = VecDeque::from([true; 8]);
    for _ in 0..3000 {
        let unsent = model.gangs[&long].unsent[0];
        let end = model.now + pace;
        while let Some(alarm) = model.scheduler.alarm().filter(|&it| it < end) {
            model.now = alarm;
            model.turn();
            connection.resize(model.in_flight(0) as usize, true);
        }
        model.now = end;
        model.scheduler.advance(end);
        let has_ticket = connection.pop_front().unwrap();
        if !has_ticket {
            model.complete_counted(0);
        }
        for peer in usize::from(!has_ticket)..peers {
            if let Some(index) = model.tickets.iter().position(|it| it.2 == peer) {
                model.complete(index, Ok(()));
            }
        }
        while model.counted.len() + model.gangs.len() <= depth {
            if model.lone(0, 1) == Admission::Counted {
                connection.push_back(false);
            }
        }
        model.turn();
        connection.resize(model.in_flight(0) as usize, true);
        longest = longest.max(model.now - last_sent);
        if model.gangs[&long].unsent[0] < unsent {
            last_sent = model.now;
        }
    }
    longest
}

#[test]
fn lone_transfers_starve_no_member_while_another_sends() {
    for depth in [8, 9, 32] {
        let silence = longest_silence(2, depth, MILLISECOND / 10);
        assert!(silence <= PATIENCE + 2 * SLICE, "{silence:?} at {depth}");
    }
}

#[test]
fn lone_transfers_to_a_slow_peer_starve_no_gang() {
    for (depth, pace) in [8, 9, 32].into_iter().flat_map(|it| [(it, 50), (it, 700)]) {
        let pace = pace * MILLISECOND;
        let silence = longest_silence(1, depth, pace);
        let most = 2 * (PATIENCE + depth as u32 * pace);
        assert!(silence <= most, "{silence:?} at {depth} and {pace:?}");
    }
}

#[test]
fn a_member_that_stays_shut_out_does_not_lengthen_a_slice() {
    let mut model = Model::new(&[1, 1]);
    let long = model.open(plan(0, None), Kind::Planned, &[0, 1], 1000);
    let long = long.unwrap();
    assert_eq!(model.lone(0, 1), Admission::Counted);
    (0..2).for_each(|member| model.drive(long, member, u64::MAX));
    model.start(plan(9, None), &[1], 1000);
    (0..200).for_each(|_| model.serve(&[1]));
    assert_eq!(model.status(long).sent, SLICE.as_millis() as u64);
}

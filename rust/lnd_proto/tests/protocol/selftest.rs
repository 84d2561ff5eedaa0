// SPDX-License-Identifier: GPL-2.0

//! `lnet_selftest`, between two nodes and with a peer that lays out Lustre's records by hand.

use lnd_proto::{
    bench::Kind,
    control::{Load, Settings},
    selftest::{MAX_BULK_CALLS, MAX_BULK_TRANSFERS},
};

use crate::{
    control::{bench, load, totals},
    rig::{cluster::*, memory, random::for_seeds, raw::*},
};

/// A service's match bits, and the type of its requests.
type Service = (u64, u64);
const DEBUG: Service = (0, 10);
const MAKE: Service = (1, 0);
const REMOVE: Service = (2, 2);
const BATCH: Service = (3, 4);
const ADD_TEST: Service = (4, 8);
const STATISTICS: Service = (5, 6);
const BULK: Service = (11, 12);
const PING: Service = (12, 14);

const WORD: u64 = 0xeeb0_eeb1_eeb2_eeb3;
const REPLY_BITS: u64 = 0x0102_0304_0506_0708;
const DATA_BITS: u64 = 0x1112_1314_1516_1718;
const PAYLOAD: usize = 120;
const BODY: usize = 24;
const READ: u64 = 1;
const WRITE: u64 = 2;

/// A field's length and value.
type Field = (usize, u64);
const OURS: [Field; 2] = [(8, 0x0005_0000_c000_0265), (8, 1)];
const OTHER: [Field; 2] = [(8, 0x0005_0000_c000_0265), (8, 2)];
const PING_BODY: [Field; 2] = [(4, 0xbabe_face), (4, 77)];

fn serving() -> Settings {
    settings(|it| it.selftest = true)
}

fn calls(kind: Kind, size: u32, count: u64) -> Load {
    Load {
        selftest: true,
        ..load(kind, size, count)
    }
}

fn bulk(direction: u64, len: u64, check: u64) -> [Field; 4] {
    [(8, DATA_BITS), (4, direction), (4, len), (4, check)]
}

/// Plays a console, a test client or a server, towards member 0.
struct Lustre {
    raw: Raw,
    cluster: Cluster,
    owed: u64,
}

impl Lustre {
    fn new(settings: Settings, is_big_endian: bool) -> Self {
        let mut cluster = Cluster::new(0, &[settings, Settings::default()]);
        let mut raw = Raw::connected(&mut cluster, 257);
        raw.is_big_endian = is_big_endian;
        let owed = 0;
        Self { raw, cluster, owed }
    }

    fn lay_out(&self, fields: &[Field]) -> Vec<u8> {
        let start = self.raw.draft(IMMEDIATE);
        let draft = fields.iter().fold(start, |it, f| it.number(f.0, f.1));
        draft.bytes[48..].to_vec()
    }

    fn record(&self, kind: u64, body: &[&[Field]]) -> Vec<u8> {
        let head = [(4, 0xeeb0_f00d), (4, 1), (4, kind), (8, 0), (4, 1)];
        let mut record = self.lay_out(&[&head[..], &body.concat()].concat());
        record.resize(160, 0);
        record
    }

    fn receive(&mut self) -> Vec<Vec<u8>> {
        let mut messages = self.raw.receive(&mut self.cluster);
        messages.retain(|it| it[6] != NOOP);
        self.owed += messages.len() as u64;
        messages
    }

    fn send(&mut self, message: Draft) -> Vec<Vec<u8>> {
        let credits = std::mem::take(&mut self.owed);
        self.raw.post(message.set(7, 1, credits));
        self.receive()
    }

    fn put(&mut self, portal: u32, bits: u64, payload: &[u8]) -> Vec<Vec<u8>> {
        let draft = self.raw.draft(IMMEDIATE);
        let mut draft = draft.put(&NO_HANDLE, bits, 0, payload.len() as u32);
        draft.bytes[112..116].copy_from_slice(&portal.to_le_bytes());
        self.send(draft.bytes(payload))
    }

    fn answer_get(&mut self, get: &[u8], payload: &[u8]) -> Vec<Vec<u8>> {
        let draft = self.raw.draft(IMMEDIATE);
        self.send(
            draft
                .reply(&get[80..96], payload.len() as u32)
                .bytes(payload),
        )
    }

    fn submit(&mut self, (bits, _): Service, record: &[u8]) -> Vec<Vec<u8>> {
        self.put(if bits > 10 { 50 } else { 51 }, bits, record)
    }

    fn request(&self, service: Service, body: &[&[Field]]) -> Vec<u8> {
        self.record(service.1, &[&[(8, REPLY_BITS)], &body.concat()])
    }

    fn start(&mut self, service: Service, body: &[&[Field]]) -> Vec<Vec<u8>> {
        self.submit(service, &self.request(service, body))
    }

    /// Returns the reply's body.
    fn call(&mut self, service: Service, body: &[&[Field]]) -> Vec<u8> {
        body_of(service, &self.start(service, body))
    }

    fn status(&mut self, service: Service, body: &[&[Field]]) -> u64 {
        field(&self.call(service, body), 0, 4)
    }

    fn add_test(&mut self, session: &[Field], test: u64, is_client: u64) -> u64 {
        let rest = [(8, 1), (4, test), (4, 100), (4, 8), (1, is_client)];
        self.status(ADD_TEST, &[&[(8, DATA_BITS)], session, &rest])
    }

    /// Answers the request that member 0 has sent to `service`.
    fn serve(&mut self, service: Service, sent: &[Vec<u8>], body: &[Field]) -> Vec<Vec<u8>> {
        let [request] = sent else { panic!("{sent:?}") };
        let named = (field(request, 96, 8), field(request, PAYLOAD + 8, 4));
        assert_eq!(named, service);
        let reply = self.record(service.1 + 1, &[body]);
        self.put(52, field(request, PAYLOAD + BODY, 8), &reply)
    }

    /// Waits for member 0 to remove its session, which it must not do at once.
    fn dismiss(&mut self, sent: &[Vec<u8>]) {
        assert!(sent.is_empty());
        self.cluster.run_for(SECOND);
        let sent = self.receive();
        self.serve(REMOVE, &sent, &[]);
    }

    /// Has member 0 start a load of one operation, and answers its greeting as Lustre does.
    fn greet(&mut self, load: Load) -> (Reports, Vec<Vec<u8>>) {
        let nid = nid(RAW);
        let reports = bench(&mut self.cluster, Load { nid, ..load });
        let ping = self.receive().remove(0);
        let record = self.lay_out(&[(4, 0x7069_6e67), (4, 0x1f), (4, 12345), (4, 0)]);
        (reports, self.answer_get(&ping, &record))
    }

    /// The same, and goes on until the test's request has come.
    fn admit(&mut self, load: Load) -> (Reports, Vec<Vec<u8>>) {
        let (reports, sent) = self.greet(load);
        let sent = self.serve(MAKE, &sent, &[]);
        (reports, self.serve(ADD_TEST, &sent, &[]))
    }
}

fn body_of(service: Service, messages: &[Vec<u8>]) -> Vec<u8> {
    let [reply] = messages else {
        panic!("{messages:?}")
    };
    let places = [(96, 8), (112, 4), (76, 4), (PAYLOAD + 8, 4)];
    let found = places.map(|(offset, len)| field(reply, offset, len));
    assert_eq!(found, [REPLY_BITS, 52, 160, service.1 + 1]);
    reply[PAYLOAD + BODY..].to_vec()
}

fn in_both_orders(case: impl Fn(Lustre)) {
    for is_big_endian in [false, true] {
        case(Lustre::new(serving(), is_big_endian));
    }
}

#[test]
fn a_console_makes_uses_and_removes_a_session() {
    in_both_orders(|mut console| {
        assert_eq!(console.status(DEBUG, &[&OURS]), 3);
        let name = [(8, 0x4141_4141_4141_4141); 4];
        assert_eq!(console.status(MAKE, &[&OURS, &[(4, 0)], &name]), 0);
        let shown = console.call(DEBUG, &[&OURS]);
        let found = [(4, 8), (12, 8), (20, 4)].map(|it| field(&shown, it.0, it.1));
        assert_eq!(found, [OURS[0].1, OURS[1].1, 100]);
        assert_eq!(shown[28..60], [&[b'A'; 31][..], &[0]].concat());

        let statuses = [(11, 0), (12, 0), (13, 0), (12, 1)]
            .map(|(test, is_client)| console.add_test(&OURS, test, is_client));
        assert_eq!(statuses, [0, 0, 22, 95]);
        assert_eq!(console.status(BATCH, &[&OURS, &[(8, 1), (4, 1)]]), 0);
        assert_eq!(console.status(REMOVE, &[&OURS]), 0);
        assert_eq!(console.status(STATISTICS, &[&OURS]), 3);
    });
}

#[test]
fn a_session_keeps_others_out_until_it_expires_or_is_forced() {
    in_both_orders(|mut console| {
        assert_eq!(console.status(MAKE, &[&OURS]), 0);
        console.cluster.run_for(90 * SECOND);
        assert_eq!(console.status(DEBUG, &[&OURS]), 0);
        console.cluster.run_for(90 * SECOND);
        let statuses = [MAKE, REMOVE, BATCH].map(|it| console.status(it, &[&OTHER]));
        assert_eq!(statuses, [16, 16, 3]);
        console.cluster.run_for(11 * SECOND);
        assert_eq!(console.status(MAKE, &[&OTHER]), 0);
        assert_eq!(console.status(MAKE, &[&OURS, &[(4, 1)]]), 0);
        assert_eq!(console.status(BATCH, &[&OTHER]), 3);
    });
}

#[test]
fn tests_are_served_and_counted() {
    in_both_orders(|mut client| {
        assert_eq!(client.status(MAKE, &[&OURS]), 0);
        let pong = client.call(PING, &[&PING_BODY]);
        assert_eq!(
            [0, 4, 8].map(|it| field(&pong, it, 4)),
            [0, 0xbabe_face, 77]
        );

        let sent = client.start(BULK, &[&bulk(READ, 64, 3)]);
        assert_eq!(field(&sent[0], 96, 8), DATA_BITS);
        assert_eq!(sent[0][PAYLOAD..], WORD.to_le_bytes().repeat(8));
        assert_eq!(field(&body_of(BULK, &sent[1..]), 0, 4), 0);

        // The check, the word that is wrong, and the status.
        let cases = [
            (3, 9, 0),
            (3, 1, 74),
            (2, 1, 0),
            (2, 0, 74),
            (2, 3, 74),
            (1, 0, 0),
        ];
        for (check, wrong, status) in cases {
            let sent = client.start(BULK, &[&bulk(WRITE, 32, check)]);
            let words = [0, 1, 2, 3].map(|it| (8, WORD + u64::from(it == wrong)));
            let sent = client.answer_get(&sent[0], &client.lay_out(&words));
            assert_eq!(field(&body_of(BULK, &sent), 0, 4), status);
        }
        let sent = client.start(BULK, &[&bulk(WRITE, 32, 1)]);
        let sent = client.answer_get(&sent[0], &[0; 24]);
        assert_eq!(field(&body_of(BULK, &sent), 0, 4), 5);

        client.cluster.run_for(2 * SECOND);
        let counters = client.call(STATISTICS, &[&OURS]);
        // Milliseconds; errors, requests, bytes got and put; messages received, and their bytes.
        let places = [
            (20, 4),
            (40, 4),
            (48, 4),
            (60, 8),
            (68, 8),
            (92, 4),
            (112, 8),
        ];
        let found = places.map(|it| field(&counters, it.0, it.1));
        assert_eq!(found, [2000, 4, 10, 96, 64, 13, 1696]);
    });
}

#[test]
fn malformed_requests_are_refused_or_dropped() {
    in_both_orders(|mut client| {
        let lengths = [0, 12, (1 << 20) + 8].map(|len| bulk(READ, len, 1));
        for body in [&lengths[..], &[bulk(3, 8, 1), bulk(READ, 8, 5)]].concat() {
            assert_eq!(client.status(BULK, &[&body]), 22);
        }
        assert_eq!(client.status(PING, &[&[(4, 1)]]), 22);
        assert_eq!(client.status(MAKE, &[&[(8, u64::MAX)]]), 22);

        let ping = client.request(PING, &[&PING_BODY]);
        let changed = |offset: usize| {
            let mut record = ping.clone();
            record[offset] ^= 2;
            record
        };
        for unknown_version_or_feature in [changed(5), changed(21)] {
            let sent = client.submit(PING, &unknown_version_or_feature);
            assert_eq!(field(&body_of(PING, &sent), 0, 4), 71);
        }
        let long = [&ping[..], &[0]].concat();
        for record in [&changed(0), &changed(9), &ping[..159], &long, &[]] {
            assert!(client.submit(PING, record).is_empty());
        }
        assert!(client.put(51, PING.0, &ping).is_empty());
        assert_eq!(client.status(PING, &[&PING_BODY]), 0);
    });
}

#[test]
fn random_requests_leave_the_server_serving() {
    for_seeds(10, |random| {
        let mut client = Lustre::new(serving(), random.one_in(2));
        for _ in 0..100 {
            let service = random.pick(&[DEBUG, MAKE, REMOVE, BATCH, ADD_TEST, STATISTICS, PING]);
            let mut record = client.request(service, &[&OURS]);
            for _ in 0..random.below(4) {
                record[random.below(80)] = random.word() as u8;
            }
            assert!(client.submit(service, &record).len() <= 1);
        }
        assert_eq!(client.status(PING, &[&PING_BODY]), 0);
    });
}

#[test]
fn nothing_is_served_unless_that_was_asked_for() {
    let mut client = Lustre::new(Settings::default(), false);
    assert!(client.start(MAKE, &[&OURS]).is_empty());
    assert!(client.start(PING, &[&PING_BODY]).is_empty());

    let mut cluster = Cluster::of(2);
    let reports = bench(&mut cluster, calls(Kind::Ping, 0, 1));
    assert_eq!(cluster.finish(&reports), Err("no_selftest".into()));
}

#[test]
fn bulk_calls_wait_for_their_turn_up_to_a_limit() {
    let mut client = Lustre::new(serving(), false);
    let request = client.request(BULK, &[&bulk(WRITE, 8, 1)]);
    let gets = (0..MAX_BULK_CALLS).flat_map(|_| client.submit(BULK, &request));
    let gets: Vec<_> = gets.collect();
    assert_eq!(gets.len(), MAX_BULK_TRANSFERS);
    assert_eq!(
        field(&body_of(BULK, &client.submit(BULK, &request)), 0, 4),
        16
    );
    let reply_and_next_get = client.answer_get(&gets[0], &[0; 8]);
    assert_eq!(reply_and_next_get.len(), 2);
}

#[test]
fn loads_share_a_session_and_the_last_removes_it() {
    for_seeds(12, |random| {
        let server = Settings {
            conns_per_peer: Some(2),
            ..serving()
        };
        let mut cluster = Cluster::new(random.word(), &[server, server]);
        let size = random.pick(&[8, 3976, 3984, 65536]);
        let loads = [Kind::Put, Kind::Get, Kind::Ping].map(|kind| calls(kind, size, 30));
        let all = loads.map(|load| bench(&mut cluster, load));
        for (reports, bytes) in all.iter().zip([size, size, 0]) {
            assert_eq!(cluster.finish(reports), Ok(()));
            let totals = totals(reports);
            assert_eq!(
                (totals.completed, totals.bytes),
                (30, u64::from(bytes) * 30)
            );
        }
        assert_eq!(cluster.peer(0, 1).counters.dropped, 0);
    });

    let mut console = Lustre::new(serving(), false);
    let bench_there = |console: &mut Lustre| {
        let (reports, nid) = (Reports::default(), nid(0));
        let load = calls(Kind::Ping, 0, 1);
        let node = console.cluster.node(1);
        node.bench(Load { nid, ..load }, reports.clone());
        console.cluster.finish(&reports)
    };
    assert_eq!(bench_there(&mut console), Ok(()));
    assert_eq!(console.status(MAKE, &[&OURS]), 0);
    assert_eq!(bench_there(&mut console), Err("in_session".into()));
}

#[test]
fn loads_that_lustre_cannot_take_are_never_sent() {
    let crowd = Load {
        concurrency: 1025,
        ..load(Kind::Put, 8, 1)
    };
    for load in [load(Kind::Put, 0, 1), load(Kind::Get, 4097, 1), crowd] {
        let (reports, sent) = Lustre::new(Settings::default(), false).greet(load);
        assert_eq!(
            (reports.outcome(), sent),
            (Some(Err("invalid".into())), vec![])
        );
    }
}

#[test]
fn the_client_judges_what_lustre_sends() {
    // The last word, the status, whether the reply comes first, and the error.
    let cases = [
        (WORD, 0, false, None),
        (WORD, 0, true, None),
        (0, 0, true, Some("corrupt")),
        (0, 0, false, Some("corrupt")),
        (WORD, 22, true, Some("remote")),
    ];
    for is_big_endian in [false, true] {
        for (last, status, is_reply_first, error) in cases {
            let mut server = Lustre::new(Settings::default(), is_big_endian);
            let (reports, request) = server.admit(load(Kind::Get, 16, 1));
            let bits = field(&request[0], PAYLOAD + BODY + 8, 8);
            let data = server.lay_out(&[(8, WORD), (8, last)]);
            let mut sent = Vec::new();
            for is_reply in [is_reply_first, !is_reply_first] {
                if status == 0 {
                    server.cluster.run_for(SECOND);
                    assert!(server.receive().is_empty(), "removed in mid-call");
                }
                sent.extend(match is_reply {
                    true => server.serve(BULK, &request, &[(4, status)]),
                    false => server.put(52, bits, &data),
                });
            }
            server.dismiss(&sent);
            let outcome = error.map_or(Ok(()), |it| Err(it.into()));
            assert_eq!(reports.outcome(), Some(outcome));
        }
    }

    let mut server = Lustre::new(Settings::default(), false);
    let (reports, request) = server.admit(calls(Kind::Ping, 0, 1));
    let sent = server.serve(PING, &request, &[(4, 0), PING_BODY[0], PING_BODY[1]]);
    server.dismiss(&sent);
    assert_eq!(reports.outcome(), Some(Err("protocol".into())));
}

#[test]
fn a_slow_load_renews_its_session_and_a_silent_server_ends_it() {
    let mut server = Lustre::new(Settings::default(), false);
    let (reports, _) = server.admit(calls(Kind::Ping, 0, 1));
    server.cluster.run_for(21 * SECOND);
    let sent = server.receive();
    server.serve(DEBUG, &sent, &[]);
    assert_eq!(server.cluster.finish(&reports), Err("no_answer".into()));
}

#[test]
fn a_load_ends_when_either_side_stops_or_memory_fails() {
    for_seeds(60, |random| {
        let mut cluster = Cluster::new(random.word(), &[serving(); 2]);
        let kind = random.pick(&[Kind::Ping, Kind::Put, Kind::Get]);
        let reports = bench(&mut cluster, calls(kind, 8192, u64::MAX));
        for _ in 0..random.below(600) {
            cluster.step();
        }
        let victim = random.below(3);
        if victim < 2 {
            cluster.restart(victim, true);
            cluster.host(victim).is_listening = false;
        } else {
            let more = bench(&mut cluster, calls(kind, 16384, 40));
            memory::fail_one_in(3, random.word());
            cluster.restart(1, true);
            cluster.run_until(|_| more.outcome().is_some());
            memory::fail_one_in(0, 0);
            cluster.restart(0, true);
        }
        let began = cluster.now();
        assert!(cluster.finish(&reports).is_err());
        assert!(cluster.now() < began + 2 * SECOND);
    });
}

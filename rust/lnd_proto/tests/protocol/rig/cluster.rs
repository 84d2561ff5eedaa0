// SPDX-License-Identifier: GPL-2.0

//! Nodes on one network, under a random schedule. A node gets a turn only when it has news or its
//! alarm is due, so a lost wake-up shows as a deadlock.

use std::{
    cell::{RefCell, RefMut},
    collections::BTreeMap,
    net::Ipv4Addr,
    rc::Rc,
    time::Duration,
};

use lnd_proto::{
    control::{Client, PeerStatus, Report, Settings},
    fabric::Instant,
    gang::Fault,
    node::{Application, Node},
    pattern,
    pool::{Pool, Span},
    transport::{Confirmation, Done, Offer, Operation, Receipt},
    tunables::Tunables,
    wire::{Incarnation, Match},
    Error, NetworkName, Nid,
};

use super::{
    memory,
    network::{Host, Network, Step},
    port::{Port, Shared},
    random::Random,
};

/// Serves the pattern of the match bits. The offset is the size of its buffer, or zero for any.
pub const STORE: u32 = 7;
const SERVED: u64 = 1 << 63;
pub const SECOND: Duration = Duration::from_secs(1);

/// The name of member `index`.
pub fn nid(index: usize) -> Nid {
    Nid::new(NetworkName(0), Ipv4Addr::new(192, 0, 2, index as u8 + 1))
}

/// Default settings, as changed by `change`.
pub fn settings(change: impl FnOnce(&mut Settings)) -> Settings {
    let mut settings = Settings::default();
    change(&mut settings);
    settings
}

/// `len` bytes of the pattern of `seed`.
pub fn patterned(seed: u64, len: u32) -> Vec<u8> {
    let mut bytes = vec![0; len as usize];
    pattern::fill(&mut bytes, seed);
    bytes
}

/// Keeps what a client is told. The client has gone once the test has dropped its copy.
#[derive(Clone, Default)]
pub struct Reports(pub Rc<RefCell<Vec<Report>>>);

impl Client for Reports {
    fn report(&mut self, report: &Report) -> bool {
        assert!(self.outcome().is_none(), "a report after the last");
        self.0.borrow_mut().push(*report);
        Rc::strong_count(&self.0) > 1
    }
}

impl Reports {
    /// Success, or the name of the error, once the request has ended.
    pub fn outcome(&self) -> Option<Result<(), String>> {
        match self.0.borrow().last()? {
            Report::End(_) => Some(Ok(())),
            Report::Failure(failure) => Some(Err(failure.error.to_string())),
            _ => None,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Verb {
    Put(Confirmation),
    Get,
}

pub const PUT: Verb = Verb::Put(Confirmation::Acknowledged);

/// An application that checks every byte, and that each operation ends once.
#[derive(Default)]
pub struct Ledger {
    pub refuses_peers: bool,
    /// If this is there, the test acknowledges PUTs itself.
    pub kept_receipts: Option<Vec<Receipt>>,
    /// For the GETs that a raw peer answers.
    pub accepts_any_data: bool,
    /// How many more times it starts a PUT as soon as one of its own has failed.
    pub retries: u64,
    /// Its own operations, by their seed.
    pub pending: BTreeMap<u64, Verb>,
    pub outcomes: BTreeMap<u64, Result<u32, Error>>,
    /// The requests of peers: their seed, and whether they are PUTs.
    pub serving: BTreeMap<u64, (u64, bool)>,
    pub served: Vec<(u64, Result<u32, Error>)>,
    /// Its gangs, by their token, and what they do.
    pub gangs: BTreeMap<u64, Verb>,
    pub ended_gangs: BTreeMap<u64, Result<(), Fault>>,
    offers: u64,
}

fn check(done: &Done<Vec<u8>, u64>, seed: u64) {
    if let Ok(len) = done.outcome {
        let bytes = &done.span.as_ref().unwrap().bytes()[..len as usize];
        assert!(bytes == patterned(seed, len), "wrong data");
    }
}

impl Ledger {
    /// An operation that it expects to end, whose token is its match bits.
    fn prepare(
        &mut self,
        verb: Verb,
        at: Match,
        start: u32,
        size: u32,
    ) -> (Operation, Span<Vec<u8>>) {
        assert_eq!(self.pending.insert(at.bits, verb), None);
        let mut span = Span::new(vec![0; (start + size) as usize], start, size).unwrap();
        let Verb::Put(confirmation) = verb else {
            return (Operation::Get { from: at }, span);
        };
        pattern::fill(span.bytes_mut(), at.bits);
        let (to, data) = (at, !at.bits);
        (
            Operation::Put {
                to,
                data,
                confirmation,
            },
            span,
        )
    }

    /// Whether none of its own operations and gangs is under way.
    fn is_done(&self) -> bool {
        self.pending.is_empty() && self.gangs.is_empty()
    }

    pub fn record(&mut self, done: Done<Vec<u8>, u64>) {
        let verb = self.pending.remove(&done.tag).expect("a second end");
        assert!(done.span.is_some());
        if verb == Verb::Get && !self.accepts_any_data {
            check(&done, done.tag);
        }
        self.outcomes.insert(done.tag, done.outcome);
    }
}

impl Application<Port> for Ledger {
    fn admits(&mut self, _: Nid) -> bool {
        !self.refuses_peers
    }

    fn offer(
        &mut self,
        offer: &Offer,
        pool: &mut Pool<Port>,
    ) -> Result<(Span<Vec<u8>>, u64), Error> {
        let Match {
            portal: STORE,
            bits,
            offset,
        } = offer.at
        else {
            return Err(Error::NoMatch);
        };
        let len = if offset == 0 { offer.length } else { offset };
        let mut span = pool.scratch(bits as u32 % 4096, len)?;
        if offer.put_data.is_none() {
            pattern::fill(span.bytes_mut(), bits);
        }
        self.offers += 1;
        let token = SERVED | self.offers;
        self.serving
            .insert(token, (bits, offer.put_data == Some(!bits)));
        Ok((span, token))
    }

    fn next_transfer(
        &mut self,
        gang: u64,
        member: usize,
        number: u64,
    ) -> Result<(Operation, Span<Vec<u8>>, u64), Error> {
        let bits = ((gang + 1) << 40) | ((member as u64) << 32) | number;
        let at = Match {
            portal: STORE,
            bits,
            offset: 0,
        };
        let (operation, span) = self.prepare(self.gangs[&gang], at, 0, 5000);
        Ok((operation, span, bits))
    }

    fn gang_ended<C: Client>(
        &mut self,
        gang: u64,
        outcome: Result<(), Fault>,
        _: &mut Node<Port, C>,
    ) {
        self.gangs.remove(&gang).expect("a second end");
        assert!(self.pending.keys().all(|bits| bits >> 40 != gang + 1));
        self.ended_gangs.insert(gang, outcome);
    }

    fn finished<C: Client>(&mut self, done: Done<Vec<u8>, u64>, node: &mut Node<Port, C>) {
        if done.tag & SERVED == 0 {
            if done.outcome.is_err() && self.retries > 0 {
                self.retries -= 1;
                let at = Match {
                    portal: STORE,
                    bits: (1 << 32) + self.retries,
                    offset: 0,
                };
                let (operation, span) = self.prepare(PUT, at, 0, 1);
                assert!(node.start(done.peer, operation, span, at.bits).is_none());
            }
            return self.record(done);
        }
        let (seed, is_checked) = self.serving.remove(&done.tag).expect("a second end");
        if is_checked {
            check(&done, seed);
        }
        if let Some(kept) = &mut self.kept_receipts {
            kept.extend(done.receipt);
        } else if let (Some(receipt), Ok(len)) = (done.receipt, done.outcome) {
            node.acknowledge(receipt, len);
        }
        self.served.push((seed, done.outcome));
        node.recycle(done.span);
    }
}

pub struct Member {
    pub node: Node<Port, Reports>,
    pub ledger: Ledger,
    pub settings: Settings,
    pub stamp: u64,
    /// It gets no turns.
    pub is_frozen: bool,
    alarm: Option<Instant>,
}

impl Member {
    fn new(network: &Shared, nid: Nid, settings: Settings) -> Self {
        let host = network.borrow_mut().add_host(nid.address());
        let (network, stamp) = (network.clone(), 1000 + host as u64);
        let me = Incarnation { nid, stamp };
        Self {
            node: Node::new(Port { network, host }, me, Tunables::new(&settings)),
            ledger: Ledger::default(),
            settings,
            stamp,
            is_frozen: false,
            alarm: None,
        }
    }

    fn is_runnable(&self, now: Instant) -> bool {
        let host = self.node.fabric().host();
        let has_news = !host.news.is_empty() || !host.requests.is_empty();
        !self.is_frozen && (has_news || self.alarm.is_some_and(|it| it <= now))
    }

    fn shut_down(&mut self) {
        self.node.shut_down(&mut self.ledger);
        assert!(self.ledger.is_done() && self.ledger.serving.is_empty());
    }
}

pub struct Cluster {
    pub members: Vec<Member>,
    pub network: Shared,
    pub random: Random,
    operations: u64,
}

impl Cluster {
    /// A node for each of `settings`.
    pub fn new(seed: u64, settings: &[Settings]) -> Self {
        memory::fail_one_in(0, 0);
        let mut random = Random(seed);
        let network = Rc::new(RefCell::new(Network {
            now: 1000 * SECOND,
            batch: random.pick(&[1, 4, 16, 64]),
            ..Network::default()
        }));
        let members = settings.iter().enumerate();
        let members = members.map(|(index, it)| Member::new(&network, nid(index), *it));
        Self {
            members: members.collect(),
            network,
            random,
            operations: 0,
        }
    }

    /// `count` nodes with default settings.
    pub fn of(count: usize) -> Self {
        Self::new(0, &vec![Settings::default(); count])
    }

    pub fn now(&self) -> Instant {
        self.network.borrow().now
    }

    pub fn host(&self, index: usize) -> RefMut<'_, Host> {
        self.members[index].node.fabric().host()
    }

    /// A node to give work to. It will get a turn.
    pub fn node(&mut self, index: usize) -> &mut Node<Port, Reports> {
        self.members[index].alarm = Some(Instant::ZERO);
        &mut self.members[index].node
    }

    /// What member `index` says of `peer`.
    pub fn peer(&self, index: usize, peer: usize) -> PeerStatus {
        let mut peers = self.members[index].node.peers(nid(peer));
        peers.find(|it| it.nid == nid(peer)).unwrap_or_default()
    }

    /// Starts an operation at a portal and offset, and returns its token.
    pub fn start_at(&mut self, from: usize, to: Nid, verb: Verb, size: u32, at: (u32, u32)) -> u64 {
        self.operations += 1;
        let (token, start) = (self.operations, self.random.pick(&[0, 1, 2048, 4095]));
        let at = Match {
            portal: at.0,
            bits: token,
            offset: at.1,
        };
        let (operation, span) = self.members[from].ledger.prepare(verb, at, start, size);
        if let Some(done) = self.node(from).start(to, operation, span, token) {
            self.members[from].ledger.record(done);
        }
        token
    }

    pub fn start(&mut self, from: usize, to: usize, verb: Verb, size: u32) -> u64 {
        self.start_at(from, nid(to), verb, size, (STORE, 0))
    }

    pub fn outcome(&self, token: u64) -> Option<Result<u32, Error>> {
        let mut ledgers = self.members.iter().map(|it| &it.ledger);
        ledgers.find_map(|it| it.outcomes.get(&token).copied())
    }

    pub fn wait(&mut self, token: u64) -> Result<u32, Error> {
        self.run_until(|it| it.outcome(token).is_some());
        self.outcome(token).unwrap()
    }

    /// Starts an operation and waits for it.
    pub fn transfer(
        &mut self,
        from: usize,
        to: usize,
        verb: Verb,
        size: u32,
    ) -> Result<u32, Error> {
        let token = self.start(from, to, verb, size);
        self.wait(token)
    }

    /// Waits for a client's request.
    pub fn finish(&mut self, reports: &Reports) -> Result<(), String> {
        self.run_until(|_| reports.outcome().is_some());
        reports.outcome().unwrap()
    }

    pub fn turn(&mut self, index: usize) {
        let member = &mut self.members[index];
        member.alarm = member.node.turn(&mut member.ledger);
    }

    /// Has one thing happen, if anything can before the clock moves.
    pub fn step(&mut self) -> bool {
        let now = self.now();
        let steps: Vec<Step> = self.network.borrow().steps().collect();
        let indices = 0..self.members.len();
        let runnable: Vec<_> = indices
            .filter(|&it| self.members[it].is_runnable(now))
            .collect();
        if steps.is_empty() && runnable.is_empty() {
            return false;
        }
        let choice = self.random.below(steps.len() + runnable.len());
        match steps.get(choice) {
            Some(&step) => self.network.borrow_mut().take(step),
            None => self.turn(runnable[choice - steps.len()]),
        }
        true
    }

    /// Has all happen that can before the clock moves.
    pub fn settle(&mut self) {
        assert!((0..5_000_000).any(|_| !self.step()), "a livelock");
    }

    /// Moves the clock to the next alarm, or to `limit` if that is sooner.
    fn sleep(&mut self, limit: Instant) {
        let awake = self.members.iter().filter(|it| !it.is_frozen);
        self.network.borrow_mut().now = awake.flat_map(|it| it.alarm).fold(limit, Instant::min);
    }

    pub fn run_for(&mut self, time: Duration) {
        let end = self.now() + time;
        self.settle();
        while self.now() < end {
            self.sleep(end);
            self.settle();
        }
    }

    pub fn run_until(&mut self, is_over: impl Fn(&Self) -> bool) {
        let end = self.now() + 1000 * SECOND;
        while !is_over(self) {
            assert!(self.now() < end, "a deadlock");
            if !self.step() {
                self.sleep(end);
            }
        }
    }

    /// Waits for every operation.
    pub fn drain(&mut self) {
        self.run_until(|it| it.members.iter().all(|it| it.ledger.is_done()));
        self.settle();
    }

    /// Replaces a member by its next run. Unless it `says_goodbye`, no peer is told.
    pub fn restart(&mut self, index: usize, says_goodbye: bool) {
        self.host(index).is_unplugged |= !says_goodbye;
        self.members[index].shut_down();
        let unanswered = std::mem::take(&mut self.host(index).requests);
        for (end, ..) in unanswered {
            self.network.borrow_mut().close(end);
        }
        let next = Member::new(&self.network, nid(index), self.members[index].settings);
        let last = std::mem::replace(&mut self.members[index], next);
        self.members[index].ledger = last.ledger;
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            self.members.iter_mut().for_each(Member::shut_down);
        }
    }
}

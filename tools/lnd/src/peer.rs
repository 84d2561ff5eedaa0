// SPDX-License-Identifier: GPL-2.0

//! The node that a program holds.

use std::{
    cell::RefCell,
    collections::VecDeque,
    fs,
    os::fd::{AsFd, BorrowedFd},
    rc::Rc,
    time::{Duration, Instant},
};

use lnd_proto::{
    control::{Client, Destination, Failure, PeerStatus, Pong, Report, Request},
    fabric::Fabric,
    node::Node,
    tunables::Tunables,
    wire::{Incarnation, MAX_PAYLOAD},
};

use crate::{
    Buffer, Config, Confirmation, ConnectionConfig, Done, Error, Gang, Match, Nid, Operation, Plan,
    Result, Service, Span, Statistics, TransferError, fabric::Verbs, gang::Backlog, hub::INTERRUPT,
    service::Host,
};

type Reports = Rc<RefCell<VecDeque<(u32, Report)>>>;

struct Requester(u32, Reports);

impl Client for Requester {
    fn report(&mut self, report: &Report) -> bool {
        self.1.borrow_mut().push_back((self.0, *report));
        true
    }
}

/// All processes on an address share its NID, and a new stamp would make a node close the
/// connections of the others. So there is one stamp for each boot.
fn stamp() -> Result<u64> {
    const BOOT_ID: &str = "/proc/sys/kernel/random/boot_id";
    let id = fs::read_to_string(BOOT_ID).map_err(|it| Error::File(BOOT_ID.into(), it))?;
    let digits = id.chars().filter_map(|it| it.to_digit(16));
    Ok(digits.fold(0, |sum: u64, it| sum.rotate_left(4) ^ u64::from(it)) | 1)
}

/// Makes `len` zeros for an operation, which can have up to 1 MiB. Using a span again saves
/// registering it.
pub fn span(len: usize) -> Result<Span, TransferError> {
    let len = u32::try_from(len).ok().filter(|&it| it <= MAX_PAYLOAD);
    let len = len.ok_or(TransferError::TOO_LONG)?;
    let span = Buffer::new(len.max(1) as usize).and_then(|it| Span::new(it, 0, len));
    span.ok_or(TransferError::NoMemory)
}

/// One NID on one network. Dropping it closes its connections.
///
/// To run it in an event loop, call [`Self::turn`] with a timeout of zero whenever its descriptor is
/// readable or its [`Self::patience`] is over.
pub struct Peer<S = ()> {
    node: Node<Verbs, Requester>,
    host: Host<S>,
    reports: Reports,
    last_request: u32,
    /// When the node needs a turn, by the fabric's clock.
    next_turn: Option<Duration>,
}

impl Peer {
    /// Makes one that only dials out, which takes no privilege.
    pub fn dial(config: &Config) -> Result<Self> {
        Self::open(config, ())
    }
}

impl<S: Service> Peer<S> {
    /// Makes one that also listens on the service port.
    pub fn listen(config: &Config, service: S) -> Result<Self> {
        let mut this = Self::open(config, service)?;
        this.node.fabric_mut().listen()?;
        Ok(this)
    }

    fn open(config: &Config, service: S) -> Result<Self> {
        let tunables = Tunables::new(&config.settings);
        let fabric = Verbs::open(config, tunables.service)?;
        let (nid, stamp) = (fabric.me, stamp()?);
        Ok(Self {
            node: Node::new(fabric, Incarnation { nid, stamp }, tunables),
            host: Host::new(service),
            reports: Reports::default(),
            last_request: 0,
            next_turn: None,
        })
    }

    /// Its name.
    pub fn nid(&self) -> Nid {
        self.node.fabric().me
    }

    /// What it serves.
    pub fn service(&mut self) -> &mut S {
        &mut self.host.service
    }

    /// What it has asked of the device.
    pub fn statistics(&self) -> Statistics {
        self.node.fabric().device.statistics()
    }

    /// What it knows of another node.
    pub fn status_of(&self, nid: Nid) -> Option<PeerStatus> {
        self.node.peers(nid).next().filter(|it| it.nid == nid)
    }

    /// Sets up the connections that are made from now on with that node, by either side.
    pub fn configure(&mut self, nid: Nid, config: ConnectionConfig) -> Result<()> {
        self.node.fabric_mut().configure(nid, config)
    }

    /// Has one call fail with [`Error::Interrupted`] once `fd` is readable, as a signalfd can be.
    pub fn interrupt_by(&mut self, fd: impl AsFd) -> Result<()> {
        Ok(self.node.fabric().hub.watch(fd, INTERRUPT)?)
    }

    /// How long the next turn can wait while the descriptor is not readable. `None` is for ever.
    pub fn patience(&self) -> Option<Duration> {
        let fabric = self.node.fabric();
        match fabric.has_news() {
            true => Some(Duration::ZERO),
            false => Some(self.next_turn?.saturating_sub(fabric.now())),
        }
    }

    /// Waits for something to do, but no longer than `timeout`, and does a batch of it.
    pub fn turn(&mut self, timeout: Option<Duration>) -> Result<()> {
        let timeout = timeout.into_iter().chain(self.patience()).min();
        self.node.fabric_mut().wait(timeout)?;
        self.next_turn = self.node.turn(&mut self.host);
        for (peer, error) in self.node.fabric().hub.complaints.take() {
            self.host.service.complain(peer, error);
        }
        Ok(())
    }

    fn turn_until<T>(
        &mut self,
        deadline: Option<Instant>,
        mut find: impl FnMut(&mut Self) -> Option<T>,
    ) -> Result<Option<T>> {
        loop {
            let found = find(self);
            let left = deadline.map(|it| it.saturating_duration_since(Instant::now()));
            if found.is_some() || left == Some(Duration::ZERO) {
                return Ok(found);
            }
            self.turn(left)?;
        }
    }

    /// Starts a ping or a load, and returns the number that its reports will carry.
    pub fn submit(&mut self, request: &Request) -> u32 {
        self.last_request = self.last_request.wrapping_add(1);
        self.next_turn = Some(Duration::ZERO);
        let mut client = Requester(self.last_request, self.reports.clone());
        match *request {
            Request::Ping(Destination { nid }) => self.node.ping(nid, client),
            Request::Bench(load) => self.node.bench(load, client),
            Request::Stripes(load) => self.node.stripes(&load, client),
            _ => {
                let failure = Failure::new("invalid", "only lnd_rs takes that request");
                client.report(&Report::Failure(failure));
            }
        }
        self.last_request
    }

    /// Runs until there is a report, unless the deadline comes first.
    pub fn next_report(&mut self, deadline: Option<Instant>) -> Result<Option<(u32, Report)>> {
        self.turn_until(deadline, |this| this.reports.borrow_mut().pop_front())
    }

    /// Asks a node for its interfaces.
    pub fn ping(&mut self, nid: Nid) -> Result<Pong> {
        let ours = self.submit(&Request::Ping(Destination { nid }));
        loop {
            let mut answer = None;
            self.reports.borrow_mut().retain(|&(number, report)| {
                answer = answer.or((number == ours).then_some(report));
                number != ours
            });
            match answer {
                Some(Report::Pong(pong)) => return Ok(pong),
                Some(Report::Failure(it)) => {
                    return Err(Error::Refused(nid, it.message.to_string()));
                }
                _ => self.turn(None)?,
            }
        }
    }

    /// Starts a PUT or a GET, dialling if need be, and returns its number. It ends exactly once,
    /// within the timeout of the settings.
    pub fn start(&mut self, nid: Nid, operation: Operation, span: Span) -> u64 {
        let number = self.host.next_number();
        self.next_turn = Some(Duration::ZERO);
        let refused = self.node.start(nid, operation, span, number);
        self.host.done.extend(refused);
        number
    }

    /// Makes a gang, whose members each have so many operations for a node. They run together or not
    /// at all, once each member has one, and the first failure ends them all.
    pub fn open_gang(&mut self, plan: Plan, members: &[(Nid, u64)]) -> Result<Gang> {
        let number = self.host.next_number();
        self.next_turn = Some(Duration::ZERO);
        let id = self
            .node
            .open_gang(plan, members, number)
            .map_err(Error::Gang)?;
        let backlog = Backlog::new(members.iter().map(|it| it.0));
        self.host.gangs.insert(number, backlog);
        for member in (0..members.len()).filter(|&it| members[it].1 == 0) {
            self.node.drive(id, member, 0);
        }
        Ok(Gang { id, number })
    }

    /// Like [`Self::start`], for the next operation of a member.
    ///
    /// # Panics
    ///
    /// If this peer has no such gang or member.
    pub fn start_in(
        &mut self,
        gang: &Gang,
        member: usize,
        operation: Operation,
        span: Span,
    ) -> u64 {
        let number = self.host.next_number();
        self.next_turn = Some(Duration::ZERO);
        let backlog = self
            .host
            .gangs
            .get_mut(&gang.number)
            .expect("another peer's gang");
        backlog.of(member).push_back((operation, span, number));
        self.node.drive(gang.id, member, 1);
        self.host.settle(gang.number, None);
        number
    }

    /// Cancels the operations of a gang that are not yet under way, and frees it.
    pub fn close_gang(&mut self, gang: Gang) {
        self.next_turn = Some(Duration::ZERO);
        self.node.cancel_gang(gang.id);
        self.host
            .settle(gang.number, Some(TransferError::Cancelled.into()));
        self.host.gangs.remove(&gang.number);
    }

    /// Runs until an operation whose number is wanted has ended, unless the deadline comes first.
    pub fn next_done(
        &mut self,
        deadline: Option<Instant>,
        is_wanted: impl Fn(u64) -> bool,
    ) -> Result<Option<Done>> {
        self.turn_until(deadline, |this| {
            let done = &mut this.host.done;
            done.remove(done.iter().position(|it| is_wanted(it.tag))?)
        })
    }

    /// Lets an operation that [`Self::next_done`] has not returned run on, and discards its end.
    pub fn forget(&mut self, number: u64) {
        match self.host.done.iter().position(|it| it.tag == number) {
            Some(place) => drop(self.host.done.remove(place)),
            None => drop(self.host.forgotten.insert(number)),
        }
    }

    /// Runs one operation to its end, and returns its span with the count of bytes.
    fn run(&mut self, nid: Nid, operation: Operation, span: Span) -> Result<(Span, usize)> {
        let ours = self.start(nid, operation, span);
        let done = self.next_done(None, |it| it == ours);
        let done = done.inspect_err(|_| self.forget(ours))?;
        outcome(done.ok_or(Error::Interrupted)?)
    }

    /// Sends up to 1 MiB, and eight bytes of `data` besides. Returns how much the node accepted.
    pub fn put(&mut self, nid: Nid, to: Match, data: u64, payload: &[u8]) -> Result<usize> {
        let mut span = span(payload.len()).map_err(|it| Error::Transfer(nid, it))?;
        span.bytes_mut().copy_from_slice(payload);
        let put = Operation::Put {
            to,
            data,
            confirmation: Confirmation::Acknowledged,
        };
        Ok(self.run(nid, put, span)?.1)
    }

    /// Fetches at most `len` bytes, which can be up to 1 MiB.
    pub fn get(&mut self, nid: Nid, from: Match, len: usize) -> Result<Vec<u8>> {
        let span = span(len).map_err(|it| Error::Transfer(nid, it))?;
        let (span, len) = self.run(nid, Operation::Get { from }, span)?;
        Ok(span.bytes()[..len].to_vec())
    }
}

pub(crate) fn outcome(done: Done) -> Result<(Span, usize)> {
    let span = done.span.ok_or(TransferError::NoMemory);
    let outcome = done.outcome.and_then(|len| Ok((span?, len as usize)));
    outcome.map_err(|it| Error::Transfer(done.peer, it))
}

impl<S: Service> AsFd for Peer<S> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.node.fabric().hub.epoll.0.as_fd()
    }
}

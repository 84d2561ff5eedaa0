// SPDX-License-Identifier: GPL-2.0

//! Adapters, connection managers and the wire between them, moved one step at a time.
//!
//! They are as strict as hardware. A request is executed, and its source read, some time after its
//! post. A key is valid from its executed registration to its executed invalidation. Between two
//! nodes a message with no receive, or a write with no valid key, fails the test.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    net::{Ipv4Addr, SocketAddrV4},
    ops::Range,
};

use lnd_proto::{
    fabric::{Event, Instant, Position, Role, Shape, Target},
    wire::Greeting,
    Error, Nid,
};

pub type HostId = usize;
pub type EndId = usize;

const NOBODY_LISTENS: i32 = 8;
pub const LINK_FAILED: Error = Error::LinkFailed { why: "no answer" };

/// One run of a machine.
pub struct Host {
    pub address: Ipv4Addr,
    pub source_port: u16,
    pub is_listening: bool,
    /// It neither sends nor answers.
    pub is_unplugged: bool,
    /// Its adapter executes nothing.
    pub is_wedged: bool,
    /// A test drives it by hand, and may break the protocol.
    pub is_raw: bool,
    /// Above this, making queues runs out of memory.
    pub max_receives: u32,
    pub requests: VecDeque<(EndId, SocketAddrV4, Greeting)>,
    pub news: Vec<usize>,
    pub complaints: Vec<(Nid, Error)>,
    pub dials: Vec<Instant>,
}

/// What a connection manager has yet to take in.
pub enum Mail {
    Event(Event),
    Request(Greeting),
    Acceptance(Greeting),
    Ready,
}

pub enum Work {
    Send(Vec<u8>),
    Register(u32),
    Invalidate(u32),
    Write(u32, Range<u32>, Target),
}

pub struct Posted {
    pub position: Position,
    pub work: Work,
    pub is_signaled: bool,
}

pub enum Entry {
    Sent(Position),
    Received(Vec<u8>),
    Failed,
}

pub struct Region {
    pub buffer: Vec<u8>,
    pub range: Range<usize>,
    pub role: Role,
    pub is_valid: bool,
    pub last_request: Position,
}

/// The address of the first byte that is lent under `key`.
pub fn address_of(key: u32) -> u64 {
    u64::from(key) << 32
}

/// One end of a connection.
#[derive(Default)]
pub struct End {
    pub host: HostId,
    pub dialled: Option<Ipv4Addr>,
    pub number: Option<usize>,
    pub peer: Option<EndId>,
    pub mail: VecDeque<Mail>,
    pub events: VecDeque<Event>,
    pub shape: Option<Shape>,
    pub is_established: bool,
    pub has_failed: bool,
    pub is_closed: bool,
    /// The RTU of its handshake is lost.
    pub misses_ready: bool,
    pub posted: VecDeque<Posted>,
    pub completions: VecDeque<Entry>,
    pub is_armed: bool,
    pub receives: u32,
    pub regions: BTreeMap<u32, Region>,
}

#[derive(Default)]
pub struct Network {
    pub now: Instant,
    pub hosts: Vec<Host>,
    pub ends: Vec<End>,
    /// Those that are not closed.
    pub open: BTreeSet<EndId>,
    pub last_key: u32,
    /// The most completions that one poll gives.
    pub batch: usize,
    /// Whether new connections lose the last packet of their handshake.
    pub loses_ready: bool,
}

/// Something that can happen next.
#[derive(Clone, Copy)]
pub enum Step {
    Mail(EndId),
    Execute(EndId),
}

impl Network {
    pub fn add_host(&mut self, address: Ipv4Addr) -> HostId {
        self.hosts.push(Host {
            address,
            source_port: 1023,
            is_listening: true,
            is_unplugged: false,
            is_wedged: false,
            is_raw: false,
            max_receives: u32::MAX,
            requests: VecDeque::new(),
            news: Vec::new(),
            complaints: Vec::new(),
            dials: Vec::new(),
        });
        self.hosts.len() - 1
    }

    pub fn add_end(&mut self, end: End) -> EndId {
        self.open.insert(self.ends.len());
        self.ends.push(end);
        self.ends.len() - 1
    }

    pub fn steps(&self) -> impl Iterator<Item = Step> + '_ {
        self.open.iter().flat_map(|&id| {
            let end = &self.ends[id];
            let can_execute = !end.posted.is_empty() && !self.hosts[end.host].is_wedged;
            let mail = (!end.mail.is_empty()).then_some(Step::Mail(id));
            [mail, can_execute.then_some(Step::Execute(id))]
                .into_iter()
                .flatten()
        })
    }

    pub fn take(&mut self, step: Step) {
        match step {
            Step::Mail(id) => self.read_mail(id),
            Step::Execute(id) => self.execute(id),
        }
    }

    pub fn announce(&mut self, id: EndId) {
        let end = &self.ends[id];
        self.hosts[end.host].news.extend(end.number);
    }

    fn reachable_peer(&self, id: EndId) -> Option<EndId> {
        let is_plugged = |id: EndId| !self.hosts[self.ends[id].host].is_unplugged;
        self.ends[id]
            .peer
            .filter(|&peer| is_plugged(id) && is_plugged(peer))
    }

    pub fn mail_peer(&mut self, id: EndId, mail: Mail) {
        if let Some(peer) = self.reachable_peer(id) {
            self.ends[peer].mail.push_back(mail);
        }
    }

    pub fn raise(&mut self, id: EndId, event: Event) {
        self.ends[id].events.push_back(event);
        self.announce(id);
    }

    fn read_mail(&mut self, id: EndId) {
        let end = &mut self.ends[id];
        match end.mail.pop_front().unwrap() {
            Mail::Event(event) => self.raise(id, event),
            Mail::Request(greeting) => self.request(id, greeting),
            // The peer hears of it first, so its data can overtake our event.
            Mail::Acceptance(greeting) => {
                end.is_established = true;
                let event = Mail::Event(Event::Established(greeting));
                end.mail.push_front(event);
                self.mail_peer(id, Mail::Ready);
            }
            Mail::Ready if end.misses_ready => (),
            Mail::Ready => self.establish(id),
        }
    }

    pub fn establish(&mut self, id: EndId) {
        if !std::mem::replace(&mut self.ends[id].is_established, true) {
            self.raise(id, Event::Established([0; 56]));
        }
    }

    fn request(&mut self, id: EndId, greeting: Greeting) {
        let (from, address) = (&self.hosts[self.ends[id].host], self.ends[id].dialled);
        let source = SocketAddrV4::new(from.address, from.source_port);
        let host = self
            .hosts
            .iter()
            .rposition(|it| Some(it.address) == address);
        let Some(host) = host.filter(|&it| !from.is_unplugged && !self.hosts[it].is_unplugged)
        else {
            return;
        };
        if !self.hosts[host].is_listening {
            return self.raise(id, Event::Rejected(NOBODY_LISTENS, [0; 56]));
        }
        let passive = self.add_end(End {
            host,
            peer: Some(id),
            misses_ready: self.loses_ready,
            ..End::default()
        });
        self.ends[id].peer = Some(passive);
        let requests = &mut self.hosts[host].requests;
        requests.push_back((passive, source, greeting));
    }

    fn complete(&mut self, id: EndId, entry: Entry) {
        self.ends[id].completions.push_back(entry);
        if std::mem::take(&mut self.ends[id].is_armed) {
            self.announce(id);
        }
    }

    /// Puts a queue pair in the error state, which flushes it and revokes nothing.
    pub fn fail(&mut self, id: EndId) {
        let end = &mut self.ends[id];
        end.posted.clear();
        if end.shape.is_some() && !std::mem::replace(&mut end.has_failed, true) {
            self.complete(id, Entry::Failed);
        }
    }

    pub fn close(&mut self, id: EndId) {
        if !std::mem::replace(&mut self.ends[id].is_closed, true) {
            self.open.remove(&id);
            self.mail_peer(id, Mail::Event(Event::Ended(Error::Disconnected)));
        }
    }

    fn execute(&mut self, id: EndId) {
        let posted = self.ends[id].posted.pop_front().unwrap();
        let peer = self.reachable_peer(id);
        let peer = peer.filter(|&it| !self.ends[it].is_closed && !self.ends[it].has_failed);
        let has_succeeded = match (posted.work, peer) {
            (Work::Register(key), _) => self.set_valid(id, key, true),
            (Work::Invalidate(key), _) => self.set_valid(id, key, false),
            (_, None) => false,
            (Work::Send(bytes), Some(peer)) => self.deliver(id, peer, bytes),
            (Work::Write(key, part, to), Some(peer)) => self.write(id, peer, key, part, to),
        };
        if !has_succeeded {
            self.fail(id);
        } else if posted.is_signaled {
            self.complete(id, Entry::Sent(posted.position));
        }
    }

    fn set_valid(&mut self, id: EndId, key: u32, is_valid: bool) -> bool {
        let region = self.ends[id].regions.get_mut(&key).unwrap();
        assert_ne!(region.is_valid, is_valid, "a key changes state twice");
        region.is_valid = is_valid;
        true
    }

    fn refuse(&self, ends: [EndId; 2], fault: &str) -> bool {
        let is_excused = ends.iter().any(|&it| self.hosts[self.ends[it].host].is_raw);
        assert!(is_excused, "{fault}");
        false
    }

    fn deliver(&mut self, id: EndId, peer: EndId, bytes: Vec<u8>) -> bool {
        let Some(fewer) = self.ends[peer].receives.checked_sub(1) else {
            return self.refuse([id, peer], "a message has found no receive");
        };
        self.ends[peer].receives = fewer;
        self.complete(peer, Entry::Received(bytes));
        true
    }

    fn write(&mut self, id: EndId, peer: EndId, key: u32, part: Range<u32>, to: Target) -> bool {
        let source = &self.ends[id].regions[&key];
        assert!(source.is_valid && source.role == Role::Source);
        let data =
            source.buffer[source.range.clone()][part.start as usize..part.end as usize].to_vec();
        let sink = self.ends[peer].regions.get_mut(&to.key);
        let sink = sink.filter(|it| it.is_valid && it.role == Role::Sink);
        let start = to.address.wrapping_sub(address_of(to.key)) as usize;
        let place = sink.and_then(|it| {
            let lent = &mut it.buffer[it.range.clone()];
            lent.get_mut(start..)?.get_mut(..data.len())
        });
        match place {
            Some(place) => place.copy_from_slice(&data),
            None => return self.refuse([id, peer], "a write is outside any valid key"),
        }
        true
    }
}

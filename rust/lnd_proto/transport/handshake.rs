// SPDX-License-Identifier: GPL-2.0

//! Making connections, from either side.

use core::net::SocketAddrV4;

use super::{
    connection::{Connection, Flow, Phase, Place},
    Portals, Transport, MAX_CONNECTIONS_PER_PEER,
};
use crate::{
    arena::Key,
    credits,
    fabric::{Fabric, Link, Request, Shape, Vector},
    negotiation, sends,
    tunables::{Tunables, MIN_QUEUE_DEPTH},
    wire::{Body, Greeting, Incarnation, Message, Reason, Reject, Terms},
    Error, Nid, Violation,
};

/// The connection manager's own reasons to reject.
const NOBODY_LISTENS: i32 = 8;
const STALE_CONNECTION: i32 = 10;
const BY_CONSUMER: i32 = 28;

const FIRST_UNPRIVILEGED_PORT: u16 = 1024;
/// How many requests to take between two looks at the traffic.
const REQUESTS_PER_POLL: usize = 16;
/// How often to try for a connection that no transfer waits for.
const IDLE_RETRIES: u32 = 10;

/// Makes the queues for `depth`, or for less if they cannot be that large.
fn equip(link: &mut impl Link, tunables: &Tunables, mut depth: u16) -> Result<u16, Error> {
    loop {
        let messages = tunables.concurrent_sends_at(depth);
        let shape = Shape {
            requests: sends::requests(messages),
            messages: messages.into(),
            receives: credits::receives(depth),
        };
        match link.equip(shape) {
            Err(Error::NoMemory) if depth > MIN_QUEUE_DEPTH => {
                depth = (depth / 2).max(MIN_QUEUE_DEPTH);
            }
            result => return result.map(|()| depth),
        }
    }
}

fn greeting(source: Incarnation, destination: Incarnation, body: Body<'_>) -> Greeting {
    let mut bytes = [0; size_of::<Greeting>()];
    let message = Message {
        credits: 0,
        source,
        destination,
        body,
    };
    message.encode(&mut bytes, false);
    bytes
}

/// Why a request is refused, and what to tell the administrator.
type Refusal = (Reason, Option<Error>);

impl<F: Fabric, T> Transport<F, T> {
    /// Returns the number that [`Self::add`] will give the peer's next link.
    fn make_room_for_link(&mut self, peer: Key) -> Result<usize, Error> {
        let of_peer = self.peers.get(peer).map_or(0, |it| it.connections.len());
        let limit = self.local.tunables.max_connections as usize;
        if of_peer >= MAX_CONNECTIONS_PER_PEER || self.connections.len() >= limit {
            return Err(Error::TooManyConnections);
        }
        self.connections.reserve().ok_or(Error::NoMemory)
    }

    fn add(&mut self, peer: Key, link: F::Link, offer: Terms, flow: Option<Flow>) -> Option<Key> {
        let connection = Connection {
            link,
            peer,
            phase: flow.as_ref().map_or(Phase::Resolving, |_| Phase::Accepting),
            place: Place::Resting,
            offer,
            deadline: self.fabric.now() + self.local.tunables.connect_timeout(),
            flow,
        };
        let list = &mut self.peers.get_mut(peer)?.connections;
        let key = self.connections.insert(connection).ok()?;
        if list.try_push(key).is_err() {
            self.connections.remove(key);
            return None;
        }
        self.keep_ticking();
        Some(key)
    }

    /// Dials the connections that are due, now or after the peer's pause.
    pub(super) fn dial(&mut self, key: Key) {
        let Some(peer) = self.peers.get_mut(key).filter(|it| it.dials_due > 0) else {
            return;
        };
        let not_before = peer.not_before;
        if self.fabric.now() < not_before {
            return self.wake_by(not_before);
        }
        let (nid, offer) = (peer.nid, peer.offer);
        let count = core::mem::take(&mut peer.dials_due);
        if let Err(error) = (0..count).try_for_each(|_| self.dial_one(key, nid, offer)) {
            self.lost(key, Phase::Resolving, error);
        }
    }

    fn dial_one(&mut self, peer: Key, nid: Nid, offer: Terms) -> Result<(), Error> {
        let number = self.make_room_for_link(peer)?;
        let link = self.fabric.dial(nid.address(), number)?;
        let added = self.add(peer, link, offer, None);
        added.map(drop).ok_or(Error::NoMemory)
    }

    pub(super) fn resolved(&mut self, key: Key) -> Result<(), Error> {
        let connection = self.connections.get_mut(key);
        let connection = connection.filter(|it| it.phase == Phase::Resolving);
        let Some((peer, connection)) =
            connection.and_then(|it| Some((self.peers.get_mut(it.peer)?, it)))
        else {
            return Ok(());
        };
        let (link, offer) = (&mut connection.link, &mut connection.offer);
        offer.queue_depth = equip(link, &self.local.tunables, offer.queue_depth)?;
        peer.offer.queue_depth = peer.offer.queue_depth.min(offer.queue_depth);
        let (nid, stamp) = (peer.nid, peer.stamp);
        let request = Body::ConnectRequest(*offer);
        connection.phase = Phase::Connecting;
        link.connect(&greeting(
            self.local.me,
            Incarnation { nid, stamp },
            request,
        ))
    }

    pub(super) fn established(&mut self, key: Key, acceptance: &Greeting) -> Result<(), Error> {
        let Some(connection) = self.connections.get_mut(key).filter(|it| !it.is_open()) else {
            return Ok(());
        };
        if connection.phase != Phase::Accepting {
            let (message, peer) = (Message::decode(acceptance)?, connection.peer);
            let Body::ConnectAck(terms) = message.body else {
                return Err(Violation::Kind.into());
            };
            let dialled = self.peers.get(peer).map(|it| it.nid);
            if message.destination != self.local.me || Some(message.source.nid) != dialled {
                return Err(Violation::Identity.into());
            }
            let (tunables, stamp) = (&self.local.tunables, message.source.stamp);
            negotiation::confirm(tunables, connection.offer, terms)?;
            connection.flow = Some(Flow::new(tunables, terms, stamp)?);
            self.learn_stamp(peer, stamp);
        }
        self.open(key);
        Ok(())
    }

    /// Gives a new connection all that has been waiting for one.
    pub(super) fn open(&mut self, key: Key) -> Option<()> {
        self.connections.get_mut(key)?.phase = Phase::Open;
        self.has_changed = true;
        let (mut line, _) = self.line(key)?;
        (line.peer.failures, line.peer.not_before) = Default::default();
        line.peer.counters.connects += 1;
        while let Some(transfer) = line.books.transfers.dequeue(&mut line.peer.waiting) {
            line.submit(transfer);
        }
        Some(())
    }

    /// Closes the connections to the peer's earlier runs.
    fn learn_stamp(&mut self, key: Key, stamp: u64) -> Option<()> {
        let peer = self.peers.get_mut(key)?;
        peer.stamp = stamp;
        for place in (0..peer.connections.len()).rev() {
            let connection = *self.peers.get(key)?.connections.get(place)?;
            let flow = self.connections.get(connection)?.flow.as_ref();
            if flow.is_some_and(|flow| flow.peer_stamp != stamp) {
                self.close(connection, Error::Restarted);
            }
        }
        Some(())
    }

    pub(super) fn rejected(&mut self, key: Key, reason: i32, data: &[u8]) -> Result<(), Error> {
        let connection = self.connections.get(key);
        let connection = connection.filter(|it| it.phase == Phase::Connecting);
        let offer = connection.ok_or(Error::Disconnected)?.offer;
        let refused = |why| Error::Refused { why };
        let reject = match reason {
            NOBODY_LISTENS => return Err(Error::NoListener),
            STALE_CONNECTION => Reject {
                reason: Reason::STALE,
                stamp: 0,
                limits: offer,
            },
            BY_CONSUMER => Reject::decode(data).or(Err(refused("the peer gave no reason")))?,
            _ => return Err(refused("the peer's connection manager rejected it")),
        };
        let next = negotiation::next_offer(&self.local.tunables, offer, &reject)?;
        self.retry(key, &reject, next, next != offer);
        Ok(())
    }

    /// A lower offer is made at once, since there can be only so many. The same one is paced.
    fn retry(&mut self, key: Key, reject: &Reject, next: Terms, is_lower: bool) -> Option<()> {
        let (key, _) = self.remove(key, Error::Disconnected)?;
        let peer = self.peers.get_mut(key)?;
        peer.counters.rejects += 1;
        peer.offer = Terms {
            queue_depth: peer.offer.queue_depth.min(next.queue_depth),
            max_frags: peer.offer.max_frags.min(next.max_frags),
        };
        if !is_lower {
            peer.back_off(self.fabric.now());
        }
        let has_given_way = reject.reason == Reason::RACE && !peer.connections.is_empty();
        let is_worthwhile = is_lower || !peer.waiting.is_empty() || peer.failures < IDLE_RETRIES;
        if !has_given_way && is_worthwhile {
            peer.dials_due = peer.dials_due.saturating_add(1);
        }
        if reject.stamp != 0 {
            self.learn_stamp(key, reject.stamp);
        }
        self.dial(key);
        Some(())
    }

    /// Draws the consequences of a connection that has gone, or could not be made.
    pub(super) fn lost(&mut self, key: Key, phase: Phase, error: Error) {
        let Some(peer) = self.peers.get_mut(key) else {
            return;
        };
        (peer.last_error, self.has_changed) = (Some(error), true);
        if !matches!(error, Error::Disconnected | Error::ShutDown) {
            self.fabric.complain(peer.nid, error);
        }
        let has_dialled = matches!(phase, Phase::Resolving | Phase::Connecting);
        if has_dialled {
            peer.back_off(self.fabric.now());
        }
        if !peer.connections.is_empty() || peer.dials_due > 0 {
            return;
        }
        (peer.stamp, peer.offer) = (0, negotiation::limits(&self.local.tunables));
        if has_dialled {
            self.books.fail_waiting(peer, error);
        } else if !peer.waiting.is_empty() {
            peer.dials_due = self.local.tunables.conns_per_peer;
            self.dial(key);
        }
    }

    pub(super) fn admit_requests(&mut self, portals: &mut impl Portals<F::Buffer, T>) {
        for _ in 0..REQUESTS_PER_POLL {
            let Some(request) = self.fabric.next_request() else {
                return;
            };
            self.keep_ticking();
            self.admit(request, portals);
        }
        self.wake_by(self.fabric.now());
    }

    /// A request that crosses one of ours is accepted like any other: two connections do no harm,
    /// while Lustre's releases disagree on who should give way.
    fn admit(&mut self, mut request: Request<F::Link>, portals: &mut impl Portals<F::Buffer, T>) {
        let judged = self.judge(&request.greeting, request.source, portals);
        let accepted = judged.and_then(|(from, offer)| {
            let accepted = self.accept(&mut request.link, from, offer);
            accepted.map_err(|error| (Reason::NO_RESOURCES, Some(error)))
        });
        match accepted {
            Ok((peer, flow)) => {
                let stamp = flow.peer_stamp;
                self.add(peer, request.link, flow.terms, Some(flow));
                self.learn_stamp(peer, stamp);
            }
            Err((reason, error)) => {
                let reject = Reject {
                    reason,
                    stamp: self.local.me.stamp,
                    limits: negotiation::limits(&self.local.tunables),
                };
                request.link.reject(&reject.to_bytes());
                self.refusals += 1;
                if let (Some(error), Some(network)) = (error, self.local.me.nid.network()) {
                    let peer = Nid::new(network, *request.source.ip());
                    self.fabric.complain(peer, error);
                }
            }
        }
    }

    fn judge(
        &self,
        greeting: &Greeting,
        source: SocketAddrV4,
        portals: &mut impl Portals<F::Buffer, T>,
    ) -> Result<(Incarnation, Terms), Refusal> {
        let (me, tunables) = (self.local.me, &self.local.tunables);
        let fatal = |error: Error| (Reason::FATAL, Some(error));
        let refuse = |why| Err(fatal(Error::Refused { why }));
        if tunables.require_privileged_port && source.port() >= FIRST_UNPRIVILEGED_PORT {
            return refuse("its port is not privileged, and require_privileged_port is set");
        }
        let message = Message::decode(greeting).map_err(|it| fatal(it.into()))?;
        let (from, to) = (message.source, message.destination);
        let Body::ConnectRequest(offer) = message.body else {
            return Err(fatal(Violation::Kind.into()));
        };
        if to.nid != me.nid {
            return refuse("it asked for another NID, perhaps on another network");
        }
        // Otherwise a peer could close another's connections, by claiming to be its next run.
        if !from.nid.is_beside(me.nid) || from.nid.address() != *source.ip() {
            return Err(fatal(Violation::Identity.into()));
        }
        if !portals.admits(from.nid) {
            return refuse("it is not among the peers that are allowed");
        }
        if to.stamp != 0 && to.stamp != me.stamp {
            return Err((Reason::STALE, None));
        }
        negotiation::judge(tunables, offer).map_err(|it| (it.reason, it.error))?;
        Ok((from, offer))
    }

    fn accept(
        &mut self,
        link: &mut F::Link,
        from: Incarnation,
        mut terms: Terms,
    ) -> Result<(Key, Flow), Error> {
        let peer = self.peers.find_or_add(from.nid, &self.local.tunables)?;
        let number = self.make_room_for_link(peer)?;
        terms.queue_depth = equip(link, &self.local.tunables, terms.queue_depth)?;
        let flow = Flow::new(&self.local.tunables, terms, from.stamp)?;
        link.accept(
            &greeting(self.local.me, from, Body::ConnectAck(terms)),
            number,
        )?;
        Ok((peer, flow))
    }
}

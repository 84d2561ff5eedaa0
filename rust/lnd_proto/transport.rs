// SPDX-License-Identifier: GPL-2.0

//! PUTs and GETs among the peers of one network.
//!
//! Its owner repeats [`Transport::tick_if_due`], [`Transport::poll`], [`Transport::next_done`] and
//! [`Transport::flush`]. An operation is given back exactly once, as a [`Done`].

mod connection;
mod handshake;
mod peer;
mod receive;
mod slots;
mod timers;
mod transfer;
mod transmit;

use connection::{Connection, Place};
use peer::Peers;
use transfer::{Books, Origin, Stage, Transfer};

use crate::{
    arena::{Arena, Key, Queue},
    control::PeerStatus,
    fabric::{Fabric, Instant},
    pool::Span,
    tunables::Tunables,
    wire::{Action, Handle, Header, Incarnation, Match, MAX_PAYLOAD},
    Error, Nid,
};

/// The operations that can be under way to one peer, and as many from it.
pub const MAX_TRANSFERS_PER_PEER: u32 = 4096;
/// Those of a whole network.
pub const MAX_TRANSFERS: usize = 1 << 18;
/// The payload that one peer's requests can hold.
pub const MAX_BYTES_PER_PEER: u32 = 256 << 20;
/// The connections to and from one peer.
pub const MAX_CONNECTIONS_PER_PEER: usize = 512;

/// What a PUT waits for. One that needs a bulk transfer always waits for its delivery.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Confirmation {
    /// Only to be copied into a message.
    Copied,
    /// The peer's adapter has it.
    Delivered,
    /// The peer says how much it has accepted.
    Acknowledged,
}

/// What to do with a span.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub enum Operation {
    /// Send it, with eight bytes of `data` besides.
    Put {
        to: Match,
        data: u64,
        confirmation: Confirmation,
    },
    /// Fill it, or its start.
    Get { from: Match },
}

/// A peer's PUT or GET, for which a span is wanted.
#[derive(Clone, Copy, Debug)]
pub struct Offer {
    /// The node at the other end of the connection.
    pub peer: Nid,
    /// The eight bytes that come with a PUT, or nothing for a GET.
    pub put_data: Option<u64>,
    /// What it names.
    pub at: Match,
    /// How much it offers or wants.
    pub length: u32,
}

/// What serves peers.
pub trait Portals<B, T> {
    /// Whether the peer may connect.
    fn admits(&mut self, peer: Nid) -> bool;

    /// The sink of a PUT or the source of a GET, and a tag for its [`Done`]. The shorter of the
    /// offer and the span is transferred. [`Error::NoMatch`] says that nothing is there.
    fn offer(&mut self, offer: &Offer) -> Result<(Span<B>, T), Error>;

    /// Deals with a small PUT where it has arrived, and returns the bytes accepted. That needs no
    /// span and makes no [`Done`]. With `None` the PUT is offered as any other.
    fn consume(&mut self, peer: Nid, at: Match, payload: &[u8]) -> Option<u32>;
}

/// A peer's wish to hear how much of its PUT was accepted.
#[derive(Clone, Copy, Debug)]
pub struct Receipt {
    connection: Key,
    put: Header,
}

/// The end of an operation, ours or a peer's.
pub struct Done<B, T> {
    /// Its owner's name for it.
    pub tag: T,
    /// The other node.
    pub peer: Nid,
    /// The bytes transferred, or accepted if that was asked.
    pub outcome: Result<u32, Error>,
    /// Its span, which no peer can reach any more. It is missing only if an adapter has failed to
    /// stop. A peer can claim to have filled a sink and not have.
    pub span: Option<Span<B>>,
    /// For [`Transport::acknowledge`].
    pub receipt: Option<Receipt>,
}

impl<B, T> Done<B, T> {
    /// That of an operation which has not started.
    pub(crate) fn refused(tag: T, peer: Nid, span: Span<B>, error: Error) -> Self {
        Self {
            tag,
            peer,
            outcome: Err(error),
            span: Some(span),
            receipt: None,
        }
    }
}

/// What every connection needs to know.
struct Local {
    me: Incarnation,
    tunables: Tunables,
}

/// One node on one network. `T` tags its operations.
pub struct Transport<F: Fabric, T> {
    // Links go before the fabric that made them.
    connections: Arena<F, Connection<F>>,
    fabric: F,
    local: Local,
    peers: Peers<F>,
    books: Books<F, T>,
    /// Connections that may have something to read.
    news: Queue,
    /// Those that may have something to send.
    busy: Queue,
    alarm: Option<Instant>,
    /// Whether the alarm is at most a tick away.
    is_ticking: bool,
    /// Whether a connection has come or gone.
    has_changed: bool,
    refusals: u64,
}

impl<F: Fabric, T> Transport<F, T> {
    /// Starts the node `me`, whose stamp is not zero and differs from that of its last run.
    pub fn new(fabric: F, me: Incarnation, tunables: Tunables) -> Self {
        Self {
            connections: Arena::default(),
            fabric,
            local: Local { me, tunables },
            peers: Peers::default(),
            books: Books::default(),
            news: Queue::default(),
            busy: Queue::default(),
            alarm: None,
            is_ticking: false,
            has_changed: false,
            refusals: 0,
        }
    }

    /// This node.
    pub fn me(&self) -> Incarnation {
        self.local.me
    }

    /// Its settings.
    pub fn tunables(&self) -> &Tunables {
        &self.local.tunables
    }

    /// What it runs on.
    pub fn fabric(&self) -> &F {
        &self.fabric
    }

    /// The same, to change.
    pub fn fabric_mut(&mut self) -> &mut F {
        &mut self.fabric
    }

    /// Starts an operation, dialling if need be. One that cannot start is done at once.
    pub fn start(
        &mut self,
        nid: Nid,
        operation: Operation,
        span: Span<F::Buffer>,
        tag: T,
    ) -> Option<Done<F::Buffer, T>> {
        let size = span.size();
        let (action, length, confirmation) = match operation {
            Operation::Put {
                to,
                data,
                confirmation,
            } => (Action::Put { to, data }, size, confirmation),
            Operation::Get { from } => {
                let action = Action::Get { from, wanted: size };
                (action, 0, Confirmation::Acknowledged)
            }
        };
        let header = Header {
            destination: nid.into(),
            source: self.local.me.nid.into(),
            length,
            handle: Handle::NONE,
            action,
        };
        let peer = match self.make_room(nid, size) {
            Ok(peer) => peer,
            Err(error) => return Some(Done::refused(tag, nid, span, error)),
        };
        let transfer = Transfer::new(header, Origin::Local(confirmation), Some((span, tag)));
        let key = self.books.open(self.peers.get_mut(peer)?, transfer).ok()?;
        self.route(peer, key);
        None
    }

    /// Copies a small PUT that wants no confirmation straight into a message, if the peer's next
    /// connection has nothing waiting and can take it. That needs no span and makes no [`Done`].
    #[inline]
    pub fn put_at_once(&mut self, nid: Nid, to: Match, payload: &[u8]) -> bool {
        let peer = self.peers.find(nid).and_then(|key| self.peers.get_mut(key));
        let Some(key) = peer.and_then(|peer| peer.next_open(&self.connections)) else {
            return false;
        };
        let line = self.line(key);
        match line.map(|(mut line, link)| line.put_at_once(link, to, payload)) {
            Some(Ok(true)) => {
                self.keep_ticking();
                self.place(key, Place::Busy);
                return true;
            }
            Some(Err(error)) => self.close(key, error),
            _ => (),
        }
        false
    }

    /// Returns the peer, for which [`Books::open`] will then succeed.
    fn make_room(&mut self, nid: Nid, size: u32) -> Result<Key, Error> {
        if size > MAX_PAYLOAD {
            return Err(Error::TOO_LONG);
        }
        let key = self.find_or_add_peer(nid)?;
        let outgoing = self.peers.get(key).map_or(0, |peer| peer.outgoing);
        self.books.make_room(outgoing).map(|()| key)
    }

    #[inline]
    fn find_or_add_peer(&mut self, nid: Nid) -> Result<Key, Error> {
        if !nid.is_beside(self.local.me.nid) {
            return Err(Error::OtherNetwork);
        }
        self.keep_ticking();
        self.peers.find_or_add(nid, &self.local.tunables)
    }

    /// Gives a new transfer to the peer's next connection, or has it wait for one.
    fn route(&mut self, peer_key: Key, key: Key) -> Option<()> {
        let peer = self.peers.get_mut(peer_key)?;
        if let Some(connection) = peer.next_open(&self.connections) {
            self.line(connection)?.0.submit(key);
            self.place(connection, Place::Busy);
            return Some(());
        }
        self.books.enter(&mut peer.waiting, key, Stage::Waiting);
        self.dial_if_lost(peer_key)
    }

    fn dial_if_lost(&mut self, peer_key: Key) -> Option<()> {
        let peer = self.peers.get_mut(peer_key)?;
        if peer.connections.is_empty() && peer.dials_due == 0 {
            peer.dials_due = self.local.tunables.conns_per_peer;
            self.dial(peer_key);
        }
        Some(())
    }

    /// Tells the sender of a PUT how many bytes were accepted, if its connection is still there.
    pub fn acknowledge(&mut self, Receipt { connection, put }: Receipt, accepted: u32) {
        let Some((mut line, _)) = self.line(connection) else {
            return;
        };
        match line.acknowledge(&put, accepted) {
            Ok(()) => self.place(connection, Place::Busy),
            Err(error) => self.close(connection, error),
        }
        self.keep_ticking();
    }

    /// Takes in what has happened.
    pub fn poll(&mut self, portals: &mut impl Portals<F::Buffer, T>) {
        self.admit_requests(portals);
        let (connections, news) = (&mut self.connections, &mut self.news);
        let busy = &mut self.busy;
        self.fabric.take_news(|number| {
            if let Some(key) = connections.key_at(number) {
                connection::requeue(connections, news, busy, key, Place::News);
            }
        });
        while let Some(key) = self.connections.first(&self.news) {
            self.place(key, Place::Busy);
            self.keep_ticking();
            if let Err(error) = self.serve(key, portals) {
                self.close(key, error);
            }
        }
    }

    /// An operation that has ended.
    #[inline]
    pub fn next_done(&mut self) -> Option<Done<F::Buffer, T>> {
        self.books.next_done()
    }

    /// Posts all that can be sent, with one doorbell for each connection.
    pub fn flush(&mut self) {
        while let Some(key) = self.connections.first(&self.busy) {
            self.place(key, Place::Resting);
            if let Some(Err(error)) = self.line(key).map(|(mut line, link)| line.transmit(link)) {
                self.close(key, error);
            }
        }
    }

    /// Whether [`Self::next_done`] has something.
    pub fn has_done(&self) -> bool {
        self.books.has_done()
    }

    /// When the next tick is due.
    pub fn alarm(&self) -> Option<Instant> {
        self.alarm
    }

    /// Whether nothing has happened for a tick or so.
    pub fn is_idle(&self) -> bool {
        !self.is_ticking
    }

    /// Closes every connection, and so ends every operation.
    pub fn shut_down(&mut self) {
        for index in 0..self.peers.capacity() {
            if let Some(peer) = self.peers.at_mut(index) {
                self.books.fail_waiting(peer, Error::ShutDown);
                peer.dials_due = 0;
            }
        }
        for index in 0..self.connections.capacity() {
            if let Some(key) = self.connections.key_at(index) {
                self.close(key, Error::ShutDown);
            }
        }
    }

    /// Why the peer has no connection, unless it has one or is being dialled.
    pub fn loss(&self, nid: Nid) -> Option<Error> {
        match self.peers.find(nid).and_then(|key| self.peers.get(key)) {
            Some(peer) if !peer.is_unused() => None,
            peer => peer
                .and_then(|it| it.last_error)
                .or(Some(Error::Disconnected)),
        }
    }

    /// How many peers and connections there are, and how many requests to connect were refused.
    pub fn census(&self) -> (u32, u32, u64) {
        let (peers, connections) = (self.peers.len(), self.connections.len());
        (peers as u32, connections as u32, self.refusals)
    }

    /// The peers from `first` on, in order.
    pub fn peers(&self, first: Nid) -> impl Iterator<Item = PeerStatus> + '_ {
        let peers = self.peers.starting_at(first);
        peers.map(|peer| peer.status(&self.connections))
    }
}

// SPDX-License-Identifier: GPL-2.0

//! What is known of each other node.

use core::time::Duration;

use super::connection::Connection;
use crate::{
    arena::{Arena, Key, Queue},
    control::{Counters, PeerStatus, Text},
    directory::Directory,
    fabric::{remove_at, Fabric, Instant},
    negotiation,
    tunables::Tunables,
    wire::Terms,
    Error, Nid,
};

const FIRST_PAUSE: Duration = Duration::from_millis(50);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

pub(super) struct Peer<F: Fabric> {
    pub(super) nid: Nid,
    /// Zero until it is known.
    pub(super) stamp: u64,
    /// What its refusals have taught us to ask for.
    pub(super) offer: Terms,
    pub(super) connections: F::Vector<Key>,
    turn: usize,
    pub(super) dials_due: u16,
    /// Failed attempts since the last connection.
    pub(super) failures: u32,
    pub(super) not_before: Instant,
    /// Transfers that need a connection.
    pub(super) waiting: Queue,
    /// Those that need LNet's answer.
    pub(super) unanswered: Queue,
    pub(super) outgoing: u32,
    pub(super) incoming: u32,
    /// The bytes that the incoming hold.
    pub(super) held: u32,
    pub(super) unused_since: Option<Instant>,
    pub(super) last_error: Option<Error>,
    pub(super) counters: Counters,
}

impl<F: Fabric> Peer<F> {
    /// Each open connection in turn.
    #[inline]
    pub(super) fn next_open(&mut self, all: &Arena<F, Connection<F>>) -> Option<Key> {
        (0..self.connections.len()).find_map(|_| {
            self.turn = (self.turn + 1) % self.connections.len();
            let key = *self.connections.get(self.turn)?;
            all.get(key)?.is_open().then_some(key)
        })
    }

    pub(super) fn remove_connection(&mut self, key: Key) {
        if let Some(place) = self.connections.iter().position(|&it| it == key) {
            remove_at(&mut self.connections, place);
        }
    }

    /// Delays the next attempt. The first retry is immediate, as a restart always costs one.
    pub(super) fn back_off(&mut self, now: Instant) {
        if let Some(doublings) = self.failures.checked_sub(1) {
            self.not_before = now + (FIRST_PAUSE * (1 << doublings.min(8))).min(LONGEST_PAUSE);
        }
        self.failures = self.failures.saturating_add(1);
    }

    pub(super) fn is_unused(&self) -> bool {
        self.connections.is_empty() && self.outgoing == 0 && self.dials_due == 0
    }

    pub(super) fn status(&self, all: &Arena<F, Connection<F>>) -> PeerStatus {
        let mut status = PeerStatus {
            nid: self.nid,
            queued: self.outgoing + self.incoming,
            last_error: self.last_error.map(Text::of),
            counters: self.counters,
            ..Default::default()
        };
        let connections = self.connections.iter().filter_map(|&key| all.get(key));
        for flow in connections
            .filter(|it| it.is_open())
            .flat_map(|it| &it.flow)
        {
            status.connections += 1;
            status.queue_depth = flow.terms.queue_depth;
            status.max_frags = flow.terms.max_frags;
            status.concurrent_sends = flow.sends.limit();
            status.credits += u32::from(flow.credits.available());
            status.credits_owed += u32::from(flow.credits.owed());
        }
        status.state = Text::of(match status.connections {
            0 if self.is_unused() => "down",
            0 => "connecting",
            _ => "up",
        });
        status
    }
}

pub(super) type Peers<F> = Directory<F, Peer<F>>;

impl<F: Fabric> Peers<F> {
    pub(super) fn at_mut(&mut self, index: usize) -> Option<&mut Peer<F>> {
        let key = self.key_at(index)?;
        self.get_mut(key)
    }

    #[inline]
    pub(super) fn find_or_add(&mut self, nid: Nid, tunables: &Tunables) -> Result<Key, Error> {
        self.find(nid)
            .map_or_else(|| self.add_peer(nid, tunables), Ok)
    }

    fn add_peer(&mut self, nid: Nid, tunables: &Tunables) -> Result<Key, Error> {
        if self.len() >= tunables.max_connections as usize {
            // One that is kept only to be shown gives way.
            let unused = self.starting_at(Nid::default()).find(|it| it.is_unused());
            self.forget(unused.ok_or(Error::TooManyPeers)?.nid);
        }
        let peer = Peer {
            nid,
            stamp: 0,
            offer: negotiation::limits(tunables),
            connections: Default::default(),
            turn: 0,
            dials_due: 0,
            failures: 0,
            not_before: Instant::ZERO,
            waiting: Queue::default(),
            unanswered: Queue::default(),
            outgoing: 0,
            incoming: 0,
            held: 0,
            unused_since: None,
            last_error: None,
            counters: Counters::default(),
        };
        self.add(nid, peer)
    }
}

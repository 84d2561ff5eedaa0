// SPDX-License-Identifier: GPL-2.0

//! What an administrator sets, and the values that take effect.

use core::time::Duration;

use crate::{control::Settings, wire::MAX_FRAGMENTS};

/// The least queue depth. Below it Lustre's high-water mark rounds to zero.
pub const MIN_QUEUE_DEPTH: u16 = 4;
/// The greatest: credits travel in one byte.
pub const MAX_QUEUE_DEPTH: u16 = 255;
/// The greatest `conns_per_peer`.
pub const MAX_CONNS_PER_PEER: u16 = 256;

/// What `map_on_demand=0` stands for.
const UNMAPPED_FRAGMENTS: u16 = 256;
/// Up to this many fragments, sends are small enough to double their number.
const FEW_FRAGMENTS: u16 = UNMAPPED_FRAGMENTS / 8;

/// The settings of a network, within their ranges.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tunables {
    /// The port that every node of the network listens on.
    pub service: u16,
    /// The cap on `peer_credits`.
    pub credits: u32,
    /// The greatest queue depth.
    pub peer_credits: u16,
    /// How many of those may be owed before a NOOP returns them.
    pub peer_credits_hiw: u16,
    /// A count of fragments, if one was set. Zero refuses to negotiate.
    pub map_on_demand: Option<u16>,
    /// The most messages that a connection has posted and not seen complete.
    pub concurrent_sends: u16,
    /// How many connections to dial at once.
    pub conns_per_peer: u16,
    /// The limit on connections, and on peers.
    pub max_connections: u32,
    /// The deadline of a message.
    pub timeout: Duration,
    /// How long a connection may be silent.
    pub keepalive: Option<Duration>,
    /// Whether to send checksums.
    pub cksum: bool,
    /// Whether to refuse a request from a port that any user can bind.
    pub require_privileged_port: bool,
    /// Whether to serve `lnet_selftest`.
    pub selftest: bool,
}

fn within(value: i32, min: u16, max: u16) -> u16 {
    value.min(max.into()).max(min.into()) as u16
}

/// As in `ko2iblnd`, zero asks for the default.
fn positive(value: Option<i32>) -> Option<i32> {
    value.filter(|&value| value > 0)
}

fn seconds(value: i32) -> Duration {
    Duration::from_secs(value.unsigned_abs().into())
}

impl Tunables {
    /// Fills in what is not set, and clamps the rest.
    pub fn new(settings: &Settings) -> Self {
        let credits = positive(settings.credits).unwrap_or(256);
        let credits = credits.max(MIN_QUEUE_DEPTH.into());
        let peer_credits = positive(settings.peer_credits).unwrap_or(8).min(credits);
        let peer_credits = within(peer_credits, MIN_QUEUE_DEPTH, MAX_QUEUE_DEPTH);
        let (half, double) = (peer_credits / 2, peer_credits * 2);

        let map_on_demand = settings
            .map_on_demand
            .and_then(|count| u16::try_from(count).ok())
            .filter(|&count| count <= MAX_FRAGMENTS)
            .map(|count| if count == 1 { 2 } else { count });
        let concurrent_sends = match (positive(settings.concurrent_sends), map_on_demand) {
            (Some(wanted), _) => within(wanted, half, double),
            (None, Some(1..=FEW_FRAGMENTS)) => double,
            (None, _) => peer_credits,
        };
        let service = positive(settings.service).and_then(|port| port.try_into().ok());
        let high_water = settings.peer_credits_hiw.unwrap_or(0);
        let max_connections = positive(settings.max_connections).unwrap_or(16384);
        Self {
            service: service.unwrap_or(987),
            credits: credits.unsigned_abs(),
            peer_credits,
            peer_credits_hiw: within(high_water, half, peer_credits - 1),
            map_on_demand,
            concurrent_sends,
            conns_per_peer: within(settings.conns_per_peer.unwrap_or(1), 1, MAX_CONNS_PER_PEER),
            max_connections: within(max_connections, 1, u16::MAX).into(),
            timeout: seconds(positive(settings.timeout).unwrap_or(50)),
            keepalive: positive(settings.keepalive.or(Some(100))).map(seconds),
            cksum: settings.cksum,
            require_privileged_port: settings.require_privileged_port,
            selftest: settings.selftest,
        }
    }

    /// The most fragments that this node offers or accepts.
    pub fn max_frags(&self) -> u16 {
        match self.map_on_demand {
            None => MAX_FRAGMENTS,
            Some(0) => UNMAPPED_FRAGMENTS,
            Some(count) => count,
        }
    }

    /// Whether it will work with fewer.
    pub fn negotiates_fragments(&self) -> bool {
        self.map_on_demand != Some(0)
    }

    /// The limit on posted messages, for a connection of that depth.
    pub fn concurrent_sends_at(&self, queue_depth: u16) -> u16 {
        self.concurrent_sends.min(queue_depth.saturating_mul(2))
    }

    /// The time from dialling to an established connection.
    pub fn connect_timeout(&self) -> Duration {
        (self.timeout / 4).max(Duration::from_secs(5))
    }
}

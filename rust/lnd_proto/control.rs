// SPDX-License-Identifier: GPL-2.0

//! What `lndctl` asks of a node, and what it is told. With `lnd_rs` these travel as generic netlink.
//!
//! Each request is answered by any number of reports, the last of which is an `End` or a `Failure`.

pub(crate) mod attribute;

pub use attribute::{split as split_attribute, Field, Nids, Record, Text, Value};

use attribute::{commands, records};

use crate::{bench::Kind, gang::Fault, Error, NetworkName, Nid};

/// The name of the netlink family.
pub const FAMILY: &core::ffi::CStr = c"lnd_rs";
/// The most bytes of attributes in one message.
pub const MAX_ATTRIBUTES: usize = 768;
/// The most peers or gangs that one request lists, so that they fit a socket's buffer.
pub const PEERS_PER_REQUEST: usize = 32;

/// An explanation.
pub type Sentence = Text<224>;

/// Whoever made a request.
pub trait Client {
    /// Delivers a report, and returns whether anybody is still there.
    fn report(&mut self, report: &Report) -> bool;
}

commands! {
    /// What to do.
    Request {
        /// Starts listening.
        1 AddNetwork(NewNetwork),
        /// Stops, and fails all that is under way.
        2 DeleteNetwork(Selection),
        /// Lists networks.
        3 ShowNetworks(Selection),
        /// Lists some peers, and says where to go on.
        4 ShowPeers(Cursor),
        /// Fetches a node's list of interfaces.
        5 Ping(Destination),
        /// Runs a load, reporting its progress.
        6 Bench(Load),
        /// Runs one over several peers, as a gang.
        7 Stripes(Stripes),
        /// Lists some gangs, and says where to go on.
        8 ShowGangs(Cursor),
    }
}

commands! {
    /// What happened.
    Report {
        /// The request has succeeded.
        64 End(Cursor),
        /// It has failed.
        65 Failure(Failure),
        /// A network.
        66 Network(NetworkStatus),
        /// A peer.
        67 Peer(PeerStatus),
        /// The answer to a ping.
        68 Pong(Pong),
        /// How far a load has come. The last before the end has the totals.
        69 Progress(Progress),
        /// How one peer's part of a striped load has ended.
        70 Stripe(StripeResult),
        /// A gang.
        71 Gang(GangStatus),
    }
}

records! {
    /// Settings as they were given, under the names of `ko2iblnd`'s parameters.
    #[allow(missing_docs)]
    Settings {
        1 service: Option<i32>,
        2 credits: Option<i32>,
        3 peer_credits: Option<i32>,
        4 peer_credits_hiw: Option<i32>,
        5 map_on_demand: Option<i32>,
        6 concurrent_sends: Option<i32>,
        7 conns_per_peer: Option<i32>,
        8 max_connections: Option<i32>,
        9 timeout: Option<i32>,
        10 keepalive: Option<i32>,
        11 cksum: bool,
        12 require_privileged_port: bool,
        13 selftest: bool,
    }

    /// A network to add.
    NewNetwork {
        /// This node's name on it.
        1 nid: Nid,
        /// The interface that has its address.
        2 interface: Text<16>,
        /// What differs from the module's parameters.
        3 settings: Settings,
    }

    /// Which networks.
    Selection {
        /// Only the one with this name.
        1 net: Option<NetworkName>,
        /// Only those on this interface.
        2 interface: Option<Text<16>>,
    }

    /// A place in the list of peers or of gangs.
    Cursor {
        /// The first peer that is yet to come, or the node whose gang is, if any are.
        1 next: Option<Nid>,
        /// That gang's place in the node's table.
        2 gang: u32,
    }

    /// A node.
    Destination {
        /// Its name.
        1 nid: Nid,
    }

    /// A run of like operations.
    Load {
        /// The peer.
        1 nid: Nid,
        /// What to do.
        2 kind: Kind,
        /// The bytes in each.
        3 size: u32,
        /// Where in a page they begin, on both sides.
        4 offset: u32,
        /// How many to do.
        5 count: u64,
        /// How many at once.
        6 concurrency: u32,
        /// Whether to check every byte.
        7 verify: bool,
        /// Whether each is a call of `lnet_selftest`. PUTs and GETs to Lustre always are.
        8 selftest: bool,
    }

    /// The same run to each of several peers.
    Stripes {
        /// The peers, which are on one network.
        1 nids: Nids,
        /// What to do.
        2 kind: Kind,
        /// The bytes in each transfer.
        3 size: u32,
        /// Where in a page they begin, on both sides.
        4 offset: u32,
        /// How many to do with each peer.
        5 count: u64,
        /// How many at once with each, or else as many as it has slots.
        6 slots: Option<u16>,
        /// Whether to check every byte.
        7 verify: bool,
        /// The higher goes first.
        8 priority: u8,
        /// Whether to form no gang, and have each peer served first come, first served.
        9 fifo: bool,
    }

    /// How one peer's part of a striped load has ended.
    StripeResult {
        /// The peer.
        1 nid: Nid,
        /// Transfers that succeeded.
        2 completed: u64,
        /// Those that did not.
        3 failed: u64,
        /// Why it is not whole. That is `cancelled` if another stripe is to blame.
        4 error: Option<Text<24>>,
    }

    /// A gang.
    GangStatus {
        /// Counts the gangs of its network.
        1 id: u32,
        /// `forming`, `idle`, `waiting`, `running`, `stalled` or `finishing`.
        2 state: Text<16>,
        /// The peer where it does not fit, or that it is stalled on.
        3 waits_for: Option<Nid>,
        /// The higher goes first.
        4 priority: u8,
        /// The peers of its members.
        5 nids: Nids,
        /// The slots that it has reserved, on all of them.
        6 reserved: u32,
        /// Its transfers that are under way.
        7 in_flight: u32,
        /// Those that have started.
        8 sent: u64,
        /// Those that have not.
        9 unsent: u64,
        /// How often another gang has displaced it.
        10 preemptions: u64,
    }

    /// Why a request failed.
    Failure {
        /// For programs.
        1 error: Text<24>,
        /// For people.
        2 message: Sentence,
    }

    /// A network, and the settings in effect.
    #[allow(missing_docs)]
    NetworkStatus {
        1 net: NetworkName,
        2 nid: Nid,
        3 interface: Text<16>,
        4 service: u16,
        5 credits: u32,
        6 peer_credits: u16,
        7 peer_credits_hiw: u16,
        8 map_on_demand: Option<u16>,
        9 max_frags: u16,
        10 concurrent_sends: u16,
        11 conns_per_peer: u16,
        12 timeout: u64,
        13 keepalive: Option<u64>,
        14 selftest: bool,
        15 peers: u32,
        16 connections: u32,
        /// Requests to connect that it has rejected, in negotiation too.
        17 refusals: u64,
        /// The memory that holds payloads.
        18 buffer_bytes: u64,
    }

    /// A peer, and the terms of its latest connection.
    PeerStatus {
        /// Its name.
        1 nid: Nid,
        /// `up`, `connecting` or `down`.
        2 state: Text<16>,
        /// Those that are open.
        3 connections: u32,
        /// As negotiated.
        4 queue_depth: u16,
        /// As negotiated.
        5 max_frags: u16,
        /// The limit on a connection.
        6 concurrent_sends: u16,
        /// What we can spend, on all connections.
        7 credits: u32,
        /// What we have yet to return.
        8 credits_owed: u32,
        /// Transfers under way, in both directions.
        9 queued: u32,
        /// Why a connection last ended, or could not be made.
        10 last_error: Option<Sentence>,
        /// What has happened.
        11 counters: Counters,
    }

    /// What has happened with a peer.
    Counters {
        /// Our operations that succeeded.
        1 completed: u64,
        /// Those that did not.
        2 failed: u64,
        /// Its requests that nothing served, and answers that came too late.
        3 dropped: u64,
        /// Of payload.
        4 bytes_sent: u64,
        /// Of payload.
        5 bytes_received: u64,
        /// Of every type.
        6 messages_sent: u64,
        /// Of every type.
        7 messages_received: u64,
        /// Messages that only returned credits, or kept a connection alive.
        8 noops_sent: u64,
        /// One for each fragment.
        9 rdma_writes: u64,
        /// Chains posted.
        10 doorbells: u64,
        /// Each covers all requests before it.
        11 send_completions: u64,
        /// Signals that came before their turn.
        12 forced_signals: u64,
        /// The most messages that one connection has had posted at once.
        13 peak_sends: u64,
        /// Connections established.
        14 connects: u64,
        /// Our requests to connect that were rejected and tried again.
        15 rejects: u64,
    }

    /// The answer to a ping.
    Pong {
        /// The node.
        1 nid: Nid,
        /// The time that it took, with that of connecting.
        2 nanoseconds: u64,
        /// Its interfaces.
        3 nids: Nids,
    }

    /// How far a load has come.
    Progress {
        /// Operations begun.
        1 started: u64,
        /// Those that succeeded.
        2 completed: u64,
        /// Those that did not.
        3 failed: u64,
        /// The payload of the former.
        4 bytes: u64,
        /// Since the first began.
        5 nanoseconds: u64,
    }
}

impl Settings {
    /// These, with what they leave unset taken from `defaults`.
    pub fn or(self, defaults: Self) -> Self {
        Self {
            service: self.service.or(defaults.service),
            credits: self.credits.or(defaults.credits),
            peer_credits: self.peer_credits.or(defaults.peer_credits),
            peer_credits_hiw: self.peer_credits_hiw.or(defaults.peer_credits_hiw),
            map_on_demand: self.map_on_demand.or(defaults.map_on_demand),
            concurrent_sends: self.concurrent_sends.or(defaults.concurrent_sends),
            conns_per_peer: self.conns_per_peer.or(defaults.conns_per_peer),
            max_connections: self.max_connections.or(defaults.max_connections),
            timeout: self.timeout.or(defaults.timeout),
            keepalive: self.keepalive.or(defaults.keepalive),
            cksum: self.cksum | defaults.cksum,
            require_privileged_port: self.require_privileged_port
                | defaults.require_privileged_port,
            selftest: self.selftest | defaults.selftest,
        }
    }
}

impl Failure {
    /// One with that name and message.
    pub fn new(name: &str, message: impl core::fmt::Display) -> Self {
        Self {
            error: Text::of(name),
            message: Text::of(message),
        }
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::new(error.name(), error)
    }
}

impl From<Fault> for Failure {
    fn from(fault: Fault) -> Self {
        Self::new(fault.error.name(), fault)
    }
}

impl<E: Into<Failure>> From<Result<(), E>> for Report {
    fn from(result: Result<(), E>) -> Self {
        result.map_or_else(
            |it| Self::Failure(it.into()),
            |()| Self::End(Cursor::default()),
        )
    }
}

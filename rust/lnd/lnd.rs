// SPDX-License-Identifier: GPL-2.0

//! An RDMA transport that speaks Lustre's o2iblnd protocol.
//!
//! The protocol is `lnd_proto`. This module gives it the kernel's verbs in `fabric`, a worker in
//! `network`, and its orders in `commands`.

#![forbid(unsafe_code)]

use kernel::{prelude::*, sync::Arc};
use lnd_proto::control::Settings;
use netdev::genl;
use rdma::client;
use support::work::Worker;

mod alarm;
mod commands;
mod fabric;
mod network;
mod registry;
mod vector;

use registry::{Adapters, Registry};

module! {
    type: Module,
    name: "lnd_rs",
    description: "RDMA transport that speaks Lustre's o2iblnd protocol",
    license: "GPL",
    alias: ["net-pf-16-proto-16-family-lnd_rs"],
}

support::parameters! {
    service = 987, "The port that every node listens on (default 987)";
    credits = 256, "The cap on peer_credits (default 256)";
    peer_credits = 8, "The greatest queue depth of a connection: 4 to 255 (default 8)";
    peer_credits_hiw = 0, "Credits owed that are worth a NOOP (default 0: half of peer_credits)";
    map_on_demand = -1, "Fragments: 2 to 257, or 0 for exactly 256 (default -1: up to 257)";
    concurrent_sends = 0, "Messages posted at once (default 0: by peer_credits and map_on_demand)";
    conns_per_peer = 1, "Connections to dial to each peer: 1 to 256 (default 1)";
    max_connections = 16384, "Connections, and peers, of a network: 1 to 65535 (default 16384)";
    timeout = 50, "The deadline of a message, in seconds (default 50)";
    keepalive = 100, "Seconds of silence before a NOOP, or 0 for none (default 100)";
    retry_count = 5, "Retransmissions of a packet: 0 to 7 (default 5)";
    rnr_retry_count = 6, "Retransmissions to a peer with no receive: 0 to 7 (default 6)";
    tos = -1, "The type of service: 0 to 255 (default -1: none)";
    cksum: Switch = false, "Send checksums of messages (default 0)";
    use_privileged_port: Switch = true, "Dial from a port below 1024 (default 1)";
    require_privileged_port: Switch = false, "Accept only from such a port (default 0)";
}

/// What a network has where `lndctl` says nothing.
fn default_settings() -> Settings {
    Settings {
        service: Some(service.get()),
        credits: Some(credits.get()),
        peer_credits: Some(peer_credits.get()),
        peer_credits_hiw: Some(peer_credits_hiw.get()),
        map_on_demand: Some(map_on_demand.get()),
        concurrent_sends: Some(concurrent_sends.get()),
        conns_per_peer: Some(conns_per_peer.get()),
        max_connections: Some(max_connections.get()),
        timeout: Some(timeout.get()),
        keepalive: Some(keepalive.get()),
        cksum: cksum.get(),
        require_privileged_port: require_privileged_port.get(),
        selftest: false,
    }
}

fn connection_options() -> channel::Options {
    channel::Options {
        retry_count: retry_count.get().clamp(0, 7) as u8,
        rnr_retry_count: rnr_retry_count.get().clamp(0, 7) as u8,
        tos: tos.get().try_into().ok(),
        use_privileged_port: use_privileged_port.get(),
    }
}

/// Fields drop in this order: no more orders come, and then the adapters take their networks along.
struct Module {
    _family: genl::Registration<Registry>,
    _janitor: Worker,
    _client: client::Registration<Adapters>,
}

impl kernel::Module for Module {
    fn init(module: &'static ThisModule) -> Result<Self> {
        let mut janitor = Worker::new(kernel::static_lock_class!())?;
        let registry = Arc::pin_init(Registry::new(janitor.waker()), GFP_KERNEL)?;
        janitor.start(registry.clone())?;
        Ok(Self {
            _client: client::Registration::new(Adapters(registry.clone()))?,
            _family: genl::Registration::new(module, registry)?,
            _janitor: janitor,
        })
    }
}

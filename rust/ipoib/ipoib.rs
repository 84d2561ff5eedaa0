// SPDX-License-Identifier: GPL-2.0

//! IP over InfiniBand, with selective send signaling.
//!
//! A packet goes one way: `interface`, `tx`, `paths`, the send queue; and the receive queue, `rx`,
//! the stack. `control` starts and stops those, and `link` hides from it what kind of port it has.

#![forbid(unsafe_code)]

use kernel::{prelude::*, sync::Arc};
use netdev::{kind::LinkKind, lower::LowerDevice, notifier::Subscription};
use rdma::client::{Client, ConnectRequest, Registration};
use support::{debugfs::Directory, work::OrderedQueue};

mod connected;
mod control;
mod events;
mod interface;
mod link;
mod moderation;
mod paths;
mod port;
mod port_list;
mod problem;
mod rx;
mod segments;
mod slab;
mod stats;
mod table;
mod tunables;
mod tx;
mod wire;

use events::Watchers;
use interface::Interface;
use port_list::PortList;
use tunables::Tunables;

module! {
    type: Module,
    name: "ipoib_rs",
    description: "IP over InfiniBand, with selective send signaling",
    license: "GPL",
}

support::parameters! {
    tx_signal_rate = 16, "Sends per completion: a power of two, 1 to send_queue_size (default 16)";
    send_queue_size = 128, "Send queue entries: a power of two, 128 to 8192 (default 128)";
    recv_queue_size = 256, "Receive queue entries: a power of two, 2 to 8192 (default 256)";
    max_conn_qp = 16384, "Connections of an interface, each way: 0 to 65536 (default 16384)";
    max_nonsrq_conn_qp = 128, "Those that peers can open without an SRQ: 0 to 4096 (default 128)";
    ports: Text = c"", "Ports to use, as DEVICE[:PORT],... or infiniband (default all)";
    coexist: Switch = false, "Load beside ib_ipoib, for tests and benchmarks (default 0)";
    debug_level = 0, "Accepted in place of ib_ipoib's, and ignored";
    mcast_debug_level = 0, "Accepted in place of ib_ipoib's, and ignored";
    data_debug_level = 0, "Accepted in place of ib_ipoib's, and ignored";
    cm_data_debug_level = 0, "Accepted in place of ib_ipoib's, and ignored";
}

const NAME: &CStr = c"ipoib_rs";

/// What every interface has a share in.
struct Common {
    tunables: Tunables,
    debugfs: Arc<Directory>,
    watchers: Arc<Watchers>,
    /// Removes children for `delete_child`.
    deletions: OrderedQueue,
}

struct Ipoib {
    ports: PortList<'static>,
    common: Arc<Common>,
    kind: Option<Arc<LinkKind<Interface>>>,
}

impl Client for Ipoib {
    const NAME: &'static CStr = NAME;
    type Attachment = KVec<netdev::Registration<Interface>>;

    fn attach(&self, device: &Arc<rdma::Device>) -> Result<Self::Attachment> {
        let mut attached = KVec::new();
        let name = device.name()?;
        for port in device.ports().filter(link::is_supported) {
            let (name, number) = (&*name, port.number());
            let requirements = [
                (
                    self.ports
                        .contains(name.to_bytes(), number, port.is_infiniband()),
                    "it is not in ports=",
                ),
                (device.has_multicast(), "the adapter has no multicast"),
                (
                    device.can_reset_queue_pairs(),
                    "the adapter cannot restart a queue pair",
                ),
            ];
            if let Some((_, reason)) = requirements.into_iter().find(|(is_met, _)| !is_met) {
                pr_info!("no interface for {name} port {number}: {reason}\n");
                continue;
            }
            match port::attach(&port, &self.common, self.kind.clone()) {
                Ok(port) => attached.push(port, GFP_KERNEL)?,
                Err(error) => pr_warn!("no interface for {name} port {number}: {error:?}\n"),
            }
        }
        Ok(attached)
    }

    fn find_netdev(attached: &Self::Attachment, request: &ConnectRequest) -> Option<LowerDevice> {
        attached
            .iter()
            .find_map(|port| port.driver().find_netdev(request))
    }
}

struct Module {
    _client: Registration<Ipoib>,
    _notifier: Subscription<Watchers>,
}

fn chosen_ports() -> Result<PortList<'static>> {
    let text = ports.get().to_str().map_err(|_| "that");
    text.and_then(PortList::parse).map_err(|item| {
        pr_err!("ports: '{item}' is not DEVICE or DEVICE:PORT, with ports numbered from 1\n");
        EINVAL
    })
}

/// Owning the kind also keeps `ib_ipoib` out, loaded before us or after. Its `ip link add` would take our interface for
/// one of its own and crash, and it would answer `rdma_cm` for our addresses.
fn claim_kind() -> Result<Arc<LinkKind<Interface>>> {
    LinkKind::claim().map_err(|error| {
        if error != EEXIST {
            return error;
        }
        pr_err!(
            "ib_ipoib is loaded: run 'rmmod ib_ipoib' first (or, only for tests, give coexist=1)\n"
        );
        EBUSY
    })
}

impl kernel::Module for Module {
    fn init(_: &'static ThisModule) -> Result<Self> {
        let tunables = Tunables::new(
            send_queue_size.get(),
            recv_queue_size.get(),
            tx_signal_rate.get(),
        )
        .with_connections(max_conn_qp.get(), max_nonsrq_conn_qp.get());
        max_conn_qp.set(tunables.max_connections.try_into()?);
        max_nonsrq_conn_qp.set(tunables.max_unshared_connections.try_into()?);
        send_queue_size.set(tunables.send_queue_size.try_into()?);
        recv_queue_size.set(tunables.recv_queue_size.try_into()?);
        tx_signal_rate.set(tunables.rate.get().try_into()?);

        let chosen = chosen_ports()?;
        let kind = (!coexist.get()).then(claim_kind).transpose()?;
        let common = Common {
            tunables,
            debugfs: Arc::new(Directory::new(NAME), GFP_KERNEL)?,
            watchers: Watchers::new()?,
            deletions: OrderedQueue::new(NAME)?,
        };
        Ok(Self {
            _notifier: Subscription::new(common.watchers.clone())?,
            _client: Registration::new(Ipoib {
                ports: chosen,
                common: Arc::new(common, GFP_KERNEL)?,
                kind,
            })?,
        })
    }
}

// SPDX-License-Identifier: GPL-2.0

//! A network: one node of the protocol, and the worker that turns it.

use channel::Endpoint;
use core::net::SocketAddrV4;
use kernel::{
    new_mutex,
    prelude::*,
    sync::{Arc, Mutex},
    time::Delta,
};
use lnd_proto::{
    control::{NetworkStatus, NewNetwork, Text},
    fabric::Fabric,
    tunables::Tunables,
    wire::Incarnation,
    Nid,
};
use netdev::lower::Namespace;
use rdma::Device;
use support::{
    flags::Flags,
    work::{Job, Waker, Worker},
};

use crate::{alarm::Alarm, commands::Caller, fabric::Verbs};

pub(crate) type Node = lnd_proto::node::Node<Verbs, Caller>;

struct Live {
    node: Node,
    alarm: Alarm,
}

#[pin_data]
pub(crate) struct Network {
    pub(crate) nid: Nid,
    pub(crate) interface: Text<16>,
    pub(crate) namespace: Namespace,
    /// Gone once the network has been removed.
    #[pin]
    live: Mutex<Option<KBox<Live>>>,
    waker: Arc<Waker>,
}

impl Network {
    /// Runs `action`, and then a turn, unless the network has been removed.
    pub(crate) fn with_node<R>(&self, action: impl FnOnce(Option<&mut Node>) -> R) -> R {
        let result = action(self.live.lock().as_deref_mut().map(|it| &mut it.node));
        self.waker.wake();
        result
    }

    pub(crate) fn status(&self) -> Option<NetworkStatus> {
        Some(NetworkStatus {
            interface: self.interface,
            ..self.live.lock().as_ref()?.node.status()
        })
    }
}

impl Job for Network {
    fn run(self: &Arc<Self>) -> Option<Delta> {
        let mut live = self.live.lock();
        let Live { node, alarm } = live.as_deref_mut()?;
        alarm.ring_by(node.turn(&mut ())?, || node.fabric().now());
        None
    }
}

/// A network that is in service. Dropping it fails all that is under way.
pub(crate) struct Running {
    pub(crate) network: Arc<Network>,
    pub(crate) device: Arc<Device>,
    _worker: Worker,
}

impl Running {
    pub(crate) fn new(
        namespace: &Namespace,
        new: &NewNetwork,
        tunables: Tunables,
        adapters: &[Arc<Device>],
    ) -> Result<Self> {
        let mut worker = Worker::new(kernel::static_lock_class!())?;
        let waker = worker.waker();
        let flags = Flags::new(tunables.max_connections as usize, waker.clone())?;
        let address = SocketAddrV4::new(new.nid.address(), tunables.service);
        let endpoint = Endpoint::new(
            (namespace.clone(), address),
            adapters,
            crate::connection_options(),
            (flags.clone(), waker.clone()),
        )?;
        let device = endpoint.device().clone();
        let me = Incarnation {
            nid: new.nid,
            stamp: support::micros_since_epoch().max(1),
        };
        let live = Live {
            node: Node::new(Verbs::new(endpoint, flags), me, tunables),
            alarm: Alarm::new(waker.clone())?,
        };
        let live = KBox::new(live, GFP_KERNEL)?;
        let network = pin_init!(Network {
            nid: new.nid,
            interface: new.interface,
            namespace: namespace.clone(),
            live <- new_mutex!(Some(live)),
            waker,
        });
        let network = Arc::pin_init(network, GFP_KERNEL)?;
        worker.start(network.clone())?;
        Ok(Self {
            network,
            device,
            _worker: worker,
        })
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let live = self.network.live.lock().take();
        if let Some(mut live) = live {
            live.node.shut_down(&mut ());
        }
    }
}

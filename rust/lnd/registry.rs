// SPDX-License-Identifier: GPL-2.0

//! The networks of every namespace. Each goes with its adapter, or with its namespace.

use kernel::{
    new_mutex,
    prelude::*,
    sync::{Arc, Mutex},
    time::Delta,
};
use lnd_proto::{
    control::{Failure, NewNetwork},
    tunables::Tunables,
};
use netdev::lower::{LowerDevice, Namespace};
use rdma::{
    client::{Client, ConnectRequest},
    Device,
};
use support::work::{Job, Waker};

use crate::network::{Network, Running};

/// How many networks a namespace can have.
const MAX_NETWORKS: usize = 64;
/// How soon a deleted namespace is noticed.
const SWEEP: Delta = Delta::from_secs(2);

struct Members {
    adapters: KVec<Arc<Device>>,
    /// In the order of their NIDs.
    networks: KVec<Running>,
}

#[pin_data]
pub(crate) struct Registry {
    #[pin]
    members: Mutex<Members>,
    janitor: Arc<Waker>,
}

fn explained(error: Error, new: &NewNetwork, port: u16) -> Failure {
    let (interface, address) = (new.interface, new.nid.address());
    match error {
        _ if error == ENOMEM => lnd_proto::Error::NoMemory.into(),
        _ if error == ENODEV || error == EADDRNOTAVAIL => Failure::new(
            "no_device",
            format_args!(
                "no RDMA device has {address}, the address of {interface}: see 'rdma link'; \
                 on RoCE, name the Ethernet device"
            ),
        ),
        _ if error == ENOTSUPP => Failure::new(
            "no_registration",
            format_args!("the RDMA device of {interface} has no fast registration of 1 MiB"),
        ),
        _ if error == EADDRINUSE => Failure::new(
            "port_in_use",
            format_args!(
                "something listens on RDMA port {port} of {address}: choose another --service"
            ),
        ),
        _ if error == EACCES => Failure::new(
            "privileged_port",
            format_args!("port {port} takes CAP_NET_BIND_SERVICE"),
        ),
        _ => Failure::new(
            "device",
            format_args!("cannot listen on {address}: {error:?}"),
        ),
    }
}

impl Registry {
    pub(crate) fn new(janitor: Arc<Waker>) -> impl PinInit<Self> {
        let members = Members {
            adapters: KVec::new(),
            networks: KVec::new(),
        };
        pin_init!(Self { members <- new_mutex!(members), janitor })
    }

    #[allow(clippy::result_large_err)]
    #[inline(never)]
    pub(crate) fn add(&self, namespace: &Namespace, new: &NewNetwork) -> Result<(), Failure> {
        let what = "a network's NID must be of the o2ib kind";
        let name = new
            .nid
            .network()
            .ok_or(lnd_proto::Error::Invalid { what })?;
        let mut members = self.members.lock();
        let all = members.networks.iter().map(|it| &it.network);
        let mut neighbours = all.filter(|it| it.namespace == *namespace);
        if neighbours.clone().count() >= MAX_NETWORKS {
            let message = format_args!("a namespace can have 64 networks");
            return Err(Failure::new("too_many_networks", message));
        }
        if let Some(other) = neighbours.find(|it| it.nid.is_beside(new.nid)) {
            let taken = other.interface;
            return Err(Failure::new(
                "exists",
                format_args!("{name} exists, on {taken}: delete it, or choose another --net"),
            ));
        }

        let tunables = Tunables::new(&new.settings.or(crate::default_settings()));
        let place = members
            .networks
            .partition_point(|it| it.network.nid < new.nid);
        let added = Running::new(namespace, new, tunables, &members.adapters).and_then(|running| {
            members.networks.reserve(1, GFP_KERNEL)?;
            Ok(members.networks.insert_within_capacity(place, running)?)
        });
        self.janitor.wake();
        added.map_err(|error| explained(error, new, tunables.service))
    }

    /// Removes the networks that are `doomed`, and returns how many there were.
    pub(crate) fn remove(&self, doomed: impl Fn(&Running) -> bool) -> usize {
        // The lock stays, so that a network's port is free before another can be added.
        let networks = &mut self.members.lock().networks;
        let before = networks.len();
        networks.retain(|running| !doomed(running));
        before - networks.len()
    }

    /// The first network of `namespace` that is `wanted`.
    pub(crate) fn find(
        &self,
        namespace: &Namespace,
        wanted: impl Fn(&Network) -> bool,
    ) -> Option<Arc<Network>> {
        let members = self.members.lock();
        let mut all = members.networks.iter().map(|it| &it.network);
        all.find(|it| it.namespace == *namespace && wanted(it))
            .cloned()
    }
}

/// A listener keeps its namespace alive, so no notifier can say that its last user has gone.
impl Job for Registry {
    fn run(self: &Arc<Self>) -> Option<Delta> {
        self.remove(|it| !it.network.namespace.is_active());
        let (members, initial) = (self.members.lock(), Namespace::initial());
        let is_needed = members
            .networks
            .iter()
            .any(|it| it.network.namespace != initial);
        is_needed.then_some(SWEEP)
    }
}

pub(crate) struct Adapters(pub(crate) Arc<Registry>);

pub(crate) struct Attachment {
    registry: Arc<Registry>,
    device: Arc<Device>,
}

impl Client for Adapters {
    const NAME: &'static CStr = c"lnd_rs";
    type Attachment = Attachment;

    fn attach(&self, device: &Arc<Device>) -> Result<Attachment> {
        let (registry, device) = (self.0.clone(), device.clone());
        registry
            .members
            .lock()
            .adapters
            .push(device.clone(), GFP_KERNEL)?;
        Ok(Attachment { registry, device })
    }

    fn find_netdev(_: &Attachment, _: &ConnectRequest) -> Option<LowerDevice> {
        None
    }
}

impl Drop for Attachment {
    fn drop(&mut self) {
        let is_ours = |device: &Arc<Device>| Arc::ptr_eq(device, &self.device);
        self.registry
            .members
            .lock()
            .adapters
            .retain(|it| !is_ours(it));
        self.registry.remove(|it| is_ours(&it.device));
    }
}

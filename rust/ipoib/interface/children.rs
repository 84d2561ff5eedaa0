// SPDX-License-Identifier: GPL-2.0

//! Further interfaces on a port. Each has a queue pair of its own, and stays in one partition.

use kernel::{
    prelude::*,
    sync::{atomic::Relaxed, Arc},
};
use netdev::{lower::LowerDevice, Blank, Device, Level, Refusal, Rtnl};
use rdma::client::ConnectRequest;

use super::{Interface, Services};
use crate::{link, wire};

/// Who made an interface.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Origin {
    Port,
    Netlink,
    Sysfs,
}

/// Where an interface comes from.
pub(crate) struct Lineage {
    pub(super) origin: Origin,
    pub(super) parent: Option<Arc<Interface>>,
    pub(super) wishes: link::Wishes,
}

impl Lineage {
    /// That of a port's first interface.
    pub(crate) const PORT: Self = Self {
        origin: Origin::Port,
        parent: None,
        wishes: link::Wishes {
            pkey: None,
            guid: None,
        },
    };
}

impl Interface {
    /// Makes and registers a child.
    pub(super) fn create_child(
        self: &Arc<Self>,
        rtnl: &Rtnl,
        blank: Blank<Self>,
        origin: Origin,
        pkey: u16,
    ) -> Result<Arc<Self>, Refusal> {
        let wishes = link::Wishes {
            pkey: Some(link::partition(&self.port, pkey)?),
            guid: match blank.requested_address() {
                Some(address) => link::alias(&self.port, address.gid.guid())?,
                None => self.wishes().guid,
            },
        };
        let lineage = Lineage {
            origin,
            parent: Some(self.clone()),
            wishes,
        };
        let attributes = *self.attributes.lock();
        let (services, child) =
            Services::with_interface(&self.common, &self.port, attributes, blank, lineage)?;
        child.follow(rtnl);
        Device::register_child(rtnl, &child)?;
        services
            .start(&child)
            .inspect_err(|_| child.netdev.unregister_child(rtnl))?;
        Ok(child)
    }

    /// Children go up and down with their parent.
    pub(super) fn lead_children(&self, rtnl: &Rtnl, up: bool) {
        for child in self.netdev.children(rtnl) {
            if let (Err(error), true) = (child.netdev.set_up(rtnl, up), up) {
                let netdev = &child.netdev;
                netdev.log(
                    Level::Warning,
                    fmt!("cannot follow its parent up: {error:?}"),
                );
            }
        }
    }

    /// Gives this interface and its children another of the port's GUIDs.
    pub(super) fn use_guid(self: &Arc<Self>, rtnl: &Rtnl, guid: Option<u64>) {
        self.guid.store(guid.unwrap_or(0), Relaxed);
        self.follow(rtnl);
        for child in self.netdev.children(rtnl) {
            child.use_guid(rtnl, guid);
        }
    }

    /// The device, of this interface or a child, that an `rdma_cm` connection is for.
    pub(crate) fn find_netdev(&self, request: &ConnectRequest) -> Option<LowerDevice> {
        let (mut count, mut first, mut addressed) = (0, None, None);
        let mut consider = |interface: &Self| {
            if !interface.is_target_of(request) {
                return;
            }
            count += 1;
            let netdev = &interface.netdev;
            first = first.take().or_else(|| netdev.addressed_device());
            addressed = addressed
                .take()
                .or_else(|| netdev.device_with(request.address?));
        };
        consider(self);
        self.netdev.for_each_child(&mut consider);
        // Interfaces that share a partition and a GID differ only in their IP addresses.
        if count > 1 && request.address.is_some() {
            addressed
        } else {
            first
        }
    }

    fn is_target_of(&self, request: &ConnectRequest) -> bool {
        let identity = *self.identity.lock();
        request.port == self.port.number()
            && wire::full_pkey(request.pkey) == Some(identity.pkey)
            && request.gid.is_none_or(|gid| gid == identity.gid)
    }
}

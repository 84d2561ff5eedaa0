// SPDX-License-Identifier: GPL-2.0

//! A link on a RoCE v2 port. The Ethernet and IPv4 below it are the *underlay*.

use kernel::{prelude::*, sync::Arc};
use netdev::{
    lower::{LowerDevice, Membership, Name},
    Rtnl,
};
use rdma::{
    roce::{RouteQuery, SourceGid},
    ud::{Attachment, QueuePair},
    AddressHandle, Gid, Path, Port, PortAttributes,
};

use super::{Identity, Link, Parameters, Problem};
use crate::{
    events::Events,
    wire::{self, Encapsulation},
};

mod mapping;

use mapping::Destination;

const IPV6_MIN_MTU: u32 = 1280;

/// The device and address that we send from.
struct Underlay {
    device: LowerDevice,
    source: SourceGid,
    mac: [u8; 6],
    mtu: u32,
    name: Name,
}

pub(crate) struct Roce {
    port: Port,
    pair: Arc<QueuePair>,
    events: Arc<Events>,
    underlay: Result<Underlay, Problem>,
    epoch: u32,
    groups: KVec<(Membership, Attachment)>,
    queries: KVec<(Gid, RouteQuery)>,
}

impl Roce {
    pub(crate) fn new(port: Port, pair: Arc<QueuePair>, events: Arc<Events>) -> Self {
        Self {
            port,
            pair,
            events,
            underlay: Err(Problem::NoUnderlay),
            epoch: 0,
            groups: KVec::new(),
            queries: KVec::new(),
        }
    }

    /// Chooses an IPv4 address: the one in use, else one of the port's own device, else one of a
    /// VLAN on that.
    fn survey(&self, rtnl: &Rtnl, attributes: &PortAttributes) -> Result<Underlay, Problem> {
        let base = self
            .port
            .netdev()
            .filter(|base| base.ethernet_address(rtnl).is_some());
        self.events
            .watch([base.as_ref().map(LowerDevice::id), None]);
        let base = base.ok_or(Problem::NoUnderlay)?;

        let in_use = self.underlay.as_ref().ok().map(|underlay| &underlay.source);
        let (source, device) = SourceGid::all(&self.port, attributes)
            .filter(|source| source.gid().to_ipv4().is_some())
            .filter_map(|source| source.netdev().map(|device| (source, device)))
            .filter(|(_, device)| device.id() == base.id() || device.is_vlan_on(rtnl, &base))
            .min_by_key(|(source, device)| (Some(source) != in_use, device.id() != base.id()))
            .ok_or(Problem::NoUnderlayAddress(base.name(rtnl)))?;
        self.events.watch([Some(base.id()), Some(device.id())]);

        Ok(Underlay {
            mac: device.ethernet_address(rtnl).ok_or(Problem::NoUnderlay)?,
            mtu: mapping::datagram_mtu(attributes.active_mtu, device.mtu(rtnl)),
            name: device.name(rtnl),
            device,
            source,
        })
    }

    fn source(&self) -> Result<&SourceGid> {
        self.underlay
            .as_ref()
            .map(|underlay| &underlay.source)
            .map_err(|_| ENETDOWN)
    }

    /// The adapter filters by group, but only the underlay's IP stack speaks IGMP for it.
    fn join_groups(&mut self, rtnl: &Rtnl) -> Result {
        let device = &self.underlay.as_ref().map_err(|_| ENETDOWN)?.device;
        let groups = [mapping::BROADCAST_GROUP, mapping::MULTICAST_GROUP];
        for group in groups.into_iter().skip(self.groups.len()) {
            self.groups.reserve(1, GFP_KERNEL)?;
            let attachment = self.pair.attach(Gid::from_ipv4(group), 0)?;
            self.groups
                .push_within_capacity((device.join(rtnl, group)?, attachment))?;
        }
        Ok(())
    }
}

impl Link for Roce {
    fn update(&mut self, rtnl: &Rtnl, attributes: &PortAttributes) -> Identity {
        let new = self.survey(rtnl, attributes);
        let is_same = matches!(
            (&self.underlay, &new),
            (Ok(old), Ok(new)) if old.source == new.source && old.mac == new.mac
        );
        if !is_same {
            self.disconnect(rtnl);
            self.epoch = self.epoch.wrapping_add(1);
        }
        self.underlay = new;

        let underlay = self.underlay.as_ref();
        Identity {
            gid: underlay.map_or(Gid::default(), |underlay| underlay.source.gid()),
            mtu: underlay.map_or(attributes.active_mtu, |underlay| underlay.mtu),
        }
    }

    fn connect(&mut self, rtnl: &Rtnl) -> Result<Parameters, Problem> {
        let underlay = self.underlay.as_ref().map_err(|problem| *problem)?;
        if !underlay.device.is_running() {
            return Err(Problem::UnderlayDown(underlay.device.name(rtnl)));
        }
        let gid = underlay.source.gid();
        let parameters = Parameters {
            gid,
            broadcast: Gid::from_ipv4(mapping::BROADCAST_GROUP),
            mtu: underlay.mtu,
            qkey: mapping::QKEY,
            pkey_index: (self.port.find_pkey(wire::DEFAULT_PKEY))
                .map_err(|error| Problem::Failed("find the default P_Key", error))?,
            loopback: Path {
                destination: gid,
                mac: underlay.mac,
                hop_limit: 1,
            },
            epoch: self.epoch,
        };
        self.join_groups(rtnl)
            .map_err(|error| Problem::Failed("join the underlay's groups", error))?;
        Ok(parameters)
    }

    fn disconnect(&mut self, rtnl: &Rtnl) {
        for (membership, _attachment) in self.groups.drain_all() {
            membership.leave(rtnl);
        }
    }

    fn complaint(&self) -> Option<Problem> {
        let underlay = self.underlay.as_ref().ok()?;
        let mtu = underlay.mtu.saturating_sub(Encapsulation::LEN as u32);
        (mtu < IPV6_MIN_MTU).then_some(Problem::MtuTooSmall(mtu, underlay.name))
    }

    fn resolve(&mut self, destination: Gid) -> Result<Option<Path>> {
        match Destination::of(destination).ok_or(EHOSTUNREACH)? {
            Destination::Group(group) => Ok(Some(mapping::group_path(group))),
            Destination::Host(host) => {
                let waker = self.events.waker.clone();
                let query = RouteQuery::start(self.source()?, host, waker)?;
                self.queries.push((destination, query), GFP_KERNEL)?;
                Ok(None)
            }
        }
    }

    fn next_resolved(&mut self) -> Option<(Gid, Result<Path>)> {
        let mut queries = self.queries.iter_mut().enumerate();
        let (index, outcome) =
            queries.find_map(|(index, (_, query))| Some((index, query.poll()?)))?;
        Some((self.queries.remove(index).ok()?.0, outcome))
    }

    fn cancel_resolving(&mut self) {
        self.queries = KVec::new();
    }

    fn handle(&self, path: Path) -> Result<Arc<AddressHandle>> {
        AddressHandle::new(self.pair.domain(), self.source()?, path)
    }
}

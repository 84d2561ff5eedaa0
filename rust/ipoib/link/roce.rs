// SPDX-License-Identifier: GPL-2.0

//! A link on a RoCE v2 port. The Ethernet and IPv4 below it are the *underlay*.

use core::net::Ipv4Addr;
use kernel::{fmt, prelude::*, sync::Arc, time::Delta};
use netdev::{
    lower::{LowerDevice, Membership, Name},
    Rtnl,
};
use rdma::{
    roce::RouteQuery,
    ud::{Attachment, QueuePair},
    Gid, Path, Port, PortAttributes, RocePath, SourceGid,
};

use super::{Answer, Answers, Identity, Link, Parameters, Wishes};
use crate::{
    events::Events,
    problem::Problem,
    wire::{self, Encapsulation},
};

mod mapping;

use mapping::Destination;

const IPV6_MIN_MTU: u32 = 1280;
const GROUPS: [Ipv4Addr; 2] = [mapping::BROADCAST_GROUP, mapping::MULTICAST_GROUP];

/// The device and address that we send from.
struct Underlay {
    device: LowerDevice,
    source: SourceGid,
    mac: [u8; 6],
    mtu: u32,
    name: Name,
}

pub(super) struct Roce {
    port: Port,
    pair: Arc<QueuePair>,
    events: Arc<Events>,
    underlay: Result<Underlay, Problem>,
    groups: KVec<(Membership, Attachment)>,
    queries: KVec<(Gid, RouteQuery)>,
}

impl Roce {
    pub(super) fn new(port: Port, pair: Arc<QueuePair>, events: Arc<Events>) -> Self {
        Self {
            port,
            pair,
            events,
            underlay: Err(Problem::NoUnderlay),
            groups: KVec::new(),
            queries: KVec::new(),
        }
    }

    /// Chooses an IPv4 address: the one in use, else one of the port's own device or its bond,
    /// else one of a VLAN on that.
    fn survey(&self, rtnl: &Rtnl, attributes: &PortAttributes) -> Result<Underlay, Problem> {
        let own = self
            .port
            .netdev()
            .filter(|own| own.ethernet_address(rtnl).is_some());
        let own_id = own.as_ref().map_or(Events::ANY_DEVICE, LowerDevice::id);
        self.events.watch([own_id; 2]);
        let base = own.ok_or(Problem::NoUnderlay)?.or_bond(rtnl);

        let in_use = self.underlay.as_ref().ok().map(|underlay| &underlay.source);
        let (source, device) = SourceGid::all_roce_v2(&self.port, attributes)
            .filter(|source| source.gid().to_ipv4().is_some())
            .filter_map(|source| source.netdev().map(|device| (source, device)))
            .filter(|(_, device)| device.id() == base.id() || device.is_vlan_on(rtnl, &base))
            .min_by_key(|(source, device)| (Some(source) != in_use, device.id() != base.id()))
            .ok_or(Problem::NoUnderlayAddress(base.name(rtnl)))?;
        self.events.watch([own_id, device.id()]);

        Ok(Underlay {
            mac: device.ethernet_address(rtnl).ok_or(Problem::NoUnderlay)?,
            mtu: mapping::datagram_mtu(attributes.active_mtu, device.mtu(rtnl)),
            name: device.name(rtnl),
            device,
            source,
        })
    }

    fn query_route(&mut self, destination: Gid, host: Ipv4Addr) -> Result {
        let source = &self.underlay.as_ref().map_err(|_| ENETDOWN)?.source;
        let query = RouteQuery::start(source, host, self.events.path_answered.clone())?;
        Ok(self.queries.push((destination, query), GFP_KERNEL)?)
    }

    /// The adapter filters by group, but only the underlay's IP stack speaks IGMP for it.
    fn join_groups(&mut self, rtnl: &Rtnl) -> Result {
        let device = &self.underlay.as_ref().map_err(|_| ENETDOWN)?.device;
        for group in GROUPS.into_iter().skip(self.groups.len()) {
            self.groups.reserve(1, GFP_KERNEL)?;
            let attachment = self.pair.attach(Gid::from_ipv4(group), 0)?;
            self.groups
                .push_within_capacity((device.join(rtnl, group)?, attachment))?;
        }
        Ok(())
    }
}

impl Link for Roce {
    fn update(&mut self, rtnl: &Rtnl, attributes: &PortAttributes, _: Wishes) -> Identity {
        let new = self.survey(rtnl, attributes);
        let is_same = matches!(
            (&self.underlay, &new),
            (Ok(old), Ok(new)) if old.source == new.source
        );
        if !is_same {
            self.disconnect(rtnl);
        }
        self.underlay = new;

        let underlay = self.underlay.as_ref();
        Identity {
            gid: underlay.map_or(Gid::default(), |underlay| underlay.source.gid()),
            pkey: wire::DEFAULT_PKEY,
            mtu: underlay.map_or(attributes.active_mtu, |underlay| underlay.mtu),
        }
    }

    fn connect(&mut self, rtnl: &Rtnl) -> Result<Parameters, Problem> {
        let underlay = self.underlay.as_ref().map_err(|problem| *problem)?;
        if !underlay.device.is_running() {
            return Err(Problem::UnderlayDown(underlay.device.name(rtnl)));
        }
        let parameters = Parameters {
            source: underlay.source.clone(),
            lid: 0,
            broadcast: Gid::from_ipv4(mapping::BROADCAST_GROUP),
            mtu: underlay.mtu,
            qkey: mapping::QKEY,
            pkey_index: (self.port.find_pkey(wire::DEFAULT_PKEY))
                .map_err(|error| Problem::Failed("find the default P_Key", error))?,
            pkey: wire::DEFAULT_PKEY,
            loopback: Path::Roce(RocePath {
                destination: underlay.source.gid(),
                mac: underlay.mac,
                hop_limit: 1,
            }),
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

    fn resolve(&mut self, destination: Gid) -> Option<Answer> {
        match Destination::of(destination) {
            Some(Destination::Group(group)) => {
                Some(Answer::Found(Path::Roce(mapping::group_path(group))))
            }
            Some(Destination::Host(host)) => self.query_route(destination, host).err().map(failure),
            None => Some(Answer::Unreachable),
        }
    }

    fn write_groups(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut joined = GROUPS.into_iter().take(self.groups.len());
        joined.try_for_each(|group| f.write_fmt(fmt!("{} member joined\n", Gid::from_ipv4(group))))
    }

    fn cancel_resolving(&mut self) {
        self.queries = KVec::new();
    }

    fn poll(&mut self, answers: &mut Answers<'_>) -> Option<Delta> {
        if self.events.path_answered.take() {
            self.queries.retain(|(destination, query)| {
                let Some(outcome) = query.poll() else {
                    return true;
                };
                answers(
                    *destination,
                    outcome.map(Path::Roce).map_or_else(failure, Answer::Found),
                );
                false
            });
        }
        None
    }
}

fn failure(error: Error) -> Answer {
    match error {
        ENOMEM => Answer::Unknown,
        _ => Answer::Unreachable,
    }
}

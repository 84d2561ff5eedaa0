// SPDX-License-Identifier: GPL-2.0

//! A link on an InfiniBand port (RFC 4391). The subnet administrator supplies paths and groups.

use kernel::{prelude::*, sync::Arc, time::Delta};
use netdev::Rtnl;
use rdma::{
    sa::{self, PathQuery},
    ud::QueuePair,
    Gid, InfinibandPath, Path, Port, PortAttributes, PortState, SourceGid,
};

use super::{Answer, Answers, Identity, Link, Parameters};
use crate::{events::Events, problem::Problem, wire};

mod group;
mod groups;

use groups::Groups;

/// An interface's partition is the first in its port's table.
const PKEY_INDEX: u16 = 0;

/// Who we are on the fabric. Memberships do not outlast a change of it.
#[derive(Clone, PartialEq)]
struct Member {
    source: SourceGid,
    lid: u16,
    pkey: u16,
}

pub(super) struct Infiniband {
    port: Port,
    pair: Arc<QueuePair>,
    events: Arc<Events>,
    member: Result<Member, Problem>,
    identity: Identity,
    port_mtu: u32,
    /// Present while connected.
    groups: Option<Groups>,
    queries: KVec<(Gid, PathQuery)>,
}

impl Infiniband {
    pub(super) fn new(port: Port, pair: Arc<QueuePair>, events: Arc<Events>) -> Self {
        Self {
            port,
            pair,
            events,
            member: Err(Problem::PortDown),
            identity: Identity {
                pkey: wire::DEFAULT_PKEY,
                ..Default::default()
            },
            port_mtu: 0,
            groups: None,
            queries: KVec::new(),
        }
    }

    /// Also notes what it finds in `identity`, which keeps the last values that were known.
    fn survey(&mut self, attributes: &PortAttributes) -> Result<Member, Problem> {
        let source =
            SourceGid::at(&self.port, 0).inspect(|source| self.identity.gid = source.gid());
        let pkey = self.port.pkey(PKEY_INDEX).ok().and_then(wire::full_pkey);
        self.identity.pkey = pkey.unwrap_or(self.identity.pkey);
        match attributes.state {
            PortState::Down => Err(Problem::PortDown),
            PortState::Unconfigured => Err(Problem::PortUnconfigured),
            PortState::Active => Ok(Member {
                source: source.map_err(|error| Problem::Failed("read the port's GID", error))?,
                lid: attributes.lid,
                pkey: pkey.ok_or(Problem::NoPkey)?,
            }),
        }
    }

    fn broadcast(&self) -> Option<sa::Group> {
        self.groups.as_ref()?.broadcast().ok()
    }

    fn query_path(&mut self, destination: Gid) -> Result {
        let member = self.member.as_ref().map_err(|_| ENETDOWN)?;
        let class = self.broadcast().ok_or(ENETDOWN)?.path.traffic_class;
        let news = self.events.path_answered.clone();
        let query = PathQuery::start(&member.source, destination, member.pkey, class, news)?;
        Ok(self.queries.push((destination, query), GFP_KERNEL)?)
    }
}

impl Link for Infiniband {
    fn update(&mut self, rtnl: &Rtnl, attributes: &PortAttributes) -> Identity {
        let member = self.survey(attributes);
        if member != self.member {
            self.disconnect(rtnl);
        }
        self.member = member;
        self.port_mtu = attributes.active_mtu;
        if let Some(mtu) = self.broadcast().and_then(|group| group.mtu()) {
            self.identity.mtu = mtu.min(attributes.max_mtu);
        } else if self.identity.mtu == 0 {
            self.identity.mtu = attributes.max_mtu;
        }
        self.identity
    }

    fn connect(&mut self, _: &Rtnl) -> Result<Parameters, Problem> {
        let member = self.member.clone()?;
        let groups = self.groups.get_or_insert_with(|| {
            Groups::new(member.clone(), self.pair.clone(), self.events.clone())
        });
        let broadcast = groups.broadcast().map_err(|failure| match failure {
            None => Problem::Joining,
            Some(error) if sa::is_refusal(error) => Problem::JoinRefused {
                pkey: member.pkey,
                port_mtu: self.port_mtu,
            },
            Some(ETIMEDOUT | EAGAIN | EIO) => Problem::NoAdministrator,
            Some(error) => Problem::Failed("join the broadcast group", error),
        })?;
        let loopback = InfinibandPath {
            destination: member.source.gid(),
            lid: member.lid,
            service_level: broadcast.path.service_level,
            ..Default::default()
        };
        Ok(Parameters {
            source: member.source,
            lid: member.lid,
            broadcast: broadcast.path.destination,
            mtu: self.identity.mtu,
            qkey: broadcast.qkey,
            pkey: member.pkey,
            pkey_index: PKEY_INDEX,
            loopback: Path::Infiniband(loopback),
        })
    }

    fn disconnect(&mut self, _: &Rtnl) {
        self.groups = None;
    }

    fn complaint(&self) -> Option<Problem> {
        None
    }

    fn resolve(&mut self, destination: Gid) -> Option<Answer> {
        match &mut self.groups {
            Some(groups) if wire::is_group(&destination) => groups.resolve(destination),
            _ => self.query_path(destination).err().map(|_| Answer::Unknown),
        }
    }

    fn cancel_resolving(&mut self) {
        self.queries = KVec::new();
        self.prune(&mut |_| false);
    }

    fn poll(&mut self, answers: &mut Answers<'_>) -> Option<Delta> {
        if self.events.path_answered.take() {
            self.queries.retain(|(destination, query)| {
                let answer = match query.outcome() {
                    None => return true,
                    Some(Ok(path)) => Answer::Found(Path::Infiniband(path)),
                    // Even a refusal may only mean that the administrator has died.
                    Some(Err(_)) => Answer::Unknown,
                };
                answers(*destination, answer);
                false
            });
        }
        self.groups.as_mut()?.poll(answers)
    }

    fn subscribe(&mut self, wanted: &mut dyn Iterator<Item = Gid>) -> Result {
        self.groups
            .as_mut()
            .map_or(Ok(()), |groups| groups.subscribe(wanted))
    }

    fn prune(&mut self, is_in_use: &mut dyn FnMut(&Gid) -> bool) {
        if let Some(groups) = &mut self.groups {
            groups.prune(is_in_use);
        }
    }

    fn retry_now(&mut self) {
        if let Some(groups) = &mut self.groups {
            groups.retry_now();
        }
    }
}

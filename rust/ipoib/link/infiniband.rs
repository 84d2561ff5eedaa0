// SPDX-License-Identifier: GPL-2.0

//! A link on an InfiniBand port (RFC 4391). The subnet administrator supplies paths and groups.

use kernel::{fmt, prelude::*, sync::Arc, time::Delta};
use netdev::Rtnl;
use rdma::{
    sa::{self, PathQuery},
    ud::QueuePair,
    Gid, InfinibandPath, Path, Port, PortAttributes, PortState, SourceGid,
};

use super::{Answer, Answers, Identity, Link, Parameters, Wishes};
use crate::{events::Events, problem::Problem, wire};

mod group;
mod groups;
mod ledger;

use group::Context;
use groups::Groups;
pub(crate) use ledger::Ledger;

/// Who we are on the fabric. Memberships do not outlast a change of it.
#[derive(Clone, PartialEq)]
struct Member {
    source: SourceGid,
    lid: u16,
    pkey: u16,
    pkey_index: u16,
}

pub(super) struct Infiniband {
    port: Port,
    pair: Arc<QueuePair>,
    events: Arc<Events>,
    ledger: Arc<Ledger>,
    member: Result<Member, Problem>,
    identity: Identity,
    port_mtu: u32,
    /// Present while connected.
    groups: Option<Groups>,
    queries: KVec<(Gid, PathQuery)>,
}

impl Infiniband {
    pub(super) fn new(
        port: Port,
        pair: Arc<QueuePair>,
        events: Arc<Events>,
        ledger: Arc<Ledger>,
    ) -> Self {
        Self {
            port,
            pair,
            events,
            ledger,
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

    /// Like the next, this notes what it finds in `identity`, which keeps the last that was known.
    fn find_source(
        &mut self,
        attributes: &PortAttributes,
        guid: Option<u64>,
    ) -> Result<SourceGid, Problem> {
        let own = SourceGid::at(&self.port, 0);
        let gid = own.as_ref().map_or(self.identity.gid, SourceGid::gid);
        self.identity.gid = guid.map_or(gid, |guid| gid.with_guid(guid));
        let own = own.map_err(|error| Problem::Failed("read the port's GID", error))?;
        guid.map_or(Ok(own), |guid| {
            SourceGid::all(&self.port, attributes)
                .find(|source| source.gid() == self.identity.gid)
                .ok_or(Problem::NoGuid(guid))
        })
    }

    fn find_pkey_index(&mut self, pkey: Option<u16>) -> Result<u16, Problem> {
        if let Some(pkey) = pkey {
            self.identity.pkey = pkey;
            return self
                .port
                .find_pkey(pkey)
                .map_err(|_| Problem::NotInPartition(pkey));
        }
        let first = self.port.pkey(0).ok().and_then(wire::full_pkey);
        self.identity.pkey = first.ok_or(Problem::NoPkey)?;
        Ok(0)
    }

    fn survey(&mut self, attributes: &PortAttributes, wishes: Wishes) -> Result<Member, Problem> {
        let source = self.find_source(attributes, wishes.guid);
        let pkey_index = self.find_pkey_index(wishes.pkey);
        match attributes.state {
            PortState::Down => Err(Problem::PortDown),
            PortState::Unconfigured => Err(Problem::PortUnconfigured),
            PortState::Active => Ok(Member {
                source: source?,
                lid: attributes.lid,
                pkey: self.identity.pkey,
                pkey_index: pkey_index?,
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
    fn update(&mut self, rtnl: &Rtnl, attributes: &PortAttributes, wishes: Wishes) -> Identity {
        let member = self.survey(attributes, wishes);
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
            Groups::new(Context {
                member: member.clone(),
                pair: self.pair.clone(),
                events: self.events.clone(),
                ledger: self.ledger.clone(),
            })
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
            pkey_index: member.pkey_index,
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

    fn subscribe(&mut self, wanted: &mut dyn Iterator<Item = Gid>, umcast: bool) -> Result<bool> {
        let mut has_all = true;
        if let Some(groups) = &mut self.groups {
            groups.subscribe(wanted, |group| {
                let is_foreign =
                    umcast && !self.ledger.contains(&group) && sa::is_joined(&self.port, group);
                has_all &= !is_foreign;
                is_foreign
            })?;
        }
        Ok(has_all)
    }

    fn write_groups(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut groups = self.groups.iter().flat_map(Groups::iter);
        groups.try_for_each(|group| f.write_fmt(fmt!("{group}\n")))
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

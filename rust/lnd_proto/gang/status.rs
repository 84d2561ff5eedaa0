// SPDX-License-Identifier: GPL-2.0

//! What the scheduler shows of itself.

use super::{GangId, Scheduler, State};
use crate::{
    control::{GangStatus, Text},
    fabric::Memory,
    Nid,
};

/// The accounts of one peer's slots.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    /// By the running gangs.
    pub reserved: u32,
    /// Tickets that are out, and lone transfers that are counted.
    pub in_flight: u32,
}

impl<M: Memory, T> Scheduler<M, T> {
    /// The state of a gang, unless it has been given back.
    pub fn status(&self, GangId(key): GangId) -> Option<GangStatus> {
        let gang = self.gangs.get(key)?;
        let (state, lane) = match gang.state {
            State::Forming => ("forming", None),
            State::Idle => ("idle", None),
            State::Waiting(lane, _) => ("waiting", Some(lane)),
            State::Running => ("running", None),
            State::Stalled(lane) => ("stalled", Some(lane)),
            State::Finishing | State::Ended => ("finishing", None),
        };
        let (peer, members) = (
            |lane| Some(self.lanes.get(lane)?.peer),
            || self.members_of(key),
        );
        Some(GangStatus {
            id: (key.cookie() >> 32) as u32,
            state: Text::of(state),
            waits_for: lane.and_then(peer),
            priority: gang.plan.priority,
            nids: members().filter_map(|it| peer(it.1.lane)).collect(),
            reserved: members().map(|it| it.1.share).sum(),
            in_flight: gang.in_flight,
            sent: members().map(|it| it.1.sent).sum(),
            unsent: gang.unsent,
            preemptions: gang.preemptions,
        })
    }

    /// The gangs from a place in the table on, each with its place.
    pub fn list(&self, first: u32) -> impl Iterator<Item = (u32, GangId)> + '_ {
        let keys = (first as usize..self.gangs.capacity()).filter_map(|it| self.gangs.key_at(it));
        keys.map(|key| (key.index() as u32, GangId(key)))
    }

    /// How the slots of `peer` are used.
    pub fn usage(&self, peer: Nid) -> Usage {
        let lane = self.lanes.find(peer).and_then(|key| self.lanes.get(key));
        lane.map_or(Usage::default(), |lane| Usage {
            reserved: lane.reserved,
            in_flight: lane.in_flight,
        })
    }

    /// How often it has asked whether a gang fits.
    pub fn examined(&self) -> u64 {
        self.examined
    }
}

// SPDX-License-Identifier: GPL-2.0

//! The groups of an interface. The broadcast group comes first: it defines the link, and is the
//! pattern for the others.

use kernel::{prelude::*, time::Delta};
use rdma::{
    sa::{self, PathQuery},
    Gid, Path,
};

use super::group::{Context, Group};
use crate::{
    link::{Answer, Answers},
    wire::{self, HardwareAddress},
};

/// As many as a subnet has multicast LIDs.
const MAX_GROUPS: usize = 16_383;

pub(super) struct Groups {
    broadcast: Group,
    /// The last that was heard of the broadcast group, or the error of the last attempt, if any.
    link: Result<sa::Group, Option<Error>>,
    /// A question that a live administrator always answers, to tell whether a refusal was its.
    probe: Option<PathQuery>,
    /// Sorted by GID.
    others: KVVec<Group>,
    /// Whether some group may be backing off.
    has_deadline: bool,
    context: Context,
}

fn answer(outcome: &Result<sa::Group>) -> Answer {
    match outcome {
        Ok(record) => Answer::Found(Path::Infiniband(record.path)),
        Err(_) => Answer::Unknown,
    }
}

impl Groups {
    pub(super) fn new(context: Context) -> Self {
        let Context { member, events, .. } = &context;
        let mut broadcast = Group::new(HardwareAddress::broadcast(member.pkey).gid, None);
        broadcast.subscribed = true;
        events.subscriptions_changed.raise();
        events.membership_changed.raise();
        Self {
            broadcast,
            link: Err(None),
            probe: None,
            others: KVVec::new(),
            has_deadline: false,
            context,
        }
    }

    pub(super) fn broadcast(&self) -> Result<sa::Group, Option<Error>> {
        self.link
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &Group> {
        Iterator::chain([&self.broadcast].into_iter(), &self.others)
    }

    fn find_or_add(&mut self, gid: Gid) -> Result<&mut Group> {
        let index = match self.others.binary_search_by_key(&gid, |group| group.gid) {
            Ok(index) => index,
            Err(_) if self.others.len() >= MAX_GROUPS => return Err(ENOSPC),
            Err(index) => {
                self.others.reserve(1, GFP_KERNEL)?;
                let group = Group::new(gid, Some(self.context.ledger.enter(gid)?));
                self.others.insert_within_capacity(index, group)?;
                index
            }
        };
        self.others.get_mut(index).ok_or(EINVAL)
    }

    fn changed(&self) {
        self.context.events.membership_changed.raise();
    }

    pub(super) fn resolve(&mut self, gid: Gid) -> Option<Answer> {
        if gid == self.broadcast.gid {
            return Some(answer(&self.link.map_err(|_| ENETDOWN)));
        }
        let is_link_joined = self.broadcast.record().is_some();
        let is_link_failing = self.broadcast.retry_in().is_some();
        let Ok(group) = self.find_or_add(gid) else {
            return Some(Answer::Unknown);
        };
        if group.retry_in().is_some() || is_link_failing {
            return Some(Answer::Unknown);
        }
        group.sending = true;
        let known = group
            .record()
            .filter(|_| is_link_joined)
            .map(|record| answer(&Ok(*record)));
        if known.is_none() {
            self.changed();
        }
        known
    }

    pub(super) fn subscribe(
        &mut self,
        wanted: &mut dyn Iterator<Item = Gid>,
        mut is_left_out: impl FnMut(Gid) -> bool,
    ) -> Result {
        self.changed();
        for group in &mut self.others {
            group.subscribed = false;
        }
        let mut result = Ok(());
        for gid in wanted.filter(wire::is_group) {
            let gid = wire::in_partition(gid, self.context.member.pkey);
            if gid != self.broadcast.gid && !is_left_out(gid) {
                result = self
                    .find_or_add(gid)
                    .map(|group| group.subscribed = true)
                    .and(result);
            }
        }
        result
    }

    pub(super) fn prune(&mut self, is_in_use: &mut dyn FnMut(&Gid) -> bool) {
        for group in &mut self.others {
            group.sending = group.sending && is_in_use(&group.gid);
        }
        self.changed();
    }

    pub(super) fn retry_now(&mut self) {
        self.broadcast.retry_now();
        self.others.iter_mut().for_each(Group::retry_now);
        self.changed();
    }

    pub(super) fn poll(&mut self, answers: &mut Answers<'_>) -> Option<Delta> {
        if !self.context.events.membership_changed.take() && !self.has_deadline {
            return None;
        }
        let broadcast_failed = self.advance_broadcast(answers);

        self.others.retain(|group| group.is_needed());
        if self.others.is_empty() {
            self.others = KVVec::new();
        }
        let pattern = self.broadcast.record();
        for group in self
            .others
            .iter_mut()
            .filter(|group| group.subscribed || group.sending)
        {
            // A group made like an outdated pattern would shut others out, so all wait for it.
            let outcome = match pattern {
                Some(_) => group.advance(&self.context, pattern),
                None => broadcast_failed.then_some(Err(ENETDOWN)),
            };
            if let Some(outcome) = outcome.filter(|_| group.sending) {
                answers(group.gid, answer(&outcome));
            }
        }

        let others = self.others.iter().filter(|_| pattern.is_some());
        let deadline = Iterator::chain(others, [&self.broadcast])
            .filter_map(Group::retry_in)
            .min();
        self.has_deadline = deadline.is_some();
        deadline
    }

    /// Returns whether an attempt has just failed.
    fn advance_broadcast(&mut self, answers: &mut Answers<'_>) -> bool {
        if let Some(probed) = self.probe.as_ref().and_then(PathQuery::outcome) {
            self.probe = None;
            self.set_link(Err(if probed.is_ok() { EINVAL } else { ETIMEDOUT }));
        }
        let Some(outcome) = self.broadcast.advance(&self.context, None) else {
            return false;
        };
        match outcome {
            Err(error) if sa::is_refusal(error) => {
                let Context { member, events, .. } = &self.context;
                let news = events.membership_changed.clone();
                self.probe =
                    PathQuery::start(&member.source, member.source.gid(), member.pkey, 0, news)
                        .ok();
            }
            _ => {
                self.probe = None;
                self.set_link(outcome);
            }
        }
        answers(self.broadcast.gid, answer(&outcome));
        outcome.is_err()
    }

    /// Switches go on forwarding without a subnet manager, so only its refusal ends the link.
    fn set_link(&mut self, outcome: Result<sa::Group>) {
        if self.link.is_err() || outcome.err().is_none_or(sa::is_refusal) {
            self.link = outcome.map_err(Some);
            self.context.events.link_changed.raise();
        }
    }
}

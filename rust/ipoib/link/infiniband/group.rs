// SPDX-License-Identifier: GPL-2.0

//! Getting and keeping membership of one multicast group.

use kernel::{
    fmt,
    prelude::*,
    sync::Arc,
    time::{Delta, Instant, Monotonic},
};
use rdma::{
    sa::{self, Join, JoinRequest},
    ud::{Attachment, QueuePair},
    Gid,
};

use super::{
    ledger::{self, Ledger},
    Member,
};
use crate::events::Events;

/// The first failure is often only that the core has yet to learn where the administrator is.
const FIRST_BACKOFF: Delta = Delta::from_millis(125);
const LAST_BACKOFF: Delta = Delta::from_secs(16);

/// What joining takes.
pub(super) struct Context {
    pub(super) member: Member,
    pub(super) pair: Arc<QueuePair>,
    pub(super) events: Arc<Events>,
    pub(super) ledger: Arc<Ledger>,
}

enum State {
    Idle,
    Requested {
        join: Join,
        receives: bool,
    },
    /// Fields drop in this order: detach, then leave.
    Joined {
        attachment: Option<Attachment>,
        join: Join,
        record: sa::Group,
    },
    BackingOff {
        since: Instant<Monotonic>,
    },
}

pub(super) struct Group {
    pub(super) gid: Gid,
    /// Whether the stack wants to receive from it. If not, we join only to send.
    pub(super) subscribed: bool,
    /// Whether the transmit path has, or waits for, a path to it.
    pub(super) sending: bool,
    state: State,
    backoff: Delta,
    _entry: Option<ledger::Entry>,
}

impl Group {
    pub(super) fn new(gid: Gid, entry: Option<ledger::Entry>) -> Self {
        Self {
            gid,
            subscribed: false,
            sending: false,
            state: State::Idle,
            backoff: Delta::ZERO,
            _entry: entry,
        }
    }

    /// Its description, while we are a member.
    pub(super) fn record(&self) -> Option<&sa::Group> {
        match &self.state {
            State::Joined { record, .. } => Some(record),
            _ => None,
        }
    }

    /// How long until the next attempt, if the last one failed.
    pub(super) fn retry_in(&self) -> Option<Delta> {
        match self.state {
            State::BackingOff { since } => Some(self.backoff - since.elapsed()),
            _ => None,
        }
    }

    pub(super) fn retry_now(&mut self) {
        self.backoff = Delta::ZERO;
    }

    /// Whether anybody wants it, or it remembers a failure that should not be repeated yet.
    pub(super) fn is_needed(&self) -> bool {
        self.subscribed || self.sending || self.retry_in().is_some_and(|wait| wait > Delta::ZERO)
    }

    /// Moves towards membership, and returns the outcome of an attempt that has just ended.
    pub(super) fn advance(
        &mut self,
        context: &Context,
        like: Option<&sa::Group>,
    ) -> Option<Result<sa::Group>> {
        let outcome = self.step(context, like).transpose()?;
        if outcome.is_ok() {
            self.backoff = Delta::ZERO;
        } else {
            context.events.join_failures.add(1);
            self.state = State::BackingOff {
                since: Instant::now(),
            };
            self.backoff = (self.backoff + self.backoff).clamp(FIRST_BACKOFF, LAST_BACKOFF);
        }
        Some(outcome)
    }

    fn step(&mut self, context: &Context, like: Option<&sa::Group>) -> Result<Option<sa::Group>> {
        let must_ask = match &self.state {
            State::Idle => true,
            State::BackingOff { .. } => self.retry_in() <= Some(Delta::ZERO),
            State::Requested { join, receives } => {
                *receives != self.subscribed || join.outcome() == Some(Err(ENETRESET))
            }
            State::Joined {
                attachment, join, ..
            } => attachment.is_some() != self.subscribed || join.outcome() == Some(Err(ENETRESET)),
        };
        if must_ask {
            let request = JoinRequest {
                group: self.gid,
                pkey: context.member.pkey,
                send_only: !self.subscribed,
                like,
            };
            let news = context.events.membership_changed.clone();
            self.state = State::Requested {
                join: Join::start(&context.member.source, request, news)?,
                receives: self.subscribed,
            };
            return Ok(None);
        }

        let State::Requested { join, receives } = &self.state else {
            return Ok(None);
        };
        let Some(record) = join.outcome().transpose()? else {
            return Ok(None);
        };
        let attach = || context.pair.attach(self.gid, record.path.lid);
        let attachment = receives.then(attach).transpose()?;
        if let State::Requested { join, .. } = core::mem::replace(&mut self.state, State::Idle) {
            self.state = State::Joined {
                attachment,
                join,
                record,
            };
        }
        Ok(Some(record))
    }
}

impl fmt::Display for Group {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let role = if self.subscribed {
            "member"
        } else {
            "send-only"
        };
        f.write_fmt(fmt!("{} {role} ", self.gid))?;
        match &self.state {
            State::Idle | State::Requested { .. } => f.write_str("joining"),
            State::Joined { record, .. } => write!(f, "joined mlid {:#06x}", record.path.lid),
            State::BackingOff { .. } => f.write_str("failed"),
        }
    }
}

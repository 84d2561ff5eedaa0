// SPDX-License-Identifier: GPL-2.0

//! What the transmit path knows of one peer in connected mode.

use kernel::{
    prelude::*,
    sync::Arc,
    time::{Delta, Instant, Monotonic},
};
use rdma::AddressHandle;
use sendring::Position;

use super::sender::Sender;
use crate::wire::HardwareAddress;

/// A peer that restarts refuses for a moment. A lowered path MTU would outlast that by minutes.
const PATIENCE: Delta = Delta::from_secs(1);
const FIRST_RETRY: Delta = Delta::from_millis(100);
const LONGEST_RETRY: Delta = Delta::from_secs(60);
/// How long one full ring may hold up the packets for every other peer.
const STALL_LIMIT: Delta = Delta::from_secs(1);

pub(super) enum State {
    /// The first packet from this time on asks for a connection.
    Closed(Instant<Monotonic>),
    /// Once one packet has had to wait, all do, so that none is overtaken.
    Connecting {
        has_waiting: bool,
    },
    Ready(KBox<Sender>),
}

#[derive(Clone, Copy)]
pub(super) enum Flow {
    Open,
    /// Its ring has been full since then, and holds up the stack's queue.
    Blocking(Instant<Monotonic>),
    /// That went on for too long, so its packets are dropped instead.
    Stalled,
}

pub(super) struct Connection {
    pub(super) peer: HardwareAddress,
    pub(super) path: Arc<AddressHandle>,
    pub(super) state: State,
    /// The sender of a connection that has ended, until the worker fetches it.
    pub(super) spent: Option<KBox<Sender>>,
    pub(super) flow: Flow,
    /// While the idle timer looks after it: its head at the last tick, if there has been one.
    pub(super) busy: Option<Option<Position>>,
    /// Whether it has been used since the last sweep.
    pub(super) used: bool,
    /// Since when no attempt has led to a connection that works.
    failing_since: Option<Instant<Monotonic>>,
}

impl Connection {
    pub(super) fn new(peer: HardwareAddress, path: Arc<AddressHandle>) -> Self {
        Self {
            peer,
            path,
            state: State::Closed(Instant::now()),
            spent: None,
            flow: Flow::Open,
            busy: None,
            used: true,
            failing_since: None,
        }
    }

    #[inline]
    pub(super) fn sender(&mut self) -> Option<&mut Sender> {
        match &mut self.state {
            State::Ready(sender) => Some(sender),
            _ => None,
        }
    }

    /// Whether senders should be told to fit their packets in datagrams.
    pub(super) fn is_hopeless(&self) -> bool {
        (self.failing_since).is_some_and(|since| since.elapsed() >= PATIENCE)
    }

    /// Notes the failure of an attempt that `began`. Waiting as long again as it has been failing
    /// doubles each pause.
    pub(super) fn fail(&mut self, began: Instant<Monotonic>) {
        let failing_for = self.failing_since.get_or_insert(began).elapsed();
        self.state =
            State::Closed(Instant::now() + failing_for.max(FIRST_RETRY).min(LONGEST_RETRY));
    }

    /// Ends a connection that is ready, and returns whether it was.
    pub(super) fn hang_up(&mut self) -> bool {
        match core::mem::replace(&mut self.state, State::Closed(Instant::now())) {
            State::Ready(sender) => {
                if sender.queue.has_failed() && !sender.has_delivered {
                    self.fail(Instant::now());
                } else {
                    self.failing_since = None;
                }
                self.spent = Some(sender);
                true
            }
            other => {
                self.state = other;
                false
            }
        }
    }

    /// Brings `flow` up to date.
    #[inline]
    pub(super) fn update_flow(&mut self) {
        let is_stopped = self
            .sender()
            .is_some_and(|sender| sender.queue.is_stopped());
        self.flow = match self.flow {
            _ if !is_stopped => Flow::Open,
            Flow::Open => Flow::Blocking(Instant::now()),
            Flow::Blocking(since) if since.elapsed() < STALL_LIMIT => self.flow,
            _ => Flow::Stalled,
        };
    }

    #[inline]
    pub(super) fn is_blocking(&self) -> bool {
        matches!(self.flow, Flow::Blocking(_))
    }
}

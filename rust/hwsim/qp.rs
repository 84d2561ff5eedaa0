// SPDX-License-Identifier: GPL-2.0

//! The adapter's side of a queue pair.

use kernel::{
    list::{self, AtomicTracker, List, ListArc, ListLinks, TryNewListArc},
    prelude::*,
    sync::{
        atomic::{Atomic, Relaxed},
        Arc,
    },
    time::Delta,
};
use provider::{Attributes, Queues, State};

/// What verbs need of a queue pair without locking the subnet.
#[pin_data]
pub(crate) struct Qp {
    #[pin]
    links: ListLinks,
    #[pin]
    tracker: AtomicTracker,
    /// The index of its adapter.
    pub(crate) node: u8,
    pub(crate) number: u32,
    pub(crate) queues: Queues,
    /// Changed only with the subnet locked.
    state: Atomic<State>,
}

list::impl_list_arc_safe! {
    impl ListArcSafe<0> for Qp { tracked_by tracker: AtomicTracker; }
}
list::impl_list_item! {
    impl ListItem<0> for Qp { using ListLinks { self.links }; }
}

impl Qp {
    pub(crate) fn new(node: u8, number: u32, queues: Queues) -> Result<Arc<Self>> {
        let qp = pin_init!(Self {
            links <- ListLinks::new(),
            tracker <- AtomicTracker::new(),
            node,
            number,
            queues,
            state: Atomic::new(State::Reset),
        });
        Arc::pin_init(qp, GFP_KERNEL)
    }

    #[inline]
    pub(crate) fn is_management(&self) -> bool {
        self.queues.service().is_management()
    }

    #[inline]
    pub(crate) fn state(&self) -> State {
        self.state.load(Relaxed)
    }

    pub(crate) fn receives(&self) -> bool {
        use State::*;
        matches!(self.state(), ReadyToReceive | ReadyToSend | SendError)
    }

    /// The right to put it on a list for the engine, unless it is on one.
    #[inline]
    pub(crate) fn ticket(self: &Arc<Self>) -> Option<ListArc<Self>> {
        ListArc::try_from_arc_borrow(self.as_arc_borrow())
    }

    /// Adds it to `list`, unless the engine is going to look at it anyway.
    pub(crate) fn enlist(self: &Arc<Self>, list: &mut List<Self>) {
        if let Some(ticket) = self.ticket() {
            list.push_back(ticket);
        }
    }
}

/// How the oldest request of a reliable connection has fared so far.
#[derive(Clone, Copy, Default)]
pub(crate) struct Attempts {
    pub(crate) timeouts: u8,
    pub(crate) rnr_naks: u8,
    /// When to go on, on the fabric's clock.
    pub(crate) resume: Option<Delta>,
}

/// The rest of a queue pair, which its node keeps.
pub(crate) struct Context {
    pub(crate) qp: Arc<Qp>,
    pub(crate) attributes: Attributes,
    pub(crate) attempts: Attempts,
    /// Whether the one event that the current state can cause has been sent.
    announced: bool,
}

impl Context {
    pub(crate) fn new(qp: Arc<Qp>) -> Self {
        Self {
            qp,
            attributes: Attributes::default(),
            attempts: Attempts::default(),
            announced: false,
        }
    }

    pub(crate) fn enter(&mut self, state: State) {
        if state != self.qp.state() {
            self.qp.state.store(state, Relaxed);
            self.attempts = Attempts::default();
            self.announced = false;
        }
    }

    /// Sends `event`, unless one has been sent in this state.
    pub(crate) fn announce(&mut self, event: provider::QpEvent) {
        if !core::mem::replace(&mut self.announced, true) {
            self.qp.queues.raise(event);
        }
    }
}

// SPDX-License-Identifier: GPL-2.0

//! An adapter as the subnet sees it: its port, its cable, its queue pairs and their completions.

use crate::{
    counters::{Counters, Event},
    faults::Faults,
    port::{capability, info, Port, DEFAULT_PREFIX},
    qp::{Context, Qp},
    sma::{Identity, GUIDS},
};
use kernel::{list::List, prelude::*, rbtree::RBTree, sync::Arc, time::Delta};
use provider::{
    Arrival, Gid, Operation, PortEvent, PortEvents, QpEvent, Receiving, Report, Sending, Service,
    State, Status,
};

/// The part of an adapter that is used without locking the subnet.
pub(crate) struct Panel {
    pub(crate) counters: Counters,
    pub(crate) faults: Faults,
}

pub(crate) struct Node {
    pub(crate) panel: Arc<Panel>,
    pub(crate) identity: Identity,
    pub(crate) port: Port,
    /// The switch's port at the other end of the cable.
    pub(crate) far_end: Port,
    pub(crate) cabled: bool,
    /// Present while the adapter is plugged in.
    pub(crate) events: Option<PortEvents>,
    pub(crate) qps: RBTree<u32, Context>,
    /// Each attachment to a multicast group: the group, its LID and the queue pair.
    pub(crate) attachments: RBTree<(Gid, u16, u32), ()>,
    /// Queue pairs that have just failed, and have requests to flush.
    pub(crate) failed: Option<List<Qp>>,
    /// Until when sends are held back, on the fabric's clock.
    pub(crate) stalled_until: Delta,
    pub(crate) wedged: bool,
}

/// Whether two P_Keys name one partition, of which at least one side is a full member.
pub(crate) fn pkeys_match(a: u16, b: u16) -> bool {
    const FULL: u16 = 0x8000;
    a & !FULL != 0 && a & !FULL == b & !FULL && (a | b) & FULL != 0
}

fn adapter_port(mtu: u8) -> Port {
    let mut port = Port::new(
        mtu,
        capability::SYSTEM_IMAGE_GUID | capability::CLIENT_REREGISTRATION,
    );
    info::GUIDS.set(&mut port.info, GUIDS);
    port
}

impl Node {
    pub(crate) fn new(index: u8, mtu: u8) -> Result<Self> {
        let (counters, faults) = (Counters::new(), Faults::new());
        Ok(Self {
            panel: Arc::new(Panel { counters, faults }, GFP_KERNEL)?,
            identity: Identity::adapter(index)?,
            port: adapter_port(mtu),
            far_end: Port::new(mtu, 0),
            cabled: true,
            events: None,
            qps: RBTree::new(),
            attachments: RBTree::new(),
            failed: None,
            stalled_until: Delta::ZERO,
            wedged: false,
        })
    }

    /// Forgets what an adapter without power forgets. Returns the queue pairs that consumers have
    /// leaked, to be dropped once the subnet is unlocked.
    pub(crate) fn power_off(&mut self) -> RBTree<u32, Context> {
        self.port = adapter_port(self.port.get(info::MTU_SUPPORTED) as u8);
        self.identity.forget(self.identity.port_guid(0));
        self.attachments = RBTree::new();
        self.qps
            .values_mut()
            .for_each(|context| context.enter(State::Reset));
        core::mem::take(&mut self.qps)
    }

    pub(crate) fn raise(&self, event: PortEvent) {
        if let Some(events) = &self.events {
            events.raise(event);
        }
    }

    pub(crate) fn context(&mut self, qp: &Qp) -> Result<&mut Context> {
        self.qps.get_mut(&qp.number).ok_or(ENODEV)
    }

    /// Zero if the entry is free.
    pub(crate) fn gid(&self, index: u16) -> Gid {
        match self.identity.port_guid(index) {
            0 => 0,
            guid => (Gid::from(self.port.get(info::PREFIX)) << 64) | Gid::from(guid),
        }
    }

    pub(crate) fn has_gid(&self, gid: Gid) -> bool {
        let (prefix, guid) = ((gid >> 64) as u64, gid as u64);
        [DEFAULT_PREFIX, self.port.get(info::PREFIX)].contains(&prefix)
            && guid != 0
            && (0..GUIDS).any(|index| self.identity.port_guid(index) == guid)
    }

    /// The first queue pair, numbered `from` or more, that is attached to a group.
    pub(crate) fn attached(&self, group: Gid, lid: u16, from: u32) -> Option<u32> {
        let cursor = self.attachments.cursor_lower_bound(&(group, lid, from))?;
        let &(found_group, found_lid, number) = cursor.current().0;
        ((found_group, found_lid) == (group, lid)).then_some(number)
    }

    pub(crate) fn is_wedged(&self, qp: &Qp) -> bool {
        self.wedged && self.panel.faults.aim_at(Some(qp))
    }

    pub(crate) fn count(&self, qp: &Qp, event: Event, amount: usize) {
        if !qp.is_management() {
            self.panel.counters.add(event, amount);
        }
    }

    /// Finds the queue pair that an incoming message is for, if it can take one.
    pub(crate) fn receiver(&self, number: u32) -> Result<&Context, Event> {
        match self
            .qps
            .get(&number)
            .filter(|context| context.qp.receives())
        {
            Some(context) if self.is_wedged(&context.qp) => Err(Event::Wedged),
            context => context.ok_or(Event::NoQp),
        }
    }

    /// Puts a queue pair into one of the error states, and has its requests flushed.
    pub(crate) fn fail(&mut self, qp: &Arc<Qp>, state: State) {
        if let Ok(context) = self.context(qp) {
            context.enter(state);
            qp.enlist(self.failed.get_or_insert_with(List::new));
        }
    }

    pub(crate) fn complete_send(
        &mut self,
        qp: &Arc<Qp>,
        send: Sending<'_>,
        result: Result<(), Status>,
    ) {
        if result.is_ok() && !matches!(send.operation(), Operation::Local) {
            self.count(qp, Event::Sent, 1);
            self.count(qp, Event::SentBytes, send.size());
            self.count(qp, Event::Inline, send.is_inline().into());
            let offloaded = matches!(send.operation(), Operation::Datagram(it) if it.checksum);
            self.count(qp, Event::Checksummed, offloaded.into());
        }
        let on_error = match qp.queues.service() {
            Service::Reliable => State::Error,
            _ => State::SendError,
        };
        self.conclude(qp, Event::SendCompletion, result, on_error, || {
            send.complete(result)
        });
    }

    pub(crate) fn complete_receive(
        &mut self,
        qp: &Arc<Qp>,
        receive: Receiving<'_>,
        result: Result<Arrival, Status>,
    ) {
        let outcome = result.map(drop);
        self.conclude(qp, Event::ReceiveCompletion, outcome, State::Error, || {
            receive.complete(result)
        });
    }

    fn conclude(
        &mut self,
        qp: &Arc<Qp>,
        kind: Event,
        result: Result<(), Status>,
        on_error: State,
        complete: impl FnOnce() -> Report,
    ) {
        match result {
            Ok(()) => {}
            Err(Status::Flushed) => self.count(qp, Event::FlushCompletion, 1),
            Err(_) => {
                self.count(qp, Event::ErrorCompletion, 1);
                self.fail(qp, on_error);
            }
        }
        match complete() {
            Report::Silent => {}
            Report::Queued => self.count(qp, kind, 1),
            Report::Interrupted => {
                self.count(qp, kind, 1);
                self.count(qp, Event::Interrupt, 1);
            }
            Report::Lost => {
                self.count(qp, Event::Overrun, 1);
                if qp.state() != State::Error {
                    self.fail(qp, State::Error);
                    qp.queues.raise(QpEvent::Fatal);
                }
            }
        }
    }

    /// Flushes one request of a queue pair that is in an error state. Returns whether it had one.
    pub(crate) fn flush(&mut self, qp: &Arc<Qp>) -> bool {
        if let Some(send) = qp.queues.next_send() {
            self.complete_send(qp, send, Err(Status::Flushed));
            return true;
        }
        if qp.state() != State::Error {
            return false;
        }
        if qp.queues.uses_srq() {
            if let Ok(context) = self.context(qp) {
                context.announce(QpEvent::LastRequestReached);
            }
            return false;
        }
        let receive = qp.queues.next_receive();
        receive
            .map(|it| self.complete_receive(qp, it, Err(Status::Flushed)))
            .is_some()
    }
}

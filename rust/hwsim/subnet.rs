// SPDX-License-Identifier: GPL-2.0

//! The switch, the adapters and the links between them, and how a message finds its way.

use crate::{
    counters::Event,
    node::Node,
    port::{Frame, Port, PERMISSIVE_LID},
    qp::Qp,
    settings::{Settings, MAX_MTU},
    switch::Switch,
};
use kernel::{list::List, prelude::*, sync::Arc, time::Delta};
use provider::{Operation, PortEvent, State, Status};

/// Copying more than this takes a noticeable part of a run.
const LONG_MESSAGE: usize = 1 << 16;

/// Holds the packet that is on its way.
pub(crate) type Wire = [u8; MAX_MTU];

pub(crate) struct Subnet {
    pub(crate) switch: Switch,
    nodes: KVec<Node>,
    /// Whether adapters verify the checksums of datagrams.
    pub(crate) checksum: bool,
}

/// Where a unicast message ends up.
#[derive(Clone, Copy)]
pub(crate) enum Stop {
    Switch,
    Adapter(u8),
}

/// What a queue pair needs next.
pub(crate) enum Progress {
    /// Nothing, until its doorbell rings.
    Idle,
    /// Another step.
    Busy,
    /// Another step, after a look at the clock: this one may have taken long.
    Slow,
    /// Another step, at this time on the fabric's clock.
    Waiting(Delta),
}

impl Subnet {
    pub(crate) fn new(settings: &Settings) -> Result<Self> {
        let mut nodes = KVec::with_capacity(settings.hcas.into(), GFP_KERNEL)?;
        for index in 0..settings.hcas {
            nodes.push_within_capacity(Node::new(index, settings.mtu)?)?;
        }
        Ok(Self {
            switch: Switch::new(settings.hcas, settings.mtu)?,
            nodes,
            checksum: settings.checksum,
        })
    }

    pub(crate) fn node(&mut self, index: u8) -> Result<&mut Node> {
        self.nodes.get_mut(usize::from(index)).ok_or(ENODEV)
    }

    /// The queue pairs that have failed since the last call, and have requests to flush. If there
    /// are any, that includes all of `waiting`, where some of them may be already.
    pub(crate) fn take_failed(&mut self, waiting: &mut List<Qp>) -> List<Qp> {
        let mut failed = List::new();
        for mut list in self.nodes.iter_mut().filter_map(|node| node.failed.take()) {
            failed.push_all_back(&mut list);
            failed.push_all_back(waiting);
        }
        failed
    }

    pub(crate) fn switch_port(&mut self, number: u8) -> Option<&mut Port> {
        match number.checked_sub(1) {
            None => Some(&mut self.switch.port),
            Some(index) => Some(&mut self.node(index).ok()?.far_end),
        }
    }

    /// Takes an adapter's link down, and brings it up again if nothing is in the way.
    pub(crate) fn train_link(&mut self, index: u8) {
        let Ok(node) = self.node(index) else {
            return;
        };
        let enabled = !node.port.is_disabled() && !node.far_end.is_disabled();
        let up = node.cabled && node.events.is_some() && enabled;
        let was_up = node.port.is_up() || node.far_end.is_up();
        if node.port.is_active() {
            node.raise(PortEvent::Error);
        }
        node.port.set_link(up);
        node.far_end.set_link(up);
        if up || was_up {
            self.switch.note_link_change();
            self.report_link_change();
        }
    }

    /// Carries `frame` from an adapter to the switch.
    pub(crate) fn uplink(&mut self, index: u8, frame: Frame) -> Result<(), Event> {
        let node = self.node(index).or(Err(Event::NoRoute))?;
        node.port.transmit(&mut node.far_end, frame)
    }

    /// Carries `frame` out of a port of the switch, and returns the adapter that it reaches.
    pub(crate) fn downlink(&mut self, port: u8, frame: Frame) -> Result<u8, Event> {
        let index = port.wrapping_sub(1);
        let node = self.node(index).or(Err(Event::NoRoute))?;
        node.far_end.transmit(&mut node.port, frame).map(|()| index)
    }

    /// Carries `frame` from the switch to `lid`, by the forwarding table.
    pub(crate) fn forward(&mut self, lid: u16, frame: Frame) -> Result<Stop, Event> {
        let index = match self.switch.unicast_port(lid).ok_or(Event::NoRoute)? {
            0 => return Ok(Stop::Switch),
            port => self.downlink(port, frame)?,
        };
        match self.node(index) {
            Ok(node) if node.port.owns(lid) => Ok(Stop::Adapter(index)),
            _ => Err(Event::NoRoute),
        }
    }

    /// Carries `frame` from adapter `from` to `lid`.
    pub(crate) fn route(&mut self, from: u8, lid: u16, frame: Frame) -> Result<Stop, Event> {
        let port = &self.node(from).or(Err(Event::NoRoute))?.port;
        if port.owns(lid) && (frame.subnet_management || port.is_active()) {
            return Ok(Stop::Adapter(from));
        }
        self.uplink(from, frame)?;
        match lid {
            PERMISSIVE_LID if frame.subnet_management => Ok(Stop::Switch),
            _ => self.forward(lid, frame),
        }
    }

    /// Carries out or flushes the oldest request of `qp`.
    pub(crate) fn step(&mut self, qp: &Arc<Qp>, now: Delta, wire: &mut Wire) -> Result<Progress> {
        let node = self.node(qp.node)?;
        match qp.state() {
            _ if node.is_wedged(qp) => return Ok(Progress::Idle),
            State::ReadyToSend => {}
            State::SendError | State::Error if node.flush(qp) => return Ok(Progress::Busy),
            _ => return Ok(Progress::Idle),
        }
        let Some(send) = qp.queues.next_send() else {
            return Ok(Progress::Idle);
        };
        if now < node.stalled_until && node.panel.faults.aim_at(Some(qp)) {
            return Ok(Progress::Waiting(node.stalled_until));
        }
        if let Some(resume) = node.context(qp)?.attempts.resume.filter(|&it| now < it) {
            return Ok(Progress::Waiting(resume));
        }

        let (faults, mut progress) = (&node.panel.faults, Progress::Busy);
        let result = match send.operation() {
            _ if faults.strike(&faults.send, Some(qp)) => Err(Status::General),
            Operation::Datagram(datagram) => self.send_datagram(qp, &send, datagram, wire)?,
            Operation::Send { .. } | Operation::Write => {
                if send.size() > LONG_MESSAGE {
                    progress = Progress::Slow;
                }
                match self.send_reliably(qp, &send, now, wire)? {
                    Some(result) => result,
                    None => return Ok(progress),
                }
            }
            Operation::Local => send.manage_memory(),
        };
        self.node(qp.node)?.complete_send(qp, send, result);
        Ok(progress)
    }
}

// SPDX-License-Identifier: GPL-2.0

//! Reliable connections.
//!
//! A message moves whole or not at all, and its acknowledgement is never lost.

use crate::{
    counters::Event,
    node::{pkeys_match, Node},
    port::{info, Frame},
    qp::{Attempts, Qp},
    settings::{mtu_bytes, MAX_MTU},
    subnet::{Stop, Subnet, Wire},
};
use kernel::{prelude::*, sync::Arc, time::Delta};
use provider::{Arrival, Attributes, Operation, QpEvent, Sending, Service, State, Status};

/// The longest message. It is copied with interrupts off.
pub(crate) const MAX_MESSAGE: usize = 2 << 20;
const PSN_MASK: u32 = 0xff_ffff;
const RNR_FOR_EVER: u8 = 7;

/// What a responder is told about a message.
struct Message<'a> {
    send: &'a Sending<'a>,
    requester: &'a Attributes,
    source_qp: u32,
    source_lid: u16,
    pkey: u16,
    packets: usize,
}

/// Why a message was not acknowledged.
enum Failure {
    /// It was dropped, and no answer will come.
    Lost,
    /// The responder has no receive request, and asks for this long a pause.
    NotReady(Delta),
    Fatal(Status),
}

/// Decodes the timer of an RNR NAK: 10, 20, 30, 40, 60, 80, 120 us and so on, with zero for 32.
fn rnr_delay(code: u8) -> Delta {
    let code = if code == 0 { 32 } else { code.min(31) };
    Delta::from_micros(match code {
        1 => 10,
        _ if code % 2 == 0 => 10 << (code / 2),
        _ => 15 << (code / 2),
    })
}

/// Moves the message through `wire`, a piece at a time. An error from `store` is returned inside.
fn copy(
    send: &Sending<'_>,
    wire: &mut Wire,
    mut store: impl FnMut(usize, &[u8]) -> Result<(), Status>,
) -> Result<Result<(), Status>, Failure> {
    let size = send.size();
    for offset in (0..size).step_by(MAX_MTU) {
        let piece = &mut wire[..MAX_MTU.min(size - offset)];
        send.read(offset, piece).map_err(Failure::Fatal)?;
        if let Err(status) = store(offset, piece) {
            return Ok(Err(status));
        }
    }
    Ok(Ok(()))
}

impl Node {
    /// Finds the queue pair that is connected to the requester, and expects this very message.
    fn responder(&mut self, message: &Message<'_>) -> Result<(Arc<Qp>, Attributes), Event> {
        let requester = message.requester;
        let context = self.receiver(requester.remote_qp)?;
        let (qp, own) = (context.qp.clone(), context.attributes);
        if !pkeys_match(self.identity.pkey(own.pkey_index), message.pkey) {
            self.port.count_violation(info::PKEY_VIOLATIONS);
            return Err(Event::BadPkey);
        }
        let connected = qp.queues.service() == Service::Reliable
            && (own.path.lid, own.remote_qp) == (message.source_lid, message.source_qp)
            && own.receive_psn == requester.send_psn;
        connected.then_some((qp, own)).ok_or(Event::NoQp)
    }

    fn respond(&mut self, message: &Message<'_>, wire: &mut Wire) -> Result<(), Failure> {
        let (qp, own) = self.responder(message).map_err(|loss| {
            self.panel.counters.count(loss);
            Failure::Lost
        })?;
        match message.send.operation() {
            Operation::Write => self.accept_write(&qp, own.remote_write, message.send, wire)?,
            _ => self.accept_send(&qp, own.rnr_timer, message, wire)?,
        }
        self.count(&qp, Event::Received, 1);
        self.count(&qp, Event::ReceivedBytes, message.send.size());
        if let Ok(context) = self.context(&qp) {
            context.attributes.receive_psn = message.next_psn();
            if qp.state() == State::ReadyToReceive {
                context.announce(QpEvent::Established);
            }
        }
        Ok(())
    }

    fn accept_send(
        &mut self,
        qp: &Arc<Qp>,
        rnr_timer: u8,
        message: &Message<'_>,
        wire: &mut Wire,
    ) -> Result<(), Failure> {
        let Some(receive) = qp.queues.next_receive() else {
            self.count(qp, Event::NoBuffer, 1);
            return Err(Failure::NotReady(rnr_delay(rnr_timer)));
        };
        let faults = &self.panel.faults;
        let stored = match faults.strike(&faults.receive, Some(qp)) {
            true => Err(Status::General),
            false => copy(message.send, wire, |offset, piece| {
                receive.write(offset, piece)
            })?,
        };
        let invalidated = match message.send.operation() {
            Operation::Send { invalidate } => invalidate,
            _ => None,
        };
        let stored =
            stored.and_then(|()| invalidated.map_or(Ok(()), |key| receive.invalidate(key)));
        let arrival = stored.map(|()| Arrival {
            size: message.send.size(),
            source_qp: message.source_qp,
            source_lid: message.source_lid,
            sl: message.requester.path.sl,
            solicited: message.send.solicited(),
            invalidated,
            ..Default::default()
        });
        self.complete_receive(qp, receive, arrival);
        stored.map_err(|status| match status {
            Status::LocalLength => Failure::Fatal(Status::RemoteInvalidRequest),
            _ => Failure::Fatal(Status::RemoteOperation),
        })
    }

    /// The key of an empty write is not checked, as the specification has it.
    fn accept_write(
        &mut self,
        qp: &Arc<Qp>,
        allowed: bool,
        send: &Sending<'_>,
        wire: &mut Wire,
    ) -> Result<(), Failure> {
        let stored = match allowed {
            true => copy(send, wire, |offset, piece| {
                send.write_to(&qp.queues, offset, piece)
            })?,
            false => Err(Status::RemoteAccess),
        };
        stored.map_err(|status| {
            self.fail(qp, State::Error);
            qp.queues.raise(QpEvent::AccessError);
            Failure::Fatal(status)
        })
    }
}

impl Message<'_> {
    fn next_psn(&self) -> u32 {
        self.requester.send_psn.wrapping_add(self.packets as u32) & PSN_MASK
    }
}

impl Subnet {
    /// Tries the oldest request of a connection. Returns its result, or nothing if it has to wait.
    pub(crate) fn send_reliably(
        &mut self,
        qp: &Qp,
        send: &Sending<'_>,
        now: Delta,
        wire: &mut Wire,
    ) -> Result<Option<Result<(), Status>>> {
        let node = self.node(qp.node)?;
        let context = node.context(qp)?;
        let (own, mut attempts) = (context.attributes, context.attempts);
        let message = Message {
            send,
            requester: &own,
            source_qp: qp.number,
            source_lid: node.port.source_lid(own.path.source_bits),
            pkey: node.identity.pkey(own.pkey_index),
            packets: send.size().div_ceil(mtu_bytes(own.mtu)).max(1),
        };
        let outcome = if attempts.timeouts > own.retries {
            Err(Failure::Fatal(Status::RetriesExceeded))
        } else if send.size() > MAX_MESSAGE {
            Err(Failure::Fatal(Status::LocalLength))
        } else {
            self.carry(qp.node, &message, wire)
        };

        let node = self.node(qp.node)?;
        let pause = match outcome {
            Ok(()) => {
                let context = node.context(qp)?;
                context.attributes.send_psn = message.next_psn();
                context.attempts = Attempts::default();
                return Ok(Some(Ok(())));
            }
            Err(Failure::Fatal(status)) => return Ok(Some(Err(status))),
            Err(Failure::NotReady(pause)) if own.rnr_retries == RNR_FOR_EVER => pause,
            Err(Failure::NotReady(pause)) if attempts.rnr_naks < own.rnr_retries => {
                attempts.rnr_naks += 1;
                pause
            }
            Err(Failure::NotReady(_)) => return Ok(Some(Err(Status::RnrRetriesExceeded))),
            Err(Failure::Lost) if own.timeout == 0 => Delta::from_secs(u32::MAX.into()),
            Err(Failure::Lost) => {
                attempts.timeouts += 1;
                Delta::from_nanos(4096 << own.timeout)
            }
        };
        attempts.resume = Some(now + pause);
        node.context(qp)?.attempts = attempts;
        node.count(qp, Event::Retry, (attempts.timeouts <= own.retries).into());
        Ok(None)
    }

    fn carry(&mut self, from: u8, message: &Message<'_>, wire: &mut Wire) -> Result<(), Failure> {
        let frame = Frame {
            subnet_management: false,
            multicast: false,
            packets: message.packets,
            bytes: message.send.size(),
        };
        let loss = match self.route(from, message.requester.path.lid, frame) {
            Ok(Stop::Adapter(index)) => {
                return self
                    .node(index)
                    .or(Err(Failure::Lost))?
                    .respond(message, wire)
            }
            Ok(Stop::Switch) => Event::NoQp,
            Err(loss) => loss,
        };
        self.node(from)
            .or(Err(Failure::Lost))?
            .panel
            .counters
            .count(loss);
        Err(Failure::Lost)
    }
}

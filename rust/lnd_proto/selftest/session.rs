// SPDX-License-Identifier: GPL-2.0

//! The one session that a server can be in, and the counters that its console reads.
//!
//! A target has nothing to prepare, start or stop, so tests and batches are agreed to and forgotten.

use core::time::Duration;

use super::message::{Command, Envelope, Name, Record, Service, SessionId, Status};
use crate::{fabric::Instant, wire::Writer};

/// How long a session outlasts its console's latest request, as in Lustre.
pub(super) const TIMEOUT: Duration = Duration::from_secs(100);

/// Messages, and their payload.
#[derive(Clone, Copy, Default)]
pub(super) struct Traffic {
    messages: u32,
    bytes: u64,
}

impl Traffic {
    #[inline]
    pub(super) fn count(&mut self, bytes: u32) {
        self.messages = self.messages.wrapping_add(1);
        self.bytes = self.bytes.wrapping_add(bytes.into());
    }
}

/// What has been served since the session began.
#[derive(Default)]
pub(super) struct Counters {
    pub(super) requests: Traffic,
    /// Requests that could not be answered, or only with an error.
    pub(super) dropped: Traffic,
    /// Transfers that failed.
    pub(super) errors: Traffic,
    pub(super) replies: Traffic,
    pub(super) gets: Traffic,
    pub(super) puts: Traffic,
}

impl Counters {
    fn write(&self, running: Duration, out: &mut Writer<'_>) {
        let (errors, dropped) = (self.errors.messages, self.dropped.messages);
        // The framework's: all but the first concern clients.
        out.u32(running.as_millis() as u32).bytes(&[0; 16]);
        // Of calls: failed, made, received, dropped and expired; the bytes got and put.
        out.u32(errors).u32(0).u32(self.requests.messages);
        out.u32(dropped).u32(0);
        out.u64(self.gets.bytes).u64(self.puts.bytes);
        // Of LNet's messages: held, most held, failed, sent, received, routed and dropped; their bytes.
        let sent = self.replies.messages.wrapping_add(self.puts.messages);
        let [sent, received] =
            [sent, self.requests.messages].map(|it| it.wrapping_add(self.gets.messages));
        out.u64(0).u32(errors).u32(sent).u32(received).u64(0);
        out.u64(self.replies.bytes.wrapping_add(self.puts.bytes));
        out.u64(self.requests.bytes.wrapping_add(self.gets.bytes));
    }
}

#[derive(Clone, Copy)]
struct Session {
    id: SessionId,
    name: Name,
    /// It ends once it has been removed as often as it was made.
    holders: u32,
    began: Instant,
    expires: Instant,
}

#[derive(Default)]
pub(super) struct Sessions {
    current: Option<Session>,
    pub(super) counters: Counters,
}

impl Sessions {
    /// Obeys a command, and writes the reply.
    pub(super) fn serve(
        &mut self,
        (id, command): (SessionId, Command),
        now: Instant,
        envelope: &Envelope,
        reply: &mut Record,
    ) {
        self.current.take_if(|it| it.expires <= now);
        let status = self.obey(id, command, now);
        let mut out = envelope.reply(status, reply);
        let Some(session) = &mut self.current else {
            return SessionId::NONE.write(&mut out);
        };
        session.id.write(&mut out);
        if session.id == id {
            session.expires = now + TIMEOUT;
        }
        let (timeout, batches) = (TIMEOUT.as_secs() as u32, 0);
        match command {
            Command::Make { .. } => _ = out.u32(timeout).bytes(session.name.bytes()),
            Command::Debug => _ = out.u32(timeout).u32(batches).bytes(session.name.bytes()),
            Command::Statistics if status == Status::OK => {
                let running = now.saturating_sub(session.began);
                self.counters.write(running, &mut out);
            }
            _ => (),
        }
    }

    fn obey(&mut self, id: SessionId, command: Command, now: Instant) -> Status {
        let is_test = |number| [Service::Bulk as u32, Service::Ping as u32].contains(&number);
        match (command, &mut self.current) {
            (Command::Debug, Some(_)) => Status::OK,
            (Command::Make { .. }, _) if id.console == SessionId::NONE.console => Status::INVALID,
            (Command::Make { .. }, Some(session)) if session.id == id => {
                session.holders = session.holders.saturating_add(1);
                Status::OK
            }
            (Command::Make { force: false, .. }, Some(_)) => Status::BUSY,
            (Command::Make { name, .. }, _) => {
                self.counters = Counters::default();
                self.current = Some(Session {
                    id,
                    name,
                    holders: 1,
                    began: now,
                    expires: now,
                });
                Status::OK
            }
            (_, None) => Status::NO_SESSION,
            (Command::Remove, Some(session)) if session.id != id => Status::BUSY,
            (_, Some(session)) if session.id != id => Status::NO_SESSION,
            (Command::Remove, Some(session)) => {
                session.holders = session.holders.saturating_sub(1);
                self.current.take_if(|it| it.holders == 0);
                Status::OK
            }
            // Any peer could otherwise aim this node's traffic at a third.
            (Command::AddClient, _) => Status::UNSUPPORTED,
            (Command::AddTest { test, .. }, _) if !is_test(test) => Status::INVALID,
            (Command::AddTest { .. } | Command::Batch | Command::Statistics, _) => Status::OK,
        }
    }
}

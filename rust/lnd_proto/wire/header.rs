// SPDX-License-Identifier: GPL-2.0

//! The LNet header, which is always little-endian.

use super::{Reader, Writer, MAX_PAYLOAD};
use crate::{Nid, Violation};

/// The process that every Lustre node runs LNet as.
pub const PID: u32 = 12345;

/// What an answer quotes, to name the operation that awaits it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Handle(pub u64, pub u64);

impl Handle {
    /// In a PUT: no ACK is wanted.
    pub const NONE: Self = Self(u64::MAX, u64::MAX);
}

/// What picks a buffer on the peer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Match {
    /// The service.
    pub portal: u32,
    /// The buffer within it.
    pub bits: u64,
    /// Where in the buffer to begin.
    pub offset: u32,
}

impl Match {
    #[inline(always)]
    fn read(bits: u64, fields: &mut Reader<'_>) -> Result<Self, Violation> {
        Ok(Self {
            bits,
            portal: fields.u32()?,
            offset: fields.u32()?,
        })
    }
}

/// What an LNet message does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Action {
    /// Says how much of a PUT was accepted.
    Ack { bits: u64, accepted: u32 },
    /// Sends the payload, and eight bytes besides.
    Put { to: Match, data: u64 },
    /// Asks for at most `wanted` bytes.
    Get { from: Match, wanted: u32 },
    /// Sends the payload that a GET asked for.
    Reply,
}

/// One end of an LNet message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Process {
    /// Its node.
    pub nid: Nid,
    /// Its number there.
    pub pid: u32,
}

impl From<Nid> for Process {
    fn from(nid: Nid) -> Self {
        Self { nid, pid: PID }
    }
}

/// The start of every LNet message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Header {
    /// Whom it is for.
    pub destination: Process,
    /// Whom an answer goes to.
    pub source: Process,
    /// The length of the payload.
    pub length: u32,
    /// The operation that awaits an answer.
    pub handle: Handle,
    /// What it does.
    pub action: Action,
}

impl Header {
    const LEN: usize = 72;

    /// The header of an answer to this.
    pub fn answer(&self, action: Action, length: u32) -> Self {
        Self {
            destination: self.source,
            source: self.destination,
            length,
            handle: self.handle,
            action,
        }
    }

    #[inline(always)]
    pub(super) fn read(message: &mut Reader<'_>) -> Result<Self, Violation> {
        let mut fields = Reader::new(message.take(Self::LEN)?.rest());
        let (to, from) = (Nid(fields.u64()?), Nid(fields.u64()?));
        let (to_pid, from_pid) = (fields.u32()?, fields.u32()?);
        let (kind, length) = (fields.u32()?, fields.u32()?);
        let handle = Handle(fields.u64()?, fields.u64()?);
        let bits = fields.u64()?;
        let action = match (kind, length) {
            (0, 0) => Action::Ack {
                bits,
                accepted: fields.u32()?,
            },
            (1, ..=MAX_PAYLOAD) => Action::Put {
                data: fields.u64()?,
                to: Match::read(bits, &mut fields)?,
            },
            (2, 0) => Action::Get {
                from: Match::read(bits, &mut fields)?,
                wanted: fields.u32()?,
            },
            (3, ..=MAX_PAYLOAD) => Action::Reply,
            _ => return Err(Violation::Header),
        };
        Ok(Self {
            destination: Process {
                nid: to,
                pid: to_pid,
            },
            source: Process {
                nid: from,
                pid: from_pid,
            },
            length,
            handle,
            action,
        })
    }

    #[inline(always)]
    pub(super) fn write(&self, out: &mut Writer<'_>) {
        let pair = |low: u32, high: u32| u64::from(low) | (u64::from(high) << 32);
        let (kind, words) = match self.action {
            Action::Ack { bits, accepted } => (0, [bits, accepted.into(), 0]),
            Action::Put { to, data } => (1, [to.bits, data, pair(to.portal, to.offset)]),
            Action::Get { from, wanted } => (
                2,
                [from.bits, pair(from.portal, from.offset), wanted.into()],
            ),
            Action::Reply => (3, [0; 3]),
        };
        out.u64(self.destination.nid.0).u64(self.source.nid.0);
        out.u32(self.destination.pid).u32(self.source.pid);
        out.u32(kind).u32(self.length);
        out.u64(self.handle.0).u64(self.handle.1);
        for word in words {
            out.u64(word);
        }
    }
}

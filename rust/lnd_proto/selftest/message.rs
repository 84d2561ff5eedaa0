// SPDX-License-Identifier: GPL-2.0

//! Requests and replies. Each is a record of one length, in its sender's byte order.

use crate::{
    wire::{Match, Reader, Writer, MAX_PAYLOAD},
    Violation,
};

pub(super) const LEN: u32 = 160;
pub(super) type Record = [u8; LEN as usize];
/// Writing one begins with this.
pub(super) const BLANK: Record = [0; LEN as usize];
/// Where a caller awaits its reply, and keeps its data.
pub(super) const CALLER_PORTAL: u32 = 52;
/// The only feature: lengths are in bytes, and not in pages.
pub(super) const FEATURES: u32 = 1;
pub(super) const PING_MAGIC: u32 = 0xbabe_face;

const TEST_PORTAL: u32 = 50;
const CONTROL_PORTAL: u32 = 51;
const MAGIC: u32 = 0xeeb0_f00d;
const VERSION: u32 = 1;
const READ: u32 = 1;
const WRITE: u32 = 2;

/// The first field of a reply: an errno of Linux on x86.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Status(pub(super) u32);

impl Status {
    pub(super) const OK: Self = Self(0);
    pub(super) const NO_SESSION: Self = Self(3);
    pub(super) const IO: Self = Self(5);
    pub(super) const NO_MEMORY: Self = Self(12);
    pub(super) const BUSY: Self = Self(16);
    pub(super) const INVALID: Self = Self(22);
    pub(super) const PROTOCOL: Self = Self(71);
    pub(super) const CORRUPT: Self = Self(74);
    pub(super) const UNSUPPORTED: Self = Self(95);
}

/// Its number is the match bits of its requests.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Service {
    Debug = 0,
    MakeSession = 1,
    RemoveSession = 2,
    Batch = 3,
    AddTest = 4,
    Statistics = 5,
    Bulk = 11,
    Ping = 12,
}

impl Service {
    #[inline]
    pub(super) fn at(place: Match) -> Option<Self> {
        let service = match place.bits {
            0 => Self::Debug,
            1 => Self::MakeSession,
            2 => Self::RemoveSession,
            3 => Self::Batch,
            4 => Self::AddTest,
            5 => Self::Statistics,
            11 => Self::Bulk,
            12 => Self::Ping,
            _ => return None,
        };
        (service.place() == place).then_some(service)
    }

    #[inline]
    pub(super) fn place(self) -> Match {
        let portal = match self {
            Self::Bulk | Self::Ping => TEST_PORTAL,
            _ => CONTROL_PORTAL,
        };
        Match {
            portal,
            bits: self as u64,
            offset: 0,
        }
    }

    /// That of a reply is one more.
    #[inline]
    fn request_type(self) -> u32 {
        match self {
            Self::MakeSession => 0,
            Self::RemoveSession => 2,
            Self::Batch => 4,
            Self::Statistics => 6,
            Self::AddTest => 8,
            Self::Debug => 10,
            Self::Bulk => 12,
            Self::Ping => 14,
        }
    }
}

#[inline]
pub(super) fn at_caller(bits: u64) -> Match {
    Match {
        portal: CALLER_PORTAL,
        bits,
        offset: 0,
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct SessionId {
    pub(super) console: u64,
    pub(super) stamp: u64,
}

impl SessionId {
    pub(super) const NONE: Self = Self {
        console: u64::MAX,
        stamp: u64::MAX,
    };

    fn read(fields: &mut Reader<'_>) -> Result<Self, Violation> {
        Ok(Self {
            console: fields.u64()?,
            stamp: fields.u64()?,
        })
    }

    pub(super) fn write(self, out: &mut Writer<'_>) {
        out.u64(self.console).u64(self.stamp);
    }
}

/// A session's name. It always ends in a NUL, since a console prints it.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Name([u8; 32]);

impl Name {
    pub(super) fn new(text: &[u8]) -> Self {
        let mut name = Self::default();
        for (to, from) in name.0.iter_mut().take(31).zip(text) {
            *to = *from;
        }
        name
    }

    pub(super) fn bytes(&self) -> &[u8] {
        &self.0
    }
}

/// How much of the data is compared.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Check {
    None = 1,
    Simple = 2,
    Full = 3,
}

/// The data of a call.
#[derive(Clone, Copy, Debug)]
pub(super) struct Bulk {
    pub(super) bits: u64,
    /// Whether it goes to the server.
    pub(super) is_write: bool,
    pub(super) len: u32,
    pub(super) check: Check,
}

impl Bulk {
    /// Any other length fails an assertion in Lustre's server.
    pub(super) fn can_have(len: u32) -> bool {
        (1..=MAX_PAYLOAD).contains(&len) && len % 8 == 0
    }

    fn read(fields: &mut Reader<'_>) -> Result<Self, Violation> {
        let (bits, direction, len) = (fields.u64()?, fields.u32()?, fields.u32()?);
        let check = match fields.u32()? {
            // The fourth lets the receiver discard the data.
            1 | 4 => Check::None,
            2 => Check::Simple,
            3 => Check::Full,
            _ => return Err(Violation::Record),
        };
        let is_write = direction == WRITE;
        let bulk = Self {
            bits,
            is_write,
            len,
            check,
        };
        let is_valid = Self::can_have(len) && (is_write || direction == READ);
        is_valid.then_some(bulk).ok_or(Violation::Record)
    }
}

/// What is asked of a session.
#[derive(Clone, Copy, Debug)]
pub(super) enum Command {
    Debug,
    Make { force: bool, name: Name },
    Remove,
    Batch,
    AddTest { test: u32, buffers: u32 },
    AddClient,
    Statistics,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Request {
    Control(SessionId, Command),
    Bulk(Bulk),
    Ping { sequence: u32 },
}

/// What a server needs of a request in order to answer it, even with a refusal.
#[derive(Clone, Copy, Debug)]
pub(super) struct Envelope {
    pub(super) service: Service,
    pub(super) reply_bits: u64,
    features: u32,
}

/// Returns the version, the features and the body.
#[inline]
fn read_head(bytes: &[u8], kind: u32) -> Result<(u32, u32, Reader<'_>), Violation> {
    let mut fields = Reader::after_magic(bytes, MAGIC)?;
    let (version, found, _spare) = (fields.u32()?, fields.u32()?, fields.u64()?);
    let features = fields.u32()?;
    let is_expected = found == kind && bytes.len() == LEN as usize;
    is_expected
        .then_some((version, features, fields))
        .ok_or(Violation::Record)
}

#[inline]
fn write_head(blank: &mut Record, kind: u32, features: u32) -> Writer<'_> {
    let mut out = Writer::new(blank);
    out.u32(MAGIC).u32(VERSION).u32(kind).u64(0).u32(features);
    out
}

impl Request {
    /// The outer error means that there is nobody to answer.
    #[inline]
    pub(super) fn decode(
        service: Service,
        bytes: &[u8],
    ) -> Result<(Envelope, Result<Self, Status>), Violation> {
        let (version, features, mut body) = read_head(bytes, service.request_type())?;
        let envelope = Envelope {
            service,
            reply_bits: body.u64()?,
            features: features & FEATURES,
        };
        let request = match version == VERSION && features == envelope.features {
            true => Self::read(service, &mut body).or(Err(Status::INVALID)),
            false => Err(Status::PROTOCOL),
        };
        Ok((envelope, request))
    }

    #[inline]
    fn read(service: Service, body: &mut Reader<'_>) -> Result<Self, Violation> {
        let control =
            |mut body: Reader<'_>, command| Ok(Self::Control(SessionId::read(&mut body)?, command));
        match service {
            Service::Ping => match (body.u32()?, body.u32()?) {
                (PING_MAGIC, sequence) => Ok(Self::Ping { sequence }),
                _ => Err(Violation::Record),
            },
            Service::Bulk => Bulk::read(body).map(Self::Bulk),
            Service::Debug => control(*body, Command::Debug),
            Service::RemoveSession => control(*body, Command::Remove),
            Service::Batch => control(*body, Command::Batch),
            Service::Statistics => control(*body, Command::Statistics),
            Service::MakeSession => {
                let (id, force) = (SessionId::read(body)?, body.u32()? != 0);
                let name = Name::new(body.rest());
                Ok(Self::Control(id, Command::Make { force, name }))
            }
            Service::AddTest => {
                let (_bulk_bits, id, _batch) = (body.u64()?, SessionId::read(body)?, body.u64()?);
                let (test, buffers, _concurrency) = (body.u32()?, body.u32()?, body.u32()?);
                let command = match body.u8()? {
                    0 => Command::AddTest { test, buffers },
                    _ => Command::AddClient,
                };
                Ok(Self::Control(id, command))
            }
        }
    }

    #[inline]
    pub(super) fn service(&self) -> Service {
        match self {
            Self::Ping { .. } => Service::Ping,
            Self::Bulk(_) => Service::Bulk,
            Self::Control(_, Command::Debug) => Service::Debug,
            Self::Control(_, Command::Make { .. }) => Service::MakeSession,
            Self::Control(_, Command::Remove) => Service::RemoveSession,
            Self::Control(_, Command::Batch) => Service::Batch,
            Self::Control(_, Command::AddTest { .. } | Command::AddClient) => Service::AddTest,
            Self::Control(_, Command::Statistics) => Service::Statistics,
        }
    }

    /// Only what our client asks is written in full.
    #[inline]
    pub(super) fn encode(&self, reply_bits: u64, blank: &mut Record) {
        let mut out = write_head(blank, self.service().request_type(), FEATURES);
        out.u64(reply_bits);
        match *self {
            Self::Ping { sequence } => {
                out.u32(PING_MAGIC).u32(sequence);
            }
            Self::Bulk(bulk) => {
                let direction = if bulk.is_write { WRITE } else { READ };
                out.u64(bulk.bits).u32(direction);
                out.u32(bulk.len).u32(bulk.check as u32);
            }
            Self::Control(id, Command::Make { force, name }) => {
                id.write(&mut out);
                out.u32(force.into()).bytes(name.bytes());
            }
            Self::Control(id, Command::AddTest { test, buffers }) => {
                let (bulk_bits, batch, concurrency) = (0, 1, 1);
                id.write(out.u64(bulk_bits));
                out.u64(batch).u32(test).u32(buffers).u32(concurrency);
            }
            Self::Control(id, _) => id.write(&mut out),
        }
    }
}

impl Envelope {
    /// Begins the reply, whose further fields are zeros unless they are written.
    #[inline]
    pub(super) fn reply<'a>(&self, status: Status, blank: &'a mut Record) -> Writer<'a> {
        let mut out = write_head(blank, self.service.request_type() + 1, self.features);
        out.u32(status.0);
        out
    }
}

/// Returns the status, and the fields that follow it.
#[inline]
pub(super) fn read_reply(
    service: Service,
    bytes: &[u8],
) -> Result<(Status, Reader<'_>), Violation> {
    let (_version, _features, mut body) = read_head(bytes, service.request_type() + 1)?;
    Ok((Status(body.u32()?), body))
}

// SPDX-License-Identifier: GPL-2.0

//! The messages of o2iblnd.

mod cursor;
mod descriptor;
mod header;
mod reject;

pub use cursor::{Reader, Writer};
pub use descriptor::{Descriptor, Fragment};
pub use header::{Action, Handle, Header, Match, Process, PID};
pub use reject::{Reason, Reject};

use core::ops::Range;

use crate::{Nid, Violation};

const MAGIC: u32 = 0x0be9_1b91;
const VERSION: u16 = 0x12;
const LENGTH_FIELD: Range<usize> = 8..12;
const CHECKSUM_FIELD: Range<usize> = 12..16;

/// The size of every receive buffer.
pub const MAX_MESSAGE: usize = 4096;
/// The most payload that travels inside a message.
pub const MAX_IMMEDIATE: u32 = 3976;
/// The most payload of one PUT or GET.
pub const MAX_PAYLOAD: u32 = 1 << 20;
/// The pages of that payload, at the worst alignment.
pub const MAX_FRAGMENTS: u16 = 257;

/// The private data of a request to connect, or of its acceptance.
pub type Greeting = [u8; 56];

/// One run of a node.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Incarnation {
    /// The node.
    pub nid: Nid,
    /// Tells this run from others. Zero means unknown.
    pub stamp: u64,
}

/// What the two sides of a connection agree on.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Terms {
    /// The credits that each starts with.
    pub queue_depth: u16,
    /// The most RDMA WRITEs in one transfer.
    pub max_frags: u16,
}

/// The end of a bulk transfer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ending {
    /// The receiver's name for the transfer.
    pub cookie: u64,
    /// A count of bytes, or a negative errno.
    pub status: i32,
}

/// What a message says.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Body<'a> {
    /// Offers terms.
    ConnectRequest(Terms),
    /// Accepts them, or lower ones.
    ConnectAck(Terms),
    /// Returns credits, or keeps the connection alive.
    Noop,
    /// A whole LNet message.
    Immediate { header: Header, payload: &'a [u8] },
    /// Offers a bulk payload.
    PutRequest { header: Header, cookie: u64 },
    /// Declines it.
    PutNak(Ending),
    /// Says where to write it.
    PutAck {
        source_cookie: u64,
        sink_cookie: u64,
        sink: Descriptor<'a>,
    },
    /// Says that it has been written.
    PutDone(Ending),
    /// Asks for a bulk payload, and says where to write it.
    GetRequest {
        header: Header,
        cookie: u64,
        sink: Descriptor<'a>,
    },
    /// Says that it has been written.
    GetDone(Ending),
}

/// A message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Message<'a> {
    /// The credits that it returns.
    pub credits: u8,
    /// Its sender.
    pub source: Incarnation,
    /// Its receiver.
    pub destination: Incarnation,
    /// What it says.
    pub body: Body<'a>,
}

/// `widen` is how C promotes a `char`: kernels before 6.2 extend its sign on x86.
fn checksum(message: &[u8], widen: impl Fn(u8) -> u32) -> u32 {
    let sum = message.iter().enumerate().fold(0u32, |sum, (at, &byte)| {
        let byte = if CHECKSUM_FIELD.contains(&at) {
            0
        } else {
            byte
        };
        sum.rotate_left(1).wrapping_add(widen(byte))
    });
    sum.max(1)
}

impl Incarnation {
    #[inline(always)]
    fn read(fields: &mut Reader<'_>) -> Result<Self, Violation> {
        Ok(Self {
            nid: Nid(fields.u64()?),
            stamp: fields.u64()?,
        })
    }
}

impl<'a> Message<'a> {
    /// Reads the message at the start of `bytes`.
    #[inline(always)]
    pub fn decode(bytes: &'a [u8]) -> Result<Self, Violation> {
        let mut fields = Reader::after_magic(bytes, MAGIC)?;
        if fields.u16()? != VERSION {
            return Err(Violation::Version);
        }
        let (kind, credits) = (fields.u8()?, fields.u8()?);
        let (length, sum) = (fields.u32()? as usize, fields.u32()?);
        let rest = length.checked_sub(CHECKSUM_FIELD.end);
        let mut fields = fields.take(rest.ok_or(Violation::Length)?)?;
        let whole = bytes.get(..length).unwrap_or_default();
        if sum != 0
            && sum != checksum(whole, u32::from)
            && sum != checksum(whole, |byte| byte as i8 as u32)
        {
            return Err(Violation::Checksum);
        }
        Ok(Self {
            credits,
            source: Incarnation::read(&mut fields)?,
            destination: Incarnation::read(&mut fields)?,
            body: Body::read(kind, &mut fields)?,
        })
    }

    /// Writes it at the start of `buffer`, and returns its length if it fits.
    #[inline(always)]
    pub fn encode(&self, buffer: &mut [u8], with_checksum: bool) -> Option<usize> {
        let mut out = Writer::new(buffer);
        out.u32(MAGIC).u16(VERSION);
        out.u8(self.body.kind()).u8(self.credits).u64(0);
        for end in [self.source, self.destination] {
            out.u64(end.nid.0).u64(end.stamp);
        }
        self.body.write(&mut out);

        let whole = out.finish()?;
        let length = whole.len();
        Writer::new(whole.get_mut(LENGTH_FIELD)?).u32(length as u32);
        if with_checksum {
            let sum = checksum(whole, u32::from);
            Writer::new(whole.get_mut(CHECKSUM_FIELD)?).u32(sum);
        }
        Some(length)
    }
}

impl<'a> Body<'a> {
    #[inline(always)]
    fn kind(&self) -> u8 {
        match self {
            Self::ConnectRequest(_) => 0xc0,
            Self::ConnectAck(_) => 0xc1,
            Self::Noop => 0xd0,
            Self::Immediate { .. } => 0xd1,
            Self::PutRequest { .. } => 0xd2,
            Self::PutNak(_) => 0xd3,
            Self::PutAck { .. } => 0xd4,
            Self::PutDone(_) => 0xd5,
            Self::GetRequest { .. } => 0xd6,
            Self::GetDone(_) => 0xd7,
        }
    }

    #[inline(always)]
    fn read(kind: u8, fields: &mut Reader<'a>) -> Result<Self, Violation> {
        let terms = |fields: &mut Reader<'_>| {
            let terms = Terms {
                queue_depth: fields.u16()?,
                max_frags: fields.u16()?,
            };
            let fits = fields.u32()? as usize <= MAX_MESSAGE;
            fits.then_some(terms).ok_or(Violation::Length)
        };
        let ending = |fields: &mut Reader<'_>| {
            Ok(Ending {
                cookie: fields.cookie()?,
                status: fields.i32()?,
            })
        };
        Ok(match kind {
            0xc0 => Self::ConnectRequest(terms(fields)?),
            0xc1 => Self::ConnectAck(terms(fields)?),
            0xd0 => Self::Noop,
            0xd1 => {
                let header = Header::read(fields)?;
                let payload = fields.take(header.length as usize)?.rest();
                Self::Immediate { header, payload }
            }
            0xd2 => Self::PutRequest {
                header: Header::read(fields)?,
                cookie: fields.cookie()?,
            },
            0xd3 => Self::PutNak(ending(fields)?),
            0xd4 => Self::PutAck {
                source_cookie: fields.cookie()?,
                sink_cookie: fields.cookie()?,
                sink: Descriptor::read(fields)?,
            },
            0xd5 => Self::PutDone(ending(fields)?),
            0xd6 => Self::GetRequest {
                header: Header::read(fields)?,
                cookie: fields.cookie()?,
                sink: Descriptor::read(fields)?,
            },
            0xd7 => Self::GetDone(ending(fields)?),
            _ => return Err(Violation::Kind),
        })
    }

    #[inline(always)]
    fn write(&self, out: &mut Writer<'_>) {
        match self {
            Self::ConnectRequest(terms) | Self::ConnectAck(terms) => {
                out.u16(terms.queue_depth).u16(terms.max_frags);
                out.u32(MAX_MESSAGE as u32);
            }
            Self::Noop => (),
            Self::Immediate { header, payload } => {
                header.write(out);
                out.bytes(payload);
            }
            Self::PutRequest { header, cookie } => {
                header.write(out);
                out.u64(*cookie);
            }
            Self::PutAck {
                source_cookie,
                sink_cookie,
                sink,
            } => sink.write(out.u64(*source_cookie).u64(*sink_cookie)),
            Self::GetRequest {
                header,
                cookie,
                sink,
            } => {
                header.write(out);
                sink.write(out.u64(*cookie));
            }
            Self::PutNak(ending) | Self::PutDone(ending) | Self::GetDone(ending) => {
                out.u64(ending.cookie).i32(ending.status);
            }
        }
    }
}

// SPDX-License-Identifier: GPL-2.0

//! The private data of a refusal to connect.

use super::{Reader, Terms, Writer, MAGIC, MAX_MESSAGE, VERSION};
use crate::Violation;

/// Reserved for a later protocol, and allowed in a refusal.
const FUTURE_MAGIC: u32 = 0x4572_6963;

/// Why a listener refuses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Reason(pub u8);

impl Reason {
    /// The two sides dialled at once, and the requester lost.
    pub const RACE: Self = Self(1);
    /// It is out of memory, or at a limit.
    pub const NO_RESOURCES: Self = Self(2);
    /// The request is malformed, misdirected or not allowed.
    pub const FATAL: Self = Self(3);
    /// It speaks another version.
    pub const VERSION: Self = Self(4);
    /// One side has restarted.
    pub const STALE: Self = Self(5);
    /// It will not work with that many fragments.
    pub const FRAGMENTS: Self = Self(6);
    /// It will not work with that queue depth.
    pub const QUEUE_DEPTH: Self = Self(7);
    /// Its interface is still starting.
    pub const NOT_READY: Self = Self(9);
}

/// A refusal.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Reject {
    /// Why.
    pub reason: Reason,
    /// The listener's stamp, or zero.
    pub stamp: u64,
    /// The listener's limits, or zeros.
    pub limits: Terms,
}

impl Reject {
    /// Its form on the wire.
    pub fn to_bytes(self) -> [u8; 24] {
        let mut bytes = [0; 24];
        let mut out = Writer::new(&mut bytes);
        out.u32(MAGIC).u16(VERSION).u8(self.reason.0).u8(0);
        out.u64(self.stamp);
        out.u16(self.limits.queue_depth).u16(self.limits.max_frags);
        out.u32(MAX_MESSAGE as u32);
        bytes
    }

    /// Reads one from private data, which the connection manager pads.
    pub fn decode(bytes: &[u8]) -> Result<Self, Violation> {
        let mut fields = Reader::after_magic(bytes, MAGIC)
            .or_else(|_| Reader::after_magic(bytes, FUTURE_MAGIC))?;
        if fields.u16()? != VERSION {
            return Err(Violation::Version);
        }
        let (reason, _) = (Reason(fields.u8()?), fields.u8()?);
        Ok(Self {
            reason,
            stamp: fields.u64()?,
            limits: Terms {
                queue_depth: fields.u16()?,
                max_frags: fields.u16()?,
            },
        })
    }
}

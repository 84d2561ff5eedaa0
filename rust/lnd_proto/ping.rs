// SPDX-License-Identifier: GPL-2.0

//! LNet's ping: a GET of the record that lists a node's interfaces.

use crate::{
    wire::{Match, Reader, Writer, MAX_IMMEDIATE, PID},
    Nid, Violation,
};

/// Where the record is.
pub const MATCH: Match = Match {
    portal: 0,
    bits: 1 << 63,
    offset: 0,
};
/// The sink that a ping offers.
pub const SINK: u32 = MAX_IMMEDIATE;
/// The length of our record.
pub const RECORD: u32 = 48;

const MAGIC: u32 = 0x7069_6e67;
const HAS_STATUS: u32 = 2;
const NOT_ROUTING: u32 = 4;
const MULTI_RAIL: u32 = 8;
const UP: u32 = 0x15aa_c0de;
const ENTRY: usize = 16;

/// Writes the record of the node `nid`. Since it is not multi-rail, Lustre pushes it nothing.
pub fn write_record(nid: Nid, buffer: &mut [u8]) {
    let mut out = Writer::new(buffer);
    out.u32(MAGIC).u32(HAS_STATUS | NOT_ROUTING).u32(PID).u32(2);
    // In place of a status, the first entry has the number of the configuration.
    out.u64(Nid::LOOPBACK.0).u32(1).u32(0);
    out.u64(nid.0).u32(UP).u32(0);
}

/// A peer's record.
#[derive(Clone, Copy, Debug)]
pub struct Record<'a> {
    features: u32,
    entries: Reader<'a>,
}

impl<'a> Record<'a> {
    /// Reads it. Entries that did not fit the sink are left out.
    pub fn decode(bytes: &'a [u8]) -> Result<Self, Violation> {
        let read = || {
            let mut fields = Reader::after_magic(bytes, MAGIC)?;
            let (features, _pid, count) = (fields.u32()?, fields.u32()?, fields.u32()?);
            let len = (count as usize).saturating_mul(ENTRY);
            let is_cut = bytes.len() == SINK as usize && len > fields.rest().len();
            let entries = if is_cut { fields } else { fields.take(len)? };
            Ok(Self { features, entries })
        };
        read().map_err(|_: Violation| Violation::Record)
    }

    /// Whether the peer is Lustre, which has been multi-rail since 2.10.
    pub fn is_lustre(&self) -> bool {
        self.features & MULTI_RAIL != 0
    }

    /// Its interfaces, the primary first, without the loopback.
    pub fn nids(&self) -> impl Iterator<Item = Nid> + 'a {
        let mut entries = self.entries;
        core::iter::from_fn(move || entries.take(ENTRY).ok()?.u64().ok().map(Nid))
            .filter(|&nid| nid != Nid::LOOPBACK)
    }
}

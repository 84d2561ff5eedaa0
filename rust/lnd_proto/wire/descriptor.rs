// SPDX-License-Identifier: GPL-2.0

//! Where a peer wants bulk data written.

use super::{Reader, Writer, MAX_FRAGMENTS};
use crate::Violation;

/// One piece of a sink.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Fragment {
    /// An address that only the sink's adapter interprets.
    pub address: u64,
    /// Its size.
    pub length: u32,
}

impl Fragment {
    const LEN: usize = 12;

    /// Its form in a descriptor.
    pub fn to_bytes(self) -> [u8; Self::LEN] {
        let mut bytes = [0; Self::LEN];
        Writer::new(&mut bytes).u32(self.length).u64(self.address);
        bytes
    }
}

/// The fragments of a sink, and their key.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Descriptor<'a> {
    /// The remote key of them all.
    pub key: u32,
    entries: Reader<'a>,
}

impl<'a> Descriptor<'a> {
    /// `entries` is a run of [`Fragment::to_bytes`].
    pub fn new(key: u32, entries: &'a [u8]) -> Self {
        let entries = Reader::new(entries);
        Self { key, entries }
    }

    /// The fragments, in the order to fill them.
    pub fn fragments(&self) -> impl Iterator<Item = Fragment> + 'a {
        let mut entries = self.entries;
        core::iter::from_fn(move || {
            Some(Fragment {
                length: entries.u32().ok()?,
                address: entries.u64().ok()?,
            })
        })
    }

    /// The size of the sink.
    pub fn capacity(&self) -> u64 {
        self.fragments().map(|it| u64::from(it.length)).sum()
    }

    pub(super) fn read(fields: &mut Reader<'a>) -> Result<Self, Violation> {
        let (key, count) = (fields.u32()?, fields.u32()?);
        if !(1..=MAX_FRAGMENTS.into()).contains(&count) {
            return Err(Violation::Descriptor);
        }
        let entries = fields.take(count as usize * Fragment::LEN)?;
        Ok(Self { key, entries })
    }

    pub(super) fn write(&self, out: &mut Writer<'_>) {
        out.u32(self.key).u32(self.fragments().count() as u32);
        for fragment in self.fragments() {
            out.bytes(&fragment.to_bytes());
        }
    }
}

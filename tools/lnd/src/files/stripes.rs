// SPDX-License-Identifier: GPL-2.0

//! Where the pieces of a file lie on its servers.

use lnd_proto::{
    control::Nids,
    wire::{Reader, Writer},
};

/// Two for each of seven servers fit the usual limit on locked memory.
pub(super) const PIECE: usize = 512 << 10;
/// What a stripe begins with. A lone server has the plain file instead.
pub(super) const HEADER: usize = 4096;
const MAGIC: &[u8; 16] = b"lndctl stripe 1\n";

/// A file of `size` bytes on `count` servers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Layout {
    pub(super) size: u64,
    pub(super) count: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Piece {
    pub(super) stripe: usize,
    pub(super) in_stripe: u64,
    pub(super) in_file: u64,
    pub(super) len: usize,
}

impl Layout {
    fn header_len(&self) -> u64 {
        u64::from(self.count > 1) * HEADER as u64
    }

    fn row_len(&self) -> u64 {
        self.count * PIECE as u64
    }

    pub(super) fn rows(&self) -> u64 {
        self.size.div_ceil(self.row_len())
    }

    /// A piece for each server, or fewer at the end.
    pub(super) fn row(self, row: u64) -> impl Iterator<Item = Piece> {
        (0..self.count).map_while(move |stripe| {
            let in_file = (row * self.row_len()).checked_add(stripe * PIECE as u64)?;
            let left = self.size.checked_sub(in_file).filter(|&it| it > 0)?;
            Some(Piece {
                stripe: stripe as usize,
                in_stripe: self.header_len() + row * PIECE as u64,
                in_file,
                len: left.min(PIECE as u64) as usize,
            })
        })
    }

    pub(super) fn pieces_of(&self, stripe: usize) -> u64 {
        (self.stripe_size(stripe) - self.header_len()).div_ceil(PIECE as u64)
    }

    pub(super) fn stripe_size(&self, stripe: usize) -> u64 {
        let whole_rows = self.size / self.row_len();
        let rest = self.row(whole_rows).nth(stripe).map_or(0, |it| it.len);
        self.header_len() + whole_rows * PIECE as u64 + rest as u64
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Header {
    /// The same on all stripes that were stored together.
    pub(super) generation: u64,
    pub(super) layout: Layout,
    pub(super) stripe: u64,
}

impl Header {
    /// The bytes before the padding.
    pub(super) const FIELDS: usize = MAGIC.len() + 32;

    pub(super) fn encode(&self) -> [u8; HEADER] {
        let mut bytes = [0; HEADER];
        let mut out = Writer::new(&mut bytes);
        out.bytes(MAGIC).u64(self.generation).u64(self.layout.size);
        out.u64(self.layout.count).u64(self.stripe);
        bytes
    }

    pub(super) fn decode(bytes: &[u8]) -> Option<Self> {
        let mut fields = Reader::new(bytes.strip_prefix(MAGIC)?);
        let mut next = || fields.u64().ok();
        let (generation, size, count, stripe) = (next()?, next()?, next()?, next()?);
        (stripe < count && (2..=Nids::MAX as u64).contains(&count)).then_some(Self {
            generation,
            layout: Layout { size, count },
            stripe,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pieces_tile_the_file_and_each_stripe() {
        let sizes =
            (0..12).flat_map(|it| [0, 1, PIECE as u64 - 1].map(|odd| it * PIECE as u64 + odd));
        for layout in sizes.flat_map(|size| (1..6).map(move |count| Layout { size, count })) {
            let (mut end, mut ends) = (0, vec![layout.header_len(); layout.count as usize]);
            for piece in (0..layout.rows()).flat_map(|row| layout.row(row)) {
                assert_eq!((piece.in_file, piece.in_stripe), (end, ends[piece.stripe]));
                end += piece.len as u64;
                ends[piece.stripe] += piece.len as u64;
            }
            assert_eq!(end, layout.size);
            assert!((0..ends.len()).all(|it| ends[it] == layout.stripe_size(it)));
        }
    }
}

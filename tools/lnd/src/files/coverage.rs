// SPDX-License-Identifier: GPL-2.0

//! Which bytes of a file have been written.

use std::{collections::BTreeMap, io, ops::Range};

/// A client has no more gaps than pieces under way.
const MAX_RUNS: usize = 256;

/// The end of each run of bytes, by its start. No two touch.
#[derive(Default)]
pub(super) struct Coverage(BTreeMap<u64, u64>);

impl Coverage {
    pub(super) fn add(&mut self, Range { start, end }: Range<u64>) -> io::Result<()> {
        if start == end {
            return Ok(());
        }
        let start = match self.0.range(..end).next_back() {
            Some((_, &last)) if last > start => return Err(io::Error::other("pieces overlap")),
            Some((&first, &last)) if last == start => first,
            _ if self.0.len() < MAX_RUNS || self.0.contains_key(&end) => start,
            _ => return Err(io::Error::other("too many pieces are out of order")),
        };
        let end = self.0.remove(&end).unwrap_or(end);
        self.0.insert(start, end);
        Ok(())
    }

    pub(super) fn is_whole(&self, size: u64) -> bool {
        self.0.iter().eq((size > 0).then_some((&0, &size)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_three_pieces_are_judged_as_by_a_bitmap() {
        const SIZE: u64 = 5;
        let all = || (0..=SIZE).flat_map(|start| (start..=SIZE).map(move |end| start..end));
        for (one, two) in all().flat_map(|one| all().map(move |two| (one.clone(), two))) {
            for three in all() {
                let (mut coverage, mut bits) = (Coverage::default(), 0u32);
                for piece in [one.clone(), two.clone(), three] {
                    let new = (1 << piece.end) - (1 << piece.start);
                    assert_eq!(coverage.add(piece).is_ok(), bits & new == 0);
                    bits |= if bits & new == 0 { new } else { 0 };
                    assert_eq!(coverage.is_whole(SIZE), bits == (1 << SIZE) - 1);
                }
            }
        }
    }

    #[test]
    fn gaps_are_limited() {
        let mut coverage = Coverage::default();
        let added = (0..1000).filter(|it| coverage.add(2 * it..2 * it + 1).is_ok());
        assert_eq!(added.count(), MAX_RUNS);
        coverage.add(1..2).unwrap();
    }
}

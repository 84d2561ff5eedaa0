// SPDX-License-Identifier: GPL-2.0

//! Seeded choices.

use std::{ops::RangeInclusive, panic};

/// SplitMix64.
#[derive(Default)]
pub struct Random(pub u64);

impl Random {
    pub fn word(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let word = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let word = (word ^ (word >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        word ^ (word >> 31)
    }

    pub fn below(&mut self, bound: usize) -> usize {
        (self.word() % bound as u64) as usize
    }

    pub fn within(&mut self, range: RangeInclusive<u32>) -> u32 {
        range.start() + self.below((range.end() - range.start()) as usize + 1) as u32
    }

    /// Never, if `odds` is zero.
    pub fn one_in(&mut self, odds: usize) -> bool {
        odds > 0 && self.below(odds) == 0
    }

    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }
}

/// Runs `case` with `count` seeds, or `SEED_FACTOR` times as many, and names the one that fails.
pub fn for_seeds(count: u64, case: impl Fn(&mut Random)) {
    let factor = std::env::var("SEED_FACTOR").map_or(1, |it| it.parse().unwrap());
    for seed in 0..count * factor {
        let run = panic::AssertUnwindSafe(|| case(&mut Random(seed)));
        assert!(panic::catch_unwind(run).is_ok(), "with seed {seed}");
    }
}

// SPDX-License-Identifier: GPL-2.0

//! The Internet checksum, against its definition.

use kernel::prelude::*;
use netdev::checksum::Sum;

const LEN: usize = 4100;

fn by_definition(bytes: &[u8]) -> u16 {
    bytes.chunks(2).fold(0, |sum: u16, pair| {
        let word = u16::from_be_bytes([pair[0], pair.get(1).copied().unwrap_or(0)]);
        let (sum, carry) = sum.overflowing_add(word);
        sum + u16::from(carry)
    })
}

/// Seeded bytes. Long runs of ones make the carries that random data seldom does.
fn sample(ones_in_256: u8) -> Result<KVVec<u8>> {
    let mut bytes = KVVec::from_elem(0xff, LEN, GFP_KERNEL)?;
    let mut state = 1_u64;
    for byte in &mut bytes {
        state = state
            .wrapping_mul(6_364_136_223_846_793_005)
            .wrapping_add(1);
        let [choice, value, ..] = state.to_be_bytes();
        if choice > ones_in_256 {
            *byte = value;
        }
    }
    Ok(bytes)
}

#[kunit_tests(ipoib_rs_checksum)]
mod tests {
    use super::*;

    #[test]
    fn any_length_at_any_alignment_sums_right_whole_and_in_parts() -> Result {
        for ones_in_256 in [0, 250, 255] {
            let bytes = sample(ones_in_256)?;
            for len in [0, 1, 7, 639, 640, 641, 1279, 1280, 1992, 2015, 4092] {
                for start in [0, 1, 4] {
                    let part = &bytes[start..start + len];
                    assert_eq!(Sum::of(part).fold(), by_definition(part));
                    let (front, back) = part.split_at(len / 3);
                    let joined = Sum::of(front) + Sum::of(back).at(front.len());
                    assert_eq!(joined.fold(), by_definition(part));
                }
            }
        }
        Ok(())
    }
}

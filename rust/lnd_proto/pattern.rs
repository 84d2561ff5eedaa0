// SPDX-License-Identifier: GPL-2.0

//! Data in which a byte that is stale, shifted or from another transfer shows.

fn words(seed: u64) -> impl Iterator<Item = [u8; 8]> {
    const ODD: u64 = 0x9e37_79b9_7f4a_7c15;
    let first = seed.wrapping_mul(ODD).rotate_left(29);
    core::iter::successors(Some(first), |word| Some(word.wrapping_add(ODD))).map(u64::to_le_bytes)
}

/// Fills `bytes` with the pattern of `seed`.
pub fn fill(bytes: &mut [u8], seed: u64) {
    let (mut words, mut chunks) = (words(seed), bytes.chunks_exact_mut(8));
    for (chunk, word) in chunks.by_ref().zip(words.by_ref()) {
        chunk.copy_from_slice(&word);
    }
    for (byte, right) in chunks.into_remainder().iter_mut().zip(words.flatten()) {
        *byte = right;
    }
}

/// How many bytes at the start of `bytes` are right.
pub fn matching(bytes: &[u8], seed: u64) -> u32 {
    let whole = bytes.chunks_exact(8).zip(words(seed));
    let right_words = whole.take_while(|(chunk, word)| chunk == word).count();
    let rest = bytes.iter().skip(right_words * 8);
    let rest = rest.zip(words(seed).skip(right_words).flatten());
    (right_words * 8 + rest.take_while(|(byte, right)| *byte == right).count()) as u32
}

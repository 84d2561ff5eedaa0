// SPDX-License-Identifier: GPL-2.0

//! The Internet checksum (RFC 1071).

use core::ops::{Add, AddAssign, Sub};

/// Adds in the bulk of a datagram, as one chain of additions with carry. `csum_partial()` is made
/// for short headers too, and spends over a third of its instructions on its loop.
#[inline(always)]
fn add_block(sum: u64, block: &[u8; 640]) -> u64 {
    #[inline(always)]
    fn add_words(start: (u64, bool), words: &[[u8; 8]; 8]) -> (u64, bool) {
        words.iter().fold(start, |(chain, carry), word| {
            let (partial, first) = chain.overflowing_add(u64::from_ne_bytes(*word));
            let (next, second) = partial.overflowing_add(carry.into());
            (next, first | second)
        })
    }
    #[inline(always)]
    fn add_lines(start: (u64, bool), [a, b, c, d, e]: &[[[u8; 8]; 8]; 5]) -> (u64, bool) {
        // The compiler unrolls eight words, but not more.
        let front = add_words(add_words(start, a), b);
        add_words(add_words(add_words(front, c), d), e)
    }
    let [front, back]: &[[[[u8; 8]; 8]; 5]; 2] = zerocopy::transmute_ref!(block);
    // The chain starts from zero, so that the CPU can work on several at once. For the same
    // reason it cannot end as all ones with a carry.
    let (chain, carry) = add_lines(add_lines((0, false), front), back);
    let (sum, carry) = sum.overflowing_add(chain.wrapping_add(carry.into()));
    sum.wrapping_add(carry.into())
}

/// A ones' complement sum of big-endian 16-bit words, with its carries not yet folded in.
#[derive(Clone, Copy, Default)]
pub struct Sum(u64);

impl Sum {
    /// The sum of `bytes`.
    #[inline]
    pub fn of(bytes: &[u8]) -> Self {
        let (mut native, mut rest) = (0, bytes);
        while let Some((block, after)) = rest.split_first_chunk() {
            (native, rest) = (add_block(native, block), after);
        }
        // SAFETY: A slice is valid for reads.
        let native = unsafe {
            sys::csum_partial(
                rest.as_ptr().cast(),
                rest.len() as i32,
                Self(native).fold_to_u32(),
            )
        };
        // Swapping the bytes of every word swaps those of their sum.
        Self(u32::from_be(native).into())
    }

    #[inline]
    fn fold_to_u32(self) -> u32 {
        (self.0.wrapping_add(self.0.rotate_left(32)) >> 32) as u32
    }

    /// The sum that the same bytes make when they begin at `offset` of a longer whole.
    #[inline]
    pub fn at(self, offset: usize) -> Self {
        match offset % 2 {
            0 => self,
            _ => self.fold().swap_bytes().into(),
        }
    }

    /// The sum in 16 bits. It is zero only if every word was.
    #[inline]
    pub fn fold(self) -> u16 {
        let half = self.fold_to_u32();
        (half.wrapping_add(half.rotate_left(16)) >> 16) as u16
    }

    /// What a checksum field holds for data with this sum.
    #[inline]
    pub fn checksum(self) -> u16 {
        !self.fold()
    }

    /// The same, for UDP, where zero means that there is none.
    #[inline]
    pub fn nonzero_checksum(self) -> u16 {
        match self.checksum() {
            0 => u16::MAX,
            checksum => checksum,
        }
    }
}

impl From<u16> for Sum {
    #[inline]
    fn from(word: u16) -> Self {
        Self(word.into())
    }
}

impl From<u32> for Sum {
    #[inline]
    fn from(words: u32) -> Self {
        Self(words.into())
    }
}

impl<T: Into<Sum>> Add<T> for Sum {
    type Output = Self;

    /// Right for up to 2^32 terms.
    #[inline]
    fn add(self, other: T) -> Self {
        Self(self.0.wrapping_add(other.into().0))
    }
}

impl<T: Into<Sum>> AddAssign<T> for Sum {
    #[inline]
    fn add_assign(&mut self, other: T) {
        *self = *self + other;
    }
}

impl Sub<u16> for Sum {
    type Output = Self;

    #[inline]
    fn sub(self, word: u16) -> Self {
        self.add(!word)
    }
}

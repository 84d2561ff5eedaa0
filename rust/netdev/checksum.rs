// SPDX-License-Identifier: GPL-2.0

//! The Internet checksum (RFC 1071).

use core::ops::{Add, AddAssign, Sub};

/// A ones' complement sum of big-endian 16-bit words, with its carries not yet folded in.
#[derive(Clone, Copy, Default)]
pub struct Sum(u64);

impl Sum {
    /// The sum of `bytes`.
    #[inline]
    pub fn of(bytes: &[u8]) -> Self {
        // SAFETY: A slice is valid for reads.
        unsafe { Self::of_raw(bytes.as_ptr(), bytes.len()) }
    }

    /// The sum of `len` bytes at `start`.
    ///
    /// # Safety
    ///
    /// They must be valid for reads.
    #[inline]
    pub unsafe fn of_raw(start: *const u8, len: usize) -> Self {
        // SAFETY: By the caller's guarantee.
        let native = unsafe { sys::csum_partial(start.cast(), len as i32, 0) };
        // Swapping the bytes of every word swaps those of their sum.
        Self(u32::from_be(native).into())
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
        let half = (self.0.wrapping_add(self.0.rotate_left(32)) >> 32) as u32;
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

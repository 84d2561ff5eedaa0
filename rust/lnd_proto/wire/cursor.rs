// SPDX-License-Identifier: GPL-2.0

//! Reading and writing fields in sequence.

use crate::Violation;

/// Reads a record that is in its sender's byte order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Reader<'a> {
    rest: &'a [u8],
    is_big_endian: bool,
}

macro_rules! numbers {
    ($($type:ident),+) => {
        impl Reader<'_> {$(
            /// Reads a number.
            #[inline(always)]
            pub fn $type(&mut self) -> Result<$type, Violation> {
                let value = $type::from_le_bytes(self.array()?);
                Ok(if self.is_big_endian { value.swap_bytes() } else { value })
            }
        )+}

        impl Writer<'_> {$(
            /// Writes a number.
            #[inline(always)]
            pub fn $type(&mut self, value: $type) -> &mut Self {
                self.bytes(&value.to_le_bytes())
            }
        )+}
    };
}

numbers!(u8, u16, u32, i32, u64);

impl<'a> Reader<'a> {
    /// Reads little-endian fields.
    #[inline(always)]
    pub fn new(bytes: &'a [u8]) -> Self {
        Self {
            rest: bytes,
            is_big_endian: false,
        }
    }

    /// Reads past `magic`, and on in the order that it is in.
    #[inline(always)]
    pub fn after_magic(bytes: &'a [u8], magic: u32) -> Result<Self, Violation> {
        let mut this = Self::new(bytes);
        let found = this.u32()?;
        this.is_big_endian = found != magic;
        (found == magic || found.swap_bytes() == magic)
            .then_some(this)
            .ok_or(Violation::Magic)
    }

    /// Whether the sender is big-endian.
    pub fn is_big_endian(&self) -> bool {
        self.is_big_endian
    }

    /// Reads eight bytes that only their maker interprets. [`Writer::u64`] writes them back.
    #[inline(always)]
    pub fn cookie(&mut self) -> Result<u64, Violation> {
        self.array().map(u64::from_le_bytes)
    }

    /// Splits off the next `len` bytes.
    #[inline(always)]
    pub fn take(&mut self, len: usize) -> Result<Self, Violation> {
        let (taken, rest) = self.rest.split_at_checked(len).ok_or(Violation::Length)?;
        self.rest = rest;
        Ok(Self {
            rest: taken,
            ..*self
        })
    }

    /// What has not been read.
    #[inline(always)]
    pub fn rest(&self) -> &'a [u8] {
        self.rest
    }

    #[inline(always)]
    fn array<const N: usize>(&mut self) -> Result<[u8; N], Violation> {
        let (array, rest) = self.rest.split_first_chunk().ok_or(Violation::Length)?;
        self.rest = rest;
        Ok(*array)
    }
}

/// Writes little-endian fields: the magic tells any receiver so.
pub struct Writer<'a> {
    buffer: &'a mut [u8],
    len: usize,
}

impl<'a> Writer<'a> {
    /// Writes from the start of `buffer`.
    #[inline(always)]
    pub fn new(buffer: &'a mut [u8]) -> Self {
        Self { buffer, len: 0 }
    }

    /// Writes `bytes`, if they fit.
    #[inline(always)]
    pub fn bytes(&mut self, bytes: &[u8]) -> &mut Self {
        let end = self.len.saturating_add(bytes.len());
        if let Some(place) = self.buffer.get_mut(self.len..end) {
            place.copy_from_slice(bytes);
        }
        self.len = end;
        self
    }

    /// What has been written, unless some of it did not fit.
    #[inline(always)]
    pub fn finish(self) -> Option<&'a mut [u8]> {
        self.buffer.get_mut(..self.len)
    }
}

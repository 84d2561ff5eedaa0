// SPDX-License-Identifier: GPL-2.0

//! Payloads, and the buffers that are kept for them.

use core::ops::Range;

use crate::{
    fabric::{Memory, Vector},
    Error,
};

/// The unit of buffers, whatever this machine's pages are.
pub const PAGE: u32 = 4096;
/// The sizes of buffers, in pages. The odd page lets a power of two start anywhere.
const CLASSES: [u32; 10] = [1, 2, 3, 5, 9, 17, 33, 65, 129, 257];

/// Where a payload lies in its buffer.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Extent {
    offset: u32,
    pub(crate) len: u32,
    /// Whether the whole buffer is still zeros.
    pub(crate) is_blank: bool,
}

impl Extent {
    #[inline]
    pub(crate) fn range(&self) -> Range<usize> {
        self.offset as usize..self.offset as usize + self.len as usize
    }
}

/// A part of a buffer, which it owns.
pub struct Span<B> {
    pub(crate) buffer: B,
    pub(crate) extent: Extent,
}

impl<B: core::ops::DerefMut<Target = [u8]>> Span<B> {
    /// That range of `buffer`, if it has one.
    pub fn new(buffer: B, offset: u32, len: u32) -> Option<Self> {
        let extent = Extent {
            offset,
            len,
            is_blank: false,
        };
        buffer.get(extent.range())?;
        Some(Self { buffer, extent })
    }

    /// Its length.
    #[inline]
    pub fn size(&self) -> u32 {
        self.extent.len
    }

    /// Keeps at most its first `len` bytes.
    pub fn truncate(&mut self, len: u32) {
        self.extent.len = self.extent.len.min(len);
    }

    /// Its bytes.
    #[inline]
    pub fn bytes(&self) -> &[u8] {
        self.buffer.get(self.extent.range()).unwrap_or_default()
    }

    /// Its bytes, to change.
    #[inline]
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        self.extent.is_blank = false;
        self.buffer.get_mut(self.extent.range()).unwrap_or_default()
    }

    /// The whole buffer.
    pub fn into_buffer(self) -> B {
        self.buffer
    }
}

/// Buffers for reuse, up to a limit on their total size.
pub struct Pool<M: Memory> {
    /// By class: the used, then the blank.
    spare: [[M::Vector<M::Buffer>; 2]; CLASSES.len()],
    /// What is spare or out.
    bytes: usize,
    limit: usize,
}

impl<M: Memory> Pool<M> {
    /// A pool that allocates at most `limit` bytes.
    pub fn new(limit: usize) -> Self {
        Self {
            spare: Default::default(),
            bytes: 0,
            limit,
        }
    }

    /// `len` bytes that start `offset % PAGE` into a page. They may be another peer's data, so none
    /// may be passed on unless it has been overwritten.
    #[inline]
    pub fn scratch(&mut self, offset: u32, len: u32) -> Result<Span<M::Buffer>, Error> {
        self.take(offset, len, false)
    }

    /// The same, but zeros. That is free for as long as they are only read.
    #[inline]
    pub fn zeros(&mut self, offset: u32, len: u32) -> Result<Span<M::Buffer>, Error> {
        let mut span = self.take(offset, len, true)?;
        if !core::mem::replace(&mut span.extent.is_blank, true) {
            span.buffer.fill(0);
        }
        Ok(span)
    }

    #[inline(always)]
    fn take(&mut self, offset: u32, len: u32, blank: bool) -> Result<Span<M::Buffer>, Error> {
        let offset = offset % PAGE;
        let pages = offset.saturating_add(len).div_ceil(PAGE);
        let mut classes = CLASSES.iter().zip(&mut self.spare);
        let (size, spare) = classes.find(|it| *it.0 >= pages).ok_or(Error::TOO_LONG)?;
        let found = [blank, !blank]
            .into_iter()
            .find_map(|is_blank| Some((spare.get_mut(usize::from(is_blank))?.pop()?, is_blank)));
        let (buffer, is_blank) = match found {
            Some(found) => found,
            None => (self.allocate((size * PAGE) as usize)?, true),
        };
        let extent = Extent {
            offset,
            len,
            is_blank,
        };
        Ok(Span { buffer, extent })
    }

    #[cold]
    fn allocate(&mut self, size: usize) -> Result<M::Buffer, Error> {
        if self.bytes + size > self.limit {
            self.trim();
        }
        if self.bytes + size > self.limit {
            return Err(Error::Busy);
        }
        let buffer = M::allocate(size).ok_or(Error::NoMemory)?;
        self.bytes += size;
        Ok(buffer)
    }

    /// Takes back a span that came from this pool.
    #[inline]
    pub fn give(&mut self, span: impl Into<Option<Span<M::Buffer>>>) {
        let Some(Span { buffer, extent }) = span.into() else {
            return;
        };
        let size = buffer.len();
        let mut classes = CLASSES.iter().zip(&mut self.spare);
        let spare = classes
            .find(|it| (it.0 * PAGE) as usize == size)
            .and_then(|it| it.1.get_mut(usize::from(extent.is_blank)));
        if spare.is_none_or(|spare| spare.try_push(buffer).is_err()) {
            self.bytes = self.bytes.saturating_sub(size);
        }
    }

    /// Frees the spare buffers.
    pub fn trim(&mut self) {
        for spare in self.spare.iter_mut().flatten().map(core::mem::take) {
            let size = spare.iter().map(|buffer| buffer.len()).sum();
            self.bytes = self.bytes.saturating_sub(size);
        }
    }

    /// The size of all its buffers, spare or out.
    pub fn bytes(&self) -> usize {
        self.bytes
    }
}

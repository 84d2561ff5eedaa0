// SPDX-License-Identifier: GPL-2.0

//! A place in the scattered data of a packet.

use netdev::skb::SkBuff;

/// Contiguous bytes, as the CPU and the adapter find them.
#[derive(Clone, Copy)]
pub(super) struct Piece {
    pub(super) cpu: *const u8,
    pub(super) dma: u64,
    pub(super) len: usize,
}

/// The pieces are valid for as long as the packet that they were loaded from is.
pub(super) struct Cursor {
    pieces: [Piece; sys::CONFIG_MAX_SKB_FRAGS as usize + 1],
    /// The piece that the next byte is in. What has been passed is cut off its front.
    index: usize,
    remaining: usize,
}

// SAFETY: The pointers go wherever their packet does.
unsafe impl Send for Cursor {}

impl Piece {
    #[inline]
    fn new(cpu: *const u8, len: usize) -> Self {
        let dma = cpu.expose_provenance() as u64;
        Self { cpu, dma, len }
    }

    /// `len` is at most `self.len`.
    #[inline]
    fn split_off_front(&mut self, len: usize) -> Self {
        let front = Self { len, ..*self };
        self.cpu = self.cpu.wrapping_add(len);
        self.dma = self.dma.wrapping_add(len as u64);
        self.len = self.len.wrapping_sub(len);
        front
    }
}

impl Cursor {
    pub(super) fn new() -> Self {
        Self {
            pieces: core::array::from_fn(|_| Piece::new(core::ptr::null(), 0)),
            index: 0,
            remaining: 0,
        }
    }

    /// Goes to the start of `packet`, with the addresses that a software adapter uses.
    #[inline]
    pub(super) fn load(&mut self, packet: &SkBuff) {
        let [head, pages @ ..] = &mut self.pieces;
        *head = Piece::new(packet.head().as_ptr(), packet.head().len());
        self.index = 0;
        self.remaining = head.len;
        for (piece, range) in pages.iter_mut().zip(packet.pages()) {
            *piece = Piece::new(range.address(), range.len as usize);
            self.remaining = self.remaining.wrapping_add(piece.len);
        }
    }

    /// Sets where the adapter finds a piece, counting from the head.
    pub(super) fn set_dma_address(&mut self, index: usize, address: u64) {
        if let Some(piece) = self.pieces.get_mut(index) {
            piece.dma = address;
        }
    }

    #[inline]
    pub(super) fn remaining(&self) -> usize {
        self.remaining
    }

    /// Moves on by `len` bytes and returns them, if they are contiguous and more follow there.
    #[inline]
    pub(super) fn take_contiguous(&mut self, len: usize) -> Option<Piece> {
        let piece = self
            .pieces
            .get_mut(self.index)
            .filter(|piece| piece.len > len)?;
        self.remaining = self.remaining.wrapping_sub(len);
        Some(piece.split_off_front(len))
    }

    /// Whether the next `len` bytes, which must remain, lie in at most `limit` pieces.
    #[inline]
    pub(super) fn fits(&self, len: usize, limit: usize) -> bool {
        let ahead = self.pieces.get(self.index..).unwrap_or_default();
        let mut missing = len;
        ahead.iter().take(limit).any(|piece| {
            missing = missing.saturating_sub(piece.len);
            missing == 0
        })
    }

    /// Moves on by `len` bytes or to the end. Gives `visit` each piece, and how many bytes came
    /// before it.
    #[inline]
    pub(super) fn advance(&mut self, len: usize, mut visit: impl FnMut(Piece, usize)) {
        let len = len.min(self.remaining);
        self.remaining -= len;
        let mut done = 0;
        while done < len {
            let Some(piece) = self.pieces.get_mut(self.index) else {
                return;
            };
            let taken = piece.len.min(len - done);
            visit(piece.split_off_front(taken), done);
            self.index += usize::from(piece.len == 0);
            done += taken;
        }
    }
}

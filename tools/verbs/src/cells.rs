// SPDX-License-Identifier: GPL-2.0

//! The buffers of messages, and posting them for receiving.

use std::{ptr, rc::Rc, slice};

use nix::errno::Errno;

use crate::{Buffer, Domain, Error, Result, error::done, sys};

/// Sets the identifiers of receives apart from those of sends.
pub(crate) const RECEIVE: u64 = 1 << 63;

/// Buffers of one size, in one region.
pub(crate) struct Cells {
    memory: Buffer,
    key: u32,
    size: u32,
}

impl Cells {
    pub(crate) fn new(domain: &Rc<Domain>, count: usize, size: u32) -> Result<Self> {
        let memory = count.checked_mul(size as usize).and_then(Buffer::new);
        let mut memory = memory.ok_or(Error::Call("malloc", Errno::ENOMEM))?;
        let region = memory.register(domain, 0..memory.size(), sys::IBV_ACCESS_LOCAL_WRITE)?;
        // SAFETY: It has just been made.
        let key = unsafe { region.as_ref().lkey };
        Ok(Self { memory, key, size })
    }

    fn start(&self, index: usize) -> *mut u8 {
        let offset = index * self.size as usize;
        assert!(offset < self.memory.size());
        self.memory.at(offset)
    }

    /// The first `len` bytes of a cell, or all.
    pub(crate) fn piece(&self, index: usize, len: usize) -> sys::ibv_sge {
        sys::ibv_sge {
            addr: self.start(index) as u64,
            length: len.min(self.size as usize) as u32,
            lkey: self.key,
        }
    }

    /// # Safety
    ///
    /// No request for that cell is outstanding.
    pub(crate) unsafe fn bytes(&mut self, index: usize) -> &mut [u8] {
        // SAFETY: The cell is within the memory, and the adapter leaves it alone.
        unsafe { slice::from_raw_parts_mut(self.start(index), self.size as usize) }
    }
}

/// Posts some cells, in one chain.
#[derive(Default)]
pub(crate) struct Refill {
    pieces: Vec<sys::ibv_sge>,
    chain: Vec<sys::ibv_recv_wr>,
}

impl Refill {
    pub(crate) fn add(&mut self, cells: &Cells, index: usize) {
        self.pieces.push(cells.piece(index, usize::MAX));
        self.chain.push(sys::ibv_recv_wr {
            wr_id: RECEIVE | index as u64,
            num_sge: 1,
            ..Default::default()
        });
    }

    /// # Safety
    ///
    /// The queue pair is alive, and each cell is left alone until its completion.
    pub(crate) unsafe fn post(&mut self, qp: *mut sys::ibv_qp) -> Result<()> {
        let (pieces, mut next) = (self.pieces.iter_mut(), ptr::null_mut());
        for (request, piece) in self.chain.iter_mut().zip(pieces).rev() {
            (request.sg_list, request.next) = (piece, next);
            next = request;
        }
        if next.is_null() {
            return Ok(());
        }
        // SAFETY: The chain points only into itself and the pieces.
        let status = unsafe { sys::ibv_post_recv(qp, next, &mut ptr::null_mut()) };
        self.pieces.clear();
        self.chain.clear();
        done("ibv_post_recv", status)
    }
}

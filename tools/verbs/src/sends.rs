// SPDX-License-Identifier: GPL-2.0

//! The send queue: requests are staged, told whether to signal, and posted in chains.

use std::{
    collections::VecDeque,
    ptr::{self, NonNull},
};

use crate::{Error, Result, WindowType, error::done, sys};

/// Where a peer's RDMA lands.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Target {
    /// The remote key.
    pub key: u32,
    /// The address of the first byte.
    pub address: u64,
}

#[derive(Clone, Copy)]
pub(crate) enum Request {
    /// A message, and a key of the peer's for it to invalidate.
    Send(sys::ibv_sge, Option<u32>),
    Write(sys::ibv_sge, Target),
    Bind {
        window: NonNull<sys::ibv_mw>,
        kind: WindowType,
        key: u32,
        to: sys::ibv_mw_bind_info,
    },
    Invalidate(u32),
}

impl Request {
    fn window_type(&self) -> Option<WindowType> {
        match self {
            Self::Bind { kind, .. } => Some(*kind),
            _ => None,
        }
    }

    /// The result points into `self`.
    fn as_raw(&self, wr_id: u64, is_signaled: bool) -> sys::ibv_send_wr {
        let mut raw = sys::ibv_send_wr {
            wr_id,
            send_flags: u32::from(is_signaled) * sys::IBV_SEND_SIGNALED,
            ..Default::default()
        };
        if let Self::Send(bytes, _) | Self::Write(bytes, _) = self {
            // To some adapters a length of zero means 2 GiB.
            raw.num_sge = (bytes.length > 0).into();
            raw.sg_list = ptr::from_ref(bytes).cast_mut();
        }
        if let Self::Send(_, Some(key)) | Self::Invalidate(key) = self {
            raw.__bindgen_anon_1.invalidate_rkey = *key;
        }
        raw.opcode = match *self {
            Self::Send(_, None) => sys::IBV_WR_SEND,
            Self::Send(_, Some(_)) => sys::IBV_WR_SEND_WITH_INV,
            Self::Invalidate(_) => sys::IBV_WR_LOCAL_INV,
            Self::Write(_, to) => {
                raw.wr.rdma.remote_addr = to.address;
                raw.wr.rdma.rkey = to.key;
                sys::IBV_WR_RDMA_WRITE
            }
            Self::Bind {
                window, key, to, ..
            } => {
                raw.__bindgen_anon_2.bind_mw.mw = window.as_ptr();
                raw.__bindgen_anon_2.bind_mw.rkey = key;
                raw.__bindgen_anon_2.bind_mw.bind_info = to;
                sys::IBV_WR_BIND_MW
            }
        };
        raw
    }
}

/// Requests are counted from zero. The identifier of each is the count once it has completed.
pub(crate) struct SendQueue {
    qp: *mut sys::ibv_qp,
    /// Whether a bind must wait until nothing before it can be retransmitted.
    holds_binds: bool,
    /// The requests from `posted` on.
    waiting: VecDeque<Request>,
    /// Whether to signal, for as many of those as may go.
    signals: VecDeque<bool>,
    chain: Vec<sys::ibv_send_wr>,
    pub(crate) posted: u64,
    pub(crate) completed: u64,
    is_last_signaled: bool,
}

impl SendQueue {
    /// The slot for the request that draws a completion in front of a held bind.
    pub(crate) const SPARE: u32 = 1;

    pub(crate) fn new(qp: *mut sys::ibv_qp, holds_binds: bool) -> Self {
        Self {
            qp,
            holds_binds,
            waiting: VecDeque::new(),
            signals: VecDeque::new(),
            chain: Vec::new(),
            posted: 0,
            completed: 0,
            is_last_signaled: true,
        }
    }

    pub(crate) fn staged(&self) -> u64 {
        self.posted + self.waiting.len() as u64
    }

    /// Returns the count at which it will have completed.
    pub(crate) fn stage(&mut self, request: Request) -> u64 {
        self.waiting.push_back(request);
        self.staged()
    }

    /// Lets all that is staged go at the next [`Self::flush`].
    pub(crate) fn decide(&mut self, is_signaled: impl FnMut() -> bool) {
        self.signals.resize_with(self.waiting.len(), is_signaled);
    }

    /// # Safety
    ///
    /// The queue pair is alive, and so are the window and the region of each waiting request.
    pub(crate) unsafe fn flush(&mut self) -> Result<()> {
        while let Some(&first) = self.waiting.front().filter(|_| !self.signals.is_empty()) {
            let is_held = |it: &Request| self.holds_binds && it.window_type().is_some();
            let is_verb = |it: &Request| it.window_type() == Some(WindowType::One);
            if is_held(&first) && self.completed < self.posted {
                if std::mem::replace(&mut self.is_last_signaled, true) {
                    return Ok(());
                }
                let marker = Request::Write(Default::default(), Target::default());
                // SAFETY: The queue pair is alive, and an empty write refers to nothing.
                return unsafe { post(self.qp, &mut [marker.as_raw(self.posted, true)]) };
            }
            let others = self.waiting.range(1..self.signals.len());
            let others = others.take_while(|it| !is_verb(&first) && !is_verb(it) && !is_held(it));
            let len = 1 + others.count();
            self.signals[len - 1] |= self.waiting.get(len).is_some_and(is_held);

            self.chain.clear();
            for (request, is_signaled) in self.waiting.iter().zip(self.signals.drain(..len)) {
                self.posted += 1;
                self.is_last_signaled = is_signaled;
                self.chain.push(request.as_raw(self.posted, is_signaled));
            }
            // SAFETY: The caller vouches for all that the chain refers to, besides `waiting`.
            let result = unsafe {
                match is_verb(&first) {
                    true => bind(self.qp, &self.chain[0]),
                    false => post(self.qp, &mut self.chain),
                }
            };
            for request in self.waiting.drain(..len) {
                if let Request::Bind { window, key, .. } = request {
                    // SAFETY: The window is alive. Its next bind quotes this key.
                    unsafe { (*window.as_ptr()).rkey = key };
                }
            }
            result?;
        }
        Ok(())
    }
}

/// # Safety
///
/// The queue pair and all that the requests refer to are alive.
unsafe fn post(qp: *mut sys::ibv_qp, chain: &mut [sys::ibv_send_wr]) -> Result<()> {
    let first = chain.as_mut_ptr();
    // SAFETY: The links are within the chain, and the rest is up to the caller.
    let status = unsafe {
        for index in 1..chain.len() {
            (*first.add(index - 1)).next = first.add(index);
        }
        sys::ibv_post_send(qp, first, &mut ptr::null_mut())
    };
    done("ibv_post_send", status)
}

/// Does by the verb what `request` would do to a window of type 2.
///
/// # Safety
///
/// As for [`post`], and the request is a bind.
unsafe fn bind(qp: *mut sys::ibv_qp, request: &sys::ibv_send_wr) -> Result<()> {
    // SAFETY: The caller vouches for the member of the union, and for what is in it.
    unsafe {
        let wanted = request.__bindgen_anon_2.bind_mw;
        let mut bind = sys::ibv_mw_bind {
            wr_id: request.wr_id,
            send_flags: request.send_flags,
            bind_info: wanted.bind_info,
        };
        done("ibv_bind_mw", sys::ibv_bind_mw(qp, wanted.mw, &mut bind))?;
        // Every provider counts as we do, which lets a message that quotes the key be staged first.
        let surprise = Error::Invalid("the adapter chose an unexpected key for a window");
        ((*wanted.mw).rkey == wanted.rkey)
            .then_some(())
            .ok_or(surprise)
    }
}

// SPDX-License-Identifier: GPL-2.0

//! Memory windows. Binding and invalidating each consume the window, so neither can happen twice.

use std::{marker::PhantomData, ptr::NonNull, rc::Rc};

use crate::{Domain, Result, error::made, sends::Request, sys};

/// The two kinds of memory window.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WindowType {
    /// Bound by a verb, and revoked by binding it to nothing. It is open to the whole domain.
    One = 1,
    /// Bound by a request, and revoked by another or by the peer's message. It is open only to the
    /// connection that bound it.
    Two = 2,
}

pub(crate) enum Unbound {}
pub(crate) enum Bound {}

struct Handle {
    raw: NonNull<sys::ibv_mw>,
    kind: WindowType,
    /// What it will be once the requests made so far have run.
    key: u32,
    _domain: Rc<Domain>,
}

impl Handle {
    /// Only the low byte of a key is ours to choose.
    fn bind(&mut self, to: sys::ibv_mw_bind_info) -> Request {
        self.key = (self.key & !0xff) | (self.key.wrapping_add(1) & 0xff);
        Request::Bind {
            window: self.raw,
            kind: self.kind,
            key: self.key,
            to,
        }
    }

    fn into_state<S>(self) -> Window<S> {
        Window(self, PhantomData)
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        // SAFETY: The window is alive. If it stays bound, its region cannot be deregistered.
        unsafe { sys::ibv_dealloc_mw(self.raw.as_ptr()) };
    }
}

/// The state is the one that it will have once the requests that it has given out have run.
pub(crate) struct Window<State>(Handle, PhantomData<State>);

impl Window<Unbound> {
    pub(crate) fn new(domain: &Rc<Domain>, kind: WindowType) -> Result<Self> {
        let number = match kind {
            WindowType::One => sys::IBV_MW_TYPE_1,
            WindowType::Two => sys::IBV_MW_TYPE_2,
        };
        // SAFETY: The domain is alive.
        let raw = unsafe { sys::ibv_alloc_mw(domain.raw.as_ptr(), number) };
        let raw = made("ibv_alloc_mw", raw)?;
        let handle = Handle {
            raw,
            kind,
            // SAFETY: It has just been made.
            key: unsafe { raw.as_ref().rkey },
            _domain: domain.clone(),
        };
        Ok(handle.into_state())
    }

    pub(crate) fn bind(mut self, to: sys::ibv_mw_bind_info) -> (Window<Bound>, Request) {
        let request = self.0.bind(to);
        (self.0.into_state(), request)
    }
}

impl Window<Bound> {
    pub(crate) fn key(&self) -> u32 {
        self.0.key
    }

    /// Soft-RoCE's library reads the region even when it binds nothing, so this needs the last one.
    pub(crate) fn invalidate(mut self, mr: *mut sys::ibv_mr) -> (Window<Unbound>, Request) {
        let request = match self.0.kind {
            WindowType::One => self.0.bind(sys::ibv_mw_bind_info {
                mr,
                ..Default::default()
            }),
            WindowType::Two => Request::Invalidate(self.0.key),
        };
        (self.0.into_state(), request)
    }

    /// For when a completion has said that the peer has invalidated it.
    pub(crate) fn invalidated(self) -> Window<Unbound> {
        self.0.into_state()
    }
}

// SPDX-License-Identifier: GPL-2.0

//! Failures, and the three ways in which the libraries report them.

use std::{ffi::c_int, os::fd::BorrowedFd, ptr::NonNull};

use nix::{
    errno::Errno,
    fcntl::{FcntlArg, OFlag, fcntl},
    sys::resource::{RLIM_INFINITY, Resource, getrlimit},
};

/// Why something failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    /// That function did.
    #[error("{0}: {desc}", desc = .1.desc())]
    Call(&'static str, Errno),
    /// No more memory can be pinned under a limit of that many bytes.
    #[error("the limit of {0} bytes of locked memory has been reached")]
    LockedMemory(u64),
    /// A request completed with that status. The connection is of no more use.
    #[error("{0}")]
    Completion(&'static str),
    /// The caller asked for the impossible.
    #[error("{0}")]
    Invalid(&'static str),
}

/// The result of a verb.
pub type Result<T, E = Error> = std::result::Result<T, E>;

impl Error {
    /// For a call that pins memory, and does not say which limit it has met.
    pub(crate) fn while_pinning(self) -> Self {
        match (self, getrlimit(Resource::RLIMIT_MEMLOCK)) {
            (_, Ok((RLIM_INFINITY, _))) => self,
            (Self::Call(_, Errno::ENOMEM | Errno::EPERM), Ok((limit, _))) => {
                Self::LockedMemory(limit)
            }
            _ => self,
        }
    }
}

/// For a function that returns null and sets `errno`.
pub(crate) fn made<T>(name: &'static str, object: *mut T) -> Result<NonNull<T>> {
    NonNull::new(object).ok_or_else(|| Error::Call(name, Errno::last()))
}

/// For one that returns -1 and sets it, or returns it.
pub(crate) fn done(name: &'static str, status: c_int) -> Result<()> {
    match status {
        0 => Ok(()),
        -1 => Err(Error::Call(name, Errno::last())),
        errno => Err(Error::Call(name, Errno::from_raw(errno.saturating_abs()))),
    }
}

/// For one that reads an event from a descriptor that does not block: whether there was any.
pub(crate) fn found(name: &'static str, status: c_int) -> Result<bool> {
    match done(name, status) {
        Err(Error::Call(_, Errno::EAGAIN)) => Ok(false),
        result => result.map(|()| true),
    }
}

pub(crate) fn never_block(fd: BorrowedFd<'_>) -> Result<()> {
    let result = fcntl(fd, FcntlArg::F_SETFL(OFlag::O_NONBLOCK));
    result.map(drop).map_err(|it| Error::Call("fcntl", it))
}

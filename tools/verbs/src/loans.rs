// SPDX-License-Identifier: GPL-2.0

//! The buffers that a queue pair has been lent, and the tickets that their owner holds instead.

use std::{
    collections::BTreeMap,
    mem,
    ops::Range,
    ptr::NonNull,
    rc::Rc,
    sync::atomic::{AtomicU64, Ordering},
};

use crate::{
    Buffer, Domain, Error, Result, Target, WindowType,
    sends::{Request, SendQueue},
    sys,
    window::{Bound, Unbound, Window},
};

/// What a peer may do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    /// Only read.
    Read,
    /// Only write.
    Write,
}

/// Stands for a buffer that RDMA WRITEs can be made from.
#[derive(Debug)]
pub struct Source(u64);

/// Stands for a buffer that is open to the peer. Revoking consumes it, so this does not compile:
///
/// ```compile_fail,E0382
/// fn twice(pair: &mut verbs::QueuePair, grant: verbs::Grant) {
///     let _ = (pair.revoke(grant), pair.revoke(grant));
/// }
/// ```
#[derive(Debug)]
pub struct Grant(u64);

/// Stands for a buffer that is on its way back.
#[derive(Debug)]
#[must_use = "the buffer stays in the queue pair until it is reclaimed"]
pub struct Claim(u64);

impl From<Source> for Claim {
    fn from(source: Source) -> Self {
        Self(source.0)
    }
}

enum Exposure {
    None,
    Region,
    Window(Window<Bound>),
    /// The window is closed once the loan's last request has completed.
    Closing(Window<Unbound>),
    /// Whatever was open has been dropped, which a deregistration must confirm.
    Doubtful,
}

struct Loan {
    // A window goes before the region below it.
    exposure: Exposure,
    buffer: Buffer,
    region: NonNull<sys::ibv_mr>,
    range: Range<usize>,
    /// The count of completed requests at which none refers to it.
    free_at: u64,
}

pub(crate) struct Loans {
    loans: BTreeMap<u64, Loan>,
    spare_windows: Vec<Window<Unbound>>,
    window_type: Option<WindowType>,
    domain: Rc<Domain>,
}

pub(crate) type Lent<T> = Result<T, (Error, Buffer)>;

impl Loans {
    pub(crate) fn new(domain: &Rc<Domain>, window_type: Option<WindowType>) -> Self {
        Self {
            loans: BTreeMap::new(),
            spare_windows: Vec::new(),
            window_type,
            domain: domain.clone(),
        }
    }

    /// `remote` is the access that the region itself gives a peer.
    fn open(
        &mut self,
        mut buffer: Buffer,
        range: Range<usize>,
        remote: u32,
    ) -> Lent<(u64, &mut Loan)> {
        /// No two loans share a number, so a ticket means nothing to another queue pair.
        static NUMBERS: AtomicU64 = AtomicU64::new(0);

        if range.is_empty() || range.end > buffer.size() {
            return Err((Error::Invalid("the range is not in the buffer"), buffer));
        }
        let extent = match remote != 0 || self.domain.device.ignores_window_bounds() {
            true => range.clone(),
            false => 0..buffer.size(),
        };
        let binding = self.window_type.map_or(0, |_| sys::IBV_ACCESS_MW_BIND);
        let access = sys::IBV_ACCESS_LOCAL_WRITE | binding | remote;
        let loan = match buffer.register(&self.domain, extent, access) {
            Ok(region) => Loan {
                exposure: Exposure::None,
                buffer,
                region,
                range,
                free_at: 0,
            },
            Err(error) => return Err((error, buffer)),
        };
        let number = NUMBERS.fetch_add(1, Ordering::Relaxed);
        Ok((number, self.loans.entry(number).or_insert(loan)))
    }

    pub(crate) fn source(&mut self, buffer: Buffer, range: Range<usize>) -> Lent<Source> {
        self.open(buffer, range, 0).map(|it| Source(it.0))
    }

    pub(crate) fn write(
        &mut self,
        source: &Source,
        part: Range<u32>,
        to: Target,
        sends: &mut SendQueue,
    ) -> Result<()> {
        let loan = self.loans.get_mut(&source.0);
        let loan = loan.filter(|it| part.end as usize <= it.range.len());
        let loan = loan.ok_or(Error::Invalid("those bytes have not been lent"))?;
        let bytes = sys::ibv_sge {
            addr: loan.buffer.at(loan.range.start + part.start as usize) as u64,
            length: part.len() as u32,
            // SAFETY: A source keeps its registration.
            lkey: unsafe { loan.region.as_ref().lkey },
        };
        loan.free_at = sends.stage(Request::Write(bytes, to));
        Ok(())
    }

    pub(crate) fn grant(
        &mut self,
        buffer: Buffer,
        range: Range<usize>,
        access: Access,
        sends: &mut SendQueue,
    ) -> Lent<(Grant, Target)> {
        let access = match access {
            Access::Read => sys::IBV_ACCESS_REMOTE_READ,
            Access::Write => sys::IBV_ACCESS_REMOTE_WRITE,
        };
        let (address, length) = (buffer.at(range.start) as u64, range.len() as u64);
        let Some(kind) = self.window_type else {
            let (number, loan) = self.open(buffer, range, access)?;
            loan.exposure = Exposure::Region;
            // SAFETY: It has just been registered.
            let key = unsafe { loan.region.as_ref().rkey };
            return Ok((Grant(number), Target { key, address }));
        };
        let spare = self.spare_windows.pop();
        let window = match spare.map_or_else(|| Window::new(&self.domain, kind), Ok) {
            Ok(window) => window,
            Err(error) => return Err((error, buffer)),
        };
        let (number, loan) = self.open(buffer, range, 0)?;
        let (window, request) = window.bind(sys::ibv_mw_bind_info {
            mr: loan.region.as_ptr(),
            addr: address,
            length,
            mw_access_flags: access,
        });
        let key = window.key();
        (loan.exposure, loan.free_at) = (Exposure::Window(window), sends.stage(request));
        self.domain.device.count(|it| &mut it.binds);
        Ok((Grant(number), Target { key, address }))
    }

    pub(crate) fn revoke(&mut self, grant: Grant, sends: &mut SendQueue) -> Claim {
        if let Some(loan) = self.loans.get_mut(&grant.0) {
            loan.exposure = match mem::replace(&mut loan.exposure, Exposure::None) {
                Exposure::Window(window) => {
                    let (window, request) = window.invalidate(loan.region.as_ptr());
                    loan.free_at = sends.stage(request);
                    self.domain.device.count(|it| &mut it.local_invalidations);
                    Exposure::Closing(window)
                }
                Exposure::Region if loan.buffer.deregister().is_ok() => Exposure::None,
                other => other,
            };
        }
        Claim(grant.0)
    }

    /// Takes note that a message of the peer's has invalidated `key`.
    pub(crate) fn invalidated(&mut self, key: u32, sends: &SendQueue) {
        let is_it = |loan: &Loan| matches!(&loan.exposure, Exposure::Window(it) if it.key() == key);
        let mut loans = self.loans.values_mut();
        let Some(loan) = loans.find(|it| is_it(it) && it.free_at <= sends.posted) else {
            return;
        };
        if let Exposure::Window(window) = mem::replace(&mut loan.exposure, Exposure::None) {
            // The bind has evidently run.
            (loan.exposure, loan.free_at) = (Exposure::Closing(window.invalidated()), 0);
            self.domain.device.count(|it| &mut it.remote_invalidations);
        }
    }

    pub(crate) fn reclaim(&mut self, claim: Claim, sends: &SendQueue) -> Result<Buffer, Claim> {
        let loan = self.loans.get_mut(&claim.0);
        let is_free = loan.is_some_and(|loan| match loan.exposure {
            Exposure::None | Exposure::Closing(_) => loan.free_at <= sends.completed,
            Exposure::Region | Exposure::Doubtful => loan.buffer.deregister().is_ok(),
            Exposure::Window(_) => false,
        });
        let loan = is_free.then(|| self.loans.remove(&claim.0)).flatten();
        let mut loan = loan.ok_or(claim)?;
        loan.buffer.park();
        if let Exposure::Closing(window) = loan.exposure {
            self.spare_windows.push(window);
        }
        Ok(loan.buffer)
    }

    pub(crate) fn trim(&mut self) {
        self.spare_windows = Vec::new();
    }

    /// For a queue pair that will post nothing more. A flushed invalidation has revoked nothing.
    pub(crate) fn abandon(&mut self) {
        for loan in self.loans.values_mut() {
            loan.exposure = Exposure::Doubtful;
        }
        self.trim();
    }
}

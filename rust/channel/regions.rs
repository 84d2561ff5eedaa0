// SPDX-License-Identifier: GPL-2.0

//! The fast registration regions of a channel, and the buffers lent to them.

use core::ops::Range;
use kernel::{error::from_err_ptr, page::PAGE_SIZE, prelude::*, sync::Arc};
use lnd_proto::{
    fabric::{Role, Target},
    wire::MAX_FRAGMENTS,
};
use rdma::ProtectionDomain;

use crate::{
    buffer::Mapping,
    chain::{Chain, Mark, Work},
    Buffer,
};

/// Where a peer sees every region begin, so that it learns no address of ours.
const BASE: u64 = 1 << 32;

/// The claim to a buffer that a [`Channel`](crate::Channel) has.
pub struct Loan(usize);

struct Region {
    /// Null once it is destroyed.
    raw: *mut sys::ib_mr,
    /// These two are as of the last request that is staged.
    is_registered: bool,
    is_open_to_peer: bool,
    /// The end of the requests that name it.
    last_use: Mark,
    mapping: Option<Mapping>,
}

impl Region {
    /// Its local and remote keys are the same after a registration.
    fn key(&self) -> Result<u32> {
        // SAFETY: The region is valid unless it is null.
        unsafe { self.raw.as_ref() }.map(|it| it.rkey).ok_or(EINVAL)
    }

    fn invalidate(&mut self, chain: &mut Chain) -> Result {
        // SAFETY: The request names only a key.
        self.last_use = unsafe { chain.stage(Work::invalidate(self.key()?), None) }?;
        (self.is_registered, self.is_open_to_peer) = (false, false);
        Ok(())
    }

    /// Either stages all of its requests, or none.
    fn register(
        &mut self,
        (mapping, role): (&mut Mapping, Role),
        needs_fence: bool,
        chain: &mut Chain,
    ) -> Result<Target> {
        let old_key = self.key()?;
        if !chain.has_room(2) {
            return Err(ENOSPC);
        }
        // SAFETY: It has a key, so it is valid. It is idle, so the chain has passed its last use.
        unsafe { mapping.assign(self.raw) }?;
        // A source is invalidated only now, since until its writes are done that could overtake them.
        if self.is_registered || needs_fence {
            self.invalidate(chain)?;
        }
        let access = match role {
            Role::Source => 0,
            Role::Sink => sys::IB_ACCESS_LOCAL_WRITE | sys::IB_ACCESS_REMOTE_WRITE,
        };
        // SAFETY: The region is valid and idle. It and the mapping stay until `last_use`.
        unsafe {
            sys::ib_update_fast_reg_key(self.raw, sys::ib_inc_rkey(old_key) as u8);
            let (key, address) = ((*self.raw).rkey, BASE + (*self.raw).iova % PAGE_SIZE as u64);
            (*self.raw).iova = address;
            self.last_use = chain.stage(Work::register(self.raw, key, access), None)?;
            (self.is_registered, self.is_open_to_peer) = (true, role == Role::Sink);
            Ok(Target { key, address })
        }
    }

    /// # Safety
    ///
    /// No request that names it may be posted or under way from now on.
    unsafe fn destroy(&mut self) {
        let raw = core::mem::replace(&mut self.raw, core::ptr::null_mut());
        // SAFETY: The region is ours.
        if !raw.is_null() && unsafe { sys::ib_dereg_mr(raw) } != 0 {
            pr_warn!("leaking a memory region that cannot be destroyed\n");
            core::mem::forget(self.mapping.take());
        }
        (self.is_open_to_peer, self.last_use) = (false, 0);
    }
}

/// Its owner calls [`Self::destroy`] or [`Self::leak`] before dropping it, and always passes the
/// same chain.
pub(crate) struct Regions {
    all: KVec<Region>,
    /// Those with no buffer. It has room for all.
    idle: KVec<usize>,
    domain: Arc<ProtectionDomain>,
}

impl Regions {
    pub(crate) fn new(domain: Arc<ProtectionDomain>) -> Self {
        let (all, idle) = (KVec::new(), KVec::new());
        Self { all, idle, domain }
    }

    /// The index of an idle region, which stays among the idle.
    fn spare(&mut self) -> Result<usize> {
        if let Some(&index) = self.idle.last() {
            return Ok(index);
        }
        let index = self.all.len();
        self.all.reserve(1, GFP_KERNEL)?;
        self.idle.reserve(index + 1, GFP_KERNEL)?;
        let (domain, pages) = (self.domain.as_raw(), MAX_FRAGMENTS.into());
        // SAFETY: The domain is valid, and outlives the region.
        let raw = unsafe { sys::ib_alloc_mr(domain, sys::IB_MR_TYPE_MEM_REG, pages) };
        let raw = from_err_ptr(raw)?;
        self.all.push_within_capacity(Region {
            raw,
            is_registered: false,
            is_open_to_peer: false,
            last_use: 0,
            mapping: None,
        })?;
        self.idle.push_within_capacity(index)?;
        Ok(index)
    }

    pub(crate) fn lend(
        &mut self,
        (buffer, range): (Buffer, Range<usize>),
        role: Role,
        chain: &mut Chain,
    ) -> Result<(Loan, Target), (Error, Buffer)> {
        let direction = match role {
            Role::Source => sys::DMA_TO_DEVICE,
            Role::Sink => sys::DMA_FROM_DEVICE,
        };
        let mut mapping = Mapping::new(self.domain.device(), buffer, range, direction)?;
        let needs_fence = self.domain.device().repeats_registrations();
        let registered = self.spare().and_then(|index| {
            let region = self.all.get_mut(index).ok_or(EINVAL)?;
            let target = region.register((&mut mapping, role), needs_fence, chain)?;
            Ok((region, Loan(index), target))
        });
        match registered {
            Ok((region, loan, target)) => {
                region.mapping = Some(mapping);
                self.idle.pop();
                Ok((loan, target))
            }
            Err(error) => Err((error, mapping.into_buffer())),
        }
    }

    fn lent(&mut self, loan: &Loan) -> Result<&mut Region> {
        let region = self.all.get_mut(loan.0);
        region.filter(|it| it.mapping.is_some()).ok_or(EINVAL)
    }

    pub(crate) fn write(
        &mut self,
        (source, part): (&Loan, Range<u32>),
        to: Target,
        chain: &mut Chain,
    ) -> Result {
        let region = self.lent(source)?;
        let len = region.mapping.as_ref().map_or(0, Mapping::len);
        // SAFETY: The region is valid unless it is null.
        let raw = unsafe { region.raw.as_ref() }.filter(|_| part.end as usize <= len);
        let data = raw.map(|raw| sys::ib_sge {
            addr: raw.iova + u64::from(part.start),
            length: part.len() as u32,
            lkey: raw.lkey,
        });
        // SAFETY: The mapping stays until `last_use`.
        region.last_use = unsafe { chain.stage(Work::write(to), Some(data.ok_or(EINVAL)?)) }?;
        Ok(())
    }

    pub(crate) fn revoke(&mut self, sink: &Loan, chain: &mut Chain) -> Result {
        self.lent(sink)?.invalidate(chain)
    }

    /// A buffer that is asked for too early stays until the channel goes.
    pub(crate) fn reclaim(&mut self, loan: Loan, chain: &Chain) -> Option<Buffer> {
        let region = self.lent(&loan).ok()?;
        let is_free = !region.is_open_to_peer && chain.has_passed(region.last_use);
        let mapping = region.mapping.take_if(|_| is_free)?;
        self.idle.push_within_capacity(loan.0).ok()?;
        Some(mapping.into_buffer())
    }

    /// Frees every region, if all are idle.
    pub(crate) fn trim(&mut self) {
        if self.idle.len() == self.all.len() {
            // SAFETY: A region is idle only when its requests are done, and they go for good.
            unsafe { self.destroy() };
            (self.all, self.idle) = (KVec::new(), KVec::new());
        }
    }

    /// Invalidates every key. The buffers can then be reclaimed.
    ///
    /// # Safety
    ///
    /// No request that names a region may be posted or under way from now on.
    pub(crate) unsafe fn destroy(&mut self) {
        for region in &mut self.all {
            // SAFETY: By the caller's guarantee.
            unsafe { region.destroy() };
        }
    }

    /// Gives all up for good, to an adapter that may still use it.
    pub(crate) fn leak(&mut self) {
        for mapping in self.all.iter_mut().filter_map(|it| it.mapping.take()) {
            core::mem::forget(mapping);
        }
        (self.all, self.idle) = (KVec::new(), KVec::new());
    }
}

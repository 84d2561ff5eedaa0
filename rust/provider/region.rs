// SPDX-License-Identifier: GPL-2.0

//! The fast-registration regions of a protection domain, as the adapter sees them.

use crate::{bus::Addressing, Activity, Observer, Status};
use kernel::{
    new_spinlock_irq,
    prelude::*,
    rbtree::{Entry, RBTree, RBTreeNodeReservation},
    sync::{Arc, SpinLockIrq},
};

/// The part of a key that names a region. The low byte is the consumer's.
#[inline]
pub(crate) fn index_of(key: u32) -> u32 {
    key >> u8::BITS
}

/// What may be done with a region, as `ib_access_flags`.
#[derive(Clone, Copy)]
pub(crate) struct Access(u8);

impl Access {
    /// Every valid region allows this.
    pub(crate) const LOCAL_READ: Self = Self(0);
    pub(crate) const LOCAL_WRITE: Self = Self::new(sys::IB_ACCESS_LOCAL_WRITE);
    pub(crate) const REMOTE_WRITE: Self = Self::new(sys::IB_ACCESS_REMOTE_WRITE);
    const REMOTE_CHANGE: Self =
        Self::new(sys::IB_ACCESS_REMOTE_WRITE | sys::IB_ACCESS_REMOTE_ATOMIC);
    const REMOTE: Self = Self::new(Self::REMOTE_CHANGE.0 as u32 | sys::IB_ACCESS_REMOTE_READ);

    /// The flags beyond the first byte are hints, or for operations that the adapter lacks.
    pub(crate) const fn new(flags: sys::ib_access_flags) -> Self {
        Self(flags as u8)
    }

    fn allows(self, wanted: Self) -> bool {
        self.0 & wanted.0 == wanted.0
    }

    fn is_remote(self) -> bool {
        self.0 & Self::REMOTE.0 != 0
    }

    /// Verbs let no peer change what the adapter itself may not.
    fn is_consistent(self) -> bool {
        self.0 & Self::REMOTE_CHANGE.0 == 0 || self.allows(Self::LOCAL_WRITE)
    }
}

/// How a run of bytes lies in a list of pages.
#[derive(Clone, Copy, Default)]
pub(crate) struct Layout {
    /// A power of two.
    pub(crate) page_size: u64,
    /// Where the run starts in the first page.
    pub(crate) offset: u64,
    pub(crate) length: u64,
}

/// What a request to register says. The pages are read only when it is carried out.
///
/// Packed, so that it makes no send request larger.
#[derive(Clone, Copy)]
#[repr(C, packed(4))]
pub(crate) struct Binding {
    pub(crate) index: u32,
    /// How often the region had been mapped when the request was posted.
    pub(crate) mappings: u32,
    pub(crate) key: u32,
    /// The address by which requests will know the first byte.
    pub(crate) base: u64,
}

/// Bytes that a request names.
#[derive(Clone, Copy)]
pub(crate) struct Extent {
    pub(crate) key: u32,
    pub(crate) address: u64,
    pub(crate) length: usize,
}

struct Region {
    /// The last mapping. The consumer may prepare it while the one before is still registered.
    mapped_pages: KVec<u64>,
    mapped: Option<Layout>,
    mappings: u32,
    /// The last registration, which is in force while `valid`.
    pages: KVec<u64>,
    layout: Layout,
    base: u64,
    key: u32,
    access: Access,
    valid: bool,
}

/// A key of another domain is simply not found here.
#[pin_data]
pub(crate) struct Regions {
    /// Locked during each access, so that none follows an invalidation or a removal.
    #[pin]
    by_index: SpinLockIrq<RBTree<u32, Region>>,
    addressing: Addressing,
    observer: Arc<dyn Observer>,
}

impl Regions {
    pub(crate) fn new(addressing: Addressing, observer: Arc<dyn Observer>) -> Result<Arc<Self>> {
        let regions = pin_init!(Self {
            by_index <- new_spinlock_irq!(RBTree::new(), "Regions::by_index"),
            addressing,
            observer,
        });
        Arc::pin_init(regions, GFP_KERNEL)
    }

    /// Adds a free region with room for so many pages. Fails with `EEXIST` if `key` is taken.
    pub(crate) fn add(&self, key: u32, pages: usize) -> Result {
        let region = Region {
            mapped_pages: KVec::from_elem(0, pages, GFP_KERNEL)?,
            mapped: None,
            mappings: 0,
            pages: KVec::from_elem(0, pages, GFP_KERNEL)?,
            layout: Layout::default(),
            base: 0,
            key,
            access: Access::LOCAL_READ,
            valid: false,
        };
        let room = RBTreeNodeReservation::new(GFP_KERNEL)?;
        match self.by_index.lock().entry(index_of(key)) {
            Entry::Occupied(_) => return Err(EEXIST),
            Entry::Vacant(entry) => entry.insert(region, room),
        };
        self.observer.observe(Activity::RegionCreated);
        Ok(())
    }

    pub(crate) fn remove(&self, index: u32) {
        let removed = self.by_index.lock().remove(&index);
        if let Some(mut region) = removed {
            self.revoke(&mut region);
            self.observer.observe(Activity::RegionDestroyed);
        }
    }

    /// Has `fill` write the page list for the next registration. Counts as a mapping even if that
    /// fails, and then leaves nothing to register.
    pub(crate) fn map(
        &self,
        index: u32,
        fill: impl FnOnce(&mut [u64]) -> Result<Layout>,
    ) -> Result {
        let mut regions = self.by_index.lock();
        let region = regions.get_mut(&index).ok_or(EINVAL)?;
        let layout = fill(&mut region.mapped_pages);
        region.mapped = layout.ok();
        region.mappings = region.mappings.wrapping_add(1);
        layout.map(drop)
    }

    /// How often a region has been mapped.
    pub(crate) fn mappings(&self, index: u32) -> u32 {
        self.by_index.lock().get(&index).map_or(0, |it| it.mappings)
    }

    /// Makes a free region valid.
    ///
    /// Hardware would register the wrong bytes if the region had been mapped again since the post,
    /// or if the base had been moved within its page. Here both fail.
    pub(crate) fn register(&self, binding: Binding, access: Access) -> Option<()> {
        let mut regions = self.by_index.lock();
        let region = regions.get_mut(&{ binding.index })?;
        let layout = region.mapped?;
        if region.valid
            || index_of(binding.key) != binding.index
            || binding.mappings != region.mappings
            || binding.base & (layout.page_size - 1) != layout.offset
            || !access.is_consistent()
        {
            return None;
        }
        region.pages.copy_from_slice(&region.mapped_pages);
        (region.layout, region.base) = (layout, binding.base);
        (region.key, region.access, region.valid) = (binding.key, access, true);
        let remote = access.is_remote();
        self.observer.observe(Activity::Registered { remote });
        Some(())
    }

    /// Makes a region free, which it may be already.
    pub(crate) fn invalidate(&self, key: u32, by_peer: bool) -> Result<(), Status> {
        let mut regions = self.by_index.lock();
        let region = regions
            .get_mut(&index_of(key))
            .filter(|it| it.key == key && (!by_peer || it.access.is_remote()))
            .ok_or(Status::MemoryManagement)?;
        self.revoke(region);
        self.observer.observe(Activity::Invalidated);
        Ok(())
    }

    fn revoke(&self, region: &mut Region) {
        if core::mem::take(&mut region.valid) {
            let remote = region.access.is_remote();
            self.observer.observe(Activity::Revoked { remote });
        }
    }

    /// Calls `visit` with each piece of memory that holds some of the `len` bytes at `offset` in
    /// `extent`, with the piece's position among those bytes, and with its length. The memory is
    /// lent to the adapter for `access` during the call.
    ///
    /// Visits nothing unless the key allows that access to all of `extent`.
    #[inline(never)]
    pub(crate) fn walk(
        &self,
        extent: Extent,
        access: Access,
        (offset, len): (usize, usize),
        visit: impl Fn(*mut u8, usize, usize),
    ) -> Option<()> {
        let regions = self.by_index.lock();
        let region = regions
            .get(&index_of(extent.key))
            .filter(|it| it.valid && it.key == extent.key && it.access.allows(access))?;
        let (layout, start) = (region.layout, extent.address.wrapping_sub(region.base));
        if start.checked_add(extent.length as u64)? > layout.length
            || offset.checked_add(len)? > extent.length
        {
            return None;
        }
        let mut done = 0;
        while done < len {
            let position = layout.offset + start + (offset + done) as u64;
            let page = position >> layout.page_size.trailing_zeros();
            let within = position & (layout.page_size - 1);
            let piece = (len - done).min((layout.page_size - within) as usize);
            let address = region.pages.get(page as usize)? + within;
            visit(self.addressing.resolve(address), done, piece);
            done += piece;
        }
        Some(())
    }
}

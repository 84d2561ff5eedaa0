// SPDX-License-Identifier: GPL-2.0

//! Memory that an adapter can be given.

use std::{
    alloc::{self, Layout},
    ops::{Deref, DerefMut, Range},
    ptr::NonNull,
    rc::Rc,
    slice,
};

use crate::{
    Device, Domain, Result,
    error::{done, made},
    sys,
};

const ALIGNMENT: usize = 4096;

pub(crate) struct Region {
    raw: NonNull<sys::ibv_mr>,
    domain: Rc<Domain>,
    extent: Range<usize>,
    access: u32,
}

impl Region {
    /// # Safety
    ///
    /// If this succeeds, the region is not used again.
    unsafe fn destroy(&self) -> Result<()> {
        // SAFETY: The region is alive.
        done("ibv_dereg_mr", unsafe {
            sys::ibv_dereg_mr(self.raw.as_ptr())
        })
    }
}

/// Bytes that keep their last registration, which is not repeated while they serve the same domain.
/// It is given up if that makes room for another under the limit on locked memory.
///
/// Outside this crate, no key opens a buffer and no request refers to it.
pub struct Buffer {
    start: NonNull<u8>,
    layout: Layout,
    region: Option<Region>,
    /// The device that has the region instead, if that is idle.
    keeper: Option<Rc<Device>>,
}

impl Buffer {
    /// Makes `len` zeros, unless that is none or too many.
    pub fn new(len: usize) -> Option<Self> {
        let layout = Layout::from_size_align(len, ALIGNMENT).ok();
        let layout = layout.filter(|_| len > 0)?;
        Some(Self {
            // SAFETY: The layout is not empty.
            start: NonNull::new(unsafe { alloc::alloc_zeroed(layout) })?,
            layout,
            region: None,
            keeper: None,
        })
    }

    /// Unlike the slice, these two can be used while the adapter writes.
    pub(crate) fn size(&self) -> usize {
        self.layout.size()
    }

    pub(crate) fn at(&self, offset: usize) -> *mut u8 {
        self.start.as_ptr().wrapping_add(offset)
    }

    /// Registers `extent`, in place of any other. The result is valid until the next change.
    pub(crate) fn register(
        &mut self,
        domain: &Rc<Domain>,
        extent: Range<usize>,
        access: u32,
    ) -> Result<NonNull<sys::ibv_mr>> {
        self.unpark();
        if let Some(old) = &self.region
            && Rc::ptr_eq(&old.domain, domain)
            && old.extent == extent
            && old.access == access
        {
            return Ok(old.raw);
        }
        self.deregister()?;
        assert!(extent.end <= self.size());
        let (start, len) = (self.at(extent.start).cast(), extent.len());
        // SAFETY: The domain is alive, and the bytes are not freed while they are registered.
        let pin = || unsafe { sys::ibv_reg_mr(domain.raw.as_ptr(), start, len, access as _) };
        let raw = made("ibv_reg_mr", pin()).or_else(|_| {
            let mut idle = domain.device.idle_regions.borrow_mut();
            // SAFETY: A region that is destroyed is removed.
            idle.retain(|_, region| unsafe { region.destroy() }.is_err());
            made("ibv_reg_mr", pin()).map_err(|it| it.while_pinning())
        })?;
        domain.device.count(|it| &mut it.registrations);
        self.region = Some(Region {
            raw,
            domain: domain.clone(),
            extent,
            access,
        });
        Ok(raw)
    }

    /// Once this has succeeded the adapter cannot reach the bytes. It fails under an open window.
    pub(crate) fn deregister(&mut self) -> Result<()> {
        self.unpark();
        if let Some(region) = &self.region {
            // SAFETY: It is forgotten if it is destroyed.
            unsafe { region.destroy() }?;
        }
        self.region = None;
        Ok(())
    }

    /// Says that nothing refers to the region any more.
    pub(crate) fn park(&mut self) {
        if let Some(region) = self.region.take() {
            let device = self.keeper.insert(region.domain.device.clone());
            device.idle_regions.borrow_mut().insert(self.start, region);
        }
    }

    fn unpark(&mut self) {
        if let Some(device) = self.keeper.take() {
            self.region = device.idle_regions.borrow_mut().remove(&self.start);
        }
    }
}

impl Deref for Buffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: The bytes are ours and initialised. A queue pair does not call this, and in other
        // hands the adapter leaves them alone.
        unsafe { slice::from_raw_parts(self.at(0), self.size()) }
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: As above.
        unsafe { slice::from_raw_parts_mut(self.at(0), self.size()) }
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        if self.deregister().is_ok() {
            // SAFETY: They were allocated with this layout, and the adapter cannot reach them.
            unsafe { alloc::dealloc(self.at(0), self.layout) }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_buffer_is_zeros_on_a_page_boundary_or_is_refused() {
        let buffer = Buffer::new(5000).unwrap();
        assert_eq!(*buffer, [0; 5000]);
        assert_eq!(buffer.as_ptr() as usize % ALIGNMENT, 0);
        assert!(Buffer::new(0).is_none() && Buffer::new(usize::MAX).is_none());
    }
}

// SPDX-License-Identifier: GPL-2.0

//! An adapter, and its protection domains.

use std::{
    cell::{Cell, RefCell},
    collections::BTreeMap,
    ptr::NonNull,
    rc::Rc,
};

use crate::{
    Result, WindowType,
    cm::Id,
    error::{done, made},
    memory::Region,
    sys,
};

const SOFT_ROCE_VENDOR: u32 = 0xff_ffff;

/// What this process has asked of a device.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Statistics {
    /// Completion events read.
    pub events: u64,
    /// Calls that acknowledged them.
    pub acks: u64,
    /// Regions registered.
    pub registrations: u64,
    /// Windows opened.
    pub binds: u64,
    /// Those closed by a request of ours.
    pub local_invalidations: u64,
    /// Those closed by a peer's message.
    pub remote_invalidations: u64,
}

/// An open adapter.
pub struct Device {
    pub(crate) context: NonNull<sys::ibv_context>,
    attributes: sys::ibv_device_attr,
    statistics: Cell<Statistics>,
    /// By the start of their buffers, which take them back before they are freed.
    pub(crate) idle_regions: RefCell<BTreeMap<NonNull<u8>, Region>>,
    _keeper: Rc<Id>,
}

impl Device {
    /// The one that has the address to which `id` is bound.
    pub fn of(id: Rc<Id>) -> Result<Rc<Self>> {
        let (context, mut attributes) = (id.context()?, Default::default());
        // SAFETY: The identifier keeps the device open.
        let status = unsafe { sys::ibv_query_device(context.as_ptr(), &mut attributes) };
        done("ibv_query_device", status)?;
        Ok(Rc::new(Self {
            context,
            attributes,
            statistics: Cell::default(),
            idle_regions: RefCell::default(),
            _keeper: id,
        }))
    }

    /// Whether it advertises that type of window.
    pub fn has(&self, window: WindowType) -> bool {
        let flags = match window {
            WindowType::One => sys::IBV_DEVICE_MEM_WINDOW,
            WindowType::Two => {
                sys::IBV_DEVICE_MEM_WINDOW_TYPE_2A | sys::IBV_DEVICE_MEM_WINDOW_TYPE_2B
            }
        };
        self.attributes.device_cap_flags & flags != 0
    }

    /// Its counters.
    pub fn statistics(&self) -> Statistics {
        self.statistics.get()
    }

    pub(crate) fn count(&self, counter: impl FnOnce(&mut Statistics) -> &mut u64) {
        let mut statistics = self.statistics.get();
        *counter(&mut statistics) += 1;
        self.statistics.set(statistics);
    }

    /// Soft-RoCE checks an access through a window only against the bounds of the region below.
    pub(crate) fn ignores_window_bounds(&self) -> bool {
        self.attributes.vendor_id == SOFT_ROCE_VENDOR
    }

    /// Whether a peer can crash this machine through a type 2 window. Soft-RoCE follows a null
    /// pointer when it is sent the invalidation of one that is closed.
    pub fn has_unsafe_type_two(&self) -> bool {
        self.attributes.vendor_id == SOFT_ROCE_VENDOR
    }

    /// When soft-RoCE retransmits a request it also repeats the binds behind it, which then fail.
    pub(crate) fn repeats_binds(&self) -> bool {
        self.attributes.vendor_id == SOFT_ROCE_VENDOR
    }
}

/// A protection domain. The key of a region or of a type 1 window works on every connection in it,
/// so unless windows are of type 2, each peer needs its own.
pub struct Domain {
    pub(crate) raw: NonNull<sys::ibv_pd>,
    pub(crate) device: Rc<Device>,
}

impl Domain {
    /// Makes one.
    pub fn new(device: &Rc<Device>) -> Result<Rc<Self>> {
        // SAFETY: The device is open.
        let raw = unsafe { sys::ibv_alloc_pd(device.context.as_ptr()) };
        Ok(Rc::new(Self {
            raw: made("ibv_alloc_pd", raw)?,
            device: device.clone(),
        }))
    }

    /// What it was made on.
    pub fn device(&self) -> &Rc<Device> {
        &self.device
    }
}

impl Drop for Domain {
    fn drop(&mut self) {
        // SAFETY: All that was made in the domain holds it, so nothing refers to it.
        unsafe { sys::ibv_dealloc_pd(self.raw.as_ptr()) };
    }
}

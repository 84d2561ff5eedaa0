// SPDX-License-Identifier: GPL-2.0

//! An adapter's registration with the RDMA core.

use crate::{
    ah,
    bus::{Addressing, Parent},
    cq,
    interrupt::{Controller, InterruptController, Line, Target},
    mr,
    object::Object,
    pd, port, qp, receive, send, PortEvents, Provider,
};
use core::{marker::PhantomData, ptr, ptr::NonNull};
use kernel::{
    error::to_result,
    prelude::*,
    sync::{atomic::Atomic, Arc},
};

/// What an adapter is and can do.
#[derive(Clone, Copy)]
pub struct Description {
    /// The node GUID.
    pub guid: u64,
    /// The node description, padded with zeros.
    pub text: [u8; 64],
    /// How it reaches memory.
    pub addressing: Addressing,
    /// The size of the GID table.
    pub gids: u16,
    /// The size of the P_Key table.
    pub pkeys: u16,
    /// The most requests in a work queue.
    pub max_requests: u32,
    /// The most entries in a completion queue.
    pub max_completions: u32,
    /// The most SGEs in a send request.
    pub max_send_sges: u32,
    /// The most SGEs in a receive request.
    pub max_receive_sges: u32,
    /// The most bytes of inline data in a send request.
    pub max_inline: u32,
    /// The most pages in a fast registration.
    pub max_region_pages: u32,
    /// Whether it has shared receive queues.
    pub srq: bool,
    /// Whether it computes and verifies the IP checksums of datagrams.
    pub checksum: bool,
}

/// What the callbacks find behind an `ib_device`.
pub(crate) struct Device<P> {
    pub(crate) provider: Arc<P>,
    pub(crate) description: Description,
    pub(crate) interrupts: Arc<Controller>,
    pub(crate) last_key: Atomic<u32>,
}

type DeviceObject<P> = Object<sys::ib_device, Device<P>>;

impl<P: Provider> Device<P> {
    /// # Safety
    ///
    /// `raw` must be the device of a `Registration<P>` that lasts for `'a`. That holds for the
    /// length of any callback.
    #[inline]
    pub(crate) unsafe fn from_raw<'a>(raw: *mut sys::ib_device) -> &'a Self {
        // SAFETY: A `Registration` keeps its data in place.
        unsafe { DeviceObject::get(raw) }
    }

    /// # Safety
    ///
    /// Only for the RDMA core to call.
    unsafe extern "C" fn query(
        raw: *mut sys::ib_device,
        attributes: *mut sys::ib_device_attr,
        _user: *mut sys::ib_udata,
    ) -> c_int {
        /// For objects that only memory limits.
        const MANY: u32 = 1 << 20;

        // SAFETY: The core passes our device, and attributes for us to fill.
        let (this, attributes) = unsafe { (&Self::from_raw(raw).description, &mut *attributes) };
        let mut flags = sys::IB_DEVICE_BAD_PKEY_CNTR
            | sys::IB_DEVICE_BAD_QKEY_CNTR
            | sys::IB_DEVICE_PORT_ACTIVE_EVENT
            | sys::IB_DEVICE_SYS_IMAGE_GUID
            | sys::IB_DEVICE_MEM_MGT_EXTENSIONS
            | sys::IB_DEVICE_RC_RNR_NAK_GEN;
        if this.checksum {
            flags |= sys::IB_DEVICE_UD_IP_CSUM;
        }
        *attributes = sys::ib_device_attr {
            sys_image_guid: this.guid.to_be(),
            device_cap_flags: flags as u64,
            max_qp: MANY,
            max_qp_wr: this.max_requests,
            max_send_sge: this.max_send_sges,
            max_recv_sge: this.max_receive_sges,
            max_cq: MANY,
            max_cqe: this.max_completions,
            max_pd: MANY,
            max_mr: MANY,
            max_mr_size: u64::MAX,
            page_size_cap: (!(mr::SMALLEST_PAGE - 1)).into(),
            max_fast_reg_page_list_len: this.max_region_pages,
            max_ah: MANY,
            max_mcast_grp: MANY,
            max_mcast_qp_attach: MANY,
            max_total_mcast_qp_attach: MANY,
            max_pkeys: this.pkeys,
            cq_caps: sys::ib_cq_caps {
                max_cq_moderation_count: u16::MAX,
                max_cq_moderation_period: u16::MAX,
            },
            ..Default::default()
        };
        if this.srq {
            attributes.max_srq = MANY;
            attributes.max_srq_wr = this.max_requests;
            attributes.max_srq_sge = this.max_receive_sges;
        }
        0
    }

    fn operations(module: &ThisModule, description: &Description) -> sys::ib_device_ops {
        let mut operations = sys::ib_device_ops {
            owner: module.as_ptr().cast(),
            query_device: Some(Self::query),
            post_send: Some(send::post::<P>),
            post_recv: Some(receive::post::<P>),
            ..Default::default()
        };
        ah::install::<P>(&mut operations);
        cq::install::<P>(&mut operations);
        mr::install::<P>(&mut operations);
        pd::install::<P>(&mut operations);
        port::install::<P>(&mut operations);
        qp::install::<P>(&mut operations);
        if description.srq {
            receive::install_srq::<P>(&mut operations);
        }
        operations
    }
}

/// An allocated `ib_device`, with a `Device<P>` behind it.
struct Allocation<P: Provider>(NonNull<sys::ib_device>, PhantomData<Device<P>>);

impl<P: Provider> Allocation<P> {
    fn new(device: Device<P>) -> Result<Self> {
        // SAFETY: The size covers an `ib_device`, and the namespace is never freed.
        let raw = unsafe { sys::_ib_alloc_device(DeviceObject::<P>::SIZE, &raw mut sys::init_net) };
        let raw = NonNull::new(raw).ok_or(ENOMEM)?;
        // SAFETY: The allocation is new, and of the right size.
        unsafe { DeviceObject::init(raw.as_ptr(), device) };
        Ok(Self(raw, PhantomData))
    }
}

impl<P: Provider> Drop for Allocation<P> {
    fn drop(&mut self) {
        // SAFETY: The device is not registered, so no callback can come.
        unsafe {
            drop(DeviceObject::<P>::take(self.0.as_ptr()));
            sys::ib_dealloc_device(self.0.as_ptr());
        }
    }
}

/// An adapter that consumers can see. Dropping it waits until they have all let go.
pub struct Registration<P: Provider> {
    device: Allocation<P>,
    events: Arc<Line>,
    _parent: Parent,
}

// SAFETY: Any thread may unregister a device, and a `Provider` is `Send + Sync`.
unsafe impl<P: Provider> Send for Registration<P> {}

impl<P: Provider> Registration<P> {
    /// Registers an adapter. Consumers start to use `provider` before this returns.
    pub fn new(
        module: &'static ThisModule,
        name: &CStr,
        description: &Description,
        provider: Arc<P>,
        interrupts: &InterruptController,
    ) -> Result<Self> {
        // The core takes the name for a format.
        if name.to_bytes().contains(&b'%') {
            return Err(EINVAL);
        }
        let events = Line::new(&interrupts.0)?;
        let parent = Parent::new(name)?;
        let device = Allocation::new(Device {
            provider,
            description: *description,
            interrupts: interrupts.0.clone(),
            last_key: Atomic::new(0),
        })?;
        let dma_device = match description.addressing {
            Addressing::Virtual => ptr::null_mut(),
            Addressing::Dma => parent.as_raw(),
        };

        let raw = device.0.as_ptr();
        // SAFETY: Nobody else knows the device yet, and the union starts with its `struct device`.
        // The parent outlives the registration, and the operations are copied.
        to_result(unsafe {
            (*(&raw mut (*raw).__bindgen_anon_1).cast::<sys::device>()).parent = parent.as_raw();
            (*raw).node_type = sys::RDMA_NODE_IB_CA as u8;
            (*raw).node_guid = description.guid.to_be();
            (*raw).node_desc = description.text;
            (*raw).phys_port_cnt = 1;
            (*raw).num_comp_vectors = 1;
            sys::ib_set_device_ops(raw, &Device::<P>::operations(module, description));
            sys::ib_register_device(raw, name.as_char_ptr(), dma_device)
        })?;
        // SAFETY: The device is registered, and `drop` disconnects the line before that ends.
        unsafe { events.connect(Target::Port(raw)) };
        Ok(Self {
            device,
            events,
            _parent: parent,
        })
    }

    /// Returns the means to tell consumers about the port.
    pub fn port_events(&self) -> PortEvents {
        PortEvents(self.events.clone())
    }
}

impl<P: Provider> Drop for Registration<P> {
    fn drop(&mut self) {
        self.events.disconnect();
        // SAFETY: The device is registered.
        unsafe { sys::ib_unregister_device(self.device.0.as_ptr()) };
    }
}

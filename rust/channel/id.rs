// SPDX-License-Identifier: GPL-2.0

//! Identifiers of `rdma_cm`. Their handler only notes what has happened, and raises a flag.

use core::{net::SocketAddrV4, ptr::NonNull};
use kernel::{
    error::{from_err_ptr, to_result},
    new_mutex,
    prelude::*,
    sync::{
        atomic::{Acquire, Atomic, AtomicFlag, Full, Relaxed},
        Arc, Mutex,
    },
};
use lnd_proto::{fabric::Event, wire::Greeting};
use netdev::lower::Namespace;
use rdma::CompletionHandler;
use support::flags::Flags;

use crate::{named, OWNER};

pub(crate) const RESOLUTION_MILLIS: c_ulong = 5000;

pub(crate) type Handler =
    unsafe extern "C" fn(*mut sys::rdma_cm_id, *mut sys::rdma_cm_event) -> c_int;

/// The start of the private data of a connection's event, padded with zeros.
///
/// # Safety
///
/// `event` must be as the core has lent it to a handler.
pub(crate) unsafe fn greeting(event: &sys::rdma_cm_event) -> Greeting {
    let mut greeting = [0; size_of::<Greeting>()];
    // SAFETY: By the caller's guarantee, there is that much data unless the pointer is null.
    unsafe {
        let parameters = &event.param.conn;
        let len = greeting.len().min(parameters.private_data_len.into());
        if !parameters.private_data.is_null() {
            let data = parameters.private_data.cast();
            greeting.as_mut_ptr().copy_from_nonoverlapping(data, len);
        }
    }
    greeting
}

fn socket_address(address: SocketAddrV4) -> sys::sockaddr_in {
    let mut raw = sys::sockaddr_in {
        sin_family: sys::AF_INET as u16,
        sin_port: address.port().to_be(),
        ..Default::default()
    };
    raw.sin_addr.s_addr = address.ip().to_bits().to_be();
    raw
}

/// What has happened to a connection.
#[pin_data]
pub(crate) struct Status {
    /// Its resolution, its establishment and its end. Only the first of each counts.
    #[pin]
    unread: Mutex<[Option<Event>; 3]>,
    has_unread: AtomicFlag,
    flags: Arc<Flags>,
    flag: Atomic<usize>,
}

impl Status {
    pub(crate) fn new(flags: Arc<Flags>, flag: usize) -> Result<Arc<Self>> {
        let this = pin_init!(Self {
            unread <- new_mutex!([None; 3]),
            has_unread: AtomicFlag::new(false),
            flags,
            flag: Atomic::new(flag),
        });
        Arc::pin_init(this, GFP_KERNEL)
    }

    #[inline]
    pub(crate) fn raise(&self) {
        self.flags.raise(self.flag.load(Relaxed));
    }

    pub(crate) fn set_flag(&self, flag: usize) {
        // Ordered against `note`: either that sees the flag, or the owner sees the event.
        self.flag.xchg(flag, Full);
        self.raise();
    }

    fn note(&self, event: Event) {
        let [resolution, establishment, end] = &mut *self.unread.lock();
        match event {
            Event::Resolved => resolution,
            Event::Established(_) => establishment,
            Event::Rejected(..) | Event::Ended(_) => end,
        }
        .get_or_insert(event);
        self.has_unread.xchg(true, Full);
        self.raise();
    }

    #[inline]
    pub(crate) fn next_event(&self) -> Option<Event> {
        if !self.has_unread.load(Acquire) {
            return None;
        }
        let mut unread = self.unread.lock();
        let event = unread.iter_mut().find_map(Option::take);
        self.has_unread.store(event.is_some(), Relaxed);
        event
    }

    /// # Safety
    ///
    /// Only for the core to call, on an ID whose context is a `Status` that outlives it.
    pub(crate) unsafe extern "C" fn handle(
        id: *mut sys::rdma_cm_id,
        event: *mut sys::rdma_cm_event,
    ) -> c_int {
        use lnd_proto::Error::{Disconnected, LinkFailed, NoRoute, Unreachable};
        // SAFETY: By the caller's guarantee.
        let (this, event, data) =
            unsafe { (&*(*id).context.cast::<Self>(), &*event, greeting(&*event)) };
        let failed = |why| Event::Ended(LinkFailed { why });
        this.note(match event.event {
            sys::RDMA_CM_EVENT_ADDR_RESOLVED => {
                // SAFETY: The ID is valid, and its handler may call this.
                match to_result(unsafe { sys::rdma_resolve_route(id, RESOLUTION_MILLIS) }) {
                    Ok(()) => return 0,
                    Err(error) => Event::Ended(named(error)),
                }
            }
            sys::RDMA_CM_EVENT_ROUTE_RESOLVED => Event::Resolved,
            sys::RDMA_CM_EVENT_ESTABLISHED => Event::Established(data),
            sys::RDMA_CM_EVENT_REJECTED => Event::Rejected(event.status, data),
            sys::RDMA_CM_EVENT_ADDR_ERROR | sys::RDMA_CM_EVENT_ROUTE_ERROR => Event::Ended(NoRoute),
            sys::RDMA_CM_EVENT_UNREACHABLE => Event::Ended(Unreachable),
            sys::RDMA_CM_EVENT_DISCONNECTED => Event::Ended(Disconnected),
            sys::RDMA_CM_EVENT_CONNECT_ERROR => failed("its queue pair could not be started"),
            sys::RDMA_CM_EVENT_ADDR_CHANGE => failed("its address has moved to another port"),
            sys::RDMA_CM_EVENT_DEVICE_REMOVAL => failed("its adapter has been removed"),
            _ => return 0,
        });
        // Anything else would have the core destroy the ID, behind its owner's back.
        0
    }
}

impl CompletionHandler for Status {
    fn completion_event(&self) {
        self.raise();
    }
}

/// An identifier. Dropping it rejects or disconnects, whichever is due, and waits for its handler.
pub(crate) struct Id(NonNull<sys::rdma_cm_id>);

// SAFETY: The core locks an ID, which can be used and destroyed from any thread.
unsafe impl Send for Id {}

impl Id {
    /// # Safety
    ///
    /// `context` must be what `handler` expects, and outlive the ID.
    pub(crate) unsafe fn new<T>(
        at: &Namespace,
        handler: Handler,
        context: &Arc<T>,
    ) -> Result<Self> {
        // SAFETY: We hold the namespace, and the caller vouches for the context.
        let raw = from_err_ptr(unsafe {
            sys::__rdma_create_kernel_id(
                at.as_raw(),
                Some(handler),
                Arc::as_ptr(context).cast_mut().cast(),
                sys::RDMA_PS_TCP,
                sys::IB_QPT_RC,
                OWNER.as_char_ptr(),
            )
        })?;
        NonNull::new(raw).map(Self).ok_or(ENOMEM)
    }

    /// # Safety
    ///
    /// `raw` must be the caller's to destroy, and its context must outlive the result.
    pub(crate) unsafe fn from_raw(raw: NonNull<sys::rdma_cm_id>) -> Self {
        Self(raw)
    }

    pub(crate) fn as_raw(&self) -> *mut sys::rdma_cm_id {
        self.0.as_ptr()
    }

    pub(crate) fn resolve(&self, peer: SocketAddrV4, millis: c_ulong) -> Result {
        let peer = socket_address(peer);
        let (source, peer) = (core::ptr::null_mut(), (&raw const peer).cast());
        // SAFETY: The ID is valid. The call checks its state, and copies the address.
        to_result(unsafe { sys::rdma_resolve_addr(self.as_raw(), source, peer, millis) })
    }

    pub(crate) fn bind(&self, address: SocketAddrV4) -> Result {
        let mut address = socket_address(address);
        // SAFETY: The ID is valid, and the address is copied.
        to_result(unsafe { sys::rdma_bind_addr(self.as_raw(), (&raw mut address).cast()) })
    }
}

impl Drop for Id {
    fn drop(&mut self) {
        // SAFETY: The ID is ours.
        unsafe { sys::rdma_destroy_id(self.as_raw()) }
    }
}

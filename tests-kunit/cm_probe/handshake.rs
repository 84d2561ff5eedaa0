// SPDX-License-Identifier: GPL-2.0

//! Both ends of one `rdma_cm` connection. It has no queue pairs, since nothing is sent on it.

use core::ptr;
use kernel::{
    error::{from_err_ptr, to_result},
    prelude::*,
    sync::{
        atomic::{Atomic, Relaxed},
        Completion,
    },
};
use netdev::lower::Namespace;

const PORT: &CStr = c"7471";
const TIMEOUT_MILLIS: c_ulong = 30_000;

fn parse(namespace: &Namespace, text: &CStr) -> Result<sys::__kernel_sockaddr_storage> {
    let (family, mut address) = (sys::AF_UNSPEC as u16, Default::default());
    let (net, text, port) = (namespace.as_raw(), text.as_char_ptr(), PORT.as_char_ptr());
    // SAFETY: We hold the namespace, and both strings are terminated.
    to_result(unsafe { sys::inet_pton_with_scope(net, family, text, port, &mut address) })?;
    Ok(address)
}

/// What the event handler has seen. It outlives every identifier.
#[pin_data]
struct Progress {
    #[pin]
    ended: Completion,
    /// Once it has ended: the index of the interface that took the request, or zero.
    interface: Atomic<i32>,
    /// The identifier that the core made for the request. It is ours to destroy.
    accepted: Atomic<*mut sys::rdma_cm_id>,
}

impl Progress {
    /// Takes the step that follows an event. One that returns non-zero has `id` destroyed.
    ///
    /// # Safety
    ///
    /// Only for the core to call, on an [`Id`] or on a request to one.
    unsafe extern "C" fn handle(id: *mut sys::rdma_cm_id, event: *mut sys::rdma_cm_event) -> c_int {
        // SAFETY: The core lends both, and the context is a `Progress` that outlives `id`.
        let (this, event) = unsafe { (&*(*id).context.cast::<Self>(), &*event) };
        let mut parameters = sys::rdma_conn_param::default();
        let is_request = event.event == sys::RDMA_CM_EVENT_CONNECT_REQUEST;
        if is_request && this.accepted.cmpxchg(ptr::null_mut(), id, Relaxed).is_err() {
            return EBUSY.to_errno();
        }
        // SAFETY: `id` is valid, and each of these may be called from its handler.
        let status = unsafe {
            match event.event {
                sys::RDMA_CM_EVENT_ADDR_RESOLVED => sys::rdma_resolve_route(id, TIMEOUT_MILLIS),
                sys::RDMA_CM_EVENT_ROUTE_RESOLVED => sys::rdma_connect_locked(id, &mut parameters),
                sys::RDMA_CM_EVENT_CONNECT_REQUEST => sys::rdma_accept(id, &mut parameters),
                sys::RDMA_CM_EVENT_CONNECT_RESPONSE => sys::rdma_accept(id, ptr::null_mut()),
                // Without a queue pair, only the listening end is told this.
                sys::RDMA_CM_EVENT_ESTABLISHED => {
                    let interface = (*id).route.addr.dev_addr.bound_dev_if;
                    this.interface.store(interface, Relaxed);
                    this.ended.complete_all();
                    0
                }
                _ => ECONNREFUSED.to_errno(),
            }
        };
        if status != 0 {
            this.ended.complete_all();
        }
        0
    }
}

/// An identifier whose events go to a [`Progress`].
struct Id<'a>(*mut sys::rdma_cm_id, &'a Progress);

impl<'a> Id<'a> {
    fn new(namespace: &Namespace, progress: &'a Progress) -> Result<Self> {
        // SAFETY: We hold the namespace, and `progress` is borrowed until `drop` has ended events.
        let raw = from_err_ptr(unsafe {
            sys::__rdma_create_kernel_id(
                namespace.as_raw(),
                Some(Progress::handle),
                ptr::from_ref(progress).cast_mut().cast(),
                sys::RDMA_PS_TCP,
                sys::IB_QPT_RC,
                c"cm_probe".as_char_ptr(),
            )
        })?;
        Ok(Self(raw, progress))
    }
}

impl Drop for Id<'_> {
    fn drop(&mut self) {
        // SAFETY: The identifier is ours. No event comes after this returns.
        unsafe { sys::rdma_destroy_id(self.0) }
    }
}

/// An identifier that takes one request.
struct Listener<'a>(Option<Id<'a>>);

impl Drop for Listener<'_> {
    fn drop(&mut self) {
        // The identifier goes first, so that no request comes after this look.
        if let Some(progress) = self.0.take().map(|id| id.1) {
            let accepted = progress.accepted.load(Relaxed);
            drop((!accepted.is_null()).then(|| Id(accepted, progress)));
        }
    }
}

/// Connects to `address`, and returns the index of the server's interface that took the request.
pub(crate) fn perform(client: &Namespace, server: &Namespace, address: &CStr) -> Result<i32> {
    let destination = parse(client, address)?;
    let mut wildcard = parse(server, c"::")?;
    let progress = pin_init!(Progress {
        ended <- Completion::new(),
        interface: Atomic::new(0),
        accepted: Atomic::new(ptr::null_mut()),
    });
    let progress = KBox::pin_init(progress, GFP_KERNEL)?;

    let (active, passive) = (Id::new(client, &progress)?, Id::new(server, &progress)?);
    let listening = passive.0;
    let _listener = Listener(Some(passive));
    // SAFETY: Both identifiers are alive, and the addresses are copied.
    unsafe {
        to_result(sys::rdma_bind_addr(listening, (&raw mut wildcard).cast()))?;
        to_result(sys::rdma_listen(listening, 1))?;
        let (source, destination) = (ptr::null_mut(), (&raw const destination).cast());
        to_result(sys::rdma_resolve_addr(
            active.0,
            source,
            destination,
            TIMEOUT_MILLIS,
        ))?;
    }
    progress.ended.wait_for_completion();
    match progress.interface.load(Relaxed) {
        0 => Err(ECONNREFUSED),
        interface => Ok(interface),
    }
}

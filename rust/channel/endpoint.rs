// SPDX-License-Identifier: GPL-2.0

//! A local address that listens, and dials.

use core::{
    net::{Ipv4Addr, SocketAddrV4},
    ptr::NonNull,
};
use kernel::{
    error::to_result,
    new_mutex,
    prelude::*,
    sync::{Arc, Mutex},
};
use lnd_proto::{fabric::Request, wire::MAX_FRAGMENTS};
use netdev::lower::Namespace;
use rdma::{Device, Port};
use support::{flags::Flags, work::Waker};

use crate::{
    id::{greeting, Id, Status},
    link::Route,
    named, Channel,
};

/// How many requests can wait for the endpoint's owner. Others are ignored, and so sent again.
const BACKLOG: usize = 1024;
/// The core misses an ARP reply that comes before it has begun to wait, and looks again only when
/// its time is up. So the first try is short.
const FIRST_TRY_MILLIS: c_ulong = 10;
const PRIVILEGED_PORTS: core::ops::Range<u16> = 512..1024;

/// How connections are made.
#[derive(Clone, Copy)]
pub struct Options {
    /// How often a packet is sent again.
    pub retry_count: u8,
    /// How often if the peer had no receive.
    pub rnr_retry_count: u8,
    /// The type of service, which on RoCE picks the traffic class.
    pub tos: Option<u8>,
    /// Whether to dial from a port below 1024, which some listeners insist on.
    pub use_privileged_port: bool,
}

/// What the listener's handler needs.
#[pin_data]
struct Backlog {
    #[pin]
    waiting: Mutex<Waiting>,
    options: Options,
    flags: Arc<Flags>,
    waker: Arc<Waker>,
}

struct Waiting {
    /// Set before anything listens.
    port: Option<Port>,
    requests: KVVec<Request<Channel>>,
}

impl Backlog {
    /// Returns an error to have the core destroy a new ID. It rejects for any but `ENOMEM`.
    ///
    /// # Safety
    ///
    /// Only for the core to call, on a listener whose context is a `Backlog` or for a request to it.
    unsafe extern "C" fn handle(id: *mut sys::rdma_cm_id, event: *mut sys::rdma_cm_event) -> c_int {
        // SAFETY: A request's ID starts with its listener's context, which waits for this call.
        let (this, event) = unsafe { (&*(*id).context.cast::<Self>(), &*event) };
        match NonNull::new(id).filter(|_| event.event == sys::RDMA_CM_EVENT_CONNECT_REQUEST) {
            // SAFETY: That is what this call is.
            Some(id) => unsafe { this.admit(id, event) }.map_or_else(Error::to_errno, |()| 0),
            None => 0,
        }
    }

    /// # Safety
    ///
    /// It must be called by the handler, for a request. The ID is ours if it succeeds.
    unsafe fn admit(&self, id: NonNull<sys::rdma_cm_id>, event: &sys::rdma_cm_event) -> Result {
        let raw = id.as_ptr();
        // SAFETY: By the caller's guarantee. The storage is large enough for any family.
        let (source, device, greeting) = unsafe {
            let source = (&raw const (*raw).route.addr.dst_addr).cast::<sys::sockaddr_in>();
            (&*source, (*raw).device, greeting(event))
        };
        let status = Status::new(self.flags.clone(), usize::MAX)?;
        let mut waiting = self.waiting.lock();
        let port = waiting
            .port
            .clone()
            .filter(|it| it.device().as_raw() == device);
        let port = port.filter(|_| source.sin_family == sys::AF_INET as u16);
        let port = port.ok_or(ECONNREFUSED)?;
        if waiting.requests.len() >= BACKLOG {
            return Err(ENOMEM);
        }
        waiting.requests.reserve(1, GFP_KERNEL)?;

        // SAFETY: An ID's events come one at a time, and a channel keeps the status past its ID.
        let id = unsafe {
            (*raw).context = Arc::as_ptr(&status).cast_mut().cast();
            (*raw).event_handler = Some(Status::handle);
            Id::from_raw(id)
        };
        let address = Ipv4Addr::from_bits(u32::from_be(source.sin_addr.s_addr));
        let request = Request {
            link: Channel::new((id, status), port, self.options, Route::Known),
            source: SocketAddrV4::new(address, u16::from_be(source.sin_port)),
            greeting,
        };
        // There is room. Dropping the ID here would wait for this very call.
        core::mem::forget(waiting.requests.push_within_capacity(request));
        self.waker.wake();
        Ok(())
    }
}

/// One address and port, on the adapter that has the address.
pub struct Endpoint {
    // It goes before its context.
    _listener: Id,
    backlog: Arc<Backlog>,
    address: SocketAddrV4,
    namespace: Namespace,
    port: Port,
}

impl Endpoint {
    /// Listens, and wakes `waker` for each request. A connection will raise one of `flags`.
    ///
    /// The error is `ENODEV` if none of `adapters` has the address, and `ENOTSUPP` if the one that
    /// has it lacks fast registration.
    pub fn new(
        (namespace, address): (Namespace, SocketAddrV4),
        adapters: &[Arc<Device>],
        options: Options,
        (flags, waker): (Arc<Flags>, Arc<Waker>),
    ) -> Result<Self> {
        let waiting = Waiting {
            port: None,
            requests: KVVec::new(),
        };
        let backlog = pin_init!(Backlog { waiting <- new_mutex!(waiting), options, flags, waker });
        let backlog = Arc::pin_init(backlog, GFP_KERNEL)?;
        // SAFETY: The backlog is declared first here and last in `Self`, so it outlives the ID.
        let listener = unsafe { Id::new(&namespace, Backlog::handle, &backlog) }?;
        listener.bind(address)?;
        // SAFETY: The ID is valid, and binding has settled these.
        let (device, number) =
            unsafe { ((*listener.as_raw()).device, (*listener.as_raw()).port_num) };
        let adapter = adapters.iter().find(|it| it.as_raw() == device);
        let port = adapter.and_then(|it| it.ports().find(|port| port.number() == number));
        let port = port.ok_or(ENODEV)?;
        let limits = port.device().limits();
        if limits.device_cap_flags & sys::IB_DEVICE_MEM_MGT_EXTENSIONS as u64 == 0
            || limits.max_fast_reg_page_list_len < MAX_FRAGMENTS.into()
        {
            return Err(ENOTSUPP);
        }
        backlog.waiting.lock().port = Some(port.clone());
        // SAFETY: The ID is valid.
        to_result(unsafe { sys::rdma_listen(listener.as_raw(), BACKLOG as c_int) })?;
        Ok(Self {
            _listener: listener,
            backlog,
            address,
            namespace,
            port,
        })
    }

    /// Its adapter.
    pub fn device(&self) -> &Arc<Device> {
        self.port.device()
    }

    /// The oldest request.
    #[inline]
    pub fn next_request(&self) -> Option<Request<Channel>> {
        self.backlog.waiting.lock().requests.remove(0).ok()
    }

    /// Starts resolving the route to the same port at `peer`. The channel will raise `flag`.
    pub fn dial(&self, peer: Ipv4Addr, flag: usize) -> Result<Channel, lnd_proto::Error> {
        let status = Status::new(self.backlog.flags.clone(), flag).map_err(named)?;
        // SAFETY: The status is declared first, and a channel keeps it past its ID.
        let id = unsafe { Id::new(&self.namespace, Status::handle, &status) }.map_err(named)?;
        let peer = SocketAddrV4::new(peer, self.address.port());
        let resolving = self
            .bind_source(&id)
            .and_then(|()| id.resolve(peer, FIRST_TRY_MILLIS));
        resolving.map_err(|error| match error == ENOMEM {
            true => lnd_proto::Error::NoMemory,
            false => lnd_proto::Error::NoRoute,
        })?;
        let (port, options) = (self.port.clone(), self.backlog.options);
        Ok(Channel::new(
            (id, status),
            port,
            options,
            Route::FirstTry(peer),
        ))
    }

    fn bind_source(&self, id: &Id) -> Result {
        let options = self.backlog.options;
        let bind = |port| id.bind(SocketAddrV4::new(*self.address.ip(), port));
        if let Some(tos) = options.tos {
            // SAFETY: The ID is valid.
            unsafe { sys::rdma_set_service_type(id.as_raw(), tos.into()) };
        }
        if options.use_privileged_port {
            // SAFETY: The ID is valid.
            to_result(unsafe { sys::rdma_set_reuseaddr(id.as_raw(), 1) })?;
            let mut attempts = PRIVILEGED_PORTS.rev().map(bind);
            if attempts.find(|it| *it != Err(EADDRINUSE)) == Some(Ok(())) {
                return Ok(());
            }
        }
        bind(0)
    }
}

// SPDX-License-Identifier: GPL-2.0

//! The connection manager, over IPv4.

use std::{
    net::{Ipv4Addr, SocketAddrV4},
    os::fd::{AsFd, BorrowedFd},
    ptr::{self, NonNull},
    rc::Rc,
    slice,
};

use crate::{
    Error, Result,
    error::{done, found, made, never_block},
    sys,
};

/// Where the events of some [`Id`]s arrive. Its descriptor is readable while there are any.
pub struct Channel(NonNull<sys::rdma_event_channel>);

/// What has happened to an [`Id`].
pub enum Event {
    /// [`Id::resolve_address`] has succeeded.
    AddressResolved,
    /// [`Id::resolve_route`] has.
    RouteResolved,
    /// One of the two has failed.
    Unresolved,
    /// A listener has a request: its identifier, which has the listener's token, where it is from,
    /// and its private data.
    Request(Rc<Id>, SocketAddrV4, Vec<u8>),
    /// The handshake is over. The side that dialled gets private data.
    Established(Vec<u8>),
    /// The peer has refused, with a reason of the connection manager's and private data.
    Rejected(i32, Vec<u8>),
    /// The handshake has had no answer, or has failed.
    Unreachable,
    /// The peer has disconnected.
    Disconnected,
    /// The adapter is going away, and waits for all that uses it to be dropped.
    DeviceRemoved,
    /// Nothing that needs an answer.
    Other,
}

impl Channel {
    /// Opens one.
    pub fn new() -> Result<Rc<Self>> {
        // SAFETY: It has no precondition.
        let raw = unsafe { sys::rdma_create_event_channel() };
        let this = Self(made("rdma_create_event_channel", raw)?);
        never_block(this.as_fd())?;
        Ok(Rc::new(this))
    }

    /// Makes an identifier whose events carry `token`.
    pub fn id(self: &Rc<Self>, token: usize) -> Result<Rc<Id>> {
        let (channel, mut raw) = (self.0.as_ptr(), ptr::null_mut());
        // SAFETY: The channel is alive, and the context is never followed.
        let status =
            unsafe { sys::rdma_create_id(channel, &mut raw, token as _, sys::RDMA_PS_TCP) };
        done("rdma_create_id", status)?;
        Ok(self.adopt(raw))
    }

    fn adopt(self: &Rc<Self>, raw: *mut sys::rdma_cm_id) -> Rc<Id> {
        let _channel = self.clone();
        Rc::new(Id { raw, _channel })
    }

    /// The oldest event, and the token of its identifier. Does not wait.
    pub fn next_event(self: &Rc<Self>) -> Result<Option<(usize, Event)>> {
        let mut raw = ptr::null_mut();
        // SAFETY: The channel is alive.
        let status = unsafe { sys::rdma_get_cm_event(self.0.as_ptr(), &mut raw) };
        if !found("rdma_get_cm_event", status)? {
            return Ok(None);
        }
        // SAFETY: The event is valid until it is acknowledged, and nothing of it is kept.
        unsafe {
            let event = self.copy(&*raw);
            sys::rdma_ack_cm_event(raw);
            Ok(Some(event))
        }
    }

    /// # Safety
    ///
    /// The event is this channel's, is not acknowledged, and has not been copied.
    unsafe fn copy(self: &Rc<Self>, event: &sys::rdma_cm_event) -> (usize, Event) {
        // SAFETY: An event keeps its identifier. All of ours are for connections over IPv4.
        let (token, peer, parameters) = unsafe {
            let id = &*event.id;
            let peer = id.route.addr.__bindgen_anon_2.dst_sin;
            (id.context as usize, peer, event.param.conn)
        };
        let data = match parameters.private_data_len {
            0 => Vec::new(),
            // SAFETY: The event holds that many bytes there.
            len => unsafe { slice::from_raw_parts(parameters.private_data.cast(), len.into()) }
                .to_vec(),
        };
        let event = match event.event {
            sys::RDMA_CM_EVENT_ADDR_RESOLVED => Event::AddressResolved,
            sys::RDMA_CM_EVENT_ROUTE_RESOLVED => Event::RouteResolved,
            sys::RDMA_CM_EVENT_ADDR_ERROR | sys::RDMA_CM_EVENT_ROUTE_ERROR => Event::Unresolved,
            sys::RDMA_CM_EVENT_CONNECT_REQUEST => {
                let address = Ipv4Addr::from_bits(u32::from_be(peer.sin_addr.s_addr));
                let source = SocketAddrV4::new(address, u16::from_be(peer.sin_port));
                Event::Request(self.adopt(event.id), source, data)
            }
            sys::RDMA_CM_EVENT_ESTABLISHED => Event::Established(data),
            sys::RDMA_CM_EVENT_REJECTED => Event::Rejected(event.status, data),
            sys::RDMA_CM_EVENT_UNREACHABLE | sys::RDMA_CM_EVENT_CONNECT_ERROR => Event::Unreachable,
            sys::RDMA_CM_EVENT_DISCONNECTED => Event::Disconnected,
            sys::RDMA_CM_EVENT_DEVICE_REMOVAL => Event::DeviceRemoved,
            _ => Event::Other,
        };
        (token, event)
    }
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: The channel is alive, and keeps its descriptor open.
        unsafe { BorrowedFd::borrow_raw(self.0.as_ref().fd) }
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        // SAFETY: Each identifier holds its channel, so none is left.
        unsafe { sys::rdma_destroy_event_channel(self.0.as_ptr()) }
    }
}

/// What a socket is to TCP.
pub struct Id {
    pub(crate) raw: *mut sys::rdma_cm_id,
    _channel: Rc<Channel>,
}

fn socket_address(address: Ipv4Addr, port: u16) -> sys::sockaddr_in {
    let s_addr = address.to_bits().to_be();
    sys::sockaddr_in {
        sin_family: nix::libc::AF_INET as _,
        sin_port: port.to_be(),
        sin_addr: sys::in_addr { s_addr },
        sin_zero: [0; 8],
    }
}

pub(crate) fn private_len(data: &[u8]) -> Result<u8> {
    u8::try_from(data.len()).or(Err(Error::Invalid("the private data is too long")))
}

impl Id {
    /// Changes what its events carry.
    pub fn set_token(&self, token: usize) {
        // SAFETY: The identifier is alive, and this field is ours.
        unsafe { (*self.raw).context = token as _ }
    }

    /// Gives it a local address. Port zero is any.
    pub fn bind(&self, address: SocketAddrV4) -> Result<()> {
        let mut address = socket_address(*address.ip(), address.port());
        // SAFETY: The identifier is alive, and the address is as long as its family says.
        let status = unsafe { sys::rdma_bind_addr(self.raw, (&raw mut address).cast()) };
        done("rdma_bind_addr", status)
    }

    /// Takes requests, of which at most `backlog` wait to be read.
    pub fn listen(&self, backlog: u16) -> Result<()> {
        // SAFETY: The identifier is alive.
        let status = unsafe { sys::rdma_listen(self.raw, backlog.into()) };
        done("rdma_listen", status)
    }

    /// The first step of dialling, which may take that many milliseconds. It can be repeated.
    pub fn resolve_address(&self, from: Ipv4Addr, to: SocketAddrV4, millis: u16) -> Result<()> {
        let mut from = socket_address(from, 0);
        let mut to = socket_address(*to.ip(), to.port());
        let (from, to) = ((&raw mut from).cast(), (&raw mut to).cast());
        // SAFETY: The identifier is alive, and the addresses are as long as their family says.
        let status = unsafe { sys::rdma_resolve_addr(self.raw, from, to, millis.into()) };
        done("rdma_resolve_addr", status)
    }

    /// The second. The third is [`QueuePair::connect`](crate::QueuePair::connect).
    pub fn resolve_route(&self, millis: u16) -> Result<()> {
        self.context()?;
        // SAFETY: The identifier is alive, and has a device.
        let status = unsafe { sys::rdma_resolve_route(self.raw, millis.into()) };
        done("rdma_resolve_route", status)
    }

    /// Refuses the request that brought it.
    pub fn reject(&self, private_data: &[u8]) -> Result<()> {
        let len = private_len(private_data)?;
        // SAFETY: The identifier is alive, and the data is that long.
        let status = unsafe { sys::rdma_reject(self.raw, private_data.as_ptr().cast(), len) };
        done("rdma_reject", status)
    }

    /// Says that data has come before the end of the handshake.
    pub fn notify_established(&self) -> Result<()> {
        // SAFETY: The identifier is alive.
        let status = unsafe { sys::rdma_notify(self.raw, sys::IBV_EVENT_COMM_EST) };
        done("rdma_notify", status)
    }

    /// Its device, which stays open as long as it lives.
    pub(crate) fn context(&self) -> Result<NonNull<sys::ibv_context>> {
        // SAFETY: The identifier is alive.
        let context = NonNull::new(unsafe { (*self.raw).verbs });
        context.ok_or(Error::Call("rdma_bind_addr", nix::errno::Errno::ENODEV))
    }
}

impl Drop for Id {
    fn drop(&mut self) {
        // SAFETY: A queue pair holds its identifier, so there is none. Nor does this wait for an
        // acknowledgement, since every event gets that at once.
        unsafe { sys::rdma_destroy_id(self.raw) };
    }
}

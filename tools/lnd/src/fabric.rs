// SPDX-License-Identifier: GPL-2.0

//! A local address on an RDMA network, as the protocol wants it.

use std::{
    collections::{HashMap, VecDeque},
    net::{Ipv4Addr, SocketAddrV4},
    rc::Rc,
    time::{Duration, Instant},
};

use lnd_proto::fabric::{self, Fabric, Memory, Request};
use nix::{
    errno::Errno,
    sys::epoll::{EpollEvent, EpollTimeout},
};
use verbs::{Buffer, Device, Domain, cm};

use crate::{
    Config, ConnectionConfig, Error, Nid, Result, TransferError, address_of,
    error::for_protocol,
    hub::{Hub, INTERRUPT, MANAGER},
    link::{Link, Style, greeting},
};

/// The requests to connect that can wait, in the kernel and again here.
const BACKLOG: u16 = 1024;
/// How many descriptors, and how many events of the connection manager, to take at once.
const BATCH: usize = 64;

/// What a [`Peer`](crate::Peer) runs on.
pub struct Verbs {
    pub(crate) hub: Rc<Hub>,
    pub(crate) device: Rc<Device>,
    pub(crate) me: Nid,
    service: u16,
    channel: Rc<cm::Channel>,
    listener: Option<Rc<cm::Id>>,
    requests: VecDeque<Request<Link>>,
    style: Style,
    styles: HashMap<Ipv4Addr, Style>,
    began: Instant,
}

impl Verbs {
    pub(crate) fn open(config: &Config, service: u16) -> Result<Self> {
        let address = address_of(&config.interface)?;
        let channel = cm::Channel::new().map_err(|error| match error {
            verbs::Error::Call(_, errno) => Error::NoConnectionManager(errno),
            other => other.into(),
        })?;
        let id = channel.id(MANAGER)?;
        let device = id.bind(SocketAddrV4::new(address, 0));
        let device = device
            .and_then(|()| Device::of(id))
            .map_err(|it| match it {
                verbs::Error::Call(_, Errno::ENODEV | Errno::EADDRNOTAVAIL) => {
                    Error::NoDevice(config.interface.clone(), address)
                }
                other => other.into(),
            })?;
        let hub = Hub::new(Domain::new(&device)?)?;
        hub.watch(&*channel, MANAGER)?;
        Ok(Self {
            hub: Rc::new(hub),
            style: Style::new(config.connection, &device)?,
            styles: HashMap::new(),
            device,
            me: Nid::new(config.network, address),
            service,
            channel,
            listener: None,
            requests: VecDeque::new(),
            began: Instant::now(),
        })
    }

    pub(crate) fn listen(&mut self) -> Result<()> {
        let (id, port) = (self.channel.id(MANAGER)?, self.service);
        let bound = id.bind(SocketAddrV4::new(self.me.address(), port));
        bound
            .and_then(|()| id.listen(BACKLOG))
            .map_err(|error| match error {
                verbs::Error::Call(_, Errno::EACCES) => Error::PrivilegedPort(port),
                verbs::Error::Call(_, Errno::EADDRINUSE | Errno::EADDRNOTAVAIL) => {
                    Error::PortInUse(port)
                }
                other => other.into(),
            })?;
        self.listener = Some(id);
        Ok(())
    }

    pub(crate) fn configure(&mut self, peer: Nid, config: ConnectionConfig) -> Result<()> {
        let style = Style::new(config, &self.device)?;
        self.styles.insert(peer.address(), style);
        Ok(())
    }

    fn link(&self, id: Rc<cm::Id>, address: Ipv4Addr) -> Link {
        let style = *self.styles.get(&address).unwrap_or(&self.style);
        let peer = Nid::new(self.me.network().unwrap_or_default(), address);
        Link::new(&self.hub, id, peer, style)
    }

    pub(crate) fn has_news(&self) -> bool {
        !self.hub.news.borrow().is_empty()
    }

    /// Waits until something has happened, and sorts it into the links' inboxes.
    pub(crate) fn wait(&mut self, timeout: Option<Duration>) -> Result<()> {
        let millis = timeout.map(|it| it.as_nanos().div_ceil(1_000_000));
        let timeout = millis.map_or(EpollTimeout::NONE, |it| {
            it.try_into().unwrap_or(EpollTimeout::MAX)
        });
        let mut ready = [EpollEvent::empty(); BATCH];
        let count = match self.hub.epoll.wait(&mut ready, timeout) {
            Err(Errno::EINTR) => 0,
            count => count?,
        };
        for token in ready[..count].iter().map(|it| it.data() as usize) {
            match token {
                INTERRUPT => return Err(Error::Interrupted),
                MANAGER => self.read_manager()?,
                _ => self.hub.deliver(token, |it| it.has_fired.set(true)),
            }
        }
        Ok(())
    }

    fn read_manager(&mut self) -> Result<()> {
        for _ in 0..BATCH {
            match self.channel.next_event()? {
                None => break,
                Some((_, cm::Event::DeviceRemoved)) => return Err(Error::DeviceRemoved),
                // Dropping it rejects it.
                Some((_, cm::Event::Request(..))) if self.requests.len() >= BACKLOG.into() => (),
                Some((_, cm::Event::Request(id, source, data))) => {
                    self.requests.push_back(Request {
                        link: self.link(id, *source.ip()),
                        source,
                        greeting: greeting(&data),
                    });
                }
                Some((token, event)) => {
                    self.hub
                        .deliver(token, |it| it.events.borrow_mut().push_back(event));
                }
            }
        }
        Ok(())
    }
}

impl Memory for Verbs {
    type Vector<T> = Vec<T>;
    type Buffer = Buffer;

    fn allocate(len: usize) -> Option<Buffer> {
        Buffer::new(len)
    }
}

impl Fabric for Verbs {
    type Link = Link;

    fn now(&self) -> fabric::Instant {
        self.began.elapsed()
    }

    fn dial(&mut self, address: Ipv4Addr, number: usize) -> Result<Link, TransferError> {
        let id = self.channel.id(MANAGER).map_err(for_protocol)?;
        let mut link = self.link(id, address);
        let service = SocketAddrV4::new(address, self.service);
        link.dial(self.me.address(), service, number).map(|()| link)
    }

    fn next_request(&mut self) -> Option<Request<Link>> {
        self.requests.pop_front()
    }

    fn take_news(&mut self, each: impl FnMut(usize)) {
        self.hub.news.borrow_mut().drain(..).for_each(each);
    }

    fn complain(&mut self, peer: Nid, error: TransferError) {
        self.hub.complain(peer, error);
    }
}

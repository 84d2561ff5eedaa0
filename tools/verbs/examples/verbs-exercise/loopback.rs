// SPDX-License-Identifier: GPL-2.0

//! Both ends of a connection, in one thread.

use std::{
    net::{Ipv4Addr, SocketAddrV4},
    os::fd::AsFd,
    rc::Rc,
    time::Duration,
};

use anyhow::{Result, bail, ensure};
use nix::poll::{PollFd, PollFlags, ppoll};
use verbs::{
    Completion, Device, Domain, Events, QueuePair, Shape, WindowType,
    cm::{Channel, Event, Id},
};

pub const PATIENCE: Option<Duration> = Some(Duration::from_secs(60));
const PORT: u16 = 9871;
const RESOLUTION_MILLIS: u16 = 5000;
const SHAPE: Shape = Shape {
    requests: 16,
    messages: 4,
    receives: 4,
    message_size: 64,
};

pub fn is_readable(fd: impl AsFd, timeout: Option<Duration>) -> Result<bool> {
    let fd = PollFd::new(fd.as_fd(), PollFlags::POLLIN);
    Ok(ppoll(&mut [fd], timeout.map(Into::into), None)? > 0)
}

/// Polls until a completion is the wanted one.
pub fn await_completion(
    pair: &mut QueuePair,
    is_wanted: impl Fn(Completion<'_>) -> bool,
) -> verbs::Result<()> {
    loop {
        let mut is_found = false;
        pair.poll(|it| {
            is_found |= is_wanted(it);
            verbs::Result::Ok(())
        })?;
        if is_found {
            return Ok(());
        }
        if !pair.arm()? && pair.wait(PATIENCE)?.is_none() {
            return Err(verbs::Error::Invalid("nothing has completed"));
        }
    }
}

/// Posts what is staged, and waits for it.
pub fn complete(pair: &mut QueuePair) -> verbs::Result<()> {
    let last = pair.position() - 1;
    pair.post(|| true)?;
    await_completion(pair, |it| it == Completion::Sent(last))
}

pub struct Loopback {
    pub device: Rc<Device>,
    channel: Rc<Channel>,
    address: SocketAddrV4,
}

impl Loopback {
    pub fn at(address: Ipv4Addr) -> Result<Self> {
        let (channel, address) = (Channel::new()?, SocketAddrV4::new(address, PORT));
        let listener = channel.id(0)?;
        listener.bind(address)?;
        listener.listen(1)?;
        Ok(Self {
            device: Device::of(listener)?,
            channel,
            address,
        })
    }

    /// Skips the ends of earlier connections.
    fn next_event(&self) -> Result<Event> {
        loop {
            ensure!(is_readable(&*self.channel, PATIENCE)?, "no event has come");
            match self.channel.next_event()? {
                None | Some((_, Event::Disconnected | Event::Other)) => (),
                Some((_, event)) => return Ok(event),
            }
        }
    }

    /// The first end is in `domain`, and the second in one of its own.
    pub fn connect(
        &self,
        domain: &Rc<Domain>,
        windows: Option<WindowType>,
        events: Events,
    ) -> Result<(QueuePair, QueuePair)> {
        let equip = |id: &Rc<Id>, domain| QueuePair::new(id, domain, SHAPE, windows, events);
        let (id, other_domain) = (self.channel.id(0)?, self.domain()?);
        id.resolve_address(*self.address.ip(), self.address, RESOLUTION_MILLIS)?;
        ensure!(matches!(self.next_event()?, Event::AddressResolved));
        id.resolve_route(RESOLUTION_MILLIS)?;
        ensure!(matches!(self.next_event()?, Event::RouteResolved));
        let mut near = equip(&id, domain)?;
        near.connect(&[])?;
        let Event::Request(id, ..) = self.next_event()? else {
            bail!("the request has not arrived");
        };
        let mut far = equip(&id, &other_domain)?;
        far.accept(&[])?;
        for _ in 0..2 {
            ensure!(matches!(self.next_event()?, Event::Established(_)));
        }
        Ok((near, far))
    }

    pub fn domain(&self) -> Result<Rc<Domain>> {
        Ok(Domain::new(&self.device)?)
    }
}

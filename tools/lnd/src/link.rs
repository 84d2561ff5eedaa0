// SPDX-License-Identifier: GPL-2.0

//! A connection, as the protocol wants it.

use std::{
    cell::Cell,
    net::{Ipv4Addr, SocketAddrV4},
    ops::Range,
    rc::Rc,
    time::Duration,
};

use lnd_proto::{
    Error, Nid,
    fabric::{self, Completion, Event, Position, Role, Shape, Target},
    wire::{Greeting, MAX_MESSAGE},
};
use verbs::{Access, Buffer, Claim, Device, Domain, Grant, QueuePair, Source, WindowType, cm};

use crate::{
    ConnectionConfig,
    error::for_protocol,
    hub::{Hub, Inbox},
};

/// The kernel misses an ARP reply that comes before it has begun to wait, and looks again only when
/// its time is up. So the first try is short.
const FIRST_TRY_MILLIS: u16 = 10;
const RESOLUTION_MILLIS: u16 = 5000;
const UNEQUIPPED: Error = Error::LinkFailed {
    why: "it has no queues",
};

/// A configuration, and the windows that it comes to on a device.
#[derive(Clone, Copy)]
pub(crate) struct Style {
    config: ConnectionConfig,
    windows: Option<WindowType>,
}

impl Style {
    pub(crate) fn new(config: ConnectionConfig, device: &Device) -> crate::Result<Self> {
        let windows = config.window_on(device)?;
        Ok(Self { config, windows })
    }
}

pub(crate) fn greeting(private_data: &[u8]) -> Greeting {
    std::array::from_fn(|index| private_data.get(index).copied().unwrap_or(0))
}

/// The ticket for a buffer that a link has.
pub enum Loan {
    Source(Source),
    /// A sink has one or the other.
    Sink(Cell<Option<Grant>>, Cell<Option<Claim>>),
}

/// Lets an error of either kind end a poll.
struct Stop(Error);

impl From<verbs::Error> for Stop {
    fn from(error: verbs::Error) -> Self {
        Self(for_protocol(error))
    }
}

/// One connection.
pub struct Link {
    pair: Option<QueuePair>,
    id: Rc<cm::Id>,
    peer: Nid,
    style: Style,
    /// The addresses for a second try at resolving.
    retry: Option<(Ipv4Addr, SocketAddrV4)>,
    token: usize,
    inbox: Rc<Inbox>,
    hub: Rc<Hub>,
}

impl Link {
    pub(crate) fn new(hub: &Rc<Hub>, id: Rc<cm::Id>, peer: Nid, style: Style) -> Self {
        let (token, inbox) = hub.open_inbox();
        id.set_token(token);
        Self {
            pair: None,
            id,
            peer,
            style,
            retry: None,
            token,
            inbox,
            hub: hub.clone(),
        }
    }

    pub(crate) fn dial(
        &mut self,
        from: Ipv4Addr,
        to: SocketAddrV4,
        number: usize,
    ) -> Result<(), Error> {
        self.inbox.number.set(Some(number));
        self.retry = Some((from, to));
        let resolving = self.id.resolve_address(from, to, FIRST_TRY_MILLIS);
        resolving.or(Err(Error::NoRoute))
    }

    fn pair(&mut self) -> Result<&mut QueuePair, Error> {
        self.pair.as_mut().ok_or(UNEQUIPPED)
    }

    fn translate(&mut self, event: cm::Event) -> Option<Event> {
        let no_route = Event::Ended(Error::NoRoute);
        Some(match (event, self.retry.take()) {
            (cm::Event::Unresolved, Some((from, to))) => {
                let resolving = self.id.resolve_address(from, to, RESOLUTION_MILLIS);
                resolving.err().and(Some(no_route))?
            }
            (cm::Event::AddressResolved, _) => {
                let resolving = self.id.resolve_route(RESOLUTION_MILLIS);
                resolving.err().and(Some(no_route))?
            }
            (cm::Event::Unresolved, None) => no_route,
            (cm::Event::RouteResolved, _) => Event::Resolved,
            (cm::Event::Established(data), _) => Event::Established(greeting(&data)),
            (cm::Event::Rejected(reason, data), _) => Event::Rejected(reason, greeting(&data)),
            (cm::Event::Unreachable, _) => Event::Ended(Error::Unreachable),
            (cm::Event::Disconnected, _) => Event::Ended(Error::Disconnected),
            _ => return None,
        })
    }

    fn make_pair(&self, shape: Shape) -> verbs::Result<QueuePair> {
        let Style { config, windows } = self.style;
        let domain = match windows {
            Some(WindowType::Two) => self.hub.domain.clone(),
            // These keys work on every connection in their domain.
            Some(WindowType::One) | None => Domain::new(self.hub.domain.device())?,
        };
        let shape = verbs::Shape {
            requests: shape.requests,
            messages: shape.messages,
            receives: shape.receives,
            message_size: MAX_MESSAGE as u32,
        };
        let mut pair = QueuePair::new(&self.id, &domain, shape, windows, config.events)?;
        pair.arm()?;
        let watching = self.hub.watch(&pair, self.token);
        watching.map_err(|errno| verbs::Error::Call("epoll_ctl", errno))?;
        Ok(pair)
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        self.hub.inboxes.borrow_mut().remove(&self.token);
    }
}

impl fabric::Link for Link {
    type Buffer = Buffer;
    type Loan = Loan;

    fn next_event(&mut self) -> Option<Event> {
        // This is asked at all news, whereas a link that is still connecting is not polled.
        if let Some(pair) = self.pair.as_mut().filter(|_| self.inbox.has_fired.take())
            && let Err(error) = pair.wait(Some(Duration::ZERO))
        {
            return Some(Event::Ended(for_protocol(error)));
        }
        loop {
            let event = self.inbox.events.borrow_mut().pop_front()?;
            if let Some(event) = self.translate(event) {
                return Some(event);
            }
        }
    }

    fn equip(&mut self, shape: Shape) -> Result<(), Error> {
        self.pair = Some(self.make_pair(shape).map_err(for_protocol)?);
        Ok(())
    }

    fn connect(&mut self, greeting: &Greeting) -> Result<(), Error> {
        self.pair()?.connect(greeting).map_err(for_protocol)
    }

    fn accept(&mut self, greeting: &Greeting, number: usize) -> Result<(), Error> {
        self.inbox.number.set(Some(number));
        self.hub.announce(&self.inbox);
        self.pair()?.accept(greeting).map_err(for_protocol)
    }

    fn reject(self, private_data: &[u8]) {
        // It fails if the peer has given up.
        let _ = self.id.reject(private_data);
    }

    fn notify_established(&mut self) {
        // It fails if the handshake has ended meanwhile.
        let _ = self.id.notify_established();
    }

    fn position(&self) -> Position {
        self.pair.as_ref().map_or(0, |it| it.position() as Position)
    }

    fn send(
        &mut self,
        spent_key: Option<u32>,
        fill: impl FnOnce(&mut [u8]) -> usize,
    ) -> Result<(), Error> {
        let key = spent_key.filter(|_| self.style.config.remote_invalidate);
        self.pair()?.send(key, fill).map_err(for_protocol)
    }

    fn lend(
        &mut self,
        buffer: Buffer,
        range: Range<usize>,
        role: Role,
    ) -> Result<(Loan, Target), (Error, Buffer)> {
        let Some(pair) = &mut self.pair else {
            return Err((UNEQUIPPED, buffer));
        };
        let lent = match role {
            Role::Source => pair
                .source(buffer, range)
                .map(|source| (Loan::Source(source), Target::default())),
            Role::Sink => pair.grant(buffer, range, Access::Write).map(|(grant, at)| {
                let verbs::Target { key, address } = at;
                let loan = Loan::Sink(Some(grant).into(), None.into());
                (loan, Target { key, address })
            }),
        };
        lent.map_err(|(error, buffer)| {
            // The peer is told only that memory is short.
            self.hub.complain(self.peer, for_protocol(error));
            (for_protocol(error), buffer)
        })
    }

    fn write(&mut self, source: &Loan, part: Range<u32>, to: Target) -> Result<(), Error> {
        let (Loan::Source(source), Target { key, address }) = (source, to) else {
            let what = "a sink is not for reading";
            return Err(Error::Invalid { what });
        };
        let to = verbs::Target { key, address };
        self.pair()?.write(source, part, to).map_err(for_protocol)
    }

    fn revoke(&mut self, sink: &Loan) -> Result<(), Error> {
        if let (Loan::Sink(grant, claim), pair) = (sink, self.pair()?)
            && let Some(grant) = grant.take()
        {
            claim.set(Some(pair.revoke(grant)));
        }
        Ok(())
    }

    fn reclaim(&mut self, loan: Loan) -> Option<Buffer> {
        self.revoke(&loan).ok()?;
        let claim = match loan {
            Loan::Source(source) => source.into(),
            Loan::Sink(_, claim) => claim.take()?,
        };
        self.pair.as_mut()?.reclaim(claim).ok()
    }

    fn post(&mut self, is_signaled: impl FnMut() -> bool) -> Result<(), Error> {
        self.pair()?.post(is_signaled).map_err(for_protocol)
    }

    /// The queues are armed only once they are empty, so a busy link has no events.
    fn poll(
        &mut self,
        mut each: impl FnMut(Completion<'_>) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let mut take = |pair: &mut QueuePair| {
            let count = pair.poll(|completion| {
                each(match completion {
                    verbs::Completion::Sent(position) => Completion::Sent(position as Position),
                    verbs::Completion::Received(bytes) => Completion::Received(bytes),
                })
                .map_err(Stop)
            });
            count.map(|it| it > 0).map_err(|Stop(error)| error)
        };
        let pair = self.pair()?;
        if take(pair)? || (pair.arm().map_err(for_protocol)? && take(pair)?) {
            self.hub.announce(&self.inbox);
        }
        Ok(())
    }

    fn trim(&mut self) {
        self.pair.iter_mut().for_each(QueuePair::trim);
    }

    fn close(&mut self) {
        self.pair.iter_mut().for_each(QueuePair::close);
    }
}

// SPDX-License-Identifier: GPL-2.0

//! Making calls.
//!
//! Lustre serves a test only within a session to which it has been added. So a load makes a session,
//! adds its test, makes its calls, and removes the session.

use core::time::Duration;

use super::{
    message::{
        read_reply, Bulk, Check, Command, Name, Request, Service, SessionId, Status, BLANK,
        CALLER_PORTAL, PING_MAGIC,
    },
    session, Wire,
};
use crate::{
    arena::{Arena, Key, Queue},
    bench::Kind,
    control::Load,
    fabric::{Fabric, Instant},
    pool::{Pool, Span},
    transport::{Done, Offer, Transport},
    wire::Match,
    Error, Nid, Violation,
};

/// How often a session is renewed.
pub(crate) const RENEWAL: Duration = Duration::from_secs(session::TIMEOUT.as_secs() / 5);
/// How long a server gets to see its last replies complete. If the session ends before, Lustre never
/// frees those calls, and its module cannot be unloaded.
pub(crate) const SETTLING: Duration = Duration::from_millis(100);

/// As in `lst`. It leaves the peer's queue room for a renewal.
const MAX_CONCURRENCY: u32 = 1024;
/// Sets the match bits of a call's data apart from those of its reply. No index is this large.
const DATA_BIT: u64 = 1 << 31;

/// Whether a load can be made of calls.
pub(crate) fn check(load: &Load) -> Result<(), Error> {
    let what = if load.kind != Kind::Ping && !Bulk::can_have(load.size) {
        "lnet_selftest needs a size that is a multiple of 8, and not 0"
    } else if load.concurrency > MAX_CONCURRENCY {
        "lnet_selftest allows a concurrency of at most 1024"
    } else {
        return Ok(());
    };
    Err(Error::Invalid { what })
}

/// What a load calls for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Purpose {
    Open,
    AddTest,
    Test,
    Renew,
    Close,
}

impl Purpose {
    #[inline]
    fn request(self, load: &Load, bits: u64) -> Request {
        // Every load on a server names the same session, so that they share it.
        let id = SessionId {
            console: load.nid.0,
            stamp: 0,
        };
        let test = match load.kind {
            Kind::Ping => Request::Ping {
                sequence: sequence(bits),
            },
            Kind::Put | Kind::Get => Request::Bulk(Bulk {
                bits: bits ^ DATA_BIT,
                is_write: load.kind == Kind::Put,
                len: load.size,
                check: if load.verify {
                    Check::Full
                } else {
                    Check::None
                },
            }),
        };
        let command = match self {
            Self::Test => return test,
            Self::Open => Command::Make {
                force: false,
                name: Name::new(b"lndctl"),
            },
            Self::AddTest => Command::AddTest {
                test: test.service() as u32,
                buffers: load.concurrency,
            },
            Self::Renew => Command::Debug,
            Self::Close => Command::Remove,
        };
        Request::Control(id, command)
    }
}

fn sequence(bits: u64) -> u32 {
    (bits >> 32) as u32
}

/// Which of a call's transfers one is.
#[derive(Clone, Copy)]
pub(crate) enum Part {
    Request,
    Data,
}

#[derive(Clone, Copy)]
pub(crate) struct Step(Key, Part);

/// The end of a call.
pub(crate) struct Ended {
    pub(crate) job: Key,
    pub(crate) purpose: Purpose,
    /// The bytes of data.
    pub(crate) outcome: Result<u32, Error>,
}

struct Call {
    job: Key,
    purpose: Purpose,
    peer: Nid,
    service: Service,
    /// With its offset in a page, until the server comes for it.
    offered: Option<(Bulk, u32)>,
    /// Until it has been moved.
    data: Option<Bulk>,
    is_answered: bool,
    /// It is in the queue of those that have ended.
    is_over: bool,
    outcome: Result<u32, Error>,
    /// Set at the first look, which spares a reading of the clock.
    deadline: Option<Instant>,
}

impl Call {
    #[inline]
    fn take_reply(&mut self, bytes: &[u8], bits: u64) -> Result<(), Error> {
        let (status, mut body) = read_reply(self.service, bytes).or(Err(Violation::Record))?;
        match (status, self.service) {
            (Status::OK, Service::Ping) => {
                if (body.u32()?, body.u32()?) != (PING_MAGIC, sequence(bits)) {
                    return Err(Violation::Record.into());
                }
            }
            (Status::OK, _) => (),
            (Status::BUSY, Service::MakeSession) => return Err(Error::InSession),
            (Status::CORRUPT, _) => return Err(Error::CorruptThere),
            (Status(errno), _) => return Err(Error::Remote { errno }),
        }
        self.is_answered = true;
        Ok(())
    }

    fn take_data(&mut self, moved: Result<u32, Error>, bytes: &[u8]) -> Result<u32, Error> {
        let bulk = self.data.take().ok_or(Violation::Record)?;
        let len = moved?;
        if len < bulk.len {
            return Err(Error::Short { bytes: len });
        }
        let wrong = (!bulk.is_write).then(|| bulk.first_wrong(bytes)).flatten();
        wrong.map_or(Ok(len), |offset| Err(Error::Corrupt { offset }))
    }
}

/// The calls that are under way.
pub(crate) struct Client<F: Fabric> {
    calls: Arena<F, Call>,
    ended: Queue,
    /// Mixed into match bits, so that a reply to the node's last run matches nothing.
    stamp: u64,
}

impl<F: Fabric> Client<F> {
    pub(crate) fn new(stamp: u64) -> Self {
        Self {
            calls: Arena::default(),
            ended: Queue::default(),
            stamp,
        }
    }

    /// Starts a call. Unless that fails, [`Self::next_ended`] will give it exactly once.
    #[inline]
    pub(crate) fn call<T: From<Step>>(
        &mut self,
        job: Key,
        purpose: Purpose,
        load: &Load,
        wire: &mut Wire<'_, F, T>,
    ) -> Result<(), Error> {
        let key = self.calls.next_key().ok_or(Error::NoMemory)?;
        let bits = key.cookie() ^ self.stamp;
        let request = purpose.request(load, bits);
        let (peer, service) = (load.nid, request.service());
        let mut record = BLANK;
        request.encode(bits, &mut record);
        wire.send(peer, service.place(), &record, Step(key, Part::Request))?;
        let data = match request {
            Request::Bulk(bulk) => Some(bulk),
            _ => None,
        };
        let call = Call {
            job,
            purpose,
            peer,
            service,
            offered: data.map(|bulk| (bulk, load.offset)),
            data,
            is_answered: false,
            is_over: false,
            outcome: Ok(0),
            deadline: None,
        };
        self.calls.insert(call).map(drop).or(Err(Error::NoMemory))
    }

    /// The call under way that a peer names, and whether it names the data.
    #[inline]
    fn named(&mut self, peer: Nid, at: Match) -> Option<(Key, &mut Call, bool)> {
        let cookie = (at.portal == CALLER_PORTAL).then_some(at.bits ^ self.stamp)?;
        let key = Key::from_cookie(cookie & !DATA_BIT);
        let call = self.calls.get_mut(key);
        let call = call.filter(|it| it.peer == peer && !it.is_over)?;
        Some((key, call, cookie & DATA_BIT != 0))
    }

    /// Takes in a small PUT, and returns whether it was a reply.
    #[inline]
    pub(crate) fn consume(&mut self, peer: Nid, at: Match, payload: &[u8]) -> bool {
        let Some((key, call, false)) = self.named(peer, at) else {
            return false;
        };
        let taken = call.take_reply(payload, at.bits);
        self.advance(key, taken);
        true
    }

    /// The span for a call's data, if that is what is offered.
    #[allow(clippy::type_complexity)]
    pub(crate) fn offer(
        &mut self,
        offer: &Offer,
        pool: &mut Pool<F>,
    ) -> Option<Result<(Span<F::Buffer>, Step), Error>> {
        let (key, call, _) = self.named(offer.peer, offer.at).filter(|it| it.2)?;
        let is_put = offer.put_data.is_some();
        let (bulk, offset) = call.offered.take_if(|it| it.0.is_write != is_put)?;
        let span = match is_put {
            true => bulk.sink(pool, offset),
            false => bulk.source(pool, offset),
        };
        Some(span.map(|span| (span, Step(key, Part::Data))))
    }

    /// Takes in the end of a transfer.
    pub(crate) fn finished(&mut self, done: &Done<F::Buffer, Step>) -> Option<()> {
        let Step(key, part) = done.tag;
        let call = self.calls.get_mut(key).filter(|it| !it.is_over)?;
        match part {
            Part::Request => self.advance(key, done.outcome.map(drop)),
            // Even bad data waits for the reply, so that the session outlasts the call.
            Part::Data => {
                let bytes = done.span.as_ref().map_or(&[][..], Span::bytes);
                call.outcome = call.take_data(done.outcome, bytes);
                self.advance(key, Ok(()))
            }
        }
    }

    /// Ends a call that has failed or is complete. Its reply can overtake the invalidation of its
    /// data, or on another connection the data.
    #[inline]
    fn advance(&mut self, key: Key, step: Result<(), Error>) -> Option<()> {
        let call = self.calls.get_mut(key)?;
        if step.is_err() || (call.is_answered && call.data.is_none()) {
            (call.is_over, call.outcome) = (true, step.and(call.outcome));
            self.calls.enqueue(&mut self.ended, key);
        }
        Some(())
    }

    #[inline]
    pub(crate) fn next_ended(&mut self) -> Option<Ended> {
        let key = self.calls.dequeue(&mut self.ended)?;
        let &Call {
            job,
            purpose,
            outcome,
            ..
        } = self.calls.get(key)?;
        self.calls.remove(key);
        Some(Ended {
            job,
            purpose,
            outcome,
        })
    }

    /// Ends the calls whose peers have gone or have taken too long.
    pub(crate) fn expire<T>(&mut self, transport: &Transport<F, T>, now: Instant) {
        self.calls.trim();
        let tunables = transport.tunables();
        for index in 0..self.calls.capacity() {
            let key = self.calls.key_at(index);
            let call = key.and_then(|key| self.calls.get_mut(key));
            let Some((key, call)) = key.zip(call.filter(|it| !it.is_over)) else {
                continue;
            };
            // A peer that serves no tests ignores the request, since LNet has no negative reply.
            let (patience, silence) = match call.purpose {
                Purpose::Open => (tunables.connect_timeout(), Error::NoSelftest),
                Purpose::Close => (tunables.connect_timeout(), Error::NoAnswer),
                _ => (tunables.timeout, Error::NoAnswer),
            };
            let is_late = *call.deadline.get_or_insert(now + patience) <= now;
            let error = transport.loss(call.peer).or(is_late.then_some(silence));
            self.advance(key, error.map_or(Ok(()), Err));
        }
    }

    pub(crate) fn is_idle(&self) -> bool {
        self.calls.len() == 0
    }
}

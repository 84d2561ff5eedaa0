// SPDX-License-Identifier: GPL-2.0

//! Making calls.
//!
//! Lustre serves a test only within a session to which it has been added. So a load makes a session,
//! adds its test, makes its calls, and removes the session.

use core::time::Duration;

use super::{
    message::{
        read_reply, Bulk, Check, Command, Name, Request, Service, SessionId, Status, CALLER_PORTAL,
        LEN, PING_MAGIC,
    },
    put, session, Matched, Wire,
};
use crate::{
    arena::{Arena, Key},
    bench::Kind,
    control::Load,
    fabric::{Fabric, Instant},
    pool::{Pool, Span},
    transport::{Done, Offer, Transport},
    Error, Nid, Violation,
};

/// How often a session is renewed.
pub(crate) const RENEWAL: Duration = Duration::from_secs(session::TIMEOUT.as_secs() / 5);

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
    Reply,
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
    len: u32,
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

    fn take_data(&mut self, len: u32, bytes: &[u8]) -> Result<(), Error> {
        let bulk = self.data.take().ok_or(Violation::Record)?;
        if len < bulk.len {
            return Err(Error::Short { bytes: len });
        }
        self.len = len;
        let wrong = (!bulk.is_write).then(|| bulk.first_wrong(bytes)).flatten();
        wrong.map_or(Ok(()), |offset| Err(Error::Corrupt { offset }))
    }
}

/// The calls that are under way.
pub(crate) struct Client<F: Fabric> {
    calls: Arena<F, Call>,
    /// Mixed into match bits, so that a reply to the node's last run matches nothing.
    stamp: u64,
}

impl<F: Fabric> Client<F> {
    pub(crate) fn new(stamp: u64) -> Self {
        Self {
            calls: Arena::default(),
            stamp,
        }
    }

    /// Starts a call. Unless that fails, it ends exactly once.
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
        let mut span = wire.pool.scratch(0, LEN)?;
        request.encode(bits, span.bytes_mut());
        wire.start(peer, put(service.place()), span, Step(key, Part::Request))?;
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
            len: 0,
            deadline: None,
        };
        self.calls.insert(call).map(drop).or(Err(Error::NoMemory))
    }

    /// The span for a call's reply or data, if that is what is offered.
    #[inline]
    pub(crate) fn offer(
        &mut self,
        offer: &Offer,
        pool: &mut Pool<F>,
    ) -> Option<Matched<F::Buffer, Step>> {
        let (cookie, is_put) = (offer.at.bits ^ self.stamp, offer.put_data.is_some());
        let key = Key::from_cookie(cookie & !DATA_BIT);
        let call = self.calls.get_mut(key);
        let call = call.filter(|it| offer.at.portal == CALLER_PORTAL && it.peer == offer.peer)?;
        let (span, part) = if cookie & DATA_BIT == 0 {
            (
                is_put.then(|| super::record_sink(offer, pool))?,
                Part::Reply,
            )
        } else {
            let (bulk, offset) = call.offered.take_if(|it| it.0.is_write != is_put)?;
            match is_put {
                true => (bulk.sink(pool, offset), Part::Data),
                false => (bulk.source(pool, offset), Part::Data),
            }
        };
        Some(span.map(|span| (span, Step(key, part))))
    }

    /// Takes in the end of a transfer, which may be the end of its call.
    #[inline]
    pub(crate) fn finished(&mut self, done: &Done<F::Buffer, Step>) -> Option<Ended> {
        let Step(key, part) = done.tag;
        let call = self.calls.get_mut(key)?;
        let bytes = done.span.as_ref().map_or(&[][..], Span::bytes);
        let taken = done.outcome.and_then(|len| match part {
            Part::Request => Ok(()),
            Part::Data => call.take_data(len, bytes),
            Part::Reply => call.take_reply(bytes, key.cookie() ^ self.stamp),
        });
        // The reply can overtake the data's invalidation, or on another connection the data.
        let outcome = taken.map(|()| call.len);
        let is_over = outcome.is_err() || (call.is_answered && call.data.is_none());
        self.end(is_over.then_some(key)?, outcome)
    }

    /// The bound on the indices of [`Self::expire`]. While it is not zero, that has to be repeated.
    pub(crate) fn capacity(&mut self) -> usize {
        self.calls.trim();
        self.calls.capacity()
    }

    /// Ends the call at `index`, if its peer has gone or has taken too long.
    pub(crate) fn expire<T>(
        &mut self,
        index: usize,
        transport: &Transport<F, T>,
        now: Instant,
    ) -> Option<Ended> {
        let (key, tunables) = (self.calls.key_at(index)?, transport.tunables());
        let call = self.calls.get_mut(key)?;
        // A peer that serves no tests ignores the request, since LNet has no negative reply.
        let (patience, silence) = match call.purpose {
            Purpose::Open => (tunables.connect_timeout(), Error::NoSelftest),
            Purpose::Close => (tunables.connect_timeout(), Error::NoAnswer),
            _ => (tunables.timeout, Error::NoAnswer),
        };
        let is_late = *call.deadline.get_or_insert(now + patience) <= now;
        let error = transport.loss(call.peer).or(is_late.then_some(silence))?;
        self.end(key, Err(error))
    }

    #[inline]
    fn end(&mut self, key: Key, outcome: Result<u32, Error>) -> Option<Ended> {
        let Call { job, purpose, .. } = self.calls.remove(key)?;
        Some(Ended {
            job,
            purpose,
            outcome,
        })
    }
}

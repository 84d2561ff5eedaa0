// SPDX-License-Identifier: GPL-2.0

//! Load between two nodes: a portal that discards PUTs and makes up data for GETs, and its client.
//!
//! The match bits are the seed of a [`pattern`], or zero for no pattern. The offset says where in a
//! page the server's buffer begins. An ACK counts the bytes that were right.

use core::ops::DerefMut;

use crate::{
    control::{Field, Load, Progress, Value},
    fabric::{Instant, Memory},
    pattern, ping,
    pool::{Pool, Span},
    transport::{Confirmation, Offer, Operation, MAX_TRANSFERS_PER_PEER},
    wire::{Match, Writer, MAX_PAYLOAD},
    Error,
};

/// Lustre has no use for this one.
pub const PORTAL: u32 = 61;

/// What a load is made of.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Kind {
    /// Round trips.
    #[default]
    Ping,
    /// Data to the peer.
    Put,
    /// Data from it.
    Get,
}

impl Field for Kind {
    fn put(&self, id: u16, out: &mut Writer<'_>) {
        (*self as u8).put(id, out);
    }

    fn get(payload: &[u8]) -> Option<Self> {
        let kinds = [Self::Ping, Self::Put, Self::Get];
        kinds.get(usize::from(u8::get(payload)?)).copied()
    }

    fn value(&self) -> Value<'_> {
        Value::Text(match self {
            Self::Ping => &"ping",
            Self::Put => &"put",
            Self::Get => &"get",
        })
    }
}

#[inline(always)]
fn source<M: Memory>(pool: &mut Pool<M>, at: Match, len: u32) -> Result<Span<M::Buffer>, Error> {
    if at.bits == 0 {
        return pool.zeros(at.offset, len);
    }
    let mut span = pool.scratch(at.offset, len)?;
    pattern::fill(span.bytes_mut(), at.bits);
    Ok(span)
}

/// How many of the `len` bytes that came into `sink` are right.
pub(crate) fn right_bytes(sink: &[u8], len: u32, seed: u64) -> u32 {
    match seed {
        0 => len,
        _ => pattern::matching(sink, seed).min(len),
    }
}

/// The server's span for a request.
pub(crate) fn serve<M: Memory>(
    pool: &mut Pool<M>,
    offer: &Offer,
) -> Result<Span<M::Buffer>, Error> {
    match offer.put_data {
        // A peer need not fill the sink, and could probe its old contents by what the ACK counts.
        Some(_) if offer.at.bits != 0 => pool.zeros(offer.at.offset, offer.length),
        Some(_) => pool.scratch(offer.at.offset, offer.length),
        None => source(pool, offer.at, offer.length),
    }
}

/// A load under way. It starts nothing more after its first failure.
pub(crate) struct Run {
    pub(crate) load: Load,
    /// Sets its patterns apart from those of other runs.
    salt: u64,
    began: Instant,
    progress: Progress,
    error: Option<Error>,
}

impl Run {
    pub(crate) fn check(load: &Load) -> Result<(), Error> {
        if load.size > MAX_PAYLOAD {
            return Err(Error::TOO_LONG);
        }
        let what = "the concurrency must be from 1 to 4096";
        let is_valid = (1..=MAX_TRANSFERS_PER_PEER).contains(&load.concurrency);
        is_valid.then_some(()).ok_or(Error::Invalid { what })
    }

    pub(crate) fn new(load: Load, now: Instant) -> Self {
        Self {
            load,
            salt: (now.as_nanos() as u64).rotate_left(32),
            began: now,
            progress: Progress::default(),
            error: None,
        }
    }

    #[inline]
    fn in_flight(&self) -> u64 {
        self.progress.started - self.progress.completed - self.progress.failed
    }

    fn place(&self, number: u64) -> Match {
        let seed = (self.salt.wrapping_add(number) << 1) | 1;
        Match {
            portal: PORTAL,
            bits: if self.load.verify { seed } else { 0 },
            offset: self.load.offset,
        }
    }

    /// Whether another operation should start now.
    #[inline]
    pub(crate) fn has_room(&self) -> bool {
        self.error.is_none()
            && self.progress.started < self.load.count
            && self.in_flight() < self.load.concurrency.into()
    }

    #[inline]
    pub(crate) fn note_start(&mut self) {
        self.progress.started += 1;
    }

    /// The next operation and its number, if one should start now.
    #[inline(always)]
    pub(crate) fn next<M: Memory>(
        &mut self,
        pool: &mut Pool<M>,
    ) -> Option<(u64, Operation, Span<M::Buffer>)> {
        let (load, number) = (&self.load, self.progress.started);
        if !self.has_room() {
            return None;
        }
        let at = self.place(number);
        let (operation, span) = match load.kind {
            Kind::Ping => (
                Operation::Get { from: ping::MATCH },
                pool.scratch(0, ping::SINK),
            ),
            Kind::Get => (
                Operation::Get { from: at },
                pool.scratch(at.offset, load.size),
            ),
            Kind::Put => {
                // The last ACK shows that the peer has been serving, and stops the clock.
                let confirmation = match load.verify || number + 1 == load.count {
                    true => Confirmation::Acknowledged,
                    false => Confirmation::Delivered,
                };
                let put = Operation::Put {
                    to: at,
                    data: 0,
                    confirmation,
                };
                (put, source(pool, at, load.size))
            }
        };
        match span {
            Ok(span) => {
                self.note_start();
                return Some((number, operation, span));
            }
            Err(Error::Busy) if self.in_flight() > 0 => (),
            Err(error) => self.stop(error),
        }
        None
    }

    #[inline]
    pub(crate) fn finished<B: DerefMut<Target = [u8]>>(
        &mut self,
        number: u64,
        outcome: Result<(u32, &Span<B>), Error>,
    ) {
        self.record(outcome.and_then(|(len, span)| self.judge(number, len, span)));
    }

    /// Counts the end of an operation, and its payload.
    #[inline]
    pub(crate) fn record(&mut self, outcome: Result<u32, Error>) {
        match outcome {
            Ok(bytes) => {
                self.progress.completed += 1;
                self.progress.bytes += u64::from(bytes);
            }
            Err(error) => {
                self.progress.failed += 1;
                self.stop(error);
            }
        }
    }

    /// Returns the bytes that count as payload.
    #[inline]
    fn judge<B: DerefMut<Target = [u8]>>(
        &self,
        number: u64,
        len: u32,
        span: &Span<B>,
    ) -> Result<u32, Error> {
        let Load { size, verify, .. } = self.load;
        let right = match self.load.kind {
            Kind::Ping => {
                ping::Record::decode(span.bytes().get(..len as usize).unwrap_or_default())?;
                return Ok(0);
            }
            Kind::Put if verify => len,
            _ if len < size => return Err(Error::Short { bytes: len }),
            Kind::Put => len,
            Kind::Get => right_bytes(span.bytes(), len, self.place(number).bits),
        };
        (right == size)
            .then_some(size)
            .ok_or(Error::Corrupt { offset: right })
    }

    pub(crate) fn stop(&mut self, error: Error) {
        self.error.get_or_insert(error);
    }

    pub(crate) fn error(&self) -> Option<Error> {
        self.error
    }

    pub(crate) fn progress(&self, now: Instant) -> Progress {
        Progress {
            nanoseconds: now.saturating_sub(self.began).as_nanos() as u64,
            ..self.progress
        }
    }

    /// How it has ended, if it has.
    #[inline]
    pub(crate) fn outcome(&self) -> Option<Result<(), Error>> {
        let is_over = self.error.is_some() || self.progress.started == self.load.count;
        (is_over && self.in_flight() == 0).then(|| self.error.map_or(Ok(()), Err))
    }
}

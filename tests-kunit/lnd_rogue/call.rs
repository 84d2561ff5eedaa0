// SPDX-License-Identifier: GPL-2.0

//! A connection that is driven by hand.

use channel::{Channel, Endpoint};
use kernel::time::{delay::fsleep, Delta};
use lnd_proto::{
    fabric::{Completion, Event, Link, Shape},
    wire::{Body, Incarnation, Message, Terms},
    Error, Nid,
};

pub(crate) const TERMS: Terms = Terms {
    queue_depth: 8,
    max_frags: 100,
};
const SHAPE: Shape = Shape {
    requests: 16,
    messages: 4,
    receives: 18,
};

fn patiently<T>(mut probe: impl FnMut() -> Result<Option<T>, Error>) -> Result<T, Error> {
    for _ in 0..6000 {
        if let Some(found) = probe()? {
            return Ok(found);
        }
        fsleep(Delta::from_millis(10));
    }
    Err(Error::NoAnswer)
}

pub(crate) struct Call {
    pub(crate) link: Channel,
    pub(crate) me: Incarnation,
    pub(crate) peer: Incarnation,
}

impl Call {
    pub(crate) fn new(endpoint: &Endpoint, (me, peer): (Nid, Nid)) -> Result<Self, Error> {
        let mut this = Self {
            link: endpoint.dial(peer.address(), 0)?,
            me: Incarnation { nid: me, stamp: 1 },
            peer: Incarnation {
                nid: peer,
                stamp: 0,
            },
        };
        patiently(|| Ok(this.link.next_event()))?;
        this.link.equip(SHAPE)?;
        let mut greeting = [0; 56];
        let request = this.message(Body::ConnectRequest(TERMS));
        request.encode(&mut greeting, false);
        this.link.connect(&greeting)?;
        let Event::Established(acceptance) = patiently(|| Ok(this.link.next_event()))? else {
            return Err(Error::Unreachable);
        };
        this.peer = Message::decode(&acceptance)?.source;
        Ok(this)
    }

    fn message<'a>(&self, body: Body<'a>) -> Message<'a> {
        Message {
            credits: 0,
            source: self.me,
            destination: self.peer,
            body,
        }
    }

    /// Sends `body`, with the bits of `mask` flipped in the byte `at`.
    pub(crate) fn send(&mut self, body: Body<'_>, (at, mask): (usize, u8)) -> Result<(), Error> {
        let message = self.message(body);
        self.link.send(None, |cell| {
            let len = message.encode(cell, false);
            cell[at] ^= mask;
            len.unwrap_or(0)
        })?;
        self.link.post(|| true)
    }

    /// The status of the next GET_DONE.
    pub(crate) fn outcome(&mut self) -> Result<i32, Error> {
        patiently(|| {
            let mut status = None;
            self.link.poll(|completion| {
                if let Completion::Received(bytes) = completion {
                    if let Body::GetDone(ending) = Message::decode(bytes)?.body {
                        status = Some(ending.status);
                    }
                }
                Ok(())
            })?;
            match self.link.next_event() {
                Some(_) => Err(Error::Disconnected),
                None => Ok(status),
            }
        })
    }
}

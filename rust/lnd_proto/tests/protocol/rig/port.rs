// SPDX-License-Identifier: GPL-2.0

//! The [`Fabric`] and [`Link`] of a host, which check what the traits demand of their caller.

use std::{
    cell::{RefCell, RefMut},
    collections::VecDeque,
    net::Ipv4Addr,
    ops::Range,
    rc::Rc,
};

use lnd_proto::{
    fabric::*,
    wire::{Greeting, MAX_MESSAGE},
    Error, Nid,
};

use super::{
    memory::{self, Fallible, Heap},
    network::*,
};

pub const BY_CONSUMER: i32 = 28;
const NOOP: u8 = 0xd0;

pub type Shared = Rc<RefCell<Network>>;

pub struct Port {
    pub network: Shared,
    pub host: HostId,
}

impl Port {
    pub fn host(&self) -> RefMut<'_, Host> {
        RefMut::map(self.network.borrow_mut(), |it| &mut it.hosts[self.host])
    }

    fn link(&self, id: EndId) -> Wire {
        Wire {
            network: self.network.clone(),
            id,
            staged: Vec::new(),
            slots: VecDeque::new(),
            position: 0,
        }
    }
}

impl Memory for Port {
    type Vector<T> = Fallible<T>;
    type Buffer = Vec<u8>;

    fn allocate(len: usize) -> Option<Vec<u8>> {
        Heap::allocate(len)
    }
}

impl Fabric for Port {
    type Link = Wire;

    fn now(&self) -> Instant {
        self.network.borrow().now
    }

    fn dial(&mut self, address: Ipv4Addr, number: usize) -> Result<Wire, Error> {
        let now = self.now();
        self.host().dials.push(now);
        memory::succeeds().then_some(()).ok_or(Error::NoMemory)?;
        let id = self.network.borrow_mut().add_end(End {
            host: self.host,
            dialled: Some(address),
            number: Some(number),
            mail: [Mail::Event(Event::Resolved)].into(),
            ..End::default()
        });
        Ok(self.link(id))
    }

    fn next_request(&mut self) -> Option<Request<Wire>> {
        let (id, source, greeting) = self.host().requests.pop_front()?;
        Some(Request {
            link: self.link(id),
            source,
            greeting,
        })
    }

    fn take_news(&mut self, each: impl FnMut(usize)) {
        let news = std::mem::take(&mut self.host().news);
        news.into_iter().for_each(each);
    }

    fn complain(&mut self, peer: Nid, error: Error) {
        self.host().complaints.push((peer, error));
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Slot {
    Noop,
    Message,
    Other,
}

pub struct Wire {
    network: Shared,
    id: EndId,
    staged: Vec<Work>,
    /// Of the requests that no polled completion has covered.
    slots: VecDeque<Slot>,
    position: Position,
}

pub struct Loan(u32);

impl Wire {
    pub fn end(&self) -> RefMut<'_, End> {
        RefMut::map(self.network.borrow_mut(), |it| &mut it.ends[self.id])
    }

    fn is_raw(&self) -> bool {
        let host = self.end().host;
        self.network.borrow().hosts[host].is_raw
    }

    fn tail(&self) -> Position {
        self.position - self.slots.len() as u32
    }

    fn stage(&mut self, slot: Slot, work: Work) {
        assert!(!self.end().is_closed, "a request on a closed link");
        if let Work::Register(key) | Work::Invalidate(key) | Work::Write(key, ..) = work {
            self.end().regions.get_mut(&key).unwrap().last_request = self.position;
        }
        self.position += 1;
        self.staged.push(work);
        self.slots.push_back(slot);
        let shape = self.end().shape.unwrap();
        let count = |kind| self.slots.iter().filter(|&&it| it == kind).count() as u32;
        assert!(self.slots.len() as u32 <= shape.requests, "a full queue");
        let (noops, messages) = (count(Slot::Noop), count(Slot::Message));
        assert!(noops + messages <= shape.messages, "too many sends");
        assert!(noops <= 2 || self.is_raw(), "too many NOOPs");
    }
}

impl Link for Wire {
    type Buffer = Vec<u8>;
    type Loan = Loan;

    fn next_event(&mut self) -> Option<Event> {
        self.end().events.pop_front()
    }

    fn equip(&mut self, shape: Shape) -> Result<(), Error> {
        let host = self.end().host;
        if shape.receives > self.network.borrow().hosts[host].max_receives || !memory::succeeds() {
            return Err(Error::NoMemory);
        }
        let mut end = self.end();
        assert_eq!(end.shape.replace(shape), None);
        (end.receives, end.is_armed) = (shape.receives, true);
        Ok(())
    }

    fn connect(&mut self, greeting: &Greeting) -> Result<(), Error> {
        assert!(self.end().shape.is_some());
        self.end().mail.push_back(Mail::Request(*greeting));
        Ok(())
    }

    fn accept(&mut self, greeting: &Greeting, number: usize) -> Result<(), Error> {
        assert!(self.end().shape.is_some());
        memory::succeeds().then_some(()).ok_or(Error::NoMemory)?;
        self.end().number = Some(number);
        let mut network = self.network.borrow_mut();
        network.announce(self.id);
        network.mail_peer(self.id, Mail::Acceptance(*greeting));
        Ok(())
    }

    fn reject(self, private_data: &[u8]) {
        let mut padded = [0; 56];
        padded[..private_data.len()].copy_from_slice(private_data);
        let mail = Mail::Event(Event::Rejected(BY_CONSUMER, padded));
        self.network.borrow_mut().mail_peer(self.id, mail);
        self.end().peer = None;
    }

    fn notify_established(&mut self) {
        self.network.borrow_mut().establish(self.id);
    }

    fn position(&self) -> Position {
        self.position
    }

    fn send(&mut self, _: Option<u32>, fill: impl FnOnce(&mut [u8]) -> usize) -> Result<(), Error> {
        assert!(self.end().is_established, "a send during the handshake");
        let mut cell = vec![0xee; MAX_MESSAGE];
        let len = fill(&mut cell);
        cell.truncate(len);
        let slot = match cell.get(6) {
            Some(&NOOP) => Slot::Noop,
            _ => Slot::Message,
        };
        self.stage(slot, Work::Send(cell));
        Ok(())
    }

    fn lend(
        &mut self,
        buffer: Vec<u8>,
        range: Range<usize>,
        role: Role,
    ) -> Result<(Loan, Target), (Error, Vec<u8>)> {
        assert!(!buffer[range.clone()].is_empty());
        if !memory::succeeds() {
            return Err((Error::NoMemory, buffer));
        }
        self.network.borrow_mut().last_key += 1;
        let key = self.network.borrow().last_key;
        let region = Region {
            buffer,
            range,
            role,
            is_valid: key % 3 == 0,
            last_request: 0,
        };
        // Some regions are still registered from their last use, which takes a second request.
        let is_stale = region.is_valid;
        self.end().regions.insert(key, region);
        if is_stale {
            self.stage(Slot::Other, Work::Invalidate(key));
        }
        self.stage(Slot::Other, Work::Register(key));
        let address = address_of(key);
        Ok((Loan(key), Target { key, address }))
    }

    fn write(&mut self, source: &Loan, part: Range<u32>, to: Target) -> Result<(), Error> {
        self.stage(Slot::Other, Work::Write(source.0, part, to));
        Ok(())
    }

    fn revoke(&mut self, sink: &Loan) -> Result<(), Error> {
        self.stage(Slot::Other, Work::Invalidate(sink.0));
        Ok(())
    }

    fn reclaim(&mut self, loan: Loan) -> Option<Vec<u8>> {
        let region = self.end().regions.remove(&loan.0).unwrap();
        if !self.end().is_closed {
            assert!(region.last_request < self.tail(), "a buffer is in use");
            let is_open = region.role == Role::Sink && region.is_valid;
            assert!(!is_open, "the peer can still write a buffer");
        }
        Some(region.buffer)
    }

    fn post(&mut self, mut is_signaled: impl FnMut() -> bool) -> Result<(), Error> {
        let first = self.position - self.staged.len() as u32;
        for (work, position) in std::mem::take(&mut self.staged).into_iter().zip(first..) {
            let is_signaled = is_signaled();
            if !self.end().has_failed {
                self.end().posted.push_back(Posted {
                    position,
                    work,
                    is_signaled,
                });
            }
        }
        Ok(())
    }

    fn poll(
        &mut self,
        mut each: impl FnMut(Completion<'_>) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let (batch, mut received) = (self.network.borrow().batch, 0);
        for _ in 0..batch {
            let entry = self.end().completions.pop_front();
            match entry {
                None => break,
                Some(Entry::Failed) => return Err(LINK_FAILED),
                Some(Entry::Sent(position)) => {
                    self.slots.drain(..=(position - self.tail()) as usize);
                    each(Completion::Sent(position))?;
                }
                Some(Entry::Received(bytes)) => {
                    received += 1;
                    each(Completion::Received(&bytes))?;
                }
            }
        }
        self.end().receives += received;
        if self.end().completions.is_empty() {
            self.end().is_armed = true;
        } else {
            self.network.borrow_mut().announce(self.id);
        }
        Ok(())
    }

    fn trim(&mut self) {}

    fn close(&mut self) {
        self.network.borrow_mut().close(self.id);
    }
}

impl Drop for Wire {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            let is_clean = self.end().regions.is_empty() || self.is_raw();
            assert!(is_clean, "a buffer was never reclaimed");
            self.close();
        }
    }
}

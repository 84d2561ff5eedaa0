// SPDX-License-Identifier: GPL-2.0

//! The kernel's memory, clock and verbs, as the protocol wants them.

use channel::{Buffer, Channel, Endpoint};
use core::{net::Ipv4Addr, time::Duration};
use kernel::{
    prelude::*,
    sync::Arc,
    time::{Instant, Monotonic},
};
use lnd_proto::{
    fabric::{Fabric, Memory, Request},
    Error, Nid,
};
use support::flags::Flags;

use crate::vector::Table;

pub(crate) struct Verbs {
    endpoint: Endpoint,
    flags: Arc<Flags>,
    /// A bound on the numbers of links, so that few connections cost a short look at the flags.
    numbers: usize,
    origin: Instant<Monotonic>,
}

impl Verbs {
    pub(crate) fn new(endpoint: Endpoint, flags: Arc<Flags>) -> Self {
        Self {
            endpoint,
            flags,
            numbers: 0,
            origin: Instant::now(),
        }
    }
}

impl Memory for Verbs {
    type Vector<T> = Table<T>;
    type Buffer = Buffer;

    fn allocate(len: usize) -> Option<Buffer> {
        Buffer::new(len)
    }
}

impl Fabric for Verbs {
    type Link = Channel;

    #[inline]
    fn now(&self) -> Duration {
        Duration::from_nanos(self.origin.elapsed().as_nanos().unsigned_abs())
    }

    fn dial(&mut self, address: Ipv4Addr, number: usize) -> Result<Channel, Error> {
        self.numbers = self.numbers.max(number + 1);
        self.endpoint.dial(address, number)
    }

    #[inline]
    fn next_request(&mut self) -> Option<Request<Channel>> {
        let request = self.endpoint.next_request()?;
        // A link gets a number that has been used, or the next.
        self.numbers = self.numbers.saturating_add(1);
        Some(request)
    }

    #[inline]
    fn take_news(&mut self, each: impl FnMut(usize)) {
        self.flags.take_first(self.numbers).for_each(each);
    }

    fn complain(&mut self, peer: Nid, error: Error) {
        if netdev::ratelimit() {
            pr_notice!("{}\n", format_args!("{peer}: {error}"));
        }
    }
}

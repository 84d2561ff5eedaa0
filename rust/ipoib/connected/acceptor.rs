// SPDX-License-Identifier: GPL-2.0

//! Taking and closing the connections that peers ask for.

use kernel::{
    prelude::*,
    sync::Arc,
    time::{Delta, Instant, Monotonic},
};
use netdev::Level;
use rdma::{
    cm::{Listener, Request},
    rc::{Endpoint, Inbound, ReceiveQueue, SharedQueue},
};
use support::flags::Flags;

use super::{service_of, Hello};
use crate::{interface::Interface, rx::connected::Inlet, slab::Slab, wire};

/// Twice as long as our own last, so that it is the sender who closes, and no packet is lost.
const IDLE_SWEEPS: u8 = 2;
/// How many requests one run of the worker takes, so that a flood holds up nothing else.
const BATCH: usize = 64;
const CLOSING_STEP: Delta = Delta::from_millis(2);
/// How long an adapter may take to hand back the buffers of a connection.
const CLOSING_TIMEOUT: Delta = Delta::from_secs(5);

struct Guest {
    /// Its own receive queue, on an adapter that has no shared one.
    inlet: Option<Inlet>,
    connection: Inbound,
    idle_sweeps: u8,
    closing: Option<Closing>,
}

struct Closing {
    began: Instant<Monotonic>,
    /// What [`Inlet::mark`] said, once the connection had left the shared queue.
    mark: Option<u64>,
}

/// Fields drop in this order, which leaves the shared queue to its inlet alone.
pub(super) struct Acceptor {
    listener: Listener,
    guests: Slab<Guest>,
    shared: Option<(Arc<SharedQueue>, Inlet)>,
    /// How many of the guests are closing.
    closing: usize,
    news: Arc<Flags>,
    endpoint: Endpoint,
}

impl Acceptor {
    pub(super) fn new(interface: &Arc<Interface>, endpoint: Endpoint) -> Result<Self> {
        let (port, tunables) = (interface.pair.port(), interface.tunables());
        let (shared, limit) = if port.device().has_shared_queues() {
            let (inlet, queue) = Inlet::new(interface, |receive| {
                ReceiveQueue::shared(&endpoint, receive)
            })?;
            (Some((queue, inlet)), tunables.max_connections)
        } else {
            (
                None,
                tunables
                    .max_connections
                    .min(tunables.max_unshared_connections),
            )
        };
        let waker = &interface.events.waker;
        let news = Flags::new(limit as usize, waker.clone())?;
        let service = service_of(interface.pair.number());
        Ok(Self {
            guests: Slab::new(limit as usize)?,
            listener: Listener::new(port, service, news.clone(), waker.clone())?,
            shared,
            closing: 0,
            news,
            endpoint,
        })
    }

    pub(super) fn is_empty(&self) -> bool {
        self.guests.len() == 0
    }

    pub(super) fn inlets(&mut self) -> impl Iterator<Item = &mut Inlet> {
        let own = (self.guests.iter_mut()).filter_map(|(_, guest)| guest.inlet.as_mut());
        Iterator::chain(self.shared.iter_mut().map(|(_, inlet)| inlet), own)
    }

    /// Acts on the news, and returns when to look again if no more comes.
    pub(super) fn maintain(&mut self, interface: &Arc<Interface>) -> Option<Delta> {
        for number in self.news.clone().take() {
            if (self.guests.get_mut(number)).is_some_and(|guest| guest.connection.has_ended()) {
                self.begin_closing(number);
            }
        }
        if self.closing > 0 {
            self.finish_closing();
        }
        for taken in 1..=BATCH {
            let Some(request) = self.listener.next_request() else {
                break;
            };
            if let Err(reason) = self.admit(interface, request) {
                interface.stats.connected.refused.add(1);
                if netdev::ratelimit() {
                    interface
                        .netdev
                        .log(Level::Notice, fmt!("refused a connection: {reason}"));
                }
            }
            if taken == BATCH {
                interface.events.waker.wake();
            }
        }
        let count = self.guests.len() as u64;
        interface.stats.connected.inbound.set(count);
        (self.closing > 0).then_some(CLOSING_STEP)
    }

    fn admit(&mut self, interface: &Arc<Interface>, request: Request) -> Result<(), &'static str> {
        // The manager takes a request in any partition of the port.
        if wire::full_pkey(request.pkey()) != Some(self.endpoint.pkey) {
            return Err("it is for another partition");
        }
        if self.guests.is_full() {
            request.refuse();
            return Err(match self.shared {
                Some(_) => "there are max_conn_qp already",
                None => "there are max_nonsrq_conn_qp or max_conn_qp already",
            });
        }
        self.accept(interface, request)
            .map_err(|_| "the adapter or the memory has no room for it, or it was withdrawn")
    }

    fn accept(&mut self, interface: &Arc<Interface>, request: Request) -> Result {
        let at = &self.endpoint;
        let (inlet, connection) = match &self.shared {
            Some((queue, _)) => (None, Inbound::sharing(request, at, queue)?),
            None => Inlet::new(interface, |receive| Inbound::alone(request, at, receive))
                .map(|(inlet, connection)| (Some(inlet), connection))?,
        };
        let guest = Guest {
            inlet,
            connection,
            idle_sweeps: 0,
            closing: None,
        };
        let (number, guest) = self.guests.insert(guest, GFP_KERNEL)?;
        (guest.connection.accept(Hello::of(interface), number))
            .inspect_err(|_| self.guests.remove(number))
    }

    /// Closes the connections on which nothing has arrived for long.
    pub(super) fn sweep(&mut self) {
        for number in self.guests.numbers() {
            let Some(guest) = self.guests.get_mut(number) else {
                continue;
            };
            guest.idle_sweeps = match guest.connection.has_received() {
                true => 0,
                false => guest.idle_sweeps.saturating_add(1),
            };
            if guest.idle_sweeps >= IDLE_SWEEPS {
                self.begin_closing(number);
            }
        }
    }

    fn begin_closing(&mut self, number: usize) {
        let Some(guest) = self.guests.get_mut(number) else {
            return;
        };
        if guest.closing.is_none() {
            // If the adapter refuses, the timeout ends it.
            let _ = guest.connection.shut();
            guest.closing = Some(Closing {
                began: Instant::now(),
                mark: None,
            });
            self.closing += 1;
        }
    }

    /// Drops the connections whose last completions have been polled. Any sooner, their packets
    /// would be lost, and a shared queue would never get their buffers back.
    fn finish_closing(&mut self) {
        let shared = self.shared.as_ref().map(|(_, inlet)| inlet);
        for number in self.guests.numbers() {
            let Some(Guest {
                closing: Some(closing),
                connection,
                inlet,
                ..
            }) = self.guests.get_mut(number)
            else {
                continue;
            };
            let is_quiet = inlet.is_some() || connection.has_left_queue();
            let is_done = inlet.as_ref().or(shared).is_some_and(|inlet| {
                is_quiet && inlet.has_passed(*closing.mark.get_or_insert_with(|| inlet.mark()))
            });
            if is_done || closing.began.elapsed() > CLOSING_TIMEOUT {
                self.guests.remove(number);
                self.closing -= 1;
            }
        }
    }

    pub(super) fn stop(self, interface: &Interface) {
        interface.stats.connected.inbound.set(0);
    }
}

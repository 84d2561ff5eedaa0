// SPDX-License-Identifier: GPL-2.0

//! One connection.

use core::{net::SocketAddrV4, ops::Range};
use kernel::{error::to_result, prelude::*, sync::Arc};
use lnd_proto::{
    fabric::{Completion, Event, Link, Position, Role, Shape, Target},
    wire::Greeting,
    Error,
};
use rdma::Port;

use crate::{
    id::{Id, Status, RESOLUTION_MILLIS},
    named,
    queues::Queues,
    Buffer, Loan, Options,
};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Route {
    FirstTry(SocketAddrV4),
    LastTry,
    Known,
}

/// A connection, from its first event to its last.
pub struct Channel {
    // Fields drop in this order. The ID can use the queue pair, and both use the status.
    id: Option<Id>,
    queues: Option<KBox<Queues>>,
    status: Arc<Status>,
    port: Port,
    options: Options,
    route: Route,
}

const CLOSED: Error = Error::LinkFailed {
    why: "it is not open",
};

impl Channel {
    /// `status` is the context of `id`.
    pub(crate) fn new(
        (id, status): (Id, Arc<Status>),
        port: Port,
        options: Options,
        route: Route,
    ) -> Self {
        Self {
            id: Some(id),
            queues: None,
            status,
            port,
            options,
            route,
        }
    }

    #[inline]
    fn queues(&mut self) -> Result<&mut Queues, Error> {
        self.queues.as_deref_mut().ok_or(CLOSED)
    }

    /// Calls `step` with an ID that has a queue pair, and the parameters of the handshake.
    fn shake_hands(
        &mut self,
        greeting: &Greeting,
        step: impl FnOnce(*mut sys::rdma_cm_id, &mut sys::rdma_conn_param) -> c_int,
    ) -> Result<(), Error> {
        let id = self.id.as_ref().filter(|_| self.queues.is_some());
        let mut parameters = sys::rdma_conn_param {
            private_data: greeting.as_ptr().cast(),
            private_data_len: size_of::<Greeting>() as u8,
            flow_control: 1,
            retry_count: self.options.retry_count,
            rnr_retry_count: self.options.rnr_retry_count,
            ..Default::default()
        };
        to_result(step(id.ok_or(CLOSED)?.as_raw(), &mut parameters)).map_err(named)
    }
}

impl Link for Channel {
    type Buffer = Buffer;
    type Loan = Loan;

    #[inline]
    fn next_event(&mut self) -> Option<Event> {
        let event = self.status.next_event()?;
        match (event, self.route, &self.id) {
            (Event::Resolved, ..) => self.route = Route::Known,
            (Event::Ended(Error::NoRoute), Route::FirstTry(peer), Some(id)) => {
                self.route = Route::LastTry;
                return id.resolve(peer, RESOLUTION_MILLIS).err().map(|_| event);
            }
            _ => (),
        }
        Some(event)
    }

    fn equip(&mut self, shape: Shape) -> Result<(), Error> {
        let is_due = self.route == Route::Known && self.queues.is_none();
        let id = self.id.as_ref().filter(|_| is_due).ok_or(CLOSED)?;
        let mut queues = Queues::new(&self.port, shape, self.status.clone()).map_err(named)?;
        // SAFETY: This is the ID's first queue pair, and `close` and `drop` take the ID first.
        unsafe { queues.attach(id, shape) }.map_err(named)?;
        let started = self.queues.insert(queues).start();
        started.or(Err(Error::LinkFailed {
            why: "its receives could not be posted",
        }))
    }

    fn connect(&mut self, greeting: &Greeting) -> Result<(), Error> {
        self.shake_hands(greeting, |id, parameters| {
            // SAFETY: The ID is valid. The call checks its state, and copies the parameters.
            unsafe { sys::rdma_connect(id, parameters) }
        })
    }

    fn accept(&mut self, greeting: &Greeting, number: usize) -> Result<(), Error> {
        self.status.set_flag(number);
        self.shake_hands(greeting, |id, parameters| {
            // SAFETY: As in `connect`. The call needs that lock.
            unsafe {
                sys::rdma_lock_handler(id);
                let status = sys::rdma_accept(id, parameters);
                sys::rdma_unlock_handler(id);
                status
            }
        })
    }

    fn reject(self, private_data: &[u8]) {
        if let (Some(id), Ok(len)) = (&self.id, private_data.len().try_into()) {
            let (data, reason) = (private_data.as_ptr(), sys::IB_CM_REJ_CONSUMER_DEFINED);
            // SAFETY: The ID is valid, and the data is copied. If this fails, dropping rejects.
            unsafe { sys::rdma_reject(id.as_raw(), data.cast(), len, reason as u8) };
        }
    }

    fn notify_established(&mut self) {
        if let Some(id) = &self.id {
            // SAFETY: The ID is valid. The call checks its state.
            unsafe { sys::rdma_notify(id.as_raw(), sys::IB_EVENT_COMM_EST) };
        }
    }

    #[inline]
    fn position(&self) -> Position {
        self.queues
            .as_ref()
            .map_or(0, |it| it.chain.end() as Position)
    }

    #[inline]
    fn send(&mut self, _: Option<u32>, fill: impl FnOnce(&mut [u8]) -> usize) -> Result<(), Error> {
        self.queues()?.send(fill).map_err(named)
    }

    fn lend(
        &mut self,
        buffer: Buffer,
        range: Range<usize>,
        role: Role,
    ) -> Result<(Loan, Target), (Error, Buffer)> {
        let queues = self.queues.as_deref_mut();
        let Some(queues) = queues.filter(|it| it.require_working().is_ok()) else {
            return Err((CLOSED, buffer));
        };
        let lent = queues
            .regions
            .lend((buffer, range), role, &mut queues.chain);
        lent.map_err(|(error, buffer)| (named(error), buffer))
    }

    fn write(&mut self, source: &Loan, part: Range<u32>, to: Target) -> Result<(), Error> {
        let Queues { regions, chain, .. } = self.queues()?;
        regions.write((source, part), to, chain).map_err(named)
    }

    fn revoke(&mut self, sink: &Loan) -> Result<(), Error> {
        let Queues { regions, chain, .. } = self.queues()?;
        regions.revoke(sink, chain).map_err(named)
    }

    fn reclaim(&mut self, loan: Loan) -> Option<Buffer> {
        let Queues { regions, chain, .. } = self.queues().ok()?;
        regions.reclaim(loan, chain)
    }

    #[inline]
    fn post(&mut self, is_signaled: impl FnMut() -> bool) -> Result<(), Error> {
        self.queues()?.post(is_signaled).map_err(named)
    }

    #[inline]
    fn poll(&mut self, each: impl FnMut(Completion<'_>) -> Result<(), Error>) -> Result<(), Error> {
        self.queues()?.poll(each)
    }

    fn trim(&mut self) {
        if let Some(queues) = &mut self.queues {
            queues.regions.trim();
        }
    }

    fn close(&mut self) {
        self.id = None;
        if let Some(queues) = &mut self.queues {
            queues.stop();
        }
    }
}

// SPDX-License-Identifier: GPL-2.0

//! The provider side of verbs, for an InfiniBand adapter that is implemented in software.
//!
//! The split is that of real hardware. This crate is the driver: it registers with the RDMA core,
//! keeps the work and completion queues, and delivers interrupts. A [`Provider`] is the adapter:
//! it hears a doorbell, takes requests from the [`Queues`], moves their data and completes them.
//!
//! A consumer's memory is reached only through a [`Sending`] or a [`Receiving`]. Each locks its
//! queue and is used up by completing it, so no access can follow the completion, the reset or
//! the destruction that gives the memory back. Registered memory is also reached only while its
//! key is valid.

mod ah;
mod attributes;
mod bus;
mod cq;
mod device;
mod interrupt;
mod mr;
mod notify;
mod object;
mod pd;
mod port;
mod qp;
mod queue;
mod receive;
mod region;
mod ring;
mod send;

pub use ah::{Gid, GlobalRoute, Path};
pub use attributes::{Attributes, Change, State};
pub use bus::Addressing;
pub use cq::{Report, Status};
pub use device::{Description, Registration};
pub use interrupt::InterruptController;
pub use port::{Mad, PortAttributes, PortEvent, PortEvents};
pub use qp::{QpEvent, Queues, Service};
pub use receive::{Arrival, Receiving};
pub use send::{Datagram, Operation, Sending};

use kernel::{prelude::*, time::Delta};

/// An adapter with one port. Methods may not sleep unless they say so.
pub trait Provider: Observer {
    /// The adapter's side of a queue pair.
    type Qp: Send + Sync;

    /// Describes the port.
    fn port(&self) -> Result<PortAttributes>;

    /// Sets, and then clears, bits of the port's capability mask.
    fn change_capabilities(&self, set: u32, clear: u32) -> Result;

    /// Reads the GID table, in which a free entry is zero.
    fn gid(&self, index: usize) -> Result<Gid>;

    /// Reads the P_Key table.
    fn pkey(&self, index: usize) -> Result<u16>;

    /// Turns a request for one of the adapter's own agents into its response, and returns true.
    /// Any other datagram goes on to the host's agents.
    fn answer(&self, mad: &mut Mad) -> bool;

    /// Takes on a new queue pair, and gives it a number. May sleep.
    fn create_qp(&self, queues: Queues) -> Result<(u32, Self::Qp)>;

    /// Changes a queue pair. Its queues are emptied afterwards if it was reset. May sleep.
    fn modify_qp(&self, qp: &Self::Qp, change: &Change<'_>) -> Result;

    /// Reads back what [`Self::modify_qp`] set.
    fn query_qp(&self, qp: &Self::Qp) -> Result<(State, Attributes)>;

    /// Forgets a queue pair. May sleep.
    fn destroy_qp(&self, qp: &Self::Qp);

    /// Adds a queue pair to a multicast group, unless it is there. May sleep.
    fn attach(&self, qp: &Self::Qp, group: Gid, lid: u16) -> Result;

    /// Takes a queue pair out of a multicast group. May sleep.
    fn detach(&self, qp: &Self::Qp, group: Gid, lid: u16) -> Result;

    /// Decides whether one more send request may be posted.
    fn admit_send(&self, qp: &Self::Qp) -> Result;

    /// Decides whether one more receive request may be posted, to `qp` or to a shared queue.
    fn admit_receive(&self, qp: Option<&Self::Qp>) -> Result;

    /// The doorbell: a call has posted `count` send requests.
    fn sends_posted(&self, qp: &Self::Qp, count: usize);

    /// A call has posted `count` receive requests, to `qp` or to a shared queue.
    fn receives_posted(&self, qp: Option<&Self::Qp>, count: usize);
}

/// Hears of what needs nothing from the adapter.
pub trait Observer: Send + Sync + 'static {
    /// May not sleep, or take a lock that is held while a request is completed.
    fn observe(&self, activity: Activity);
}

/// What an [`Observer`] hears of. The management QPs' completion queue is left out.
#[derive(Clone, Copy)]
pub enum Activity {
    /// A poll found completions.
    Poll,
    /// A poll found none.
    EmptyPoll,
    /// A completion queue was armed.
    Arm,
    /// Moderation has let a completion event go that no [`Report`] has mentioned.
    LateInterrupt,
    /// The moderation timer has expired, and its handler has taken this long.
    TimerExpired(Delta),
    /// An address handle was made.
    AhCreated,
    /// An address handle was destroyed.
    AhDestroyed,
    /// A region for fast registration was made.
    RegionCreated,
    /// Such a region was destroyed.
    RegionDestroyed,
    /// A key has become valid.
    Registered {
        /// Whether peers can use it.
        remote: bool,
    },
    /// A request to invalidate was carried out, be the key valid or not.
    Invalidated,
    /// A key is no longer valid.
    Revoked {
        /// Whether peers could use it.
        remote: bool,
    },
}

/// Gives a callback's result the form that C expects.
#[inline]
fn errno(result: Result) -> c_int {
    result.map_or_else(Error::to_errno, |()| 0)
}

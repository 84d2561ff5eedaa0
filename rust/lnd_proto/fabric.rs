// SPDX-License-Identifier: GPL-2.0

//! What the protocol needs of whoever runs it: memory, a clock, and RDMA connections.

use core::{
    net::{Ipv4Addr, SocketAddrV4},
    ops::{DerefMut, Range},
    time::Duration,
};

pub use sendring::Position;

use crate::{wire::Greeting, Error, Nid};

/// The time since some fixed moment.
pub type Instant = Duration;

/// A vector whose growth can fail.
pub trait Vector<T>: Default + DerefMut<Target = [T]> {
    /// Appends `item`, or gives it back.
    fn try_push(&mut self, item: T) -> Result<(), T>;

    /// Removes the last item.
    fn pop(&mut self) -> Option<T>;
}

/// Puts `item` at `place`, or gives it back.
pub(crate) fn try_insert<T>(vector: &mut impl Vector<T>, place: usize, item: T) -> Result<(), T> {
    vector.try_push(item)?;
    if let Some(rest @ [_, ..]) = vector.get_mut(place..) {
        rest.rotate_right(1);
    }
    Ok(())
}

pub(crate) fn remove_at<T>(vector: &mut impl Vector<T>, place: usize) {
    if let Some(rest @ [_, ..]) = vector.get_mut(place..) {
        rest.rotate_left(1);
        vector.pop();
    }
}

#[cfg(feature = "cargo")]
impl<T> Vector<T> for alloc::vec::Vec<T> {
    fn try_push(&mut self, item: T) -> Result<(), T> {
        if self.try_reserve(1).is_err() {
            return Err(item);
        }
        self.push(item);
        Ok(())
    }

    fn pop(&mut self) -> Option<T> {
        self.pop()
    }
}

/// An allocator.
pub trait Memory {
    /// Holds the protocol's tables.
    type Vector<T>: Vector<T>;

    /// Holds payloads, and can be lent to a [`Link`].
    type Buffer: DerefMut<Target = [u8]>;

    /// Makes a buffer of `len` zeros, a multiple of 4096.
    fn allocate(len: usize) -> Option<Self::Buffer>;
}

/// One local address on an RDMA network.
pub trait Fabric: Memory {
    /// A connection.
    type Link: Link<Buffer = Self::Buffer>;

    /// Reads a monotonic clock.
    fn now(&self) -> Instant;

    /// Starts resolving the route to the service at `address`. The link's news will carry `number`.
    fn dial(&mut self, address: Ipv4Addr, number: usize) -> Result<Self::Link, Error>;

    /// The oldest request to connect.
    fn next_request(&mut self) -> Option<Request<Self::Link>>;

    /// Gives the number of each link that has had an event or a completion since it was last asked.
    /// It may give others too.
    fn take_news(&mut self, each: impl FnMut(usize));

    /// Tells the administrator why a connection was refused or closed. A peer can cause this.
    fn complain(&mut self, peer: Nid, error: Error);
}

/// A peer's request to connect.
pub struct Request<L> {
    /// The link to accept or reject.
    pub link: L,
    /// Where it came from.
    pub source: SocketAddrV4,
    /// Its private data.
    pub greeting: Greeting,
}

/// What the connection manager says of a link.
#[derive(Clone, Copy, Debug)]
pub enum Event {
    /// The route is known, so the link can be equipped.
    Resolved,
    /// The handshake is over. The side that dialled gets the private data of the acceptance.
    Established(Greeting),
    /// The peer refused, with a reason of the connection manager's and the start of its private data.
    Rejected(i32, Greeting),
    /// The link is of no more use.
    Ended(Error),
}

/// The size of a link's queues.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shape {
    /// The most requests that are staged or posted, and not covered by a completion.
    pub requests: u32,
    /// How many of those can be messages.
    pub messages: u32,
    /// The receives to keep posted, of [`MAX_MESSAGE`](crate::wire::MAX_MESSAGE) bytes each.
    pub receives: u32,
}

/// What a completion queue holds.
#[derive(Clone, Copy, Debug)]
pub enum Completion<'a> {
    /// This request and all before it have succeeded.
    Sent(Position),
    /// A message has arrived.
    Received(&'a [u8]),
}

/// What a buffer is lent for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// For [`Link::write`] to read. The peer gets no access.
    Source,
    /// For this link's peer, and nobody else, to write.
    Sink,
}

/// Where an RDMA WRITE lands.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Target {
    /// The remote key.
    pub key: u32,
    /// The address of the first byte.
    pub address: u64,
}

/// A reliable connection. Dropping it disconnects.
///
/// Requests are numbered from zero. They are staged one by one, and [posted](Self::post) together.
/// After any error but that of [`equip`](Self::equip) or [`lend`](Self::lend), the link is closed.
pub trait Link: Sized {
    /// See [`Memory::Buffer`].
    type Buffer;

    /// The claim to a buffer that the link has.
    type Loan;

    /// The next event.
    fn next_event(&mut self) -> Option<Event>;

    /// Makes the queues, posts the receives and asks for news of completions. After
    /// [`Error::NoMemory`] it is called again with a smaller shape.
    fn equip(&mut self, shape: Shape) -> Result<(), Error>;

    /// Asks the peer to connect.
    fn connect(&mut self, greeting: &Greeting) -> Result<(), Error>;

    /// Accepts the request that brought this link. Its news will carry `number`.
    fn accept(&mut self, greeting: &Greeting, number: usize) -> Result<(), Error>;

    /// Rejects that request.
    fn reject(self, private_data: &[u8]);

    /// Tells the connection manager that data has come before the end of the handshake.
    fn notify_established(&mut self);

    /// The number of the next request.
    fn position(&self) -> Position;

    /// Stages a message, which `fill` writes and returns the length of. If the message ends a
    /// transfer, `spent_key` is the peer's key for that, which the link may invalidate remotely.
    fn send(
        &mut self,
        spent_key: Option<u32>,
        fill: impl FnOnce(&mut [u8]) -> usize,
    ) -> Result<(), Error>;

    /// Registers `range` of `buffer`, which is not empty, with at most two requests. The target is
    /// that of a sink.
    #[allow(clippy::type_complexity)]
    fn lend(
        &mut self,
        buffer: Self::Buffer,
        range: Range<usize>,
        role: Role,
    ) -> Result<(Self::Loan, Target), (Error, Self::Buffer)>;

    /// Stages an RDMA WRITE of `part` of a source, counted from the start of what was lent.
    fn write(&mut self, source: &Self::Loan, part: Range<u32>, to: Target) -> Result<(), Error>;

    /// Ends the peer's access to a sink, with at most one request.
    fn revoke(&mut self, sink: &Self::Loan) -> Result<(), Error>;

    /// Gives a buffer back. That is asked once every request for it has succeeded, a sink's
    /// revocation among them, or after [`close`](Self::close). `None` means that it is lost,
    /// because the adapter may still use it.
    fn reclaim(&mut self, loan: Self::Loan) -> Option<Self::Buffer>;

    /// Posts what is staged. `is_signaled` is asked once for each request, in order.
    fn post(&mut self, is_signaled: impl FnMut() -> bool) -> Result<(), Error>;

    /// Gives a batch of completions to `each`, and posts those receives again before it returns. If
    /// more may be waiting the link will be in the news again, and otherwise when there are.
    fn poll(&mut self, each: impl FnMut(Completion<'_>) -> Result<(), Error>) -> Result<(), Error>;

    /// Frees what is kept for speed, since the link is idle.
    fn trim(&mut self);

    /// Disconnects, stops the queues and invalidates every key.
    fn close(&mut self);
}

// SPDX-License-Identifier: GPL-2.0

//! The transmit path in connected mode: which packets go on a connection, and on which.
//!
//! Each connection has a send ring of its own. Until it is ready, and when it cannot be made,
//! packets that fit go as datagrams. The worker makes and closes connections when their flags say.

use core::ops::Range;
use kernel::{
    prelude::*,
    sync::Arc,
    time::{Delta, Instant, Monotonic},
};
use netdev::{
    skb::{DropReason, SkBuff},
    TxQueue,
};
use rdma::{send::Destination, AddressHandle, Path};
use sendring::Rate;
use support::{flags::Flags, work::Waker};

use super::{
    connection::{Connection, Flow, State},
    sender::Sender,
};
use crate::{
    slab::Slab,
    stats::TxStats,
    table::Table,
    wire::{Encapsulation, HardwareAddress},
};

/// How many oversized packets can wait to be answered. The stack limits such answers further.
const MAX_OVERSIZED: usize = 64;

/// What is to become of a packet.
pub(super) enum Verdict {
    /// It has been staged or dropped.
    Taken,
    Datagram(SkBuff),
    Wait(SkBuff),
}

/// A connection that is wanted.
#[derive(Clone, Copy)]
pub(crate) struct Wish {
    pub(crate) peer: HardwareAddress,
    pub(crate) path: Path,
}

pub(crate) struct Connections {
    numbers: Table<HardwareAddress, usize>,
    all: Slab<Connection>,
    /// Those that the idle timer looks after. It has room for all.
    busy: KVVec<usize>,
    /// The one that has requests staged.
    staged: Option<usize>,
    /// How many hold up the stack's queue.
    blocking: usize,
    /// Whether waiting packets may have somewhere to go now.
    has_changed: bool,
    /// Each with the MTU that it exceeds.
    oversized: KVec<(SkBuff, u32)>,
    news: Arc<Flags>,
    waker: Arc<Waker>,
}

impl Connections {
    pub(crate) fn new(limit: usize, news: Arc<Flags>, waker: Arc<Waker>) -> Result<KBox<Self>> {
        let this = Self {
            numbers: Table::new()?,
            all: Slab::new(limit)?,
            busy: KVVec::with_capacity(limit, GFP_KERNEL)?,
            staged: None,
            blocking: 0,
            has_changed: false,
            oversized: KVec::new(),
            news,
            waker,
        };
        Ok(KBox::new(this, GFP_KERNEL)?)
    }

    #[inline]
    pub(super) fn is_stopped(&self) -> bool {
        self.blocking > 0
    }

    #[inline]
    pub(super) fn is_busy(&self) -> bool {
        !self.busy.is_empty()
    }

    #[inline]
    pub(super) fn take_change(&mut self) -> bool {
        core::mem::take(&mut self.has_changed)
    }

    /// Decides how `packet` goes to `peer`, whose `path` may not be known yet.
    pub(super) fn offer(
        &mut self,
        stats: &TxStats,
        stack: &TxQueue,
        packet: SkBuff,
        (peer, path): (&HardwareAddress, Option<&Arc<AddressHandle>>),
        datagrams: &Sender,
    ) -> Verdict {
        let number = match path {
            _ if !peer.takes_connections() => None,
            Some(path) => self.find(stats, stack, peer, path),
            None => return Verdict::Wait(packet),
        };
        if let Some((number, connection)) = number.and_then(|n| Some((n, self.all.get_mut(n)?))) {
            if let State::Closed(retry_at) = connection.state {
                if retry_at.elapsed() >= Delta::ZERO {
                    connection.state = State::Connecting { has_waiting: false };
                    self.news.raise(number);
                }
            }
            let is_hopeless = connection.sender().is_none() && connection.is_hopeless();
            match &mut connection.state {
                State::Ready(_) => {
                    self.send(stats, stack, packet, number);
                    return Verdict::Taken;
                }
                State::Connecting { has_waiting: true } => return Verdict::Wait(packet),
                _ if is_hopeless || datagrams.can_carry(&packet) => (),
                State::Connecting { has_waiting } => {
                    *has_waiting = true;
                    return Verdict::Wait(packet);
                }
                State::Closed(_) => {
                    stats.discard(packet, DropReason::Unreachable);
                    return Verdict::Taken;
                }
            }
        }
        if datagrams.can_carry(&packet) {
            return Verdict::Datagram(packet);
        }
        self.refuse_oversized(stats, packet, datagrams.mtu);
        Verdict::Taken
    }

    /// The number of `peer`, unless there is no room for it.
    #[inline]
    fn find(
        &mut self,
        stats: &TxStats,
        stack: &TxQueue,
        peer: &HardwareAddress,
        path: &Arc<AddressHandle>,
    ) -> Option<usize> {
        let number = match self.numbers.get_mut(peer) {
            Some(number) => *number,
            None => self.add(peer, path)?,
        };
        if self.staged != Some(number) {
            self.post(stats, stack);
        }
        let connection = self.all.get_mut(number)?;
        connection.used = true;
        if !Arc::ptr_eq(&connection.path, path) {
            connection.path = path.clone();
            self.hang_up(number);
            self.news.raise(number);
        }
        Some(number)
    }

    #[cold]
    fn add(&mut self, peer: &HardwareAddress, path: &Arc<AddressHandle>) -> Option<usize> {
        let connection = Connection::new(*peer, path.clone());
        let (number, _) = self
            .all
            .insert(connection, GFP_ATOMIC | __GFP_NOWARN)
            .ok()?;
        let added = self.numbers.insert(*peer, number);
        added.inspect_err(|_| self.all.remove(number)).ok()?;
        Some(number)
    }

    #[inline]
    fn send(&mut self, stats: &TxStats, stack: &TxQueue, packet: SkBuff, number: usize) {
        let Some(connection) = self.all.get_mut(number) else {
            return;
        };
        let (Flow::Open, Some(sender)) = (connection.flow, connection.sender()) else {
            return stats.discard(packet, DropReason::RingFull);
        };
        if !sender.can_carry(&packet) {
            let mtu = sender.mtu;
            return self.refuse_oversized(stats, packet, mtu);
        }
        sender.send(stats, stack, packet, Destination::PEER);
        self.staged = Some(number);
        if sender.queue.is_stopped() {
            self.post(stats, stack);
        }
    }

    /// Lowers the route's MTU at once. The ICMP error might come back to this very queue, so the
    /// worker sends it.
    #[cold]
    fn refuse_oversized(&mut self, stats: &TxStats, mut packet: SkBuff, longest: usize) {
        let mtu = longest.saturating_sub(Encapsulation::LEN) as u32;
        packet.lower_route_mtu(mtu);
        let flags = GFP_ATOMIC | __GFP_NOWARN;
        if self.oversized.len() >= MAX_OVERSIZED || self.oversized.reserve(1, flags).is_err() {
            return stats.discard(packet, DropReason::TooBig);
        }
        stats.count_drop(DropReason::TooBig);
        let _ = self.oversized.push_within_capacity((packet, mtu));
        self.waker.wake();
    }

    /// Posts what has been staged.
    #[inline]
    pub(super) fn post(&mut self, stats: &TxStats, stack: &TxQueue) {
        if let Some(number) = self.staged.take() {
            self.attend(stats, stack, number, |sender| sender.post_and_reap(stack));
        }
    }

    /// Runs `act` on a connection that is ready, and draws the consequences.
    #[inline]
    fn attend(
        &mut self,
        stats: &TxStats,
        stack: &TxQueue,
        number: usize,
        act: impl FnOnce(&mut Sender),
    ) {
        let Some(connection) = self.all.get_mut(number) else {
            return;
        };
        let Some(sender) = connection.sender() else {
            return;
        };
        act(sender);
        loop {
            if sender.resume(stats, stack) {
                sender.post(stack);
            }
            if !sender.watch(stack, false) {
                break;
            }
        }
        if sender.queue.has_failed() {
            return self.hang_up(number);
        }
        if sender.queue.in_flight() > 0 && connection.busy.is_none() {
            connection.busy = self.busy.push_within_capacity(number).ok().map(|()| None);
        }
        Self::update_flow(connection, &mut self.blocking);
    }

    #[inline]
    fn update_flow(connection: &mut Connection, blocking: &mut usize) {
        *blocking -= usize::from(connection.is_blocking());
        connection.update_flow();
        *blocking += usize::from(connection.is_blocking());
    }

    /// Reaps the connections that have asked for an event. They share one handler.
    pub(super) fn send_completed(&mut self, stats: &TxStats, stack: &TxQueue) {
        for place in 0..self.busy.len() {
            let Some(&number) = self.busy.get(place) else {
                break;
            };
            let sender = self.all.get_mut(number).and_then(Connection::sender);
            if sender.is_some_and(|sender| sender.is_armed()) {
                self.attend(stats, stack, number, |sender| sender.take_event(stack));
            }
        }
    }

    /// Reaps the connections that have requests in flight, and closes the gap of each that has
    /// sent nothing since the last tick.
    pub(super) fn tick(&mut self, stats: &TxStats, stack: &TxQueue) {
        let mut busy = core::mem::take(&mut self.busy);
        busy.retain(|&mut number| {
            let before = self.all.get_mut(number).and_then(|it| it.busy).flatten();
            let mut head = None;
            self.attend(stats, stack, number, |sender| {
                sender.reap(stack);
                if before == Some(sender.queue.head()) {
                    sender.queue.close_gap();
                    sender.post(stack);
                }
                head = Some(sender.queue.head());
            });
            self.all.get_mut(number).is_some_and(|connection| {
                let is_busy = (connection.sender()).is_some_and(|it| it.queue.in_flight() > 0);
                connection.busy = is_busy.then_some(head);
                // Its event may be on its way, and only those that are busy get to hear of one.
                if let Some(sender) = connection.sender().filter(|_| !is_busy) {
                    sender.forget_event();
                }
                is_busy
            })
        });
        self.busy = busy;
    }

    pub(super) fn senders(&mut self) -> impl Iterator<Item = &mut Sender> {
        self.all.iter_mut().filter_map(|(_, it)| it.sender())
    }

    /// Gives up every sender, with its number.
    pub(crate) fn take_senders(&mut self) -> impl Iterator<Item = (usize, KBox<Sender>)> + '_ {
        self.all.iter_mut().filter_map(|(number, connection)| {
            connection.hang_up();
            Some((number, connection.spent.take()?))
        })
    }
}

/// For the worker.
impl Connections {
    /// The numbers that may be in use, if any is.
    pub(crate) fn numbers(&self) -> Option<Range<usize>> {
        (self.all.len() > 0).then(|| self.all.numbers())
    }

    pub(crate) fn take_oversized(&mut self) -> KVec<(SkBuff, u32)> {
        core::mem::take(&mut self.oversized)
    }

    /// The sender of a connection to close, and the one to make after that.
    pub(crate) fn inspect(&mut self, number: usize) -> (Option<KBox<Sender>>, Option<Wish>) {
        let Some(connection) = self.all.get_mut(number) else {
            return (None, None);
        };
        let wish = matches!(connection.state, State::Connecting { .. }).then(|| Wish {
            peer: connection.peer,
            path: *connection.path.path(),
        });
        (connection.spent.take(), wish)
    }

    /// Grants a wish. Returns the sender if there is no such connection.
    pub(crate) fn install(
        &mut self,
        number: usize,
        mut sender: KBox<Sender>,
        rate: Rate,
    ) -> Option<KBox<Sender>> {
        let Some(connection) = self.all.get_mut(number) else {
            return Some(sender);
        };
        sender.queue.set_rate(rate);
        connection.state = State::Ready(sender);
        self.has_changed = true;
        None
    }

    /// Denies a wish, after an attempt that `began`.
    pub(crate) fn give_up(&mut self, number: usize, began: Instant<Monotonic>) {
        if let Some(connection) = self.all.get_mut(number) {
            connection.fail(began);
            self.has_changed = true;
        }
    }

    /// Ends a connection, if it is ready.
    pub(crate) fn hang_up(&mut self, number: usize) {
        if let Some(connection) = self.all.get_mut(number) {
            if connection.hang_up() {
                Self::update_flow(connection, &mut self.blocking);
                self.news.raise(number);
            }
        }
    }

    /// Ends a connection that has not been used since the last call, and returns whether it did.
    pub(crate) fn retire_if_idle(&mut self, number: usize) -> bool {
        let is_idle = (self.all.get_mut(number)).is_some_and(|it| !core::mem::take(&mut it.used));
        if is_idle {
            self.hang_up(number);
        }
        is_idle
    }

    pub(crate) fn forget_if_closed(&mut self, number: usize) {
        if let Some(Connection {
            state: State::Closed(_),
            spent: None,
            busy: None,
            peer,
            ..
        }) = self.all.get_mut(number)
        {
            self.numbers.remove(peer);
            self.all.remove(number);
        }
    }
}

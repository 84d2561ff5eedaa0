// SPDX-License-Identifier: GPL-2.0

//! Gang scheduling: which of a node's own transfers go next.
//!
//! A *gang* has a *member*, a stream of transfers, on each of some peers. Each peer is a *lane*,
//! whose *slots* are the concurrent sends of its connections. A running gang has reserved a share of
//! the slots for all its members that have something to send. A transfer keeps its slot until it
//! ends, so a gang that displaces another takes the slots over one by one, and none stands empty.
//!
//! The scheduler holds no transfers. It gives out a [`Ticket`] when one may start, and is told when
//! that has [finished](Scheduler::finished).

mod lane;
mod lone;
mod placement;
mod slices;
mod status;

pub use lone::{lone_backlog, Admission};
pub use placement::LOOKS;
pub use slices::{PATIENCE, SLICE, STALL};
pub use status::Usage;

use lane::{Attention, Lane, Lanes, Rank};
use slices::Slices;

use crate::{
    arena::{Arena, Key, Queue},
    control::Nids,
    fabric::{Instant, Memory},
    Error, Nid,
};

/// The most gangs of one network. The benchmark has a build with none, to see what scheduling costs.
pub const MAX_GANGS: usize = if cfg!(no_gangs) { 0 } else { 1 << 16 };
/// The most members of one gang.
pub const MAX_MEMBERS: usize = Nids::MAX;

/// What a gang's creator asks for.
#[derive(Clone, Copy, Debug, Default)]
pub struct Plan {
    /// The higher goes first. Among equals, the gang with less left to send does.
    pub priority: u8,
    /// The slots of each member, or else all that its peer has.
    pub slots: Option<u16>,
    /// The usual size of its transfers.
    pub transfer_size: u32,
}

/// What a gang stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// A striped read or write, or the like.
    Planned,
    /// One transfer, which has been [deferred](Admission::Deferred).
    Lone,
    /// A stream that is served first come, first served, whatever its size or its wait.
    Fifo,
}

/// The slots of a peer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Slots {
    /// Of the connections that are open.
    pub open: u32,
    /// The most that there can be, once those that are being dialled are open too.
    pub at_most: u32,
}

/// Why a gang has failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fault {
    /// Of the member that failed first, if one is to blame.
    pub peer: Option<Nid>,
    /// What happened.
    pub error: Error,
}

impl From<Error> for Fault {
    fn from(error: Error) -> Self {
        Self { peer: None, error }
    }
}

impl Fault {
    fn at(peer: Nid, error: Error) -> Self {
        let peer = Some(peer);
        Self { peer, error }
    }
}

impl core::fmt::Display for Fault {
    fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
        match self.peer {
            Some(peer) => write!(f, "{peer}: {}", self.error),
            None => self.error.fmt(f),
        }
    }
}

impl core::error::Error for Fault {}

/// The name of a gang. Once that has ended, it names nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct GangId(Key);

/// The name of a member.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MemberId(Key);

/// Leave to start one transfer.
#[derive(Clone, Copy, Debug)]
pub struct Ticket {
    /// Whose it is.
    pub member: MemberId,
    /// Where it goes.
    pub peer: Nid,
    /// Its place among the member's, from zero.
    pub number: u64,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    /// Some members have not been started.
    Forming,
    /// No member has a transfer ready.
    Idle,
    /// In the run queue of a lane where it does not fit.
    Waiting(Key, Rank),
    Running,
    /// Among those that wait for a lane to move, or to be connected.
    Stalled(Key),
    /// It will start nothing more.
    Finishing,
    /// In the queue for its owner.
    Ended,
}

struct Gang<T> {
    owner: T,
    plan: Plan,
    kind: Kind,
    state: State,
    members: Queue,
    unstarted: u32,
    /// Of all members.
    unsent: u64,
    in_flight: u32,
    fault: Option<Fault>,
    /// Its entry for the rota of [`Slices`].
    turn: Key,
    preemptions: u64,
}

#[derive(Clone, Copy)]
struct Member {
    gang: Key,
    index: u8,
    lane: Key,
    is_started: bool,
    sent: u64,
    unsent: u64,
    /// Those of the unsent that its owner can supply.
    ready: u64,
    in_flight: u32,
    /// The slots that it has reserved.
    share: u32,
    sent_at: Instant,
}

/// The gangs of one node. Each has an owner `T`, which comes back when it has ended.
pub struct Scheduler<M: Memory, T> {
    gangs: Arena<M, Gang<T>>,
    members: Arena<M, Member>,
    lanes: Lanes<M>,
    slices: Slices<M>,
    ended: Queue,
    finishes: u32,
    examined: u64,
}

impl<M: Memory, T> Default for Scheduler<M, T> {
    fn default() -> Self {
        Self {
            gangs: Arena::default(),
            members: Arena::default(),
            lanes: Lanes::default(),
            slices: Slices::default(),
            ended: Queue::default(),
            finishes: 0,
            examined: 0,
        }
    }
}

/// Whether a member that wants so many slots can ever run.
fn check_fit(wanted: Option<u16>, slots: Result<Slots, Error>) -> Result<Slots, Error> {
    let (wanted, limit) = (wanted.unwrap_or(1), slots?.at_most);
    match u32::from(wanted) <= limit {
        true => slots,
        false => Err(Error::NeverFits { wanted, limit }),
    }
}

impl<M: Memory, T> Scheduler<M, T> {
    /// Whether it has no gangs.
    #[inline]
    pub fn is_empty(&self) -> bool {
        MAX_GANGS == 0 || self.gangs.len() == 0
    }

    /// Makes a gang whose members each have so many transfers for a peer. `slots_of` is asked about
    /// those peers, and may dial them.
    pub fn open(
        &mut self,
        (plan, kind): (Plan, Kind),
        members: &[(Nid, u64)],
        mut slots_of: impl FnMut(Nid) -> Result<Slots, Error>,
        owner: T,
    ) -> Result<GangId, (Fault, T)> {
        let (key, turn) = match self.make_room(&plan, members) {
            Ok(keys) => keys,
            Err(error) => return Err((error.into(), owner)),
        };
        let mut queue = Queue::default();
        let joined = members
            .iter()
            .zip(0..)
            .try_for_each(|(&(peer, transfers), index)| {
                let member = check_fit(plan.slots, slots_of(peer)).and_then(|slots| {
                    self.join((key, index), (plan, kind), (peer, slots), transfers)
                });
                let member = member.map_err(|error| Fault::at(peer, error))?;
                self.members.enqueue(&mut queue, member);
                Ok(())
            });
        if let Err(fault) = joined {
            self.disband(queue, kind);
            return Err((fault, owner));
        }
        self.slices.enrol(key);
        let gang = self.gangs.insert(Gang {
            owner,
            plan,
            kind,
            state: State::Forming,
            members: queue,
            unstarted: members.len() as u32,
            unsent: members.iter().fold(0, |sum, it| sum.saturating_add(it.1)),
            in_flight: 0,
            fault: None,
            turn,
            preemptions: 0,
        });
        gang.map(GangId)
            .map_err(|it| (Error::NoMemory.into(), it.owner))
    }

    /// Returns the keys that the next gang and its turn will have.
    fn make_room(&mut self, plan: &Plan, members: &[(Nid, u64)]) -> Result<(Key, Key), Error> {
        let invalid = |what| Err(Error::Invalid { what });
        let is_repeated = |(index, &(peer, _))| members.iter().take(index).any(|it| it.0 == peer);
        if !(1..=MAX_MEMBERS).contains(&members.len()) {
            invalid("a gang has from 1 to 32 peers")
        } else if members.iter().enumerate().any(is_repeated) {
            invalid("a gang names each peer once")
        } else if plan.slots == Some(0) {
            invalid("a gang needs at least one slot on each peer")
        } else if self.gangs.len() >= MAX_GANGS {
            Err(Error::QueueFull)
        } else {
            let keys = self.gangs.next_key().zip(self.slices.next_turn());
            keys.ok_or(Error::NoMemory)
        }
    }

    fn join(
        &mut self,
        (gang, index): (Key, u8),
        (plan, kind): (Plan, Kind),
        (peer, slots): (Nid, Slots),
        transfers: u64,
    ) -> Result<Key, Error> {
        self.members.reserve().ok_or(Error::NoMemory)?;
        let lane = self.lanes.join(peer, kind, plan.slots)?;
        self.resize(lane, slots.open);
        let member = self.members.insert(Member {
            gang,
            index,
            lane,
            is_started: false,
            sent: 0,
            unsent: transfers,
            ready: 0,
            in_flight: 0,
            share: 0,
            sent_at: Instant::ZERO,
        });
        member.or(Err(Error::NoMemory))
    }

    fn disband(&mut self, mut members: Queue, kind: Kind) {
        while let Some(key) = self.members.dequeue(&mut members) {
            if let Some(member) = self.members.remove(key) {
                self.lanes.leave(member.lane, kind);
            }
        }
    }

    fn members_of(&self, gang: Key) -> impl Iterator<Item = (Key, &Member)> {
        let first = self
            .gangs
            .get(gang)
            .and_then(|it| self.members.first(&it.members));
        let keys = core::iter::successors(first, |&key| self.members.after(key));
        keys.filter_map(|key| Some((key, self.members.get(key)?)))
    }

    /// Says that so many more of a member's transfers are ready. The first call starts the member,
    /// and the gang can run once all have been started.
    pub fn drive(&mut self, GangId(key): GangId, member: usize, transfers: u64) -> Option<()> {
        let (member_key, _) = self.members_of(key).nth(member)?;
        let (gang, member) = (self.gangs.get_mut(key)?, self.members.get_mut(member_key)?);
        member.ready = member.ready.saturating_add(transfers).min(member.unsent);
        gang.unstarted -= u32::from(!core::mem::replace(&mut member.is_started, true));
        let has_outgrown = member.share < member.need(gang, self.lanes.get(member.lane)?);
        match gang.state {
            State::Forming | State::Idle if gang.unstarted == 0 => self.consider(key),
            State::Running if has_outgrown => self.consider(key),
            _ => None,
        }
    }

    /// The next transfer that may start.
    pub fn next_ticket(&mut self) -> Option<Ticket> {
        loop {
            while let Some(lane) = self.lanes.next(Attention::Placing) {
                self.look(lane);
            }
            let key = self.lanes.next(Attention::Sending)?;
            let lane = self.lanes.get(key)?;
            let has_room = |&key: &Key| {
                self.members
                    .get(key)
                    .is_some_and(|it| it.in_flight < it.share)
            };
            let may_send =
                |&key: &Key| !lane.is_full() || self.may_catch_up(lane, key) == Some(true);
            match lane.running.iter().copied().find(has_room).filter(may_send) {
                Some(member) => return self.send(member),
                None => self.lanes.rest(key),
            };
        }
    }

    fn send(&mut self, key: Key) -> Option<Ticket> {
        let (now, member) = (self.slices.now, self.members.get_mut(key)?);
        let (gang_key, number) = (member.gang, member.sent);
        let (gang, lane) = (
            self.gangs.get_mut(gang_key)?,
            self.lanes.get_mut(member.lane)?,
        );
        (member.sent, member.unsent) = (number + 1, member.unsent - 1);
        member.ready -= 1;
        gang.unsent = gang.unsent.saturating_sub(1);
        member.in_flight += 1;
        gang.in_flight += 1;
        member.sent_at = now;
        lane.take_slot(now);
        let (peer, turn, is_last) = (lane.peer, gang.turn, member.ready == 0);
        // Members run together, so a gang of which one is shut out still earns a slice.
        let is_shut_out = |(_, it): (Key, &Member)| it.share > 0 && it.in_flight == 0;
        if self.slices.is_favoured(gang_key) || !self.members_of(gang_key).any(is_shut_out) {
            self.slices.serve(turn);
        }
        if is_last {
            self.release(key);
            if self.members_of(gang_key).all(|it| it.1.ready == 0) {
                self.consider(gang_key);
            }
        }
        let member = MemberId(key);
        Some(Ticket {
            member,
            peer,
            number,
        })
    }

    /// The owner of a member's gang, and the member's place in that.
    pub fn owner(&mut self, MemberId(key): MemberId) -> Option<(&mut T, usize)> {
        let member = self.members.get(key)?;
        Some((
            &mut self.gangs.get_mut(member.gang)?.owner,
            member.index.into(),
        ))
    }

    /// Takes back a ticket's slot. An error ends the gang.
    pub fn finished(&mut self, MemberId(key): MemberId, outcome: Result<(), Error>) -> Option<()> {
        let member = self.members.get_mut(key).filter(|it| it.in_flight > 0)?;
        let (gang_key, lane_key) = (member.gang, member.lane);
        let (gang, lane) = (self.gangs.get_mut(gang_key)?, self.lanes.get(lane_key)?);
        member.in_flight -= 1;
        gang.in_flight -= 1;
        match outcome.map_err(|error| Fault::at(lane.peer, error)) {
            Err(fault) => self.fail(gang_key, fault),
            Ok(()) if gang.state == State::Finishing => self.finish(gang_key),
            Ok(()) => None,
        };
        self.free_slot(lane_key)
    }

    #[inline]
    fn free_slot(&mut self, key: Key) -> Option<()> {
        let lane = self.lanes.get_mut(key)?;
        lane.free_slot(self.slices.now);
        let is_wanted = !lane.running.is_empty();
        if !lane.stalled.is_empty() {
            self.wake(key);
            // Now, or a lone transfer could take the slot from a gang whose slice is overdue.
            self.give_slice();
        }
        self.finishes = self.finishes.wrapping_add(1);
        if self.finishes % placement::TRANSFERS_PER_LOOK == 0 {
            self.lanes.resume_one();
        }
        is_wanted.then(|| self.lanes.attend(key, Attention::Sending))?
    }

    /// Has a gang start nothing more, and end once what is under way has.
    pub fn cancel(&mut self, GangId(key): GangId) {
        self.fail(key, Error::Cancelled.into());
    }

    /// The same for all, with `error`.
    pub fn fail_all(&mut self, error: Error) {
        for index in 0..self.gangs.capacity() {
            self.gangs
                .key_at(index)
                .and_then(|key| self.fail(key, error.into()));
        }
    }

    fn fail(&mut self, key: Key, fault: Fault) -> Option<()> {
        let gang = self
            .gangs
            .get_mut(key)
            .filter(|it| it.state != State::Ended)?;
        gang.fault.get_or_insert(fault);
        self.finish(key)
    }

    fn finish(&mut self, key: Key) -> Option<()> {
        self.withdraw(key, State::Finishing);
        let gang = self.gangs.get_mut(key).filter(|it| it.in_flight == 0)?;
        gang.state = State::Ended;
        self.gangs.enqueue(&mut self.ended, key);
        Some(())
    }

    /// A gang that has ended. None of its transfers is under way.
    pub fn next_ended(&mut self) -> Option<(T, Result<(), Fault>)> {
        let key = self.gangs.dequeue(&mut self.ended)?;
        let gang = self.gangs.remove(key)?;
        self.disband(gang.members, gang.kind);
        self.slices.strike_off(gang.turn);
        Some((gang.owner, gang.fault.map_or(Ok(()), Err)))
    }

    /// Asks about every peer again, since connections have come or gone. A gang fails if it has yet
    /// to send to a peer that is lost, or that has too few slots.
    pub fn review(&mut self, mut slots_of: impl FnMut(Nid) -> Result<Slots, Error>) {
        let mut is_any_short = false;
        for index in 0..self.lanes.capacity() {
            let Some((key, lane)) = self.lanes.entry_at(index) else {
                continue;
            };
            let slots = slots_of(lane.peer);
            is_any_short |= check_fit(lane.most_wanted, slots).is_err();
            self.resize(key, slots.map_or(0, |it| it.open));
        }
        for index in (0..self.members.capacity()).take_while(|_| is_any_short) {
            self.fail_if_unfit(index, &mut slots_of);
        }
    }

    fn fail_if_unfit(
        &mut self,
        index: usize,
        slots_of: impl FnOnce(Nid) -> Result<Slots, Error>,
    ) -> Option<()> {
        let (_, member) = self.members.entry_at(index).filter(|it| it.1.unsent > 0)?;
        let (gang, &Lane { peer, .. }) =
            (self.gangs.get(member.gang)?, self.lanes.get(member.lane)?);
        let error = check_fit(gang.plan.slots, slots_of(peer)).err()?;
        self.fail(member.gang, Fault::at(peer, error))
    }

    /// Frees its tables, if it has no gangs.
    pub fn trim(&mut self) {
        if MAX_GANGS == 0 {
            return;
        }
        self.gangs.trim();
        self.members.trim();
        self.lanes.trim();
        self.slices.trim();
    }
}

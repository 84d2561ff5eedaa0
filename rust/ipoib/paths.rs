// SPDX-License-Identifier: GPL-2.0

//! The address handle of each destination, and the packets that wait for one or for a connection.
//!
//! This lives under the transmit queue's lock, which the stack holds anyway, so a look-up takes no
//! lock or reference of its own. The worker answers its questions.

use kernel::{
    prelude::*,
    sync::Arc,
    time::{Delta, Instant, Monotonic},
};
use netdev::skb::{DropReason, SkBuff};
use rdma::{AddressHandle, Gid};
use support::work::Waker;

use crate::{
    table::{Section, Table},
    wire::HardwareAddress,
};

/// More than the 49,151 ports that one InfiniBand subnet can have.
const MAX_DESTINATIONS: usize = 65_536;
const MAX_QUESTIONS: usize = 1024;
/// Enough for what the stack releases at once when a neighbour answers.
const MAX_WAITING_EACH: u16 = 256;
const MAX_WAITING_BYTES_EACH: usize = 4 << 20;
const MAX_WAITING: usize = 2048;
const MAX_WAITING_BYTES: usize = 16 << 20;
/// ARP and ND repeat a probe that has had no answer after one second.
const REPEAT_WINDOW: Delta = Delta::from_secs(2);

#[derive(Default)]
struct Entry {
    /// Absent only while `asked`.
    handle: Option<Arc<AddressHandle>>,
    /// Whether it has been used since the last sweep.
    used: bool,
    /// Whether to look it up again when it is next used.
    doubtful: bool,
    /// When ARP or ND was last sent to it.
    discovered: Option<Instant<Monotonic>>,
    /// Whether the worker owes an answer for it.
    asked: bool,
    waiting: u16,
    waiting_bytes: usize,
}

struct Waiting {
    to: HardwareAddress,
    packet: Option<SkBuff>,
}

/// The destinations that the worker has been asked about.
struct Questions {
    /// Those that it has not collected yet.
    new: KVec<Gid>,
    unanswered: usize,
    waker: Arc<Waker>,
}

impl Questions {
    fn ask(&mut self, destination: Gid) -> Result<(), DropReason> {
        if self.unanswered >= MAX_QUESTIONS {
            return Err(DropReason::PathQueueFull);
        }
        self.new
            .push(destination, GFP_ATOMIC | __GFP_NOWARN)
            .map_err(|_| DropReason::NoMemory)?;
        self.unanswered += 1;
        self.waker.wake();
        Ok(())
    }
}

pub(crate) struct Paths {
    table: Table<Gid, Entry>,
    questions: Questions,
    /// Oldest first.
    waiting: KVec<Waiting>,
    waiting_bytes: usize,
    /// Whether some of `waiting` may have had their answer.
    releasable: bool,
}

impl Paths {
    pub(crate) fn new(waker: Arc<Waker>) -> Result<Self> {
        Ok(Self {
            table: Table::new()?,
            questions: Questions {
                new: KVec::new(),
                unanswered: 0,
                waker,
            },
            waiting: KVec::new(),
            waiting_bytes: 0,
            releasable: false,
        })
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.table.len() == 0
    }

    /// The handle for `destination`, if it has one. A doubtful one serves while it is checked.
    #[inline]
    pub(crate) fn find(&mut self, destination: &Gid) -> Option<&Arc<AddressHandle>> {
        let entry = self.table.get_mut(destination)?;
        entry.used = true;
        if entry.doubtful && !entry.asked {
            entry.asked = self.questions.ask(*destination).is_ok();
            entry.doubtful = !entry.asked;
        }
        entry.handle.as_ref()
    }

    /// Notes a unicast ARP or ND packet. Nothing reports that a peer has a new LID or MAC address,
    /// but when such packets repeat, the first did not arrive.
    #[cold]
    pub(crate) fn note_discovery(&mut self, destination: &Gid) {
        if let Some(entry) = self.table.get_mut(destination) {
            let before = entry.discovered.replace(Instant::now());
            entry.doubtful |= before.is_some_and(|before| before.elapsed() < REPEAT_WINDOW);
        }
    }

    /// Has each path checked when it is next used.
    pub(crate) fn doubt(&mut self, section: &Section) {
        self.table.retain(section, |_, entry| {
            entry.doubtful = true;
            true
        });
    }

    /// The same, for one path.
    pub(crate) fn doubt_one(&mut self, destination: &Gid) {
        if let Some(entry) = self.table.get_mut(destination) {
            entry.doubtful = true;
        }
    }

    /// Keeps a packet that cannot go yet, or gives it back with the reason.
    pub(crate) fn wait(
        &mut self,
        mut packet: SkBuff,
        to: HardwareAddress,
    ) -> Result<(), (SkBuff, DropReason)> {
        if let Err(reason) = self.make_room(to.gid, packet.true_size()) {
            return Err((packet, reason));
        }
        packet.detach();
        let packet = Some(packet);
        // `make_room` has reserved the place.
        let _ = self.waiting.push_within_capacity(Waiting { to, packet });
        Ok(())
    }

    fn make_room(&mut self, destination: Gid, size: usize) -> Result<(), DropReason> {
        // Even if this packet cannot wait, the next then need not.
        if self.table.get_mut(&destination).is_none() {
            self.add(destination)?;
        }
        let has_room = self.waiting.len() < MAX_WAITING && self.waiting_bytes < MAX_WAITING_BYTES;
        let entry = (self.table.get_mut(&destination))
            .filter(|it| it.waiting < MAX_WAITING_EACH && it.waiting_bytes < MAX_WAITING_BYTES_EACH)
            .filter(|_| has_room)
            .ok_or(DropReason::PathQueueFull)?;
        self.waiting
            .reserve(1, GFP_ATOMIC | __GFP_NOWARN)
            .map_err(|_| DropReason::NoMemory)?;
        entry.waiting += 1;
        entry.waiting_bytes += size;
        self.waiting_bytes += size;
        Ok(())
    }

    fn add(&mut self, destination: Gid) -> Result<(), DropReason> {
        if self.table.len() >= MAX_DESTINATIONS {
            return Err(DropReason::PathQueueFull);
        }
        let entry = Entry {
            used: true,
            asked: true,
            ..Default::default()
        };
        self.table
            .insert(destination, entry)
            .map_err(|_| DropReason::NoMemory)?;
        self.questions
            .ask(destination)
            .inspect_err(|_| self.table.remove(&destination))
    }

    /// The destinations to look up. Each must get one [`Self::answer`].
    pub(crate) fn take_questions(&mut self) -> KVec<Gid> {
        core::mem::take(&mut self.questions.new)
    }

    /// If `destination` is known, the handle that it has now.
    pub(crate) fn current(&mut self, destination: &Gid) -> Option<Option<Arc<AddressHandle>>> {
        Some(self.table.get_mut(destination)?.handle.clone())
    }

    /// Records what the worker has found, whether or not it was asked.
    pub(crate) fn answer(&mut self, destination: &Gid, handle: Option<Arc<AddressHandle>>) {
        let Some(entry) = self.table.get_mut(destination) else {
            return;
        };
        self.questions.unanswered -= usize::from(core::mem::take(&mut entry.asked));
        self.releasable |= entry.waiting > 0;
        entry.handle = handle;
        if entry.handle.is_none() {
            self.table.remove(destination);
        }
    }

    #[inline]
    pub(crate) fn has_releasable(&self) -> bool {
        self.releasable
    }

    /// Notes that something else that packets wait for has happened.
    pub(crate) fn stir(&mut self) {
        self.releasable |= !self.waiting.is_empty();
    }

    /// Passes the packets that have had their answer to `take`, in order, with their handle if
    /// there is one. That gives back any that must go on waiting, and says whether it wants more.
    pub(crate) fn release(
        &mut self,
        mut take: impl FnMut(
            SkBuff,
            &HardwareAddress,
            Option<&Arc<AddressHandle>>,
        ) -> (Option<SkBuff>, bool),
    ) {
        let mut wanted = true;
        self.waiting.retain(|waiting| {
            let entry = self.table.get_mut(&waiting.to.gid);
            let handle = entry.as_ref().map(|entry| entry.handle.as_ref());
            let is_answered = !matches!(handle, Some(None));
            let Some(packet) = waiting.packet.take_if(|_| wanted && is_answered) else {
                return true;
            };
            let size = packet.true_size();
            (waiting.packet, wanted) = take(packet, &waiting.to, handle.flatten());
            if waiting.packet.is_some() {
                return true;
            }
            self.waiting_bytes -= size;
            if let Some(entry) = entry {
                entry.waiting = entry.waiting.saturating_sub(1);
                entry.waiting_bytes = entry.waiting_bytes.saturating_sub(size);
            }
            false
        });
        self.releasable = !wanted;
        if self.waiting.is_empty() {
            self.waiting = KVec::new();
        }
    }

    /// Gives up every waiting packet.
    pub(crate) fn into_waiting(mut self) -> impl Iterator<Item = SkBuff> {
        let waiting = core::mem::take(&mut self.waiting);
        waiting.into_iter().filter_map(|waiting| waiting.packet)
    }

    /// Forgets the destinations that were not used since the last sweep.
    pub(crate) fn sweep(&mut self, section: &Section) {
        self.table.retain(section, |_, entry| {
            core::mem::take(&mut entry.used) || entry.asked || entry.waiting > 0
        });
    }

    /// Visits the destinations that have a handle.
    pub(crate) fn for_each(
        &mut self,
        section: &Section,
        mut visit: impl FnMut(&Gid, &AddressHandle),
    ) {
        self.table.retain(section, |destination, entry| {
            if let Some(handle) = &entry.handle {
                visit(destination, handle);
            }
            true
        });
    }
}

// SPDX-License-Identifier: GPL-2.0

//! Flow control: a message is sent only when the peer has a buffer for it.
//!
//! At queue depth Q each side posts 2Q + 2 receives. Q are for the peer's requests, which cost it a
//! credit each. Q are for the answers to our bulk requests, each of which reserves one. Two are for
//! NOOPs, which return at least half of the credits each, so that there are never more.

use crate::{tunables::Tunables, Violation};

/// The NOOPs that can be on their way at once.
pub const NOOPS: usize = 2;

/// The receives to post on a connection.
pub fn receives(queue_depth: u16) -> u32 {
    2 * u32::from(queue_depth) + NOOPS as u32
}

/// One side's accounts.
#[derive(Clone, Copy, Debug)]
pub struct Credits {
    depth: u16,
    high_water: u16,
    /// What we can spend.
    available: u16,
    /// Our receives that no bulk request has reserved.
    unreserved: u16,
    /// What the next message returns.
    owed: u16,
    /// What the peer can spend, or will once it has heard from us.
    granted: u16,
    /// Its bulk requests that we have not answered.
    unanswered: u16,
}

fn take(count: &mut u16) -> bool {
    count.checked_sub(1).map(|less| *count = less).is_some()
}

impl Credits {
    /// Those of a new connection, whose depth is at most `peer_credits`.
    pub fn new(tunables: &Tunables, depth: u16) -> Self {
        let scaled = depth.saturating_mul(tunables.peer_credits_hiw) / tunables.peer_credits.max(1);
        Self {
            depth,
            high_water: scaled.max(depth.div_ceil(2)),
            available: depth,
            unreserved: depth,
            owed: 0,
            granted: depth,
            unanswered: 0,
        }
    }

    /// What we can spend.
    pub fn available(&self) -> u16 {
        self.available
    }

    /// What we have yet to return.
    pub fn owed(&self) -> u16 {
        self.owed
    }

    /// Whether that is worth a NOOP.
    pub(crate) fn owes_much(&self) -> bool {
        self.owed >= self.high_water
    }

    pub(crate) fn spend(&mut self) {
        take(&mut self.available);
    }

    /// Sets a receive aside for the answer to a bulk request, if one is free.
    pub(crate) fn reserve(&mut self) -> bool {
        take(&mut self.unreserved)
    }

    pub(crate) fn unreserve(&mut self) {
        self.unreserved = self.unreserved.saturating_add(1);
    }

    /// What a message that is being sent returns.
    #[inline]
    pub(crate) fn repay(&mut self) -> u8 {
        let owed = core::mem::take(&mut self.owed);
        self.granted = self.granted.saturating_add(owed);
        owed as u8
    }

    /// Takes in what a message returns.
    #[inline]
    pub(crate) fn collect(&mut self, returned: u8) -> Result<(), Violation> {
        self.available = self.available.saturating_add(returned.into());
        require(self.available <= self.depth)
    }

    /// Notes that the peer has spent a credit.
    #[inline]
    pub(crate) fn charge(&mut self) -> Result<(), Violation> {
        require(take(&mut self.granted))
    }

    /// Notes that the receive behind that credit is free again.
    pub(crate) fn owe(&mut self) {
        self.owed = self.owed.saturating_add(1);
    }

    /// Notes a bulk request, for whose answer the peer has reserved a receive.
    pub(crate) fn asked(&mut self) -> Result<(), Violation> {
        self.unanswered = self.unanswered.saturating_add(1);
        require(self.unanswered <= self.depth)
    }

    pub(crate) fn answered(&mut self) {
        take(&mut self.unanswered);
    }
}

fn require(is_within_depth: bool) -> Result<(), Violation> {
    is_within_depth.then_some(()).ok_or(Violation::Credits)
}

// SPDX-License-Identifier: GPL-2.0

//! Deadlines, keepalives and pauses.
//!
//! While anything is going on, a tick each second looks at it all, so that traffic itself keeps no
//! timers. At rest, the only alarm is for the next keepalive.

use core::time::Duration;

use super::{
    connection::{Phase, Place},
    transfer::Stage,
    Transport,
};
use crate::{
    fabric::{Fabric, Instant, Link},
    Error,
};

const TICK: Duration = Duration::from_secs(1);
/// Alarms that are this close together go off as one.
const SLACK: Duration = Duration::from_millis(25);
/// How long a peer is shown after its last connection.
const LINGER: Duration = Duration::from_secs(30);

impl<F: Fabric, T> Transport<F, T> {
    pub(super) fn wake_by(&mut self, when: Instant) {
        self.alarm = Some(self.alarm.map_or(when, |alarm| alarm.min(when)));
    }

    #[inline]
    pub(super) fn keep_ticking(&mut self) {
        if !core::mem::replace(&mut self.is_ticking, true) {
            self.wake_by(self.fabric.now() + TICK);
        }
    }

    /// Looks at every deadline, if the [alarm](Self::alarm) has come.
    #[inline]
    pub fn tick_if_due(&mut self, now: Instant) {
        if self.alarm.take_if(|alarm| *alarm <= now).is_some() {
            self.tick(now);
        }
    }

    #[cold]
    fn tick(&mut self, now: Instant) {
        self.is_ticking = false;
        for index in 0..self.books.transfers.capacity() {
            self.check_transfer(index, now);
        }
        self.books.transfers.trim();
        for index in 0..self.connections.capacity() {
            self.check_connection(index, now);
        }
        for index in 0..self.peers.capacity() {
            self.check_peer(index, now);
        }
        self.peers.trim();
        self.alarm = self.alarm.map(|alarm| alarm.max(now + SLACK));
    }

    fn check_transfer(&mut self, index: usize, now: Instant) -> Option<()> {
        let key = self.books.transfers.key_at(index)?;
        self.keep_ticking();
        let transfer = self.books.transfers.get_mut(key)?;
        if now
            < *transfer
                .deadline
                .get_or_insert(now + self.local.tunables.timeout)
        {
            return None;
        }
        let peer = self.peers.find(transfer.peer);
        let peer = self.peers.get_mut(peer?)?;
        let (queue, error) = match transfer.stage {
            Stage::Done => return None,
            Stage::Waiting => (&mut peer.waiting, Error::Unreachable),
            // LNet drops what matches nothing, so this says little about the connection.
            Stage::AwaitingAnswer => (&mut peer.unanswered, Error::NoAnswer),
            _ => {
                let connection = transfer.connection?;
                self.close(connection, Error::TimedOut);
                return Some(());
            }
        };
        self.books.transfers.unlink(queue, key);
        self.books.finish(peer, key, Some(error));
        Some(())
    }

    fn check_connection(&mut self, index: usize, now: Instant) -> Option<()> {
        let key = self.connections.key_at(index)?;
        let connection = self.connections.get_mut(key)?;
        let error = match connection.phase {
            Phase::Open => return self.check_silence(index, now),
            Phase::Resolving => Error::NoRoute,
            Phase::Connecting | Phase::Accepting => Error::Unreachable,
        };
        match now < connection.deadline {
            true => self.keep_ticking(),
            false => self.close(key, error),
        }
        Some(())
    }

    fn check_silence(&mut self, index: usize, now: Instant) -> Option<()> {
        let key = self.connections.key_at(index)?;
        let connection = self.connections.get_mut(key)?;
        let flow = connection.flow.as_mut()?;
        let Some(since) = flow.quiet_since else {
            flow.quiet_since = Some(now);
            self.keep_ticking();
            return Some(());
        };
        if now < since + TICK {
            self.keep_ticking();
            return Some(());
        }
        connection.link.trim();
        let due = since + self.local.tunables.keepalive?;
        if now < due {
            self.wake_by(due);
        } else {
            flow.needs_keepalive = true;
            self.place(key, Place::Busy);
            self.keep_ticking();
        }
        Some(())
    }

    fn check_peer(&mut self, index: usize, now: Instant) -> Option<()> {
        let key = self.peers.key_at(index)?;
        let peer = self.peers.get_mut(key)?;
        if !peer.is_unused() {
            peer.unused_since = None;
            self.dial(key);
            return Some(());
        }
        let (nid, end) = (peer.nid, *peer.unused_since.get_or_insert(now) + LINGER);
        match now < end {
            true => self.wake_by(end),
            false => self.peers.forget(nid),
        }
        Some(())
    }
}

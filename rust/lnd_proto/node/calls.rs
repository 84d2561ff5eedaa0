// SPDX-License-Identifier: GPL-2.0

//! Loads that are made of `lnet_selftest`'s calls.

use super::{jobs::Work, Node};
use crate::{
    arena::Key,
    bench::Run,
    control::{Client, Load, Report},
    fabric::{Fabric, Instant},
    selftest::{
        client::{self, Ended, Purpose, RENEWAL},
        Wire,
    },
    Error,
};

/// How far such a load has come.
pub(super) enum Phase {
    Opening(Load),
    Running { run: Run, renewed: Instant },
    Closing(Result<(), Error>),
}

impl<F: Fabric, C: Client> Node<F, C> {
    #[inline]
    fn call(&mut self, job: Key, purpose: Purpose, load: &Load) -> Result<(), Error> {
        let mut wire = Wire {
            transport: &mut self.transport,
            pool: &mut self.own_pool,
        };
        self.caller.call(job, purpose, load, &mut wire)
    }

    #[inline]
    fn phase(&mut self, job: Key) -> Option<&mut Phase> {
        match &mut self.jobs.get_mut(job)?.work {
            Work::Calls(phase) => Some(phase),
            _ => None,
        }
    }

    pub(super) fn open_session(&mut self, job: Key, load: Load) -> Option<()> {
        self.jobs.get_mut(job)?.work = Work::Calls(Phase::Opening(load));
        let opened = client::check(&load).and_then(|()| self.call(job, Purpose::Open, &load));
        self.end(job, Err(opened.err()?))
    }

    /// Ends the job with `outcome`, after removing its session if the peer is still there.
    fn close_session(&mut self, job: Key, load: Load, outcome: Result<(), Error>) -> Option<()> {
        *self.phase(job)? = Phase::Closing(outcome);
        let is_there = self.transport.loss(load.nid).is_none();
        if is_there && self.call(job, Purpose::Close, &load).is_ok() {
            return Some(());
        }
        self.end(job, outcome)
    }

    /// Takes in the end of a call, and makes those that follow.
    #[inline]
    pub(super) fn call_ended(&mut self, ended: Ended) -> Option<()> {
        let job = ended.job;
        match (self.phase(job)?, ended.purpose, ended.outcome) {
            (Phase::Running { run, .. }, Purpose::Test, outcome) => run.record(outcome),
            (Phase::Opening(_), Purpose::Open, Err(error)) => return self.end(job, Err(error)),
            (&mut Phase::Opening(load), Purpose::Open, Ok(_)) => {
                let error = self.call(job, Purpose::AddTest, &load).err()?;
                return self.close_session(job, load, Err(error));
            }
            (&mut Phase::Opening(load), _, Err(error)) => {
                return self.close_session(job, load, Err(error))
            }
            (&mut Phase::Opening(load), _, Ok(_)) => {
                let renewed = self.now();
                let run = Run::new(load, renewed);
                *self.phase(job)? = Phase::Running { run, renewed };
            }
            // A session that could not be removed expires.
            (&mut Phase::Closing(outcome), Purpose::Close, _) => return self.end(job, outcome),
            _ => return None,
        }
        self.make_calls(job)
    }

    #[inline]
    fn make_calls(&mut self, key: Key) -> Option<()> {
        let job = self.jobs.get_mut(key)?;
        let Work::Calls(Phase::Running { run, .. }) = &mut job.work else {
            return None;
        };
        let mut wire = Wire {
            transport: &mut self.transport,
            pool: &mut self.own_pool,
        };
        while run.has_room() {
            run.note_start();
            if let Err(error) = self.caller.call(key, Purpose::Test, &run.load, &mut wire) {
                run.record(Err(error));
            }
        }
        let (outcome, load) = (run.outcome()?, run.load);
        let totals = run.progress(self.transport.fabric().now());
        job.client.report(&Report::Progress(totals));
        self.close_session(key, load, outcome)
    }

    /// Ends the calls that will not be answered, and returns whether any may be left.
    pub(super) fn expire_calls(&mut self, now: Instant) -> bool {
        for index in 0..self.caller.capacity() {
            let ended = self.caller.expire(index, &self.transport, now);
            ended.and_then(|ended| self.call_ended(ended));
        }
        self.caller.capacity() > 0
    }

    /// Tests alone do not keep a session alive.
    pub(super) fn renew_session(&mut self, job: Key, now: Instant) -> Option<()> {
        let Phase::Running { run, renewed } = self.phase(job)? else {
            return None;
        };
        if now < *renewed + RENEWAL {
            return None;
        }
        *renewed = now;
        let load = run.load;
        self.call(job, Purpose::Renew, &load).ok()
    }
}

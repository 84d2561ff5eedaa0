// SPDX-License-Identifier: GPL-2.0

//! Loads that are made of `lnet_selftest`'s calls.

use super::{jobs::Work, Node};
use crate::{
    arena::Key,
    bench::Run,
    control::{Client, Load, Report},
    fabric::{Fabric, Instant},
    selftest::{
        client::{self, Ended, Purpose, RENEWAL, SETTLING},
        Wire,
    },
    Error,
};

/// How far such a load has come.
pub(super) enum Phase {
    Opening(Load),
    Running {
        run: Run,
        renewed: Instant,
    },
    Settling {
        load: Load,
        outcome: Result<(), Error>,
        until: Instant,
    },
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

    /// Ends the job with `outcome`, after removing its session if the peer still answers.
    fn close_session(&mut self, job: Key, load: Load, outcome: Result<(), Error>) -> Option<()> {
        if outcome == Err(Error::NoAnswer) || self.transport.loss(load.nid).is_some() {
            return self.end(job, outcome);
        }
        let until = self.now() + SETTLING;
        *self.phase(job)? = Phase::Settling {
            load,
            outcome,
            until,
        };
        Some(())
    }

    /// Answers the calls that have come, and goes on from those of ours that have ended.
    #[inline]
    pub(super) fn run_calls(&mut self) {
        if let Some(server) = &mut self.server {
            let (transport, pool) = (&mut self.transport, &mut self.served_pool);
            server.answer(&mut Wire { transport, pool });
        }
        while let Some(ended) = self.caller.next_ended() {
            self.call_ended(ended);
        }
    }

    /// Takes in the end of a call, and makes those that follow.
    #[inline]
    fn call_ended(&mut self, ended: Ended) -> Option<()> {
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

    /// Does what is due by now, and returns whether any call is left.
    pub(super) fn tend_calls(&mut self, now: Instant) -> bool {
        self.caller.expire(&self.transport, now);
        self.run_calls();
        for index in 0..self.jobs.capacity() {
            let job = self.jobs.key_at(index);
            job.and_then(|job| self.tend_session(job, now));
        }
        !self.caller.is_idle()
    }

    fn tend_session(&mut self, job: Key, now: Instant) -> Option<()> {
        match self.phase(job)? {
            // Tests alone do not keep a session alive.
            Phase::Running { run, renewed } if *renewed + RENEWAL <= now => {
                *renewed = now;
                let load = run.load;
                self.call(job, Purpose::Renew, &load).ok()
            }
            &mut Phase::Settling {
                load,
                outcome,
                until,
            } => {
                if self.transport.loss(load.nid).is_none() {
                    *self.phase(job).filter(|_| until <= now)? = Phase::Closing(outcome);
                    self.call(job, Purpose::Close, &load).err()?;
                }
                self.end(job, outcome)
            }
            _ => None,
        }
    }
}

// SPDX-License-Identifier: GPL-2.0

//! The pings and loads that clients have asked for.

use core::time::Duration;

use super::{calls::Phase, gangs::start_lone, Node, Own};
use crate::{
    arena::Key,
    bench::{Kind, Run},
    control::{Client, Load, Pong, Report},
    fabric::{Fabric, Instant},
    ping,
    pool::Span,
    transport::Operation,
    Error, Nid,
};

/// How many can be under way on a network.
pub(super) const MAX_JOBS: usize = 4096;
/// This is also how soon a load notices that its client has gone.
pub(super) const PROGRESS_INTERVAL: Duration = Duration::from_millis(200);
/// The number of the ping that every job starts with.
const GREETING: u64 = u64::MAX;

pub(super) enum Work {
    /// A ping, which before a load makes the connection.
    Greeting {
        began: Instant,
        load: Option<Load>,
    },
    Load(Run),
    Calls(Phase),
}

pub(super) struct Job<C> {
    pub(super) client: C,
    nid: Nid,
    pub(super) work: Work,
}

impl<F: Fabric, C: Client> Node<F, C> {
    /// Pings a node.
    pub fn ping(&mut self, nid: Nid, client: C) {
        self.greet(nid, None, client);
    }

    /// Runs a load.
    pub fn bench(&mut self, load: Load, mut client: C) {
        match Run::check(&load) {
            Ok(()) => self.greet(load.nid, Some(load), client),
            refusal => drop(client.report(&refusal.into())),
        }
    }

    fn greet(&mut self, nid: Nid, load: Option<Load>, mut client: C) {
        let sink = match self.jobs.len() {
            MAX_JOBS.. => Err(Error::QueueFull),
            _ if self.jobs.reserve().is_none() => Err(Error::NoMemory),
            _ => self.own_pool.scratch(0, ping::SINK),
        };
        let sink = match sink {
            Ok(sink) => sink,
            Err(error) => {
                client.report(&Report::Failure(error.into()));
                return;
            }
        };
        let began = self.now();
        let work = Work::Greeting { began, load };
        if let Ok(job) = self.jobs.insert(Job { client, nid, work }) {
            self.tell_gangs_the_time();
            let (get, number) = (Operation::Get { from: ping::MATCH }, GREETING);
            let way = (&mut self.gangs, &mut self.transport);
            if let Some(done) = start_lone(way, nid, (get, sink), Own::of(Some(job), number)) {
                self.job_finished(job, number, done.outcome, done.span);
            }
        }
    }

    /// Takes in the end of one of a job's operations, and starts what that makes room for.
    #[inline]
    pub(super) fn job_finished(
        &mut self,
        key: Key,
        number: u64,
        outcome: Result<u32, Error>,
        span: Option<Span<F::Buffer>>,
    ) {
        let outcome = outcome.and_then(|len| Ok((len, span.as_ref().ok_or(Error::NoMemory)?)));
        match self.jobs.get_mut(key).map(|job| &mut job.work) {
            Some(Work::Load(run)) => run.finished(number, outcome),
            _ => drop(self.greeted(key, outcome)),
        }
        self.own_pool.give(span);
        self.advance(key);
    }

    fn greeted(&mut self, key: Key, answer: Result<(u32, &Span<F::Buffer>), Error>) -> Option<()> {
        let now = self.now();
        let job = self.jobs.get_mut(key)?;
        let Work::Greeting { began, load } = job.work else {
            return None;
        };
        let record = answer.and_then(|(len, sink)| {
            Ok(ping::Record::decode(
                sink.bytes().get(..len as usize).unwrap_or_default(),
            )?)
        });
        match (record, load) {
            (Ok(record), Some(load)) => {
                self.progress_due.get_or_insert(now + PROGRESS_INTERVAL);
                if load.selftest || (record.is_lustre() && load.kind != Kind::Ping) {
                    return self.open_session(key, load);
                }
                job.work = Work::Load(Run::new(load, now));
                return Some(());
            }
            (Ok(record), None) => {
                job.client.report(&Report::Pong(Pong {
                    nid: job.nid,
                    nanoseconds: now.saturating_sub(began).as_nanos() as u64,
                    nids: record.nids().collect(),
                }));
            }
            (Err(_), _) => (),
        }
        self.end(key, record.map(drop))
    }

    #[inline]
    fn advance(&mut self, job: Key) -> Option<()> {
        let Job { client, nid, work } = self.jobs.get_mut(job)?;
        let Work::Load(run) = work else {
            return None;
        };
        while let Some((number, operation, span)) = run.next(&mut self.own_pool) {
            let own = Own::of(Some(job), number);
            let way = (&mut self.gangs, &mut self.transport);
            if let Some(done) = start_lone(way, *nid, (operation, span), own) {
                run.finished::<F::Buffer>(number, done.outcome.and(Err(Error::Cancelled)));
                self.own_pool.give(done.span);
            }
        }
        let outcome = run.outcome()?;
        client.report(&Report::Progress(
            run.progress(self.transport.fabric().now()),
        ));
        self.end(job, outcome)
    }

    pub(super) fn end(&mut self, key: Key, outcome: Result<(), Error>) -> Option<()> {
        self.jobs.remove(key)?.client.report(&outcome.into());
        self.jobs.trim();
        Some(())
    }

    pub(super) fn report_progress(&mut self, now: Instant) {
        if self.progress_due.take_if(|due| *due <= now).is_none() {
            return;
        }
        self.each_run(|client, run| {
            if !client.report(&Report::Progress(run.progress(now))) {
                run.stop(Error::Cancelled);
            }
        });
        let is_busy = self.tend_calls(now) | self.report_stripes(now) || self.jobs.len() > 0;
        self.progress_due = is_busy.then_some(now + PROGRESS_INTERVAL);
    }

    pub(super) fn each_run(&mut self, mut visit: impl FnMut(&mut C, &mut Run)) {
        for index in 0..self.jobs.capacity() {
            let job = self.jobs.key_at(index).and_then(|it| self.jobs.get_mut(it));
            if let Some((client, Work::Load(run) | Work::Calls(Phase::Running { run, .. }))) =
                job.map(|it| (&mut it.client, &mut it.work))
            {
                visit(client, run);
            }
        }
    }
}

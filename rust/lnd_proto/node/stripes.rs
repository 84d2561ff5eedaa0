// SPDX-License-Identifier: GPL-2.0

//! Loads over several peers, each of which is a gang.

use core::time::Duration;

use super::{
    gangs::Owner,
    jobs::{MAX_JOBS, PROGRESS_INTERVAL},
    Node,
};
use crate::{
    arena::Key,
    bench::Run,
    control::{Client, Load, Progress, Report, StripeResult, Stripes, Text},
    fabric::{Fabric, Instant, Memory, Vector},
    gang::{Fault, GangId, Kind, Plan, MAX_MEMBERS},
    pool::Span,
    transport::{Done, Operation, MAX_TRANSFERS_PER_PEER},
    Error, Nid,
};

pub(super) struct Striped<M: Memory, C> {
    client: C,
    runs: M::Vector<Run>,
    /// One, unless the load is first come, first served.
    gangs: M::Vector<GangId>,
    unended: usize,
    /// With its first transfer.
    began: Option<Instant>,
    has_moved: bool,
    fault: Option<Fault>,
}

impl<M: Memory, C: Client> Striped<M, C> {
    /// Returns whether the client is still there.
    fn report_progress(&mut self, now: Instant) -> bool {
        let mut sum = Progress {
            nanoseconds: now.saturating_sub(self.began.unwrap_or(now)).as_nanos() as u64,
            ..Progress::default()
        };
        for part in self.runs.iter().map(|run| run.progress(now)) {
            sum.started += part.started;
            sum.completed += part.completed;
            sum.failed += part.failed;
            sum.bytes += part.bytes;
        }
        self.client.report(&Report::Progress(sum))
    }

    #[inline(never)]
    fn report_end(mut self, now: Instant) {
        for run in self.runs.iter() {
            let (nid, progress) = (run.load.nid, run.progress(now));
            let is_to_blame = |fault: &Fault| fault.peer.is_none_or(|peer| peer == nid);
            let reason = self
                .fault
                .filter(is_to_blame)
                .map_or(Error::Cancelled, |it| it.error);
            let error = run.outcome().unwrap_or(Err(reason)).err();
            self.client.report(&Report::Stripe(StripeResult {
                nid,
                completed: progress.completed,
                failed: progress.failed,
                error: error.map(|it| Text::of(it.name())),
            }));
        }
        self.report_progress(now);
        self.client.report(&self.fault.map_or(Ok(()), Err).into());
    }
}

fn runs<M: Memory>(stripes: &Stripes, now: Instant) -> Result<M::Vector<Run>, Error> {
    let mut runs = M::Vector::default();
    for (&nid, index) in stripes.nids.iter().zip(0..) {
        let load = Load {
            nid,
            kind: stripes.kind,
            size: stripes.size,
            offset: stripes.offset,
            count: stripes.count,
            concurrency: MAX_TRANSFERS_PER_PEER,
            verify: stripes.verify,
            selftest: false,
        };
        // The time is the salt of a run's patterns, which must differ between stripes.
        let run = Run::new(load, now + Duration::from_nanos(index));
        runs.try_push(run).or(Err(Error::NoMemory))?;
    }
    Ok(runs)
}

impl<F: Fabric, C: Client> Node<F, C> {
    /// Runs a load over several peers.
    #[inline(never)]
    pub fn stripes(&mut self, stripes: &Stripes, mut client: C) {
        let now = self.now();
        let runs = match self.striped.len() {
            MAX_JOBS.. => Err(Error::QueueFull),
            _ => self
                .striped
                .reserve()
                .ok_or(Error::NoMemory)
                .and_then(|_| runs::<F>(stripes, now)),
        };
        let job = match runs {
            Ok(runs) => self.striped.insert(Striped {
                client,
                runs,
                gangs: Default::default(),
                unended: 1,
                began: None,
                has_moved: false,
                fault: None,
            }),
            Err(error) => {
                client.report(&Report::Failure(error.into()));
                return;
            }
        };
        if let Ok(job) = job {
            self.progress_due.get_or_insert(now + PROGRESS_INTERVAL);
            let opened = self.open_stripes(job, stripes);
            self.stripes_ended(job, opened);
        }
    }

    #[inline(never)]
    fn open_stripes(&mut self, job: Key, stripes: &Stripes) -> Result<(), Fault> {
        let mut members = [(Nid::default(), stripes.count); MAX_MEMBERS];
        for (member, &nid) in members.iter_mut().zip(stripes.nids.iter()) {
            member.0 = nid;
        }
        let members = members.get(..stripes.nids.len()).unwrap_or_default();
        let plan = Plan {
            priority: stripes.priority,
            slots: stripes.slots,
            transfer_size: stripes.size,
        };
        if !stripes.fifo || members.is_empty() {
            return self.open_part((job, 0), (plan, Kind::Planned), members);
        }
        let mut each = members.iter().enumerate();
        each.try_for_each(|(index, &member)| {
            self.open_part((job, index), (plan, Kind::Fifo), &[member])
        })
    }

    fn open_part(
        &mut self,
        (key, first): (Key, usize),
        plan: (Plan, Kind),
        members: &[(Nid, u64)],
    ) -> Result<(), Fault> {
        let gang = self.open(plan, members, Owner::Stripes(key, first))?;
        let job = self.striped.get_mut(key).ok_or(Error::NoMemory)?;
        job.unended += 1;
        if job.gangs.try_push(gang).is_err() {
            self.gangs.cancel(gang);
            return Err(Error::NoMemory.into());
        }
        (0..members.len()).for_each(|member| self.drive(gang, member, u64::MAX));
        Ok(())
    }

    #[allow(clippy::type_complexity)]
    pub(super) fn next_of_stripe(
        &mut self,
        key: Key,
        stripe: usize,
    ) -> Option<Result<(Operation, Span<F::Buffer>, u64), Error>> {
        let job = self.striped.get_mut(key)?;
        job.began
            .get_or_insert_with(|| self.transport.fabric().now());
        let run = job.runs.get_mut(stripe)?;
        let next = run.next(&mut self.own_pool);
        Some(
            next.map(|(number, operation, span)| (operation, span, number))
                .ok_or(run.error().unwrap_or(Error::Busy)),
        )
    }

    pub(super) fn stripe_finished(
        &mut self,
        key: Key,
        stripe: usize,
        done: Done<F::Buffer, u64>,
    ) -> Result<(), Error> {
        let job = self.striped.get_mut(key).ok_or(Error::Cancelled)?;
        let run = job.runs.get_mut(stripe).ok_or(Error::Cancelled)?;
        let span = done.span.as_ref().ok_or(Error::NoMemory);
        run.finished(done.tag, done.outcome.and_then(|len| Ok((len, span?))));
        self.own_pool.give(done.span);
        job.has_moved = true;
        run.error().map_or(Ok(()), Err)
    }

    /// Takes in the end of one of a load's gangs, or of their opening.
    pub(super) fn stripes_ended(&mut self, key: Key, outcome: Result<(), Fault>) -> Option<()> {
        let job = self.striped.get_mut(key)?;
        job.unended -= 1;
        if let Err(fault) = outcome {
            job.fault.get_or_insert(fault);
            job.gangs.iter().for_each(|&gang| self.gangs.cancel(gang));
        }
        if job.unended == 0 {
            self.striped.remove(key)?.report_end(self.now());
        }
        Some(())
    }

    /// Reports those that have moved, and returns whether any are under way.
    pub(super) fn report_stripes(&mut self, now: Instant) -> bool {
        for index in 0..self.striped.capacity() {
            let job = self
                .striped
                .key_at(index)
                .and_then(|it| self.striped.get_mut(it));
            let Some(job) = job.filter(|it| it.has_moved) else {
                continue;
            };
            job.has_moved = false;
            if !job.report_progress(now) {
                job.gangs.iter().for_each(|&gang| self.gangs.cancel(gang));
            }
        }
        self.striped.trim();
        self.striped.len() > 0
    }
}

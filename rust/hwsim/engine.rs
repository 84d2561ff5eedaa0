// SPDX-License-Identifier: GPL-2.0

//! Decides when the fabric moves, and keeps account of the time that takes.
//!
//! The first doorbell starts a timer. When it expires, one run in hard interrupt context carries
//! out everything that has been posted, on all adapters.

use crate::{
    qp::Qp,
    settings::{Settings, MAX_MTU},
    subnet::{Progress, Subnet, Wire},
};
use core::mem;
use kernel::{
    fmt, impl_has_hr_timer,
    list::List,
    new_spinlock_irq,
    prelude::*,
    sync::{
        atomic::{Atomic, Relaxed},
        Arc, ArcBorrow, SpinLockIrq,
    },
    time::{
        hrtimer::{
            ArcHrTimerHandle, HrTimer, HrTimerCallback, HrTimerCallbackContext, HrTimerPointer,
            HrTimerRestart, RelativePinnedMode,
        },
        Delta, Instant, Monotonic,
    },
};
use support::timer::{Handler, Timer};

/// After this long, a run leaves what remains for the next.
const LONGEST_RUN: Delta = Delta::from_millis(20);
/// Endless retries at shorter intervals would leave a slow CPU no time for anything else.
const SHORTEST_WAIT: Delta = Delta::from_millis(2);
/// How many requests of one queue pair are carried out between looks at the clock.
const BURST: usize = 32;

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    Idle,
    /// The timer is counting.
    Due,
    Running,
    /// Running, and a doorbell has rung since the run began.
    Again,
    Stopped,
}

struct Schedule {
    phase: Phase,
    /// The queue pairs for the next run to look at.
    ready: List<Qp>,
    /// Keeps the timer alive. Dropping it waits for a run to return.
    started: Option<ArcHrTimerHandle<Fabric>>,
    /// Starts a run when a stall or the pause before a retry is over.
    alarm: Option<Timer<Alarm>>,
}

struct State {
    subnet: Subnet,
    wire: KBox<Wire>,
}

#[pin_data]
pub(crate) struct Fabric {
    pub(crate) settings: Settings,
    #[pin]
    state: SpinLockIrq<State>,
    #[pin]
    schedule: SpinLockIrq<Schedule>,
    #[pin]
    timer: HrTimer<Self>,
    epoch: Instant<Monotonic>,
    /// Nanoseconds spent in runs and in starting the timer.
    busy: Atomic<i64>,
    runs: Atomic<i64>,
    /// Nanoseconds that the timer's interrupt adds to each run, outside it.
    overhead: Atomic<i64>,
}

impl_has_hr_timer! {
    impl HasHrTimer<Self> for Fabric {
        mode: RelativePinnedMode<Monotonic>,
        field: self.timer,
    }
}

impl Fabric {
    /// Reads the fabric's clock.
    pub(crate) fn now(&self) -> Delta {
        self.epoch.elapsed()
    }

    /// Calls `action` with the subnet locked.
    pub(crate) fn with_subnet<R>(&self, action: impl FnOnce(&mut Subnet) -> R) -> R {
        action(&mut self.state.lock().subnet)
    }

    /// Has the engine look at `qp`, unless it is going to anyway.
    #[inline]
    pub(crate) fn ring(self: &Arc<Self>, qp: &Arc<Qp>) {
        if let Some(ticket) = qp.ticket() {
            self.wake(self.settings.delay, |ready| ready.push_back(ticket));
        }
    }

    /// Has the engine look at `qps` and at all that are waiting, whose reason may have gone.
    pub(crate) fn review(self: &Arc<Self>, mut qps: List<Qp>) {
        self.wake(self.settings.delay, |ready| ready.push_all_back(&mut qps));
    }

    fn wake(self: &Arc<Self>, delay: Delta, add: impl FnOnce(&mut List<Qp>)) {
        let mut schedule = self.schedule.lock();
        add(&mut schedule.ready);
        match schedule.phase {
            Phase::Idle => {
                let start = self.now();
                // The last run takes no lock once it has gone idle, so this cannot deadlock.
                schedule.started = None;
                schedule.started = Some(self.clone().start(delay));
                schedule.phase = Phase::Due;
                self.busy.add((self.now() - start).as_nanos(), Relaxed);
            }
            Phase::Running => schedule.phase = Phase::Again,
            Phase::Due | Phase::Again | Phase::Stopped => {}
        }
    }

    /// Carries out requests of `qp` until it has none or the run has lasted too long.
    fn serve(&self, qp: &Arc<Qp>, start: Delta) -> Progress {
        loop {
            let State { subnet, wire } = &mut *self.state.lock();
            for _ in 0..BURST {
                match subnet.step(qp, start, wire).unwrap_or(Progress::Idle) {
                    Progress::Busy => {}
                    Progress::Slow => break,
                    progress => return progress,
                }
            }
            if self.now() - start > LONGEST_RUN {
                return Progress::Busy;
            }
        }
    }

    /// Does one run. Returns the pause before the next, if one is needed.
    fn run(&self, start: Delta) -> Option<Delta> {
        let mut batch = {
            let mut schedule = self.schedule.lock();
            if schedule.phase == Phase::Stopped {
                return None;
            }
            schedule.phase = Phase::Running;
            mem::replace(&mut schedule.ready, List::new())
        };
        let (mut left, mut again, mut alarm) = (List::new(), false, None::<Delta>);
        while let Some(ticket) = batch.pop_front() {
            // From here on its doorbell can ring again, so no request is missed.
            let qp = ticket.into_arc();
            match self.serve(&qp, start) {
                Progress::Idle => {}
                Progress::Busy | Progress::Slow => {
                    again = true;
                    qp.enlist(&mut left);
                }
                Progress::Waiting(until) => {
                    alarm = Some(alarm.map_or(until, |other| other.min(until)));
                    qp.enlist(&mut left);
                }
            }
            if batch.is_empty() || again {
                self.with_subnet(|subnet| batch.push_all_back(&mut subnet.take_failed(&mut left)));
            }
            if again {
                break;
            }
        }

        let mut schedule = self.schedule.lock();
        // Those that have had no turn in this run go first in the next.
        batch.push_all_back(&mut schedule.ready);
        batch.push_all_back(&mut left);
        schedule.ready = batch;
        if let (Some(until), Some(timer)) = (alarm, &mut schedule.alarm) {
            timer.start(SHORTEST_WAIT.max(until - start));
        }
        schedule.phase = match schedule.phase {
            Phase::Stopped => Phase::Stopped,
            Phase::Running if !again => Phase::Idle,
            _ => Phase::Due,
        };
        // Resting for as long as the run took leaves a slow CPU half of its time.
        (schedule.phase == Phase::Due).then(|| self.settings.delay.max(self.now() - start))
    }

    /// Measures what entering and leaving the timer's interrupt cost: the time that an empty run
    /// steals from a loop which only reads the clock, less the run itself.
    fn measure_overhead(self: &Arc<Self>) -> Option<i64> {
        let runs = self.runs.load(Relaxed);
        self.wake(Delta::from_micros(300), |_| {});
        let (busy, start) = (self.busy.load(Relaxed), self.now());
        let (mut last, mut gap) = (start, Delta::ZERO);
        let mut done = self.runs.load(Relaxed) != runs;
        while !done && last - start < LONGEST_RUN {
            done = self.runs.load(Relaxed) != runs;
            let now = self.now();
            (last, gap) = (now, gap.max(now - last));
        }
        let overhead = gap.as_nanos() - (self.busy.load(Relaxed) - busy);
        (done && overhead > 0).then_some(overhead)
    }

    /// Counts the expiry of one of the fabric's timers, whose handler took `spent`.
    pub(crate) fn account_timer(&self, spent: Delta) {
        self.busy.add(spent.as_nanos(), Relaxed);
        self.runs.add(1, Relaxed);
    }

    pub(crate) fn show_time(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (runs, overhead) = (self.runs.load(Relaxed), self.overhead.load(Relaxed));
        let time = self
            .busy
            .load(Relaxed)
            .saturating_add(runs.saturating_mul(overhead));
        writeln!(
            out,
            "time_ns {time}\nruns {runs}\nrun_overhead_ns {overhead}"
        )
    }
}

impl HrTimerCallback for Fabric {
    type Pointer<'a> = Arc<Self>;

    fn run(
        this: ArcBorrow<'_, Self>,
        mut timer: HrTimerCallbackContext<'_, Self>,
    ) -> HrTimerRestart {
        let start = this.now();
        let pause = Fabric::run(&this, start);
        let end = this.now();
        this.account_timer(end - start);
        pause.map_or(HrTimerRestart::NoRestart, |pause| {
            timer.forward(this.epoch + end + pause, Delta::from_nanos(1));
            HrTimerRestart::Restart
        })
    }
}

struct Alarm(Arc<Fabric>);

impl Handler for Alarm {
    fn expired(&self) {
        self.0.review(List::new());
    }
}

/// Keeps a [`Fabric`] moving. Dropping it waits for the timers, which hold the fabric.
pub(crate) struct Engine(Arc<Fabric>);

impl Engine {
    pub(crate) fn start(settings: Settings) -> Result<Self> {
        let state = State {
            subnet: Subnet::new(&settings)?,
            wire: KBox::init(pin_init::init_zeroed::<[u8; MAX_MTU]>(), GFP_KERNEL)?,
        };
        let schedule = Schedule {
            phase: Phase::Idle,
            ready: List::new(),
            started: None,
            alarm: None,
        };
        let fabric = pin_init!(Fabric {
            settings,
            state <- new_spinlock_irq!(state, "Fabric::state"),
            schedule <- new_spinlock_irq!(schedule, "Fabric::schedule"),
            timer <- HrTimer::new(),
            epoch: Instant::now(),
            busy: Atomic::new(0),
            runs: Atomic::new(0),
            overhead: Atomic::new(0),
        });
        let engine = Self(Arc::pin_init(fabric, GFP_KERNEL)?);
        let fabric = engine.fabric();

        let alarm = Timer::new(Arc::new(Alarm(fabric.clone()), GFP_KERNEL)?)?;
        fabric.schedule.lock().alarm = Some(alarm);
        // Other interrupts can only make a trial longer.
        let overhead = (0..8).filter_map(|_| fabric.measure_overhead()).min();
        fabric.overhead.store(overhead.unwrap_or(0), Relaxed);
        Ok(engine)
    }

    pub(crate) fn fabric(&self) -> &Arc<Fabric> {
        &self.0
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        let mut schedule = self.0.schedule.lock();
        schedule.phase = Phase::Stopped;
        let timers = (schedule.started.take(), schedule.alarm.take());
        drop(schedule);
        drop(timers);
        // Queue pairs that no run will look at now hold their adapters, and so the fabric.
        let unserved = mem::replace(&mut self.0.schedule.lock().ready, List::new());
        drop(unserved);
    }
}

// SPDX-License-Identifier: GPL-2.0

//! Completion queues.

use crate::{
    device::Device,
    interrupt::{self, Line, Target},
    notify::{Notifier, Verdict},
    object::Object,
    ring::Ring,
    Activity, Observer, Provider,
};
use core::ptr::NonNull;
use kernel::{
    error::from_result,
    impl_has_hr_timer, new_spinlock_irq,
    prelude::*,
    sync::{
        atomic::{Atomic, AtomicFlag, Relaxed},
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

/// Why a request failed.
#[derive(Clone, Copy, PartialEq)]
#[repr(u32)]
pub enum Status {
    /// The message is too long for the path or the buffers.
    LocalLength = sys::IB_WC_LOC_LEN_ERR,
    /// The request makes no sense, as with an address handle that is gone.
    LocalOperation = sys::IB_WC_LOC_QP_OP_ERR,
    /// A local key is wrong.
    LocalProtection = sys::IB_WC_LOC_PROT_ERR,
    /// The queue pair is in error, and the request was not tried.
    Flushed = sys::IB_WC_WR_FLUSH_ERR,
    /// A registration or an invalidation is not allowed.
    MemoryManagement = sys::IB_WC_MW_BIND_ERR,
    /// The message is too long for the responder's buffers.
    RemoteInvalidRequest = sys::IB_WC_REM_INV_REQ_ERR,
    /// The responder does not allow the access.
    RemoteAccess = sys::IB_WC_REM_ACCESS_ERR,
    /// The responder's receive request is faulty.
    RemoteOperation = sys::IB_WC_REM_OP_ERR,
    /// The responder never answered.
    RetriesExceeded = sys::IB_WC_RETRY_EXC_ERR,
    /// The responder never had a receive request.
    RnrRetriesExceeded = sys::IB_WC_RNR_RETRY_EXC_ERR,
    /// Anything else.
    General = sys::IB_WC_GENERAL_ERR,
}

/// What the consumer learns of a finished request.
#[derive(Clone, Copy, PartialEq)]
pub enum Report {
    /// Nothing, as it asked.
    Silent,
    /// A completion, when it polls.
    Queued,
    /// A completion, and an interrupt.
    Interrupted,
    /// Nothing, because the completion queue has overrun.
    Lost,
}

/// A completion, and the slots of a work queue that stay taken until it is polled.
///
/// # Invariants
///
/// While the entry is in a [`Cq`], `completion.qp` and `freed` are live.
pub(crate) struct Entry {
    pub(crate) completion: sys::ib_wc,
    pub(crate) freed: NonNull<Atomic<u32>>,
    pub(crate) slots: u32,
}

// SAFETY: A queue pair and an atomic can be used from any thread.
unsafe impl Send for Entry {}

struct Inner {
    entries: Ring<Entry>,
    notifier: Notifier,
    overrun: bool,
    /// Whether the timer's handler is yet to look at `notifier`.
    timing: bool,
    /// Keeps the timer alive. Dropping it waits for the handler.
    started: Option<ArcHrTimerHandle<Cq>>,
}

#[pin_data]
pub(crate) struct Cq {
    #[pin]
    inner: SpinLockIrq<Inner>,
    /// Ends the wait of a moderated event.
    #[pin]
    timer: HrTimer<Self>,
    line: Arc<Line>,
    observer: Arc<dyn Observer>,
    /// Whether QP0 or QP1 completes here.
    pub(crate) management: AtomicFlag,
}

pub(crate) type CqObject = Object<sys::ib_cq, Arc<Cq>>;

impl Cq {
    /// Adds an entry, unless its queue pair is `destroyed`.
    ///
    /// # Safety
    ///
    /// What `entry` points to must stay live until `destroyed` has been set and [`Self::purge`]
    /// has then been called for its queue pair.
    pub(crate) unsafe fn push(
        self: &Arc<Self>,
        entry: Entry,
        solicited: bool,
        destroyed: &AtomicFlag,
    ) -> Report {
        let urgent = solicited || entry.completion.status != sys::IB_WC_SUCCESS;
        let mut inner = self.inner.lock();
        if destroyed.load(Relaxed) {
            return Report::Silent;
        }
        if inner.overrun {
            return Report::Lost;
        }
        if inner.entries.push(entry).is_err() {
            inner.overrun = true;
            self.line.raise(sys::IB_EVENT_CQ_ERR);
            return Report::Lost;
        }
        match inner.notifier.note_completion(urgent) {
            Verdict::Event => {
                self.line.raise(interrupt::COMPLETION);
                return Report::Interrupted;
            }
            Verdict::EventWithin(period) if !inner.timing => {
                // A handler that has cleared `timing` takes no more locks, so this cannot deadlock.
                inner.started = None;
                inner.started = Some(self.clone().start(period));
                inner.timing = true;
            }
            Verdict::EventWithin(_) | Verdict::Nothing => {}
        }
        Report::Queued
    }

    /// Discards the completions of `qp`.
    pub(crate) fn purge(&self, qp: *mut sys::ib_qp) {
        self.inner.lock().entries.filter(|entry| {
            if entry.completion.qp != qp {
                return Some(entry);
            }
            // SAFETY: The entry was in the queue, which is still locked.
            unsafe { entry.freed.as_ref() }.add(entry.slots, Relaxed);
            None
        });
    }

    #[inline]
    fn observe(&self, activity: Activity) {
        if !self.management.load(Relaxed) {
            self.observer.observe(activity);
        }
    }

    fn interrupt_late(&self) {
        self.line.raise(interrupt::COMPLETION);
        self.observe(Activity::LateInterrupt);
    }
}

impl_has_hr_timer! {
    impl HasHrTimer<Self> for Cq {
        mode: RelativePinnedMode<Monotonic>,
        field: self.timer,
    }
}

impl HrTimerCallback for Cq {
    type Pointer<'a> = Arc<Self>;

    fn run(
        this: ArcBorrow<'_, Self>,
        mut timer: HrTimerCallbackContext<'_, Self>,
    ) -> HrTimerRestart {
        let now = Instant::now();
        let mut inner = this.inner.lock();
        let mut restart = HrTimerRestart::NoRestart;
        match inner.notifier.note_time(now) {
            Verdict::Nothing => {}
            Verdict::Event => this.interrupt_late(),
            // The timer was started for an earlier event, which the count has brought forward.
            Verdict::EventWithin(rest) => {
                timer.forward(now + rest, Delta::from_nanos(1));
                restart = HrTimerRestart::Restart;
            }
        }
        inner.timing = restart == HrTimerRestart::Restart;
        drop(inner);
        this.observe(Activity::TimerExpired(now.elapsed()));
        restart
    }
}

pub(crate) fn install<P: Provider>(operations: &mut sys::ib_device_ops) {
    operations.size_ib_cq = CqObject::SIZE;
    operations.create_cq = Some(create::<P>);
    operations.pre_destroy_cq = Some(silence);
    operations.destroy_cq = Some(destroy);
    operations.poll_cq = Some(poll);
    operations.req_notify_cq = Some(arm);
    operations.modify_cq = Some(moderate);
}

/// # Safety
///
/// Only for the RDMA core to call.
unsafe extern "C" fn create<P: Provider>(
    raw: *mut sys::ib_cq,
    init: *const sys::ib_cq_init_attr,
    _user: *mut sys::uverbs_attr_bundle,
) -> c_int {
    // SAFETY: The core passes a new queue of our device, and its attributes.
    let (device, init) = unsafe { (Device::<P>::from_raw((*raw).device), &*init) };
    from_result(|| {
        if init.flags != 0 {
            return Err(EOPNOTSUPP);
        }
        if init.cqe > device.description.max_completions || init.comp_vector != 0 {
            return Err(EINVAL);
        }
        let inner = Inner {
            entries: Ring::new(init.cqe as usize)?,
            notifier: Notifier::default(),
            timing: false,
            started: None,
            overrun: false,
        };
        let line = Line::new(&device.interrupts)?;
        let observer: Arc<dyn Observer> = device.provider.clone();
        let cq = pin_init!(Cq {
            inner <- new_spinlock_irq!(inner, "Cq::inner"),
            timer <- HrTimer::new(),
            line,
            observer,
            management: AtomicFlag::new(false),
        });
        let cq = Arc::pin_init(cq, GFP_KERNEL)?;
        // SAFETY: The core has allocated `size_ib_cq` bytes, and `destroy` disconnects the line.
        unsafe {
            (*raw).cqe = init.cqe as c_int;
            cq.line.connect(Target::Cq(raw));
            CqObject::init(raw, cq);
        }
        Ok(0)
    })
}

/// The core cancels a queue's polling work between this and `destroy`, so no event may follow it.
///
/// # Safety
///
/// Only for the RDMA core to call.
unsafe extern "C" fn silence(raw: *mut sys::ib_cq) -> c_int {
    // SAFETY: The core passes a live queue of ours.
    unsafe { CqObject::get(raw).line.disconnect() };
    0
}

/// # Safety
///
/// Only for the RDMA core to call.
unsafe extern "C" fn destroy(raw: *mut sys::ib_cq, _user: *mut sys::ib_udata) -> c_int {
    // SAFETY: The core passes a queue of ours, and frees it next. A handler may still be polling
    // it until the line is disconnected.
    let cq = unsafe {
        CqObject::get(raw).line.disconnect();
        CqObject::take(raw)
    };
    // The timer's handler takes the lock, so wait for it without.
    let started = cq.inner.lock().started.take();
    drop(started);
    0
}

/// # Safety
///
/// Only for the RDMA core to call.
unsafe extern "C" fn poll(raw: *mut sys::ib_cq, room: c_int, out: *mut sys::ib_wc) -> c_int {
    // SAFETY: The core passes a live queue of ours.
    let cq = unsafe { CqObject::get(raw) };
    let mut inner = cq.inner.lock();
    let mut found = 0;
    while found < room {
        let Some(entry) = inner.entries.pop() else {
            break;
        };
        // SAFETY: The entry was in the queue, which is still locked. `out` holds `room` items.
        unsafe {
            entry.freed.as_ref().add(entry.slots, Relaxed);
            out.add(found as usize).write(entry.completion);
        }
        found += 1;
    }
    drop(inner);
    cq.observe(if found > 0 {
        Activity::Poll
    } else {
        Activity::EmptyPoll
    });
    found
}

/// # Safety
///
/// Only for the RDMA core to call.
unsafe extern "C" fn arm(raw: *mut sys::ib_cq, flags: sys::ib_cq_notify_flags) -> c_int {
    // SAFETY: The core passes a live queue of ours.
    let cq = unsafe { CqObject::get(raw) };
    cq.observe(Activity::Arm);
    let mut inner = cq.inner.lock();
    inner
        .notifier
        .arm(flags.0 & sys::IB_CQ_SOLICITED_MASK.0 == sys::IB_CQ_SOLICITED.0);
    let report = flags.0 & sys::IB_CQ_REPORT_MISSED_EVENTS.0 != 0;
    (report && inner.entries.front().is_some()).into()
}

/// # Safety
///
/// Only for the RDMA core to call.
unsafe extern "C" fn moderate(raw: *mut sys::ib_cq, count: u16, period: u16) -> c_int {
    // SAFETY: The core passes a live queue of ours.
    let cq = unsafe { CqObject::get(raw) };
    if cq.inner.lock().notifier.moderate(count, period) {
        cq.interrupt_late();
    }
    0
}

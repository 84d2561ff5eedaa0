// SPDX-License-Identifier: GPL-2.0

//! Work that cannot outlive its owner, and so cannot outlive the module.

use core::{cell::UnsafeCell, ops::Deref, ptr::NonNull};
use kernel::{
    container_of,
    prelude::*,
    sync::{
        atomic::{AtomicFlag, Full, Release},
        Arc, LockClassKey,
    },
    time::Delta,
    types::Opaque,
    workqueue,
};

/// A workqueue that runs one item at a time. Dropping it waits for all that are queued.
pub struct OrderedQueue(NonNull<sys::workqueue_struct>);

// SAFETY: A workqueue can be used and destroyed from any thread.
unsafe impl Send for OrderedQueue {}
// SAFETY: A workqueue does its own locking.
unsafe impl Sync for OrderedQueue {}

impl OrderedQueue {
    /// Makes a queue.
    pub fn new(name: &CStr) -> Result<Self> {
        // SAFETY: `name` is a C string, and is copied.
        let queue = unsafe { sys::rs_alloc_ordered_workqueue(name.as_char_ptr()) };
        NonNull::new(queue).map(Self).ok_or(ENOMEM)
    }

    /// Waits for all that has been queued.
    pub fn flush(&self) {
        // SAFETY: The queue is valid.
        unsafe { sys::__flush_workqueue(self.0.as_ptr()) }
    }
}

impl Deref for OrderedQueue {
    type Target = workqueue::Queue;

    fn deref(&self) -> &workqueue::Queue {
        // SAFETY: The queue lives as long as `self`.
        unsafe { workqueue::Queue::from_raw(self.0.as_ptr().cast()) }
    }
}

impl Drop for OrderedQueue {
    fn drop(&mut self) {
        // SAFETY: The queue is ours, and no borrow of it remains.
        unsafe { sys::destroy_workqueue(self.0.as_ptr()) }
    }
}

/// What a [`Worker`] runs.
pub trait Job: Send + Sync + 'static {
    /// Does all that is due, and says when to run again if nobody wakes the worker first.
    ///
    /// It may sleep. Its allocations start no I/O, which might be waiting for this very job.
    fn run(self: &Arc<Self>) -> Option<Delta>;
}

/// A [`Job`] with its type erased, so that a [`Waker`] has none.
trait ErasedJob: Send + Sync {
    fn run(&self) -> Option<Delta>;
}

impl<J: Job> ErasedJob for Arc<J> {
    fn run(&self) -> Option<Delta> {
        J::run(self)
    }
}

/// The means to make a [`Worker`] run. It does nothing before that starts or after it is dropped.
///
/// # Invariants
///
/// `job` is written only while `work` is disabled and not running.
#[pin_data]
pub struct Waker {
    #[pin]
    work: Opaque<sys::delayed_work>,
    job: UnsafeCell<Option<KBox<dyn ErasedJob>>>,
}

// SAFETY: A work item can be used from any thread, and a `Job` is `Send + Sync`.
unsafe impl Send for Waker {}
// SAFETY: The workqueue core locks `work`, and the invariant keeps writes to `job` exclusive.
unsafe impl Sync for Waker {}

impl Waker {
    /// Makes the job run once more, as soon as it can. Any context may call this.
    pub fn wake(&self) {
        // SAFETY: The work is initialised, and is disabled before the `Worker` lets go of it.
        unsafe { sys::mod_delayed_work(Self::queue(), self.work.get(), 0) };
    }

    fn queue() -> *mut sys::workqueue_struct {
        // SAFETY: The pointer is written once, during boot.
        unsafe { sys::system_dfl_wq }
    }

    /// # Safety
    ///
    /// `work` must be that of a live `Waker`, and be running.
    unsafe extern "C" fn run(work: *mut sys::work_struct) {
        // SAFETY: The caller guarantees that both containers are there.
        let this = unsafe {
            let delayed = container_of!(work, sys::delayed_work, work);
            &*container_of!(Opaque::cast_from(delayed), Self, work)
        };
        // SAFETY: By the invariant, nothing writes `job` while the work runs.
        let Some(job) = (unsafe { &*this.job.get() }) else {
            return;
        };
        // SAFETY: The scope is closed below.
        let scope = unsafe { sys::memalloc_noio_save() };
        let again = job.run();
        // SAFETY: `scope` comes from the matching call above.
        unsafe { sys::memalloc_noio_restore(scope) };

        if let Some(delay) = again {
            let millis = delay.as_millis().clamp(1, i32::MAX.into()) as u32;
            let jiffies = kernel::time::msecs_to_jiffies(millis);
            // SAFETY: As in `wake`. This leaves a wake-up that came meanwhile in place.
            unsafe { sys::queue_delayed_work(Self::queue(), this.work.get(), jiffies) };
        }
    }
}

/// One kind of news for a [`Job`].
pub struct Flag {
    raised: AtomicFlag,
    waker: Arc<Waker>,
}

impl Flag {
    /// Says that there is news, and wakes the worker. Any context may call this.
    pub fn raise(&self) {
        self.raised.store(true, Release);
        self.waker.wake();
    }

    /// Whether there has been news since the last call.
    pub fn take(&self) -> bool {
        self.raised.xchg(false, Full)
    }
}

/// Runs one [`Job`], never concurrently with itself. Dropping it waits for the job and releases
/// it, so the job may hold the [`Waker`].
pub struct Worker(Arc<Waker>);

impl Worker {
    /// Makes a worker that has no job yet. Each kind of job needs its own lockdep `class`, since
    /// one kind may wait for another.
    pub fn new(class: Pin<&'static LockClassKey>) -> Result<Self> {
        let work = Opaque::ffi_init(|slot| {
            // SAFETY: `slot` is valid for writes, and pinned. The key is static.
            unsafe {
                sys::rs_init_delayed_work(slot, Some(Waker::run), class.as_ptr().cast());
                sys::disable_delayed_work(slot);
            }
        });
        let waker = pin_init!(Waker { work <- work, job: UnsafeCell::new(None) });
        Arc::pin_init(waker, GFP_KERNEL).map(Self)
    }

    /// Returns the waker.
    pub fn waker(&self) -> Arc<Waker> {
        self.0.clone()
    }

    /// Makes a flag that wakes this worker.
    pub fn flag(&self) -> Result<Arc<Flag>> {
        let (raised, waker) = (AtomicFlag::new(false), self.waker());
        Ok(Arc::new(Flag { raised, waker }, GFP_KERNEL)?)
    }

    /// Gives the worker its job, which must be the first, and runs that once.
    pub fn start<J: Job>(&mut self, job: Arc<J>) -> Result {
        let slot = self.0.job.get();
        // SAFETY: Only the `Worker` writes `job`, and the work is disabled until there is one.
        unsafe {
            if (*slot).is_some() {
                return Err(EBUSY);
            }
            *slot = Some(KBox::new(job, GFP_KERNEL)?);
            sys::enable_delayed_work(self.0.work.get());
        }
        self.0.wake();
        Ok(())
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        // SAFETY: The work is initialised. Once disabled it is not running and never will be.
        unsafe {
            sys::disable_delayed_work_sync(self.0.work.get());
            *self.0.job.get() = None;
        }
    }
}

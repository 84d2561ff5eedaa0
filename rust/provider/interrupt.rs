// SPDX-License-Identifier: GPL-2.0

//! Delivers completion and asynchronous events, each in a hard interrupt of its own.

use core::ops::DerefMut;
use kernel::{
    container_of,
    list::{self, AtomicTracker, List, ListArc, ListLinks, TryNewListArc},
    new_spinlock_irq,
    prelude::*,
    sync::{
        atomic::{Atomic, Full, Relaxed},
        Arc, SpinLockIrq,
    },
    types::Opaque,
};

/// The completion event, numbered to follow those of `ib_event_type`.
pub(crate) const COMPLETION: sys::ib_event_type = u32::BITS - 1;

/// The object whose handlers a [`Line`] calls.
#[derive(Clone, Copy)]
pub(crate) enum Target {
    Port(*mut sys::ib_device),
    Cq(*mut sys::ib_cq),
    Qp(*mut sys::ib_qp),
}

// SAFETY: The handlers of all three may be called on any CPU.
unsafe impl Send for Target {}

impl Target {
    /// # Safety
    ///
    /// The object must be live, and for a port the device must be registered.
    unsafe fn notify(self, kind: sys::ib_event_type) {
        let mut event = sys::ib_event {
            event: kind,
            ..Default::default()
        };
        // SAFETY: The caller guarantees the object. Each handler gets the context it came with.
        unsafe {
            let (handler, context) = match self {
                Self::Cq(cq) if kind == COMPLETION => {
                    if let Some(handler) = (*cq).comp_handler {
                        handler(cq, (*cq).cq_context);
                    }
                    return;
                }
                Self::Port(device) => {
                    (event.device, event.element.port_num) = (device, crate::port::NUMBER);
                    return sys::ib_dispatch_event(&event);
                }
                Self::Cq(cq) => {
                    (event.device, event.element.cq) = ((*cq).device, cq);
                    ((*cq).event_handler, (*cq).cq_context)
                }
                Self::Qp(qp) => {
                    (event.device, event.element.qp) = ((*qp).device, qp);
                    ((*qp).event_handler, (*qp).qp_context)
                }
            };
            if let Some(handler) = handler {
                handler(&mut event, context);
            }
        }
    }
}

/// The events of one object.
///
/// # Invariants
///
/// `target`, if set, may be notified.
#[pin_data]
pub(crate) struct Line {
    #[pin]
    links: ListLinks,
    #[pin]
    tracker: AtomicTracker,
    /// One bit for each kind of event.
    pending: Atomic<u32>,
    /// Locked while a handler runs, and by nothing that a handler can call.
    #[pin]
    target: SpinLockIrq<Option<Target>>,
    controller: Arc<Controller>,
}

list::impl_list_arc_safe! {
    impl ListArcSafe<0> for Line { tracked_by tracker: AtomicTracker; }
}
list::impl_list_item! {
    impl ListItem<0> for Line { using ListLinks { self.links }; }
}

impl Line {
    /// Makes a line whose events go nowhere yet.
    pub(crate) fn new(controller: &Arc<Controller>) -> Result<Arc<Self>> {
        let line = pin_init!(Self {
            links <- ListLinks::new(),
            tracker <- AtomicTracker::new(),
            pending: Atomic::new(0),
            target <- new_spinlock_irq!(None, "Line::target"),
            controller: controller.clone(),
        });
        Arc::pin_init(line, GFP_KERNEL)
    }

    /// # Safety
    ///
    /// `target` must be fit for [`Target::notify`] until [`Self::disconnect`] returns.
    pub(crate) unsafe fn connect(&self, target: Target) {
        *self.target.lock() = Some(target);
    }

    /// Waits for a running handler, and stops any more from being called.
    pub(crate) fn disconnect(&self) {
        *self.target.lock() = None;
    }

    /// Has the handler called soon. Events of one kind merge until then.
    pub(crate) fn raise(self: &Arc<Self>, kind: sys::ib_event_type) {
        let mut pending = self.pending.load(Relaxed);
        while let Err(current) = self.pending.cmpxchg(pending, pending | (1 << kind), Full) {
            pending = current;
        }
        if let Some(line) = ListArc::try_from_arc_borrow(self.as_arc_borrow()) {
            if let Some(raised) = &mut *self.controller.raised.lock() {
                raised.push_back(line);
                self.controller.interrupt(raised);
            }
        }
    }

    fn deliver(&self) {
        let mut pending = self.pending.xchg(0, Full);
        let target = self.target.lock();
        while let (Some(target), 1..) = (*target, pending) {
            // SAFETY: By the invariant, which holds for as long as the lock is held.
            unsafe { target.notify(pending.trailing_zeros()) };
            pending &= pending - 1;
        }
    }
}

/// # Invariants
///
/// `work` is queued only while `raised` is locked and is `Some`.
#[pin_data]
pub(crate) struct Controller {
    #[pin]
    work: Opaque<sys::irq_work>,
    #[pin]
    raised: SpinLockIrq<Option<List<Line>>>,
}

// SAFETY: An `irq_work` can be queued and waited for from any thread.
unsafe impl Send for Controller {}
// SAFETY: An `irq_work` does its own synchronisation.
unsafe impl Sync for Controller {}

impl Controller {
    /// Interrupts this CPU if a line is raised. The borrow proves that the list is locked.
    fn interrupt(&self, raised: &List<Line>) {
        if !raised.is_empty() {
            // SAFETY: The work is initialised, and by the invariant is waited for before it goes.
            unsafe { sys::irq_work_queue(self.work.get()) };
        }
    }

    /// # Safety
    ///
    /// `work` must be that of a live `Controller`.
    unsafe extern "C" fn handle(work: *mut sys::irq_work) {
        // SAFETY: The caller guarantees that the container is there.
        let this = unsafe { &*container_of!(Opaque::cast_from(work), Self, work) };
        let line = this.raised.lock().deref_mut().as_mut().and_then(|raised| {
            let line = raised.pop_front();
            this.interrupt(raised);
            line
        });
        if let Some(line) = line {
            // From here on the line can be raised again.
            line.into_arc().deliver();
        }
    }
}

/// Serves any number of adapters. Dropping it waits for a running handler, and silences them.
pub struct InterruptController(pub(crate) Arc<Controller>);

impl InterruptController {
    /// Makes a controller.
    pub fn new() -> Result<Self> {
        let work = Opaque::ffi_init(|slot| {
            // SAFETY: `slot` is valid for writes, and pinned.
            unsafe { sys::init_irq_work(slot, Some(Controller::handle)) }
        });
        let controller = pin_init!(Controller {
            work <- work,
            raised <- new_spinlock_irq!(Some(List::new()), "Controller::raised"),
        });
        Arc::pin_init(controller, GFP_KERNEL).map(Self)
    }
}

impl Drop for InterruptController {
    fn drop(&mut self) {
        *self.0.raised.lock() = None;
        // SAFETY: The work is initialised, and by the invariant cannot be queued again.
        unsafe { sys::irq_work_sync(self.0.work.get()) };
        // It can run on two CPUs at once, and that waits only for the one that ends first.
        kernel::sync::rcu::synchronize_rcu();
    }
}

// SPDX-License-Identifier: GPL-2.0

//! How callbacks, which can do little where they run, get the NAPI poll or the worker to act.

use kernel::{
    new_mutex,
    prelude::*,
    sync::{
        atomic::{Atomic, AtomicFlag, Full, Relaxed, Release},
        Arc, Mutex,
    },
};
use netdev::{lower::DeviceId, napi::Napi};
use rdma::CompletionHandler;
use support::{work::Waker, Counter};

use crate::rx::Receiver;

/// News that one context posts and another takes.
pub(crate) struct Flag(AtomicFlag);

impl Flag {
    fn new() -> Self {
        Self(AtomicFlag::new(false))
    }

    fn raise(&self) {
        self.0.store(true, Release);
    }

    pub(crate) fn take(&self) -> bool {
        self.0.xchg(false, Full)
    }
}

/// News for the worker.
pub(crate) struct Events {
    pub(crate) waker: Arc<Waker>,
    pub(crate) link_changed: Flag,
    pub(crate) queue_failed: Flag,
    /// The devices whose changes matter. While the first is zero, all do.
    watched: [Atomic<DeviceId>; 2],
}

impl Events {
    pub(crate) fn new(waker: Arc<Waker>) -> Result<Arc<Self>> {
        let this = Self {
            waker,
            link_changed: Flag::new(),
            queue_failed: Flag::new(),
            watched: [Atomic::new(0), Atomic::new(0)],
        };
        Ok(Arc::new(this, GFP_KERNEL)?)
    }

    pub(crate) fn report_link_change(&self) {
        self.link_changed.raise();
        self.waker.wake();
    }

    #[cold]
    pub(crate) fn report_queue_failure(&self) {
        self.queue_failed.raise();
        self.waker.wake();
    }

    pub(crate) fn watch(&self, devices: [Option<DeviceId>; 2]) {
        for (watched, device) in self.watched.iter().zip(devices) {
            watched.store(device.unwrap_or(0), Relaxed);
        }
    }
}

impl rdma::event::Subscriber for Events {
    fn port_changed(&self) {
        self.report_link_change();
    }
}

/// Passes the module's one netdevice notifier on to every interface. One each would have to be
/// registered from the RDMA core's callbacks, against the order of its locks and the namespaces'.
#[pin_data]
pub(crate) struct Watchers {
    #[pin]
    list: Mutex<KVec<Arc<Events>>>,
}

impl Watchers {
    pub(crate) fn new() -> Result<Arc<Self>> {
        Arc::pin_init(
            pin_init!(Self { list <- new_mutex!(KVec::new()) }),
            GFP_KERNEL,
        )
    }

    pub(crate) fn add(self: &Arc<Self>, events: Arc<Events>) -> Result<Watcher> {
        self.list.lock().push(events.clone(), GFP_KERNEL)?;
        Ok(Watcher(self.clone(), events))
    }
}

impl netdev::notifier::Subscriber for Watchers {
    fn device_changed(&self, device: DeviceId) {
        for events in self.list.lock().iter() {
            let watched = events.watched.each_ref().map(|id| id.load(Relaxed));
            if watched[0] == 0 || watched.contains(&device) {
                events.report_link_change();
            }
        }
    }
}

/// A place among the [`Watchers`].
pub(crate) struct Watcher(Arc<Watchers>, Arc<Events>);

impl Drop for Watcher {
    fn drop(&mut self) {
        self.0
            .list
            .lock()
            .retain(|events| !Arc::ptr_eq(events, &self.1));
    }
}

/// News for the NAPI poll, which serves both completion queues.
pub(crate) struct Interrupts {
    pub(crate) napi: Arc<Napi<Receiver>>,
    pub(crate) send_completed: Flag,
    pub(crate) sends: Counter,
    pub(crate) receives: Counter,
}

impl Interrupts {
    pub(crate) fn new(napi: Arc<Napi<Receiver>>) -> Result<Arc<Self>> {
        let this = Self {
            napi,
            send_completed: Flag::new(),
            sends: Counter::default(),
            receives: Counter::default(),
        };
        Ok(Arc::new(this, GFP_KERNEL)?)
    }
}

pub(crate) struct SendInterrupt(pub(crate) Arc<Interrupts>);

impl CompletionHandler for SendInterrupt {
    fn completion_event(&self) {
        self.0.sends.add(1);
        self.0.send_completed.raise();
        self.0.napi.schedule();
    }
}

pub(crate) struct ReceiveInterrupt(pub(crate) Arc<Interrupts>);

impl CompletionHandler for ReceiveInterrupt {
    fn completion_event(&self) {
        self.0.receives.add(1);
        self.0.napi.schedule();
    }
}

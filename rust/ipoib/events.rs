// SPDX-License-Identifier: GPL-2.0

//! How callbacks, which can do little where they run, get the NAPI poll or the worker to act.

use kernel::{
    new_mutex,
    prelude::*,
    sync::{
        atomic::{Atomic, Relaxed},
        Arc, Mutex,
    },
};
use netdev::{lower::DeviceId, napi::Napi};
use rdma::CompletionHandler;
use support::{
    work::{Flag, Waker, Worker},
    Counter,
};

use crate::{moderation::Stream, rx::Receiver, stats::Shared};

/// News for the worker.
pub(crate) struct Events {
    pub(crate) waker: Arc<Waker>,
    /// The state of the port, or of the devices below it, may have changed.
    pub(crate) link_changed: Arc<Flag>,
    /// The fabric may have changed too.
    pub(crate) port_event: Arc<Flag>,
    pub(crate) queue_failed: Arc<Flag>,
    /// The stack wants other groups.
    pub(crate) subscriptions_changed: Arc<Flag>,
    pub(crate) membership_changed: Arc<Flag>,
    pub(crate) path_answered: Arc<Flag>,
    pub(crate) moderation_changed: Arc<Flag>,
    pub(crate) join_failures: Counter,
    /// Counted as they come, since the worker takes several for one.
    pub(crate) port_events: Shared,
    /// The devices whose changes matter.
    watched: [Atomic<DeviceId>; 2],
}

impl Events {
    /// Stands for every device, in [`Self::watch`].
    pub(crate) const ANY_DEVICE: DeviceId = DeviceId::MAX;

    pub(crate) fn new(worker: &Worker) -> Result<Arc<Self>> {
        let this = Self {
            waker: worker.waker(),
            link_changed: worker.flag()?,
            port_event: worker.flag()?,
            queue_failed: worker.flag()?,
            subscriptions_changed: worker.flag()?,
            membership_changed: worker.flag()?,
            path_answered: worker.flag()?,
            moderation_changed: worker.flag()?,
            join_failures: Counter::default(),
            port_events: Shared::default(),
            watched: [Atomic::new(0), Atomic::new(0)],
        };
        Ok(Arc::new(this, GFP_KERNEL)?)
    }

    pub(crate) fn watch(&self, devices: [DeviceId; 2]) {
        for (watched, device) in self.watched.iter().zip(devices) {
            watched.store(device, Relaxed);
        }
    }
}

impl rdma::event::Subscriber for Events {
    fn port_changed(&self) {
        self.port_events.add(1);
        self.port_event.raise();
        self.link_changed.raise();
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
            if watched.contains(&Events::ANY_DEVICE) || watched.contains(&device) {
                events.link_changed.raise();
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
    /// The poll looks at the send queue when this has moved.
    pub(crate) sends: Shared,
    pub(crate) receives: Counter,
    pub(crate) stream: Stream,
}

impl Interrupts {
    pub(crate) fn new(napi: Arc<Napi<Receiver>>) -> Result<Arc<Self>> {
        let this = Self {
            napi,
            sends: Shared::default(),
            receives: Counter::default(),
            stream: Stream::default(),
        };
        Ok(Arc::new(this, GFP_KERNEL)?)
    }
}

pub(crate) struct SendInterrupt(pub(crate) Arc<Interrupts>);

impl CompletionHandler for SendInterrupt {
    fn completion_event(&self) {
        self.0.sends.add(1);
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

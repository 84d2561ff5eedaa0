// SPDX-License-Identifier: GPL-2.0

//! Asynchronous events of a port.

use kernel::{container_of, prelude::*, sync::Arc, types::Opaque};

use crate::Port;

/// What a [`Subscription`] calls.
pub trait Subscriber: Send + Sync + 'static {
    /// Reports that the port's state or one of its tables changed. The core's caches are current.
    fn port_changed(&self);
}

#[pin_data]
struct Handler<S> {
    #[pin]
    raw: Opaque<sys::ib_event_handler>,
    port: Port,
    subscriber: Arc<S>,
}

/// A registered event handler.
pub struct Subscription<S: Subscriber>(Pin<KBox<Handler<S>>>);

// SAFETY: A handler can be unregistered from any thread, and `S` is `Send + Sync`.
unsafe impl<S: Subscriber> Send for Subscription<S> {}
// SAFETY: The type has no methods that take `&self`.
unsafe impl<S: Subscriber> Sync for Subscription<S> {}

impl<S: Subscriber> Subscription<S> {
    /// Subscribes to the events of `port`.
    pub fn new(port: Port, subscriber: Arc<S>) -> Result<Self> {
        let raw = Opaque::new(sys::ib_event_handler {
            device: port.device.as_raw(),
            handler: Some(Self::handle),
            ..Default::default()
        });
        let handler = KBox::pin(
            Handler {
                raw,
                port,
                subscriber,
            },
            GFP_KERNEL,
        )?;
        // SAFETY: The handler is pinned, holds its device, and is unregistered by `drop`.
        unsafe { sys::ib_register_event_handler(handler.raw.get()) };
        Ok(Self(handler))
    }

    /// # Safety
    ///
    /// Only for the core to call, on a handler that `new` registered.
    unsafe extern "C" fn handle(raw: *mut sys::ib_event_handler, event: *mut sys::ib_event) {
        // SAFETY: The handler is part of a `Handler<S>`, and the core lends the event.
        let (this, event) = unsafe {
            (
                &*container_of!(Opaque::cast_from(raw), Handler<S>, raw),
                &*event,
            )
        };
        if let sys::IB_EVENT_PORT_ACTIVE
        | sys::IB_EVENT_PORT_ERR
        | sys::IB_EVENT_LID_CHANGE
        | sys::IB_EVENT_SM_CHANGE
        | sys::IB_EVENT_CLIENT_REREGISTER
        | sys::IB_EVENT_GID_CHANGE
        | sys::IB_EVENT_PKEY_CHANGE = event.event
        {
            // SAFETY: These events name a port.
            if unsafe { event.element.port_num } == this.port.number {
                this.subscriber.port_changed();
            }
        }
    }
}

impl<S: Subscriber> Drop for Subscription<S> {
    fn drop(&mut self) {
        // SAFETY: `new` registered the handler. No call runs after this returns.
        unsafe { sys::ib_unregister_event_handler(self.0.raw.get()) }
    }
}

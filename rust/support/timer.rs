// SPDX-License-Identifier: GPL-2.0

//! A timer that can be started again and again, from its own handler too.
//!
//! The `kernel` crate's timers hand out a handle per start, and dropping one waits for the
//! handler. That rules out starting them under a lock that the handler takes.

use kernel::{container_of, prelude::*, sync::Arc, time::Delta, types::Opaque};

/// What a [`Timer`] calls.
pub trait Handler: Send + Sync + 'static {
    /// Runs in softirq context.
    fn expired(&self);
}

#[pin_data]
struct Inner<H> {
    #[pin]
    timer: Opaque<sys::hrtimer>,
    handler: Arc<H>,
}

/// A high-resolution timer. Dropping it waits for a running handler.
pub struct Timer<H: Handler>(Pin<KBox<Inner<H>>>);

// SAFETY: An hrtimer can be started and cancelled from any thread, and `H` is `Send + Sync`.
unsafe impl<H: Handler> Send for Timer<H> {}

impl<H: Handler> Timer<H> {
    const MODE: sys::hrtimer_mode = sys::HRTIMER_MODE_REL_SOFT;

    /// Makes a timer that is not running.
    pub fn new(handler: Arc<H>) -> Result<Self> {
        let clock = kernel::bindings::CLOCK_MONOTONIC as sys::clockid_t;
        let timer = Opaque::ffi_init(|slot| {
            // SAFETY: `slot` is valid for writes, and pinned.
            unsafe { sys::hrtimer_setup(slot, Some(Self::expired), clock, Self::MODE) }
        });
        KBox::pin_init(pin_init!(Inner { timer <- timer, handler }), GFP_KERNEL).map(Self)
    }

    /// Calls the handler once after `delay`, in place of any call still to come.
    pub fn start(&mut self, delay: Delta) {
        // SAFETY: The timer is initialised, and `drop` cancels it before it is freed.
        unsafe { sys::hrtimer_start(self.0.timer.get(), delay.as_nanos(), Self::MODE) }
    }

    /// # Safety
    ///
    /// `timer` must be that of a live `Inner<H>`.
    unsafe extern "C" fn expired(timer: *mut sys::hrtimer) -> sys::hrtimer_restart {
        // SAFETY: The caller guarantees that the container is there.
        let inner = unsafe { &*container_of!(Opaque::cast_from(timer), Inner<H>, timer) };
        inner.handler.expired();
        sys::hrtimer_restart::HRTIMER_NORESTART
    }
}

impl<H: Handler> Drop for Timer<H> {
    fn drop(&mut self) {
        // SAFETY: The timer is initialised.
        unsafe { sys::hrtimer_cancel(self.0.timer.get()) };
    }
}

// SPDX-License-Identifier: GPL-2.0

//! Completion queues.

use core::mem::{ManuallyDrop, MaybeUninit};
use kernel::{
    error::{from_err_ptr, to_result},
    prelude::*,
    sync::Arc,
};

use crate::{Device, Direction, Port, ProtectionDomain};

/// What an armed completion queue calls, once per arming.
pub trait CompletionHandler: Send + Sync {
    /// Runs in any context, possibly with the provider's locks held: it must not call verbs.
    fn completion_event(&self);
}

/// What the core passes back to `event`: a thin pointer to the handler.
type Context = KBox<Arc<dyn CompletionHandler>>;

/// A completion queue that its owner polls.
pub struct CompletionQueue {
    pub(crate) raw: *mut sys::ib_cq,
    pub(crate) size: u32,
    context: ManuallyDrop<Context>,
    _device: Arc<Device>,
}

// SAFETY: Verbs may be called from any thread.
unsafe impl Send for CompletionQueue {}
// SAFETY: Providers lock a queue to poll and to arm it.
unsafe impl Sync for CompletionQueue {}

impl CompletionQueue {
    /// Every request can complete, signaled or not, when a queue pair fails, so there is an entry
    /// for each. The queues of one port interrupt on one vector.
    pub fn new(
        domain: &ProtectionDomain,
        port: &Port,
        Direction { size, handler }: Direction,
    ) -> Result<Arc<Self>> {
        let device = domain.device.as_raw();
        let context = KBox::new(handler, GFP_KERNEL)?;
        // SAFETY: The device is valid.
        let vectors = u32::try_from(unsafe { (*device).num_comp_vectors })?;
        let attributes = sys::ib_cq_init_attr {
            cqe: size,
            comp_vector: port
                .number
                .saturating_sub(1)
                .checked_rem(vectors)
                .unwrap_or(0),
            flags: 0,
        };
        let address = core::ptr::from_ref(&*context).cast_mut().cast();
        // SAFETY: The device is valid, and the context is freed only after the queue.
        let raw = from_err_ptr(unsafe {
            sys::__ib_create_cq(
                device,
                Some(Self::event),
                None,
                address,
                &attributes,
                domain.owner(),
            )
        })?;
        let this = Self {
            raw,
            size,
            context: ManuallyDrop::new(context),
            _device: domain.device.clone(),
        };
        Ok(Arc::new(this, GFP_KERNEL)?)
    }

    /// # Safety
    ///
    /// Only for the provider to call, with the context that `new` gave it.
    unsafe extern "C" fn event(_: *mut sys::ib_cq, context: *mut c_void) {
        // SAFETY: Destroying the queue waits for this call, so the context is alive.
        unsafe { &*context.cast::<Arc<dyn CompletionHandler>>() }.completion_event();
    }

    /// It is valid for as long as `self` is.
    pub fn as_raw(&self) -> *mut sys::ib_cq {
        self.raw
    }

    /// Takes as many completions as there are and as fit.
    #[inline]
    pub fn poll<'a>(
        &self,
        batch: &'a mut [MaybeUninit<sys::ib_wc>],
    ) -> &'a [MaybeUninit<sys::ib_wc>] {
        // SAFETY: The queue is valid, and `batch` has that many entries.
        let taken =
            unsafe { sys::ib_poll_cq(self.raw, batch.len() as c_int, batch.as_mut_ptr().cast()) };
        batch.get(..taken as usize).unwrap_or_default()
    }

    /// Throws away the completions that are there.
    pub(crate) fn clear(&self) {
        while !self.poll(&mut [MaybeUninit::uninit()]).is_empty() {}
    }

    /// Asks for an event, and returns whether completions came too early to raise one.
    #[inline]
    pub fn arm(&self) -> bool {
        let flags = sys::IB_CQ_NEXT_COMP | sys::IB_CQ_REPORT_MISSED_EVENTS;
        // SAFETY: The queue is valid.
        unsafe { sys::ib_req_notify_cq(self.raw, flags) > 0 }
    }
}

impl Drop for CompletionQueue {
    fn drop(&mut self) {
        // SAFETY: The queue is ours. The core refuses if a queue pair could not be destroyed.
        match to_result(unsafe { sys::ib_destroy_cq_user(self.raw, core::ptr::null_mut()) }) {
            // SAFETY: No event is running or to come, and the field is not used again.
            Ok(()) => unsafe { ManuallyDrop::drop(&mut self.context) },
            Err(error) => {
                pr_warn!("leaking a completion queue that cannot be destroyed: {error:?}\n")
            }
        }
    }
}

/// One NAPI poll of a receive queue, `N` completions at a time.
pub(crate) struct Batches<const N: usize> {
    room: [MaybeUninit<sys::ib_wc>; N],
    budget: usize,
    pub(crate) taken: usize,
}

impl<const N: usize> Batches<N> {
    #[inline]
    pub(crate) fn new(budget: usize) -> Self {
        Self {
            room: [MaybeUninit::uninit(); N],
            budget,
            taken: 0,
        }
    }

    /// How many of a queue's requests to post at once. A small queue cannot spare a whole batch.
    #[inline]
    pub(crate) fn chain_len(&self, queue_size: usize) -> usize {
        (queue_size / 4).clamp(1, N)
    }

    /// The next batch, and whether that is the only completion that there is.
    #[inline]
    pub(crate) fn next(
        &mut self,
        queue: &CompletionQueue,
    ) -> Option<(&[MaybeUninit<sys::ib_wc>], bool)> {
        let wanted = Some((self.budget - self.taken).min(N)).filter(|&it| it > 0)?;
        let batch = queue.poll(&mut self.room[..wanted]);
        let is_drained = batch.len() < wanted;
        self.taken += batch.len();
        if is_drained {
            self.budget = self.taken;
        }
        Some((batch, is_drained && self.taken == 1))
    }
}

/// Asks for a receive completion event.
pub struct ReceiveInterrupt(pub(crate) Arc<CompletionQueue>);

impl Device {
    /// Whether [`ReceiveInterrupt::moderate`] has any effect.
    pub fn can_moderate(&self) -> bool {
        self.operations().modify_cq.is_some()
    }
}

impl ReceiveInterrupt {
    /// Delays each event until there are `frames` completions, or the first is `micros` old. An
    /// adapter that cannot goes on interrupting at once, which is always right.
    pub fn moderate(&self, frames: u16, micros: u16) {
        // SAFETY: The completion queue is valid.
        unsafe { sys::rdma_set_cq_moderation(self.0.raw, frames, micros) };
    }
}

impl netdev::napi::Interrupt for ReceiveInterrupt {
    #[inline]
    fn unmask(self) -> bool {
        self.0.arm()
    }
}

// SPDX-License-Identifier: GPL-2.0

//! Unreliable datagram queue pairs.
//!
//! A [`QueuePair`] keeps its number for life. [`QueuePair::start`] makes it ready and returns its
//! two queues; [`Queues::stop`] resets it, which is what proves their buffers free.

use core::mem::MaybeUninit;
use kernel::{
    error::{from_err_ptr, to_result},
    prelude::*,
    sync::{
        atomic::{Acquire, Atomic, AtomicFlag, Relaxed, Release},
        Arc,
    },
};
use sendring::Rate;

use crate::{
    completion::CompletionQueue, AddressHandle, CompletionHandler, Gid, Port, ProtectionDomain,
};

mod receive;
mod send;

pub use receive::{Datagram, ReceiveInterrupt, ReceiveQueue, Route};
pub use send::{Checksum, Destination, Headers, SendCounters, SendQueue};

/// The number that addresses every queue pair in a group.
pub const MULTICAST_QPN: u32 = 0xff_ffff;

/// The inline sizes to ask for, in turn. The first fills a 256-byte work request on common adapters.
const INLINE_SIZES: [u32; 3] = [156, 64, 0];

/// One direction of a [`QueuePair`].
pub struct Direction {
    /// How many requests it holds: a power of two.
    pub size: u32,
    /// What its completions wake.
    pub handler: Arc<dyn CompletionHandler>,
}

/// What a [`QueuePair`] is started with.
pub struct Settings {
    /// The index of its partition key.
    pub pkey_index: u16,
    /// The key that datagrams carry, both ways.
    pub qkey: u32,
    /// The longest datagram.
    pub mtu: usize,
    /// How many sends share a completion.
    pub rate: Rate,
    /// The way to the queue pair's own port, for markers.
    pub loopback: Arc<AddressHandle>,
}

/// A datagram queue pair, with a completion queue for each direction.
///
/// # Invariants
///
/// While `started` is clear no request is posted. While it is set, only its setter and then the
/// one [`Queues`] that this made use the verbs that post, poll and modify.
pub struct QueuePair {
    raw: *mut sys::ib_qp,
    capacity: sys::ib_qp_cap,
    started: AtomicFlag,
    /// Counts starts. Request IDs carry it, so that a late completion retires nothing.
    generation: Atomic<u32>,
    send_counters: SendCounters,
    receive_doorbells: support::Counter,
    send_completions: CompletionQueue,
    receive_completions: CompletionQueue,
    domain: Arc<ProtectionDomain>,
    port: Port,
    offloads_checksums: bool,
}

// SAFETY: Verbs may be called from any thread.
unsafe impl Send for QueuePair {}
// SAFETY: By the invariant. Providers lock what attaching and arming share.
unsafe impl Sync for QueuePair {}

impl QueuePair {
    /// Makes a queue pair that is not started.
    pub fn new(
        domain: &Arc<ProtectionDomain>,
        port: &Port,
        send: Direction,
        receive: Direction,
    ) -> Result<Arc<Self>> {
        if !Arc::ptr_eq(&domain.device, &port.device) {
            return Err(EXDEV);
        }
        if !port.device.can_reset_queue_pairs() {
            return Err(EOPNOTSUPP);
        }
        // Every request can complete, signaled or not, when the queue pair fails.
        let vector = port.number.saturating_sub(1);
        let send_completions = CompletionQueue::new(domain, send.size, vector, send.handler)?;
        let receive_completions =
            CompletionQueue::new(domain, receive.size, vector, receive.handler)?;

        let limits = port.device.limits();
        let capacity = sys::ib_qp_cap {
            max_send_wr: send.size,
            max_recv_wr: receive.size,
            max_send_sge: limits.max_send_sge.min(send::MAX_PARTS as u32),
            max_recv_sge: limits.max_recv_sge.min(receive::MAX_PARTS as u32),
            ..Default::default()
        };
        // What an adapter says of checksums is about its InfiniBand ports. mlx5 computes them only
        // on a queue pair that is made for large sends, and otherwise ignores the request.
        let can_checksum =
            port.is_infiniband() && limits.device_cap_flags & sys::IB_DEVICE_UD_IP_CSUM as u64 != 0;
        let for_large_sends =
            can_checksum && limits.kernel_cap_flags & u64::from(sys::IBK_UD_TSO) != 0;
        let offloads_checksums =
            for_large_sends || (can_checksum && port.device.driver() != sys::RDMA_DRIVER_MLX5);
        let create_flags = if for_large_sends {
            sys::IB_QP_CREATE_IPOIB_UD_LSO as u32
        } else {
            0
        };

        let create = |max_inline_data| {
            let mut attributes = sys::ib_qp_init_attr {
                send_cq: send_completions.raw,
                recv_cq: receive_completions.raw,
                cap: sys::ib_qp_cap {
                    max_inline_data,
                    ..capacity
                },
                sq_sig_type: sys::IB_SIGNAL_REQ_WR,
                qp_type: sys::IB_QPT_UD,
                create_flags,
                ..Default::default()
            };
            // SAFETY: The domain and the completion queues are valid, and outlive the queue pair.
            let raw =
                unsafe { sys::ib_create_qp_kernel(domain.raw, &mut attributes, domain.owner()) };
            from_err_ptr(raw).map(|raw| (raw, attributes.cap.max_inline_data))
        };
        // No attribute of a device gives its inline size: an adapter refuses more than it has, and
        // reports what it grants. A software RoCE adapter gains nothing by it.
        let (raw, max_inline_data) = match port.is_infiniband() {
            true => INLINE_SIZES
                .into_iter()
                .map(create)
                .find(|made| *made != Err(EINVAL))
                .ok_or(EINVAL)??,
            false => (create(0)?.0, 0),
        };
        let capacity = sys::ib_qp_cap {
            max_inline_data,
            ..capacity
        };
        let this = Self {
            raw,
            capacity,
            started: AtomicFlag::new(false),
            generation: Atomic::new(0),
            send_counters: SendCounters::default(),
            receive_doorbells: support::Counter::default(),
            send_completions,
            receive_completions,
            domain: domain.clone(),
            port: port.clone(),
            offloads_checksums,
        };
        Ok(Arc::new(this, GFP_KERNEL)?)
    }

    /// Its number.
    #[inline]
    pub fn number(&self) -> u32 {
        // SAFETY: The queue pair is valid.
        unsafe { (*self.raw).qp_num }
    }

    /// Its protection domain.
    pub fn domain(&self) -> &Arc<ProtectionDomain> {
        &self.domain
    }

    /// Whether the adapter computes and verifies checksums.
    pub fn offloads_checksums(&self) -> bool {
        self.offloads_checksums
    }

    /// Whether the adapter has [`Self::moderate_receives`].
    pub fn can_moderate(&self) -> bool {
        self.port.device.operations().modify_cq.is_some()
    }

    /// Delays each receive event until there are `frames` completions, or the first is `micros` old.
    pub fn moderate_receives(&self, frames: u16, micros: u16) -> Result {
        // SAFETY: The completion queue is valid.
        to_result(unsafe {
            sys::rdma_set_cq_moderation(self.receive_completions.raw, frames, micros)
        })
    }

    /// What its send queues have done.
    pub fn send_counters(&self) -> &SendCounters {
        &self.send_counters
    }

    /// How many chains of receive requests have been posted.
    pub fn receive_doorbells(&self) -> u64 {
        self.receive_doorbells.get()
    }

    /// Delivers a group's datagrams to the queue pair, whenever it is started.
    pub fn attach(self: &Arc<Self>, group: Gid, lid: u16) -> Result<Attachment> {
        // SAFETY: The queue pair is valid.
        to_result(unsafe { sys::ib_attach_mcast(self.raw, &mut group.to_raw(), lid) })?;
        Ok(Attachment {
            pair: self.clone(),
            group,
            lid,
        })
    }

    /// Makes the queue pair ready, with a full receive queue.
    pub fn start(self: &Arc<Self>, settings: Settings) -> Result<Queues> {
        if self.started.xchg(true, Acquire) {
            return Err(EBUSY);
        }
        let mut queues = self
            .prepare(settings)
            .inspect_err(|_| self.started.store(false, Release))?;
        match queues.receive.post_all() {
            Ok(()) => Ok(queues),
            Err(error) => {
                queues.stop();
                Err(error)
            }
        }
    }

    /// All of `start` that posts nothing.
    fn prepare(self: &Arc<Self>, settings: Settings) -> Result<Queues> {
        // The last reset may have failed, and not all providers remove completions in one.
        self.modify(sys::IB_QPS_RESET, 0, Default::default())?;
        self.send_completions.clear();
        self.receive_completions.clear();

        let generation = Generation(self.generation.fetch_add(1, Relaxed));
        let queues = Queues {
            receive: ReceiveQueue::new(self, generation, &settings)?,
            send: SendQueue::new(self, generation, &settings)?,
        };
        let initial = sys::ib_qp_attr {
            pkey_index: settings.pkey_index,
            port_num: self.port.number,
            qkey: settings.qkey,
            ..Default::default()
        };
        self.modify(
            sys::IB_QPS_INIT,
            sys::IB_QP_PKEY_INDEX | sys::IB_QP_PORT | sys::IB_QP_QKEY,
            initial,
        )?;
        self.modify(sys::IB_QPS_RTR, 0, Default::default())?;
        self.modify(sys::IB_QPS_RTS, sys::IB_QP_SQ_PSN, Default::default())?;
        Ok(queues)
    }

    fn modify(
        &self,
        state: sys::ib_qp_state,
        mask: sys::ib_qp_attr_mask,
        mut attributes: sys::ib_qp_attr,
    ) -> Result {
        attributes.qp_state = state;
        // SAFETY: The queue pair is valid, and no attribute in `mask` is a pointer.
        to_result(unsafe {
            sys::ib_modify_qp(
                self.raw,
                &mut attributes,
                (mask | sys::IB_QP_STATE) as c_int,
            )
        })
    }
}

impl Drop for QueuePair {
    fn drop(&mut self) {
        // SAFETY: The queue pair is ours.
        if let Err(error) = to_result(unsafe { sys::ib_destroy_qp(self.raw) }) {
            pr_warn!("leaking a queue pair that cannot be destroyed: {error:?}\n");
        }
    }
}

/// The two queues of a started [`QueuePair`]. Each can go to a context of its own.
///
/// A queue that is dropped in any way but by [`Self::stop`] leaks the buffers that it has posted.
pub struct Queues {
    /// The send queue.
    pub send: KBox<SendQueue>,
    /// The receive queue.
    pub receive: KBox<ReceiveQueue>,
}

impl Queues {
    /// Resets the queue pair and frees the buffers. If the adapter refuses, they are leaked.
    pub fn stop(mut self) {
        let pair = self.send.pair().clone();
        if !Arc::ptr_eq(&pair, self.receive.pair()) {
            return;
        }
        match pair.modify(sys::IB_QPS_RESET, 0, Default::default()) {
            // SAFETY: The adapter has forgotten every request, and nothing more is posted.
            Ok(()) => unsafe {
                self.send.reclaim();
                self.receive.reclaim();
            },
            Err(error) => pr_warn!(
                "queue pair {:#x} cannot be reset: {error:?}\n",
                pair.number()
            ),
        }
        drop(self);
        pair.started.store(false, Release);
    }
}

/// Membership of a multicast group, on the adapter.
pub struct Attachment {
    pair: Arc<QueuePair>,
    group: Gid,
    lid: u16,
}

impl Drop for Attachment {
    fn drop(&mut self) {
        // SAFETY: The queue pair is valid.
        let detached =
            unsafe { sys::ib_detach_mcast(self.pair.raw, &mut self.group.to_raw(), self.lid) };
        if let Err(error) = to_result(detached) {
            pr_warn!("cannot detach from {}: {error:?}\n", self.group);
        }
    }
}

/// One start of a [`QueuePair`].
#[derive(Clone, Copy)]
struct Generation(u32);

impl Generation {
    #[inline]
    fn request_id(self, number: u32) -> u64 {
        (u64::from(self.0) << 32) | u64::from(number)
    }

    /// The number of the request that completed and whether it succeeded, if it is one of ours.
    ///
    /// # Safety
    ///
    /// `completion` must come from a poll. Only these two fields are always set in one.
    #[inline]
    unsafe fn outcome(self, completion: &MaybeUninit<sys::ib_wc>) -> Option<(u32, bool)> {
        let completion = completion.as_ptr();
        // SAFETY: By the caller's guarantee.
        let (id, status) = unsafe { ((*completion).__bindgen_anon_1.wr_id, (*completion).status) };
        ((id >> 32) as u32 == self.0).then_some((id as u32, status == sys::IB_WC_SUCCESS))
    }
}

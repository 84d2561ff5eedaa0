// SPDX-License-Identifier: GPL-2.0

//! Unreliable datagram queue pairs.
//!
//! A [`QueuePair`] keeps its number for life. [`QueuePair::start`] makes it ready and returns its
//! two queues; [`Queues::stop`] resets it, which is what proves their buffers free.

use kernel::{
    error::to_result,
    prelude::*,
    sync::{
        atomic::{Acquire, Atomic, AtomicFlag, Relaxed, Release},
        Arc,
    },
};
use sendring::Rate;

use crate::{
    completion::CompletionQueue,
    pair::{Generation, Pair, Parts},
    send::{self, SendCounters, SendQueue},
    AddressHandle, Direction, Gid, Port, ProtectionDomain, ReceiveInterrupt,
};

mod receive;

pub use receive::{Datagram, ReceiveQueue, Route};

/// The number that addresses every queue pair in a group.
pub const MULTICAST_QPN: u32 = 0xff_ffff;

/// The inline sizes to ask for, in turn. The first fills a 256-byte work request on common adapters.
const INLINE_SIZES: [u32; 3] = [156, 64, 0];

/// The most places that a send gathers from. A datagram is no larger than a page, so more are
/// rare, and allowing for them would enlarge every entry of the adapter's queue.
const MAX_SEND_PARTS: u32 = 4;

/// What a [`QueuePair`] is started with.
pub struct Settings {
    /// The index of its partition key.
    pub pkey_index: u16,
    /// The key that datagrams carry, both ways.
    pub qkey: u32,
    /// The longest datagram.
    pub mtu: usize,
    /// How much of its send queue to use: a power of two.
    pub send_size: u32,
    /// How much of its receive queue to use.
    pub receive_size: u32,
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
    inner: Arc<Pair>,
    started: AtomicFlag,
    /// Counts starts.
    generation: Atomic<u32>,
    send_counters: Arc<SendCounters>,
    receive_doorbells: support::Counter,
    port: Port,
    offloads_checksums: bool,
}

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
        let limits = port.device.limits();
        let capacity = sys::ib_qp_cap {
            max_send_wr: send.size,
            max_recv_wr: receive.size,
            max_send_sge: limits.max_send_sge.min(MAX_SEND_PARTS),
            max_recv_sge: limits.max_recv_sge.min(receive::MAX_PARTS as u32),
            ..Default::default()
        };
        let parts = Parts {
            domain: domain.clone(),
            send_completions: CompletionQueue::new(domain, port, send)?,
            receive_completions: CompletionQueue::new(domain, port, receive)?,
            shared_queue: None,
            status: None,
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
            let capacity = sys::ib_qp_cap {
                max_inline_data,
                ..capacity
            };
            Pair::new(parts.clone(), capacity, create_flags)
        };
        // No attribute of a device gives its inline size: an adapter refuses more than it has, and
        // reports what it grants. A software RoCE adapter gains nothing by it.
        let inner = match port.is_infiniband() {
            true => INLINE_SIZES
                .into_iter()
                .map(create)
                .find(|made| !matches!(made, Err(EINVAL)))
                .ok_or(EINVAL)??,
            false => create(0)?,
        };
        let this = Self {
            inner,
            started: AtomicFlag::new(false),
            generation: Atomic::new(0),
            send_counters: Arc::new(SendCounters::default(), GFP_KERNEL)?,
            receive_doorbells: support::Counter::default(),
            port: port.clone(),
            offloads_checksums,
        };
        Ok(Arc::new(this, GFP_KERNEL)?)
    }

    /// Its number.
    #[inline]
    pub fn number(&self) -> u32 {
        self.inner.number()
    }

    /// Its port.
    pub fn port(&self) -> &Port {
        &self.port
    }

    /// Its protection domain.
    pub fn domain(&self) -> &Arc<ProtectionDomain> {
        &self.inner.parts.domain
    }

    /// Whether the adapter computes and verifies checksums.
    pub fn offloads_checksums(&self) -> bool {
        self.offloads_checksums
    }

    /// The events of its receive queue.
    pub fn receive_interrupt(&self) -> ReceiveInterrupt {
        ReceiveInterrupt(self.inner.parts.receive_completions.clone())
    }

    /// What its send queues have done.
    pub fn send_counters(&self) -> &Arc<SendCounters> {
        &self.send_counters
    }

    /// How many chains of receive requests have been posted.
    pub fn receive_doorbells(&self) -> u64 {
        self.receive_doorbells.get()
    }

    /// Delivers a group's datagrams to the queue pair, whenever it is started.
    pub fn attach(self: &Arc<Self>, group: Gid, lid: u16) -> Result<Attachment> {
        // SAFETY: The queue pair is valid.
        to_result(unsafe { sys::ib_attach_mcast(self.inner.raw, &mut group.to_raw(), lid) })?;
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
        let pair = &self.inner;
        // The last reset may have failed, and not all providers remove completions in one.
        pair.modify(sys::IB_QPS_RESET, 0, Default::default())?;
        pair.parts.send_completions.clear();
        pair.parts.receive_completions.clear();

        let generation = Generation(self.generation.fetch_add(1, Relaxed));
        let send = send::Settings {
            generation,
            size: settings.send_size,
            rate: settings.rate,
            buffer_len: settings.mtu,
            counters: self.send_counters.clone(),
            datagrams: Some((settings.qkey, settings.loopback.clone())),
        };
        let queues = Queues {
            receive: ReceiveQueue::new(self, generation, &settings)?,
            send: SendQueue::new(pair, send)?,
        };
        let initial = sys::ib_qp_attr {
            pkey_index: settings.pkey_index,
            port_num: self.port.number,
            qkey: settings.qkey,
            ..Default::default()
        };
        pair.modify(
            sys::IB_QPS_INIT,
            sys::IB_QP_PKEY_INDEX | sys::IB_QP_PORT | sys::IB_QP_QKEY,
            initial,
        )?;
        pair.modify(sys::IB_QPS_RTR, 0, Default::default())?;
        pair.modify(sys::IB_QPS_RTS, sys::IB_QP_SQ_PSN, Default::default())?;
        Ok(queues)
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
        let pair = self.receive.pair().clone();
        if !self.send.is_of(&pair.inner) {
            return;
        }
        if pair.inner.reset() {
            // SAFETY: The adapter has forgotten every request, and nothing more is posted.
            unsafe {
                self.send.reclaim();
                self.receive.reclaim();
            }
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
        let detached = unsafe {
            sys::ib_detach_mcast(self.pair.inner.raw, &mut self.group.to_raw(), self.lid)
        };
        if let Err(error) = to_result(detached) {
            pr_warn!("cannot detach from {}: {error:?}\n", self.group);
        }
    }
}

// SPDX-License-Identifier: GPL-2.0

//! Queue pairs: their life, from creation to destruction.

use crate::{
    cq::{Cq, CqObject},
    device::Device,
    errno,
    interrupt::{Line, Target},
    object::Object,
    pd::{Keys, PdObject},
    queue::{Locked, Shape, WorkQueue},
    receive::{self, ReceiveQueue, SrqObject},
    send, Change, Gid, Provider, Report, Status,
};
use kernel::{
    error::from_result,
    prelude::*,
    static_lock_class,
    sync::{
        atomic::{AtomicFlag, Relaxed},
        Arc,
    },
};

/// The type of a queue pair.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Service {
    /// QP0.
    SubnetManagement,
    /// QP1.
    GeneralServices,
    /// Unreliable datagrams.
    Datagram,
    /// A reliable connection.
    Reliable,
}

impl Service {
    /// Whether this is QP0 or QP1.
    #[inline]
    pub fn is_management(self) -> bool {
        matches!(self, Self::SubnetManagement | Self::GeneralServices)
    }
}

/// What a consumer must hear about a queue pair, other than completions.
#[derive(Clone, Copy)]
#[repr(u32)]
pub enum QpEvent {
    /// It has failed, and no completion can say so.
    Fatal = sys::IB_EVENT_QP_FATAL,
    /// It has failed because the peer tried an access that is not allowed.
    AccessError = sys::IB_EVENT_QP_ACCESS_ERR,
    /// A packet has arrived before it was ready to send.
    Established = sys::IB_EVENT_COMM_EST,
    /// It has failed, and will take no more requests from its shared receive queue.
    LastRequestReached = sys::IB_EVENT_QP_LAST_WQE_REACHED,
}

/// The part of a queue pair that the verbs and the adapter share.
///
/// # Invariants
///
/// `raw` is live, and holds a reference to this, until `destroyed` has been set and both
/// completion queues have then been purged.
#[pin_data]
pub(crate) struct Shared {
    #[pin]
    pub(crate) send: WorkQueue<send::Details>,
    /// It has no slots if there is a shared queue.
    pub(crate) receive: Arc<ReceiveQueue>,
    pub(crate) srq: Option<Arc<ReceiveQueue>>,
    pub(crate) send_cq: Arc<Cq>,
    pub(crate) receive_cq: Arc<Cq>,
    pub(crate) service: Service,
    /// The flags that a send request may have.
    pub(crate) known_flags: sys::ib_send_flags,
    /// The flags that every send request is taken to have.
    pub(crate) implied_flags: sys::ib_send_flags,
    raw: *mut sys::ib_qp,
    destroyed: AtomicFlag,
    line: Arc<Line>,
}

// SAFETY: `raw` is only compared and copied. The rest is `Send`.
unsafe impl Send for Shared {}
// SAFETY: `raw` is only compared and copied. The rest is `Sync`.
unsafe impl Sync for Shared {}

impl Shared {
    /// # Safety
    ///
    /// `raw` must be a queue pair of `device` that the core is creating from `init`.
    unsafe fn new<P>(
        device: &Device<P>,
        raw: *mut sys::ib_qp,
        init: &sys::ib_qp_init_attr,
    ) -> Result<Arc<Self>> {
        let service = match init.qp_type {
            _ if init.create_flags != 0 => return Err(EOPNOTSUPP),
            sys::IB_QPT_SMI => Service::SubnetManagement,
            sys::IB_QPT_GSI => Service::GeneralServices,
            sys::IB_QPT_UD => Service::Datagram,
            sys::IB_QPT_RC => Service::Reliable,
            _ => return Err(EOPNOTSUPP),
        };
        if init.send_cq.is_null() || init.recv_cq.is_null() {
            return Err(EINVAL);
        }
        // SAFETY: The consumer names live objects of this device.
        let (keys, send_cq, receive_cq, srq) = unsafe {
            let srq = (!init.srq.is_null()).then(|| SrqObject::get(init.srq).clone());
            let cq = |raw| CqObject::get(raw).clone();
            (Keys::of((*raw).pd), cq(init.send_cq), cq(init.recv_cq), srq)
        };

        let (limits, wanted) = (&device.description, &init.cap);
        let shape = |depth, max_sges, max_inline, sge_limit: u32| {
            // The MAD layer needs two SGEs, whatever the adapter advertises.
            let sge_limit = sge_limit.max(if service.is_management() { 2 } else { 0 });
            if depth > limits.max_requests || max_sges > sge_limit || max_inline > limits.max_inline
            {
                return Err(EINVAL);
            }
            let addressing = limits.addressing;
            Ok(Shape {
                depth,
                max_sges,
                max_inline,
                keys,
                addressing,
            })
        };
        let inline = wanted.max_inline_data;
        let send = shape(
            wanted.max_send_wr,
            wanted.max_send_sge,
            inline,
            limits.max_send_sges,
        )?;
        let receive = match srq {
            Some(_) => shape(0, 0, 0, 0)?,
            None => shape(
                wanted.max_recv_wr,
                wanted.max_recv_sge,
                0,
                limits.max_receive_sges,
            )?,
        };
        if service.is_management() {
            send_cq.management.store(true, Relaxed);
            receive_cq.management.store(true, Relaxed);
        }

        let mut known_flags = sys::IB_SEND_FENCE
            | sys::IB_SEND_SIGNALED
            | sys::IB_SEND_SOLICITED
            | sys::IB_SEND_INLINE;
        if limits.checksum {
            known_flags |= sys::IB_SEND_IP_CSUM;
        }
        let signal_all = init.sq_sig_type == sys::IB_SIGNAL_ALL_WR;
        // SAFETY: The domain is a live one of this device.
        let regions = unsafe { PdObject::get((*raw).pd) };
        let send = WorkQueue::new(send, regions.clone(), c"SendQueue", static_lock_class!())?;
        let receive = receive::new_queue(receive, regions.clone())?;
        let line = Line::new(&device.interrupts)?;
        let shared = pin_init!(Self {
            send <- send,
            receive,
            srq,
            send_cq,
            receive_cq,
            service,
            known_flags,
            implied_flags: if signal_all { sys::IB_SEND_SIGNALED } else { 0 },
            raw,
            destroyed: AtomicFlag::new(false),
            line,
        });
        Arc::pin_init(shared, GFP_KERNEL)
    }

    pub(crate) fn is_destroyed(&self) -> bool {
        self.destroyed.load(Relaxed)
    }

    /// Finishes the oldest request of `queue` with a completion. One that reports an error holds
    /// only what verbs define for that case.
    ///
    /// # Safety
    ///
    /// `queue` and `cq` must be among those of this queue pair.
    pub(crate) unsafe fn complete<T: Unpin>(
        &self,
        queue: &mut Locked<'_, T>,
        cq: &Arc<Cq>,
        result: Result<sys::ib_wc, Status>,
        solicited: bool,
    ) -> Report {
        let mut completion = result.unwrap_or_else(|status| sys::ib_wc {
            status: status as u32,
            ..Default::default()
        });
        completion.qp = self.raw;
        queue.finish(completion).map_or(Report::Silent, |entry| {
            // SAFETY: The entry points to `raw` and into one of our queues, which by the invariant
            // last as long as is required.
            unsafe { cq.push(entry, solicited, &self.destroyed) }
        })
    }

    /// Gives every buffer back to the consumer, with no completion.
    fn empty(&self) {
        // With the queue locked, nothing can complete between the two steps.
        let mut send = self.send.lock();
        let mut receive = self.receive.lock();
        self.send_cq.purge(self.raw);
        self.receive_cq.purge(self.raw);
        send.discard_all();
        receive.discard_all();
    }

    fn destroy(&self) {
        self.destroyed.store(true, Relaxed);
        self.empty();
        self.line.disconnect();
    }
}

/// The adapter's access to the work queues of a queue pair. They are empty once it is destroyed.
pub struct Queues(pub(crate) Arc<Shared>);

impl Queues {
    /// The type of the queue pair.
    #[inline]
    pub fn service(&self) -> Service {
        self.0.service
    }

    /// Whether it takes its receive requests from a shared queue.
    pub fn uses_srq(&self) -> bool {
        self.0.srq.is_some()
    }

    /// How many slots of its send queue and of its own receive queue are taken.
    pub fn taken_slots(&self) -> (u32, u32) {
        let sends = self.0.send.lock().taken();
        (sends, self.0.receive.lock().taken())
    }

    /// Sends the consumer an event. Any context may call this.
    pub fn raise(&self, event: QpEvent) {
        self.0.line.raise(event as u32);
    }
}

/// What the callbacks find behind an `ib_qp`.
pub(crate) struct Qp<P: Provider> {
    pub(crate) shared: Arc<Shared>,
    pub(crate) context: P::Qp,
}

type QpObject<P> = Object<sys::ib_qp, Qp<P>>;

impl<P: Provider> Qp<P> {
    /// # Safety
    ///
    /// `raw` must be a queue pair of a `Registration<P>`, and be live for `'a`.
    #[inline]
    pub(crate) unsafe fn from_raw<'a>(raw: *mut sys::ib_qp) -> (&'a P, &'a Self) {
        // SAFETY: The caller guarantees the queue pair, and so its device.
        unsafe {
            (
                &Device::<P>::from_raw((*raw).device).provider,
                QpObject::get(raw),
            )
        }
    }
}

pub(crate) fn install<P: Provider>(operations: &mut sys::ib_device_ops) {
    operations.size_ib_qp = QpObject::<P>::SIZE;
    operations.create_qp = Some(create::<P>);
    operations.modify_qp = Some(modify::<P>);
    operations.query_qp = Some(query::<P>);
    operations.destroy_qp = Some(destroy::<P>);
    operations.attach_mcast = Some(attach::<P>);
    operations.detach_mcast = Some(detach::<P>);
}

/// # Safety
///
/// Only for the RDMA core to call.
unsafe extern "C" fn create<P: Provider>(
    raw: *mut sys::ib_qp,
    init: *mut sys::ib_qp_init_attr,
    _user: *mut sys::ib_udata,
) -> c_int {
    from_result(|| {
        // SAFETY: The core passes a new queue pair of our device, and its attributes.
        let (device, shared) = unsafe {
            let device = Device::<P>::from_raw((*raw).device);
            (device, Shared::new(device, raw, &*init)?)
        };
        let created = device.provider.create_qp(Queues(shared.clone()));
        let (number, context) = created.inspect_err(|_| shared.destroy())?;
        // SAFETY: The core has allocated `size_ib_qp` bytes, and `destroy` disconnects the line.
        unsafe {
            (*raw).qp_num = number;
            shared.line.connect(Target::Qp(raw));
            QpObject::<P>::init(raw, Qp { shared, context });
        }
        Ok(0)
    })
}

/// # Safety
///
/// Only for the RDMA core to call.
unsafe extern "C" fn modify<P: Provider>(
    raw: *mut sys::ib_qp,
    attributes: *mut sys::ib_qp_attr,
    mask: c_int,
    _user: *mut sys::ib_udata,
) -> c_int {
    // SAFETY: The core passes a live queue pair of our device, and attributes for us to read.
    let ((provider, qp), change) = unsafe {
        let change = Change {
            raw: &*attributes,
            mask: mask as sys::ib_qp_attr_mask,
            kind: (*raw).qp_type,
            limits: &Device::<P>::from_raw((*raw).device).description,
        };
        (Qp::<P>::from_raw(raw), change)
    };
    let result = provider.modify_qp(&qp.context, &change);
    if result.is_ok() && change.resets() {
        qp.shared.empty();
    }
    errno(result)
}

/// # Safety
///
/// Only for the RDMA core to call.
unsafe extern "C" fn query<P: Provider>(
    raw: *mut sys::ib_qp,
    out: *mut sys::ib_qp_attr,
    _mask: c_int,
    out_init: *mut sys::ib_qp_init_attr,
) -> c_int {
    // SAFETY: The core passes a live queue pair of our device.
    let (provider, qp) = unsafe { Qp::<P>::from_raw(raw) };
    let (send, receive) = (&qp.shared.send.shape, &qp.shared.receive.shape);
    let cap = sys::ib_qp_cap {
        max_send_wr: send.depth,
        max_send_sge: send.max_sges,
        max_inline_data: send.max_inline,
        max_recv_wr: receive.depth,
        max_recv_sge: receive.max_sges,
        max_rdma_ctxs: 0,
    };
    errno(provider.query_qp(&qp.context).map(|(state, attributes)| {
        // SAFETY: The core passes room for both structures.
        unsafe {
            out.write(sys::ib_qp_attr {
                cap,
                ..attributes.to_raw(state)
            });
            out_init.write(sys::ib_qp_init_attr {
                cap,
                qp_type: (*raw).qp_type,
                send_cq: (*raw).send_cq,
                recv_cq: (*raw).recv_cq,
                srq: (*raw).srq,
                sq_sig_type: match qp.shared.implied_flags {
                    0 => sys::IB_SIGNAL_REQ_WR,
                    _ => sys::IB_SIGNAL_ALL_WR,
                },
                ..Default::default()
            });
        }
    }))
}

/// # Safety
///
/// Only for the RDMA core to call.
unsafe extern "C" fn destroy<P: Provider>(
    raw: *mut sys::ib_qp,
    _user: *mut sys::ib_udata,
) -> c_int {
    // SAFETY: The core passes a live queue pair of our device.
    let (provider, qp) = unsafe { Qp::<P>::from_raw(raw) };
    provider.destroy_qp(&qp.context);
    qp.shared.destroy();
    // SAFETY: The core frees the queue pair next, and none of its handlers is still running.
    drop(unsafe { QpObject::<P>::take(raw) });
    0
}

/// # Safety
///
/// Only for the RDMA core to call.
unsafe extern "C" fn attach<P: Provider>(
    raw: *mut sys::ib_qp,
    gid: *mut sys::ib_gid,
    lid: u16,
) -> c_int {
    // SAFETY: The core passes a live queue pair of our device, and a GID.
    let ((provider, qp), group) = unsafe { (Qp::<P>::from_raw(raw), (*gid).raw) };
    errno(provider.attach(&qp.context, Gid::from_be_bytes(group), lid))
}

/// # Safety
///
/// Only for the RDMA core to call.
unsafe extern "C" fn detach<P: Provider>(
    raw: *mut sys::ib_qp,
    gid: *mut sys::ib_gid,
    lid: u16,
) -> c_int {
    // SAFETY: The core passes a live queue pair of our device, and a GID.
    let ((provider, qp), group) = unsafe { (Qp::<P>::from_raw(raw), (*gid).raw) };
    errno(provider.detach(&qp.context, Gid::from_be_bytes(group), lid))
}

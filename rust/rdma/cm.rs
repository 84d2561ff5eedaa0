// SPDX-License-Identifier: GPL-2.0

//! The InfiniBand connection manager, which serves RoCE too.
//!
//! Its callbacks only note what has happened and raise a flag. The owner of a connection does the
//! rest, where it can sleep without starting I/O.

use core::ptr::NonNull;
use kernel::{
    error::{from_err_ptr, to_result},
    new_mutex,
    prelude::*,
    sync::{
        atomic::{Acquire, Atomic, AtomicFlag, Full, Relaxed, Release},
        Arc, Mutex,
    },
};
use support::{flags::Flags, work::Waker};

use crate::{pair::Pair, Device, Port};

/// What each side says to the other as they connect.
pub type Greeting = [u8; 8];

/// How many requests can wait for their listener's owner. Others are ignored, and so sent again.
const BACKLOG: usize = 1024;

/// What has happened to a connection. Each change raises its flag.
pub(crate) struct Status {
    greeting: Atomic<u64>,
    has_reply: AtomicFlag,
    has_ended: AtomicFlag,
    /// Whether its queue pair has taken its last request from a shared queue.
    has_left_queue: AtomicFlag,
    flags: Arc<Flags>,
    flag: Atomic<usize>,
}

impl Status {
    pub(crate) fn new(flags: Arc<Flags>, flag: usize) -> Result<Arc<Self>> {
        let this = Self {
            greeting: Atomic::new(0),
            has_reply: AtomicFlag::new(false),
            has_ended: AtomicFlag::new(false),
            has_left_queue: AtomicFlag::new(false),
            flags,
            flag: Atomic::new(flag),
        };
        // The manager's callbacks are outside any scope that forbids I/O.
        Ok(Arc::new(this, GFP_NOWAIT)?)
    }

    fn note(&self, fact: &AtomicFlag) {
        // Ordered against `set_flag`: either we see the flag, or its setter sees the fact.
        fact.xchg(true, Full);
        self.flags.raise(self.flag.load(Relaxed));
    }

    pub(crate) fn set_flag(&self, flag: usize) {
        self.flag.xchg(flag, Full);
        self.flags.raise(flag);
    }

    pub(crate) fn end(&self) {
        self.note(&self.has_ended);
    }

    pub(crate) fn has_ended(&self) -> bool {
        self.has_ended.load(Acquire)
    }

    pub(crate) fn has_left_queue(&self) -> bool {
        self.has_left_queue.load(Acquire)
    }

    pub(crate) fn reply(&self) -> Option<Greeting> {
        let has_reply = self.has_reply.load(Acquire);
        has_reply.then(|| self.greeting.load(Relaxed).to_ne_bytes())
    }

    /// # Safety
    ///
    /// Only for the manager to call, on an [`Id`].
    unsafe extern "C" fn manager_event(
        id: *mut sys::ib_cm_id,
        event: *const sys::ib_cm_event,
    ) -> c_int {
        // SAFETY: Destroying the ID waits for this call, so its status is alive.
        let (this, event) = unsafe { (&*(*id).context.cast::<Self>(), &*event) };
        match event.event {
            sys::IB_CM_REP_RECEIVED => {
                // SAFETY: The private data of a reply is always there, and longer than this.
                let greeting = unsafe { event.private_data.cast::<u64>().read_unaligned() };
                this.greeting.store(greeting, Release);
                this.note(&this.has_reply);
            }
            sys::IB_CM_REQ_ERROR
            | sys::IB_CM_REP_ERROR
            | sys::IB_CM_REJ_RECEIVED
            | sys::IB_CM_DREQ_RECEIVED
            | sys::IB_CM_TIMEWAIT_EXIT => this.end(),
            _ => (),
        }
        // Anything else would have the manager destroy the ID, behind its owner's back.
        0
    }

    /// # Safety
    ///
    /// Only for the core to call, with a status that outlives the queue pair as the context.
    pub(crate) unsafe extern "C" fn queue_pair_event(
        event: *mut sys::ib_event,
        context: *mut c_void,
    ) {
        // SAFETY: By the caller's guarantee.
        let (this, kind) = unsafe { (&*context.cast::<Self>(), (*event).event) };
        match kind {
            sys::IB_EVENT_QP_LAST_WQE_REACHED => {
                this.has_left_queue.store(true, Release);
                this.end();
            }
            sys::IB_EVENT_QP_FATAL | sys::IB_EVENT_QP_REQ_ERR | sys::IB_EVENT_QP_ACCESS_ERR => {
                this.end()
            }
            _ => (),
        }
    }
}

/// The manager's half of a connection. Dropping it rejects or disconnects, whichever is due.
pub(crate) struct Id {
    raw: NonNull<sys::ib_cm_id>,
    pub(crate) status: Arc<Status>,
    pub(crate) device: Arc<Device>,
}

// SAFETY: The manager locks an ID, which can be used and destroyed from any thread.
unsafe impl Send for Id {}

impl Id {
    pub(crate) fn new(device: &Arc<Device>, status: Arc<Status>) -> Result<Self> {
        let context = Arc::as_ptr(&status).cast_mut().cast();
        // SAFETY: The device is valid, and the status outlives the ID.
        let raw =
            unsafe { sys::ib_create_cm_id(device.as_raw(), Some(Status::manager_event), context) };
        Ok(Self {
            raw: NonNull::new(from_err_ptr(raw)?).ok_or(ENOMEM)?,
            status,
            device: device.clone(),
        })
    }

    pub(crate) fn as_raw(&self) -> *mut sys::ib_cm_id {
        self.raw.as_ptr()
    }

    /// Moves `pair` to `state` with what the two sides have agreed, as amended by `amend`.
    pub(crate) fn apply(
        &self,
        pair: &Pair,
        state: sys::ib_qp_state,
        amend: impl FnOnce(&mut sys::ib_qp_attr),
    ) -> Result {
        let mut mask = 0;
        let mut attributes = sys::ib_qp_attr {
            qp_state: state,
            ..Default::default()
        };
        // SAFETY: The ID is valid.
        to_result(unsafe { sys::ib_cm_init_qp_attr(self.as_raw(), &mut attributes, &mut mask) })?;
        amend(&mut attributes);
        // We have no use for a second path, and a peer could change it under us.
        mask &= !((sys::IB_QP_ALT_PATH | sys::IB_QP_PATH_MIG_STATE) as c_int);
        // SAFETY: The ID holds the source GID. Only an established one can be given another, and
        // an address is applied before that.
        unsafe { pair.modify_raw(&mut attributes, mask) }
    }
}

impl Drop for Id {
    fn drop(&mut self) {
        // SAFETY: The ID is ours. This waits for its callbacks.
        unsafe { sys::ib_destroy_cm_id(self.as_raw()) }
    }
}

/// A peer's request for a reliable connection. Dropping it rejects it.
pub struct Request {
    pub(crate) id: Id,
    pkey: u16,
}

impl Request {
    /// The partition that the connection would be in.
    pub fn pkey(&self) -> u16 {
        self.pkey
    }

    /// Tells the peer that no queue pair is left for it.
    pub fn refuse(self) {
        let none = core::ptr::null_mut();
        // SAFETY: The ID is valid. If this fails, destroying it rejects.
        unsafe { sys::ib_send_cm_rej(self.id.as_raw(), sys::IB_CM_REJ_NO_QP, none, 0, none, 0) };
    }
}

#[pin_data]
struct Backlog {
    /// It has room for `BACKLOG` of them.
    #[pin]
    requests: Mutex<KVVec<Request>>,
    port: Port,
    flags: Arc<Flags>,
    waker: Arc<Waker>,
}

/// Takes the requests for one service, on one port.
pub struct Listener {
    raw: NonNull<sys::ib_cm_id>,
    backlog: Arc<Backlog>,
}

// SAFETY: An ID can be destroyed from any thread.
unsafe impl Send for Listener {}

impl Listener {
    /// Listens, and wakes `waker` for each request. A connection will raise one of `flags`.
    pub fn new(port: &Port, service: u64, flags: Arc<Flags>, waker: Arc<Waker>) -> Result<Self> {
        let requests = KVVec::with_capacity(BACKLOG, GFP_KERNEL)?;
        let backlog = pin_init!(Backlog {
            requests <- new_mutex!(requests),
            port: port.clone(),
            flags,
            waker,
        });
        let backlog = Arc::pin_init(backlog, GFP_KERNEL)?;
        let context = Arc::as_ptr(&backlog).cast_mut().cast();
        // SAFETY: The device is valid, and the backlog outlives the ID.
        let raw =
            unsafe { sys::ib_create_cm_id(port.device.as_raw(), Some(Self::requested), context) };
        let raw = NonNull::new(from_err_ptr(raw)?).ok_or(ENOMEM)?;
        let this = Self { raw, backlog };
        // SAFETY: The ID is valid.
        to_result(unsafe { sys::ib_cm_listen(raw.as_ptr(), service.to_be()) })?;
        Ok(this)
    }

    /// The oldest request.
    pub fn next_request(&self) -> Option<Request> {
        self.backlog.requests.lock().remove(0).ok()
    }

    /// Returns an error to have the manager destroy the ID. It rejects for any but `ENOMEM`.
    ///
    /// # Safety
    ///
    /// Only for the manager to call, with the first event of an ID that it has made from ours.
    unsafe extern "C" fn requested(
        id: *mut sys::ib_cm_id,
        event: *const sys::ib_cm_event,
    ) -> c_int {
        // SAFETY: The new ID has the listener's context, and destroying the listener waits for this
        // call. The kind of an event says which member of its union is valid.
        let (backlog, request, pkey) = unsafe {
            if (*event).event != sys::IB_CM_REQ_RECEIVED {
                return EINVAL.to_errno();
            }
            let request = &(*event).param.req_rcvd;
            let pkey = u16::from_be((*request.primary_path).pkey);
            (&*(*id).context.cast::<Backlog>(), request, pkey)
        };
        let is_ours = u32::from(request.port) == backlog.port.number;
        let Some(raw) = NonNull::new(id).filter(|_| is_ours && request.qp_type == sys::IB_QPT_RC)
        else {
            return EINVAL.to_errno();
        };

        let mut requests = backlog.requests.lock();
        let has_room = requests.len() < requests.capacity();
        let status = Status::new(backlog.flags.clone(), usize::MAX).ok();
        let Some(status) = status.filter(|_| has_room) else {
            return ENOMEM.to_errno();
        };
        // SAFETY: The callbacks of an ID run one at a time, and the status will outlive it.
        unsafe {
            (*id).context = Arc::as_ptr(&status).cast_mut().cast();
            (*id).cm_handler = Some(Status::manager_event);
        }
        let device = backlog.port.device.clone();
        let id = Id {
            raw,
            status,
            device,
        };
        // There is room. Dropping the ID here would wait for this very call.
        core::mem::forget(requests.push_within_capacity(Request { id, pkey }));
        backlog.waker.wake();
        0
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        // SAFETY: The ID is ours. This waits for the requests that are being delivered.
        unsafe { sys::ib_destroy_cm_id(self.raw.as_ptr()) }
    }
}

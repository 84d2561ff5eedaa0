// SPDX-License-Identifier: GPL-2.0

//! Asking the subnet administrator of an InfiniBand fabric for paths and groups.

use core::cell::UnsafeCell;
use kernel::{
    error::{from_err_ptr, to_result},
    prelude::*,
    sync::{
        atomic::{Acquire, Atomic, Release},
        Arc,
    },
    types::Opaque,
};
use support::work::Flag;

use crate::{Gid, InfinibandPath, Port, SourceGid};

/// The status of a request that has had no answer. Those of answers are zero or an errno.
const PENDING: i32 = 1;

/// A client of the administrator, for one request. Dropping it waits until the core has finished
/// with that.
#[pin_data(PinnedDrop)]
struct Client {
    #[pin]
    raw: Opaque<sys::ib_sa_client>,
}

impl Client {
    fn new() -> impl PinInit<Self> {
        // SAFETY: `slot` is valid for writes, and pinned.
        pin_init!(Self { raw <- Opaque::ffi_init(|slot| unsafe { sys::ib_sa_register_client(slot) }) })
    }
}

#[pinned_drop]
impl PinnedDrop for Client {
    fn drop(self: Pin<&mut Self>) {
        // SAFETY: `new` registered it.
        unsafe { sys::ib_sa_unregister_client(self.raw.get()) }
    }
}

/// What the core and a request's owner share. `client` is first, so that it is dropped first.
///
/// # Invariants
///
/// The core owns `record` until `status` is no longer `PENDING`, and never writes it after.
#[pin_data]
struct Exchange<R> {
    #[pin]
    client: Client,
    record: UnsafeCell<R>,
    status: Atomic<i32>,
    source: SourceGid,
    news: Arc<Flag>,
}

impl<R> Exchange<R> {
    fn new(record: R, source: &SourceGid, news: Arc<Flag>) -> Result<Pin<KBox<Self>>> {
        let init = pin_init!(Self {
            client <- Client::new(),
            record: UnsafeCell::new(record),
            status: Atomic::new(PENDING),
            source: source.clone(),
            news,
        });
        KBox::pin_init(init, GFP_KERNEL)
    }

    fn context(&self) -> *mut c_void {
        core::ptr::from_ref(self).cast_mut().cast()
    }

    /// # Safety
    ///
    /// Only for callbacks, with the [`Self::context`] of a live exchange. `answer` must be valid
    /// if `status` is zero, which it may only be in the first call.
    unsafe fn report(context: *mut c_void, status: c_int, answer: *const R) {
        // SAFETY: By the caller's guarantees, and the invariant.
        let this = unsafe {
            let this = &*context.cast::<Self>();
            if status == 0 {
                this.record.get().copy_from_nonoverlapping(answer, 1);
            }
            this
        };
        this.status.store(status.min(0), Release);
        this.news.raise();
    }

    fn outcome(&self) -> Option<Result<&R>> {
        let status = self.status.load(Acquire);
        // SAFETY: By the invariant.
        (status != PENDING).then(|| to_result(status).map(|()| unsafe { &*self.record.get() }))
    }
}

/// Whether `error` is a "no" from the administrator's host. That host says no to everything once
/// the administrator has died, and the core hides the difference.
pub fn is_refusal(error: Error) -> bool {
    error == EINVAL
}

/// A query for a path. Dropping it cancels it.
pub struct PathQuery {
    id: c_int,
    raw: *mut sys::ib_sa_query,
    exchange: Pin<KBox<Exchange<sys::sa_path_rec>>>,
}

// SAFETY: A query can be read and cancelled from any thread.
unsafe impl Send for PathQuery {}

impl PathQuery {
    const TIMEOUT_MILLIS: c_ulong = 1000;

    /// Asks for one path in a partition. `news` is raised when there is an outcome.
    pub fn start(
        source: &SourceGid,
        destination: Gid,
        pkey: u16,
        traffic_class: u8,
        news: Arc<Flag>,
    ) -> Result<Self> {
        let question = sys::sa_path_rec {
            rec_type: sys::SA_PATH_REC_TYPE_IB,
            dgid: destination.to_raw(),
            sgid: source.gid().to_raw(),
            pkey: pkey.to_be(),
            traffic_class,
            numb_path: 1,
            ..Default::default()
        };
        let exchange = Exchange::new(question, source, news)?;
        let mut raw = core::ptr::null_mut();
        // SAFETY: The port is valid, and the exchange waits for the core before it is freed.
        let id = unsafe {
            sys::ib_sa_path_rec_get(
                exchange.client.raw.get(),
                source.port.device.as_raw(),
                source.port.number,
                exchange.record.get(),
                sys::RS_SA_PATH_FIELDS.to_be(),
                Self::TIMEOUT_MILLIS,
                kernel::bindings::GFP_KERNEL,
                Some(Self::answered),
                exchange.context(),
                &mut raw,
            )
        };
        to_result(id)?;
        Ok(Self { id, raw, exchange })
    }

    /// # Safety
    ///
    /// Only for the core to call, with the context that `start` gave it.
    unsafe extern "C" fn answered(
        status: c_int,
        answer: *mut sys::sa_path_rec,
        _count: c_uint,
        context: *mut c_void,
    ) {
        // SAFETY: The core calls once, with at least one record if it succeeded.
        unsafe { Exchange::report(context, status, answer) }
    }

    /// The outcome, once there is one.
    pub fn outcome(&self) -> Option<Result<InfinibandPath>> {
        let path = |record: &sys::sa_path_rec| {
            // SAFETY: Any bytes are valid for this member, which is the one that was asked for.
            let lids = unsafe { record.__bindgen_anon_1.ib };
            InfinibandPath {
                destination: Gid::from_raw(record.dgid),
                lid: u16::from_be(lids.dlid),
                source_lid: u16::from_be(lids.slid),
                service_level: record.sl,
                rate: record.rate,
                is_global: record.hop_limit > 0,
                hop_limit: record.hop_limit,
                traffic_class: record.traffic_class,
                flow_label: u32::from_be(record.flow_label),
                mtu: record.mtu,
                packet_lifetime: record.packet_life_time,
            }
        };
        Some(self.exchange.outcome()?.map(path))
    }
}

impl Drop for PathQuery {
    fn drop(&mut self) {
        // The ID and the address of a finished query may be another's by now.
        if self.exchange.outcome().is_none() {
            // SAFETY: The core only compares `raw` unless the query is still there.
            unsafe { sys::ib_sa_cancel_query(self.id, self.raw) }
        }
    }
}

/// A multicast group, as the administrator describes it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Group {
    /// The way to it.
    pub path: InfinibandPath,
    /// The key of its datagrams.
    pub qkey: u32,
}

impl Group {
    /// Its longest datagram, in bytes.
    pub fn mtu(&self) -> Option<u32> {
        crate::device::mtu_in_bytes(self.path.mtu.into()).ok()
    }
}

/// Whether anybody on this host has joined `group` through `port`.
pub fn is_joined(port: &Port, group: Gid) -> bool {
    let (device, mut record) = (port.device.as_raw(), Default::default());
    if !port.is_infiniband() {
        return false;
    }
    // SAFETY: The port is valid, and the core has a table for each that is on InfiniBand.
    unsafe {
        sys::ib_sa_get_mcmember_rec(device, port.number, &mut group.to_raw(), &mut record) == 0
    }
}

/// What to ask of a group.
pub struct JoinRequest<'a> {
    /// The group.
    pub group: Gid,
    /// Its partition.
    pub pkey: u16,
    /// Whether to receive nothing from it.
    pub send_only: bool,
    /// The group whose properties it must have. With one, it is created if need be.
    pub like: Option<&'a Group>,
}

/// Membership of a group, or the request for it. Dropping it leaves.
pub struct Join {
    raw: *mut sys::ib_sa_multicast,
    exchange: Pin<KBox<Exchange<sys::ib_sa_mcmember_rec>>>,
}

// SAFETY: A membership can be read and ended from any thread.
unsafe impl Send for Join {}

impl Join {
    const FULL_MEMBER: u8 = 1 << 0;
    const SEND_ONLY_FULL_MEMBER: u8 = 1 << 3;

    /// Asks to join. `news` is raised whenever the outcome changes.
    pub fn start(source: &SourceGid, request: JoinRequest<'_>, news: Arc<Flag>) -> Result<Self> {
        let mut fields = sys::RS_SA_JOIN_FIELDS;
        let mut record = sys::ib_sa_mcmember_rec {
            mgid: request.group.to_raw(),
            port_gid: source.gid().to_raw(),
            pkey: request.pkey.to_be(),
            join_state: if request.send_only {
                Self::SEND_ONLY_FULL_MEMBER
            } else {
                Self::FULL_MEMBER
            },
            ..Default::default()
        };
        if let Some(Group { path, qkey }) = request.like {
            fields |= sys::RS_SA_CREATE_FIELDS;
            record.qkey = qkey.to_be();
            (record.mtu, record.mtu_selector) = (path.mtu, sys::IB_SA_EQ as u8);
            (record.rate, record.rate_selector) = (path.rate, sys::IB_SA_EQ as u8);
            record.sl = path.service_level;
            record.traffic_class = path.traffic_class;
            record.flow_label = path.flow_label.to_be();
            record.hop_limit = path.hop_limit;
        }
        let exchange = Exchange::new(record, source, news)?;
        // SAFETY: The port is valid and the record is copied. The exchange waits for the core
        // before it is freed.
        let raw = from_err_ptr(unsafe {
            sys::ib_sa_join_multicast(
                exchange.client.raw.get(),
                source.port.device.as_raw(),
                source.port.number,
                &mut record,
                fields.to_be(),
                kernel::bindings::GFP_KERNEL,
                Some(Self::changed),
                exchange.context(),
            )
        })?;
        Ok(Self { raw, exchange })
    }

    /// # Safety
    ///
    /// Only for the core to call, on a membership that `start` asked for.
    unsafe extern "C" fn changed(status: c_int, member: *mut sys::ib_sa_multicast) -> c_int {
        // SAFETY: The membership is valid. Any call after the first reports `ENETRESET`.
        unsafe { Exchange::report((*member).context, status, &raw const (*member).rec) };
        // Anything else would have the core free it, behind the owner's back.
        0
    }

    /// The outcome, once there is one. A success turns into `ENETRESET` when an event on the port
    /// ends the membership.
    pub fn outcome(&self) -> Option<Result<Group>> {
        let group = |record: &sys::ib_sa_mcmember_rec| Group {
            path: InfinibandPath {
                destination: Gid::from_raw(record.mgid),
                lid: u16::from_be(record.mlid),
                source_lid: 0,
                service_level: record.sl,
                rate: record.rate,
                is_global: true,
                hop_limit: record.hop_limit,
                traffic_class: record.traffic_class,
                flow_label: u32::from_be(record.flow_label),
                mtu: record.mtu,
                packet_lifetime: record.packet_life_time,
            },
            qkey: u32::from_be(record.qkey),
        };
        Some(self.exchange.outcome()?.map(group))
    }
}

impl Drop for Join {
    fn drop(&mut self) {
        // SAFETY: The membership is ours, since the callback never asks the core to free it.
        unsafe { sys::ib_sa_free_multicast(self.raw) }
    }
}

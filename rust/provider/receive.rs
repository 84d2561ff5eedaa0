// SPDX-License-Identifier: GPL-2.0

//! Receive requests, on a queue pair or on a shared queue: posting them, and filling them.

use crate::{
    device::Device,
    errno,
    object::Object,
    pd::{Keys, PdObject},
    port,
    qp::{Qp, Queues, Shared},
    queue::{post_chain, Locked, Shape, WorkQueue},
    region::Regions,
    Provider, Report, Status,
};
use kernel::{error::from_result, prelude::*, static_lock_class, sync::Arc};

pub(crate) type ReceiveQueue = WorkQueue<()>;
pub(crate) type SrqObject = Object<sys::ib_srq, Arc<ReceiveQueue>>;

/// Makes the receive queue of a queue pair, or a shared one.
pub(crate) fn new_queue(shape: Shape, regions: Arc<Regions>) -> Result<Arc<ReceiveQueue>> {
    let queue = ReceiveQueue::new(shape, regions, c"ReceiveQueue", static_lock_class!())?;
    Arc::pin_init(queue, GFP_KERNEL)
}

/// # Safety
///
/// `chain` and `refused` must be what a consumer has passed to post to `queue`.
#[inline]
unsafe fn post_to<P: Provider>(
    provider: &P,
    qp: Option<&P::Qp>,
    queue: &ReceiveQueue,
    chain: *const sys::ib_recv_wr,
    refused: *mut *const sys::ib_recv_wr,
) -> c_int {
    let mut queue = queue.lock();
    let post = |request: *const sys::ib_recv_wr| {
        provider.admit_receive(qp)?;
        // SAFETY: The request is of the consumer's chain, and posting lends its buffers.
        unsafe {
            let sges = ((*request).sg_list.cast_const(), (*request).num_sge);
            queue.post((*request).__bindgen_anon_1.wr_id, sges, false, ())?;
            Ok((*request).next.cast_const())
        }
    };
    // SAFETY: The core never passes null for `refused`.
    let (count, result) = unsafe { post_chain(chain, refused, post) };
    drop(queue);
    if count > 0 {
        provider.receives_posted(qp, count);
    }
    errno(result)
}

/// # Safety
///
/// Only for the RDMA core to call.
pub(crate) unsafe extern "C" fn post<P: Provider>(
    raw: *mut sys::ib_qp,
    chain: *const sys::ib_recv_wr,
    refused: *mut *const sys::ib_recv_wr,
) -> c_int {
    // SAFETY: The core passes a live queue pair of our device, and the consumer's arguments.
    unsafe {
        let (provider, qp) = Qp::<P>::from_raw(raw);
        post_to(
            provider,
            Some(&qp.context),
            &qp.shared.receive,
            chain,
            refused,
        )
    }
}

pub(crate) fn install_srq<P: Provider>(operations: &mut sys::ib_device_ops) {
    operations.size_ib_srq = SrqObject::SIZE;
    operations.create_srq = Some(create_srq::<P>);
    operations.destroy_srq = Some(destroy_srq);
    operations.post_srq_recv = Some(post_srq::<P>);
}

/// # Safety
///
/// Only for the RDMA core to call.
unsafe extern "C" fn create_srq<P: Provider>(
    raw: *mut sys::ib_srq,
    init: *mut sys::ib_srq_init_attr,
    _user: *mut sys::ib_udata,
) -> c_int {
    // SAFETY: The core passes a new queue in a domain of our device, and its attributes.
    let (device, keys, regions, init) = unsafe {
        (
            Device::<P>::from_raw((*raw).device),
            Keys::of((*raw).pd),
            PdObject::get((*raw).pd),
            &*init,
        )
    };
    let limits = &device.description;
    from_result(|| {
        if init.srq_type != sys::IB_SRQT_BASIC {
            return Err(EOPNOTSUPP);
        }
        if init.attr.max_wr > limits.max_requests || init.attr.max_sge > limits.max_receive_sges {
            return Err(EINVAL);
        }
        let shape = Shape {
            depth: init.attr.max_wr,
            max_sges: init.attr.max_sge,
            max_inline: 0,
            keys,
            addressing: limits.addressing,
        };
        let queue = new_queue(shape, regions.clone())?;
        // SAFETY: The core has allocated `size_ib_srq` bytes.
        unsafe { SrqObject::init(raw, queue) };
        Ok(0)
    })
}

/// # Safety
///
/// Only for the RDMA core to call.
unsafe extern "C" fn destroy_srq(raw: *mut sys::ib_srq, _user: *mut sys::ib_udata) -> c_int {
    // SAFETY: The core passes a queue of ours, and frees it next.
    unsafe { SrqObject::take(raw) }.lock().discard_all();
    0
}

/// # Safety
///
/// Only for the RDMA core to call.
unsafe extern "C" fn post_srq<P: Provider>(
    raw: *mut sys::ib_srq,
    chain: *const sys::ib_recv_wr,
    refused: *mut *const sys::ib_recv_wr,
) -> c_int {
    // SAFETY: The core passes a live queue of our device, and the consumer's arguments.
    unsafe {
        let provider = &*Device::<P>::from_raw((*raw).device).provider;
        post_to(provider, None, SrqObject::get(raw), chain, refused)
    }
}

/// What the completion of a receive says about the message.
#[derive(Clone, Copy, Default)]
pub struct Arrival {
    /// In bytes. For a datagram it includes the room for a global route header.
    pub size: usize,
    /// The sender's queue pair.
    pub source_qp: u32,
    /// The sender's LID.
    pub source_lid: u16,
    /// Which of the port's LIDs the message was for.
    pub destination_bits: u8,
    /// The service level.
    pub sl: u8,
    /// The entry of the P_Key table that admitted the message.
    pub pkey_index: u16,
    /// Whether the buffer starts with a valid global route header.
    pub global: bool,
    /// Whether the adapter found the IP checksums right.
    pub checksum_ok: bool,
    /// Whether the sender asked for a solicited event.
    pub solicited: bool,
    /// The key that the message has invalidated.
    pub invalidated: Option<u32>,
}

/// The oldest request of a receive queue, which is locked meanwhile. Dropping this leaves the
/// request where it is.
pub struct Receiving<'a> {
    qp: &'a Shared,
    queue: Locked<'a, ()>,
}

impl Queues {
    /// Looks at the oldest receive request, of the shared queue if the queue pair uses one.
    pub fn next_receive(&self) -> Option<Receiving<'_>> {
        let qp = &*self.0;
        let queue = qp.srq.as_ref().unwrap_or(&qp.receive).lock();
        queue.oldest()?;
        Some(Receiving { qp, queue })
    }
}

impl Receiving<'_> {
    /// Stores `data` in the request's buffers, from `offset` on.
    pub fn write(&self, offset: usize, data: &[u8]) -> Result<(), Status> {
        // SAFETY: The buffers of a receive request are lent for writing.
        unsafe { self.queue.write(offset, data) }
    }

    /// Invalidates a key of the queue pair's domain, as the sender asks.
    pub fn invalidate(&self, key: u32) -> Result<(), Status> {
        self.qp.receive.regions.invalidate(key, true)
    }

    /// Gives the request back to the consumer.
    pub fn complete(mut self, result: Result<Arrival, Status>) -> Report {
        let flag = |on: bool, flag: sys::ib_wc_flags| if on { flag as c_int } else { 0 };
        let completion = result.map(|arrival| sys::ib_wc {
            opcode: sys::IB_WC_RECV,
            byte_len: arrival.size as u32,
            src_qp: arrival.source_qp,
            slid: arrival.source_lid.into(),
            dlid_path_bits: arrival.destination_bits,
            sl: arrival.sl,
            pkey_index: arrival.pkey_index,
            port_num: port::NUMBER,
            wc_flags: flag(arrival.global, sys::IB_WC_GRH)
                | flag(arrival.checksum_ok, sys::IB_WC_IP_CSUM_OK)
                | flag(arrival.invalidated.is_some(), sys::IB_WC_WITH_INVALIDATE),
            ex: sys::ib_wc__bindgen_ty_2 {
                invalidate_rkey: arrival.invalidated.unwrap_or(0),
            },
            ..Default::default()
        });
        let solicited = result.is_ok_and(|arrival| arrival.solicited);
        // SAFETY: The queue and the completion queue are those of this queue pair.
        unsafe {
            self.qp
                .complete(&mut self.queue, &self.qp.receive_cq, completion, solicited)
        }
    }
}

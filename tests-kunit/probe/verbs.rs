// SPDX-License-Identifier: GPL-2.0

//! Raw verbs. Whatever a test asks, requests name only memory that outlives their queue pair.

use crate::{regions::Regions, request::Request, Arguments, Reply};
use core::{fmt::Write, ptr::null_mut};
use kernel::{
    error::{from_err_ptr, to_result},
    prelude::*,
    sync::atomic::{Atomic, Relaxed},
    types::Opaque,
};

const MEMORY: usize = 1 << 16;
pub(crate) const BOTH_WAYS: sys::dma_data_direction = sys::DMA_BIDIRECTIONAL;

/// What the handlers have seen.
struct Events {
    completions: Atomic<u32>,
    outside_interrupt: Atomic<u32>,
    /// How often each `ib_event_type` came.
    others: [Atomic<u32>; 32],
}

impl Events {
    /// # Safety
    ///
    /// `context` must be a live `Events`.
    unsafe extern "C" fn completion(_cq: *mut sys::ib_cq, context: *mut c_void) {
        // SAFETY: The caller guarantees the context. The other call has no preconditions.
        let (this, in_interrupt) = unsafe { (&*context.cast::<Self>(), sys::rs_in_hardirq()) };
        this.completions.add(1, Relaxed);
        this.outside_interrupt.add((!in_interrupt).into(), Relaxed);
    }

    /// # Safety
    ///
    /// `event` must be valid, and `context` a live `Events`.
    unsafe extern "C" fn other(event: *mut sys::ib_event, context: *mut c_void) {
        // SAFETY: The caller guarantees both.
        let (this, kind) = unsafe { (&*context.cast::<Self>(), (*event).event) };
        this.others
            .get(kind as usize)
            .inspect(|count| count.add(1, Relaxed));
    }
}

/// A queue pair with a domain, a completion queue and mapped memory of its own.
///
/// # Invariants
///
/// Each pointer is null or a live object of `device`. `address`, if not zero, maps `memory`.
pub(crate) struct Endpoint {
    pub(crate) device: *mut sys::ib_device,
    pub(crate) pd: *mut sys::ib_pd,
    cq: *mut sys::ib_cq,
    srq: *mut sys::ib_srq,
    qp: *mut sys::ib_qp,
    /// Sends use the last.
    ahs: KVVec<*mut sys::ib_ah>,
    groups: KVVec<(sys::ib_gid, u16)>,
    memory: KBox<Opaque<[u8; MEMORY]>>,
    address: u64,
    events: KBox<Events>,
}

fn gid(value: u128) -> sys::ib_gid {
    sys::ib_gid {
        raw: value.to_be_bytes(),
    }
}

fn path(arguments: Arguments<'_>) -> sys::rdma_ah_attr {
    let mut path = sys::rdma_ah_attr {
        type_: sys::RDMA_AH_ATTR_TYPE_IB,
        port_num: 1,
        ..Default::default()
    };
    path.__bindgen_anon_1.ib.dlid = arguments.or_zero("lid");
    if let Some(destination) = arguments.get("gid") {
        (path.ah_flags, path.grh.dgid) = (sys::IB_AH_GRH as u8, gid(destination));
    }
    path
}

impl Endpoint {
    /// # Safety
    ///
    /// `device` must stay registered for as long as the endpoint lives.
    pub(crate) unsafe fn new(
        device: *mut sys::ib_device,
        arguments: Arguments<'_>,
    ) -> Result<Self> {
        let events = Events {
            completions: Atomic::new(0),
            outside_interrupt: Atomic::new(0),
            others: [const { Atomic::new(0) }; 32],
        };
        let mut this = Self {
            device,
            pd: null_mut(),
            cq: null_mut(),
            srq: null_mut(),
            qp: null_mut(),
            ahs: KVVec::new(),
            groups: KVVec::new(),
            memory: KBox::init(pin_init::init_zeroed(), GFP_KERNEL)?,
            address: 0,
            events: KBox::new(events, GFP_KERNEL)?,
        };
        let (name, context) = (
            c"ib_probe".as_char_ptr(),
            (&raw const *this.events).cast_mut().cast(),
        );
        let (depth, sges) = (arguments.or_zero("depth"), arguments.or_zero("sges"));
        let cq = sys::ib_cq_init_attr {
            cqe: arguments.or_zero::<u32>("cqe").max(1),
            ..Default::default()
        };
        let mut srq = sys::ib_srq_init_attr::default();
        (srq.attr.max_wr, srq.attr.max_sge) = (depth, sges);
        let mut qp = sys::ib_qp_init_attr {
            event_handler: Some(Events::other),
            qp_context: context,
            sq_sig_type: sys::IB_SIGNAL_REQ_WR,
            qp_type: if arguments.flag("reliable") {
                sys::IB_QPT_RC
            } else {
                sys::IB_QPT_UD
            },
            ..Default::default()
        };
        (qp.cap.max_send_wr, qp.cap.max_recv_wr) = (depth, depth);
        qp.cap.max_send_sge = sges;
        qp.cap.max_recv_sge = arguments.get("recv_sges").unwrap_or(sges);
        qp.cap.max_inline_data = arguments.or_zero("inline");
        let flags = if arguments.flag("exposed") {
            sys::IB_PD_UNSAFE_GLOBAL_RKEY
        } else {
            0
        };

        // SAFETY: The device is live, and each object is made from those before it. `drop` destroys
        // them before it frees the memory and the handlers' context.
        unsafe {
            let address =
                sys::ib_dma_map_single(device, this.memory.get().cast(), MEMORY, BOTH_WAYS);
            to_result(sys::ib_dma_mapping_error(device, address))?;
            this.address = address;
            this.pd = from_err_ptr(sys::__ib_alloc_pd(device, flags, name))?;
            this.cq = from_err_ptr(sys::__ib_create_cq(
                device,
                Some(Events::completion),
                Some(Events::other),
                context,
                &cq,
                name,
            ))?;
            if arguments.flag("srq") {
                this.srq = from_err_ptr(sys::ib_create_srq(this.pd, &mut srq))?;
            }
            (qp.send_cq, qp.recv_cq, qp.srq) = (this.cq, this.cq, this.srq);
            this.qp = from_err_ptr(sys::ib_create_qp_kernel(this.pd, &mut qp, name))?;
        }
        Ok(this)
    }

    pub(crate) fn describe(&self, reply: &mut Reply) -> Result {
        let (mut attributes, mut init) = Default::default();
        // SAFETY: By the invariant the objects are live.
        let (number, key) = unsafe {
            to_result(sys::ib_query_qp(
                self.qp,
                &mut attributes,
                sys::IB_QP_STATE as c_int,
                &mut init,
            ))?;
            ((*self.qp).qp_num, (*self.pd).local_dma_lkey)
        };
        let (state, address, events) = (attributes.qp_state, self.address, &self.events);
        let (completions, outside) = (
            events.completions.load(Relaxed),
            events.outside_interrupt.load(Relaxed),
        );
        let others = events.others.each_ref().map(|count| count.load(Relaxed));
        Ok(write!(
            reply,
            "[{number},{key},{address},{state},{completions},{outside},{others:?}]"
        )?)
    }

    pub(crate) fn modify(&self, arguments: Arguments<'_>) -> Result {
        let mut attributes = sys::ib_qp_attr {
            ah_attr: path(arguments),
            ..Default::default()
        };
        let mut mask = if arguments.text("lid").is_some() {
            sys::IB_QP_AV
        } else {
            0
        };
        macro_rules! given {
            ($($field:ident $bit:ident,)+) => {$(
                if let Some(value) = arguments.get(stringify!($field)) {
                    attributes.$field = value;
                    mask |= sys::$bit;
                }
            )+};
        }
        given! {
            qp_state IB_QP_STATE, port_num IB_QP_PORT, pkey_index IB_QP_PKEY_INDEX, qkey IB_QP_QKEY,
            qp_access_flags IB_QP_ACCESS_FLAGS, path_mtu IB_QP_PATH_MTU, dest_qp_num IB_QP_DEST_QPN,
            rq_psn IB_QP_RQ_PSN, sq_psn IB_QP_SQ_PSN, timeout IB_QP_TIMEOUT,
            retry_cnt IB_QP_RETRY_CNT, rnr_retry IB_QP_RNR_RETRY, min_rnr_timer IB_QP_MIN_RNR_TIMER,
            max_rd_atomic IB_QP_MAX_QP_RD_ATOMIC, max_dest_rd_atomic IB_QP_MAX_DEST_RD_ATOMIC,
        }
        // SAFETY: By the invariant the queue pair is live.
        to_result(unsafe { sys::ib_modify_qp(self.qp, &mut attributes, mask as c_int) })
    }

    pub(crate) fn add_ah(&mut self, arguments: Arguments<'_>) -> Result {
        self.ahs.reserve(1, GFP_KERNEL)?;
        // SAFETY: By the invariant the domain is live.
        let ah = from_err_ptr(unsafe { sys::rdma_create_ah(self.pd, &mut path(arguments), 0) })?;
        Ok(self.ahs.push_within_capacity(ah)?)
    }

    pub(crate) fn destroy_ah(&mut self) -> Result {
        let ah = self.ahs.pop().ok_or(ENOENT)?;
        // SAFETY: The handle was live, and is forgotten.
        unsafe { sys::rdma_destroy_ah(ah, 0) };
        Ok(())
    }

    /// Attaches to `count` groups, whose GIDs and LIDs count up.
    pub(crate) fn attach(&mut self, arguments: Arguments<'_>) -> Result {
        let (first_gid, first_lid): (u128, u16) =
            (arguments.or_zero("gid"), arguments.or_zero("lid"));
        for step in 0..arguments.get::<u16>("count").unwrap_or(1) {
            let (mut gid, lid) = (
                gid(first_gid.wrapping_add(step.into())),
                first_lid.wrapping_add(step),
            );
            self.groups.reserve(1, GFP_KERNEL)?;
            // SAFETY: By the invariant the queue pair is live.
            to_result(unsafe { sys::ib_attach_mcast(self.qp, &mut gid, lid) })?;
            self.groups.push_within_capacity((gid, lid))?;
        }
        Ok(())
    }

    fn span(&self, offset: usize, size: usize) -> Result<(*mut u8, u64)> {
        if offset.saturating_add(size) > MEMORY {
            return Err(ERANGE);
        }
        Ok((
            self.memory.get().cast::<u8>().wrapping_add(offset),
            self.address + offset as u64,
        ))
    }

    /// Cuts the memory that a request names into `sges` pieces.
    fn sges(&self, arguments: Arguments<'_>) -> Result<KVec<sys::ib_sge>> {
        let (size, flags): (usize, c_int) = (arguments.or_zero("size"), arguments.or_zero("flags"));
        // SAFETY: By the invariant the domain is live.
        let own_key = unsafe { (*self.pd).local_dma_lkey };
        let lkey = arguments.get("lkey").unwrap_or(own_key);
        let own_memory = self.span(arguments.or_zero("offset"), size);
        let address = match arguments.get("address") {
            _ if flags & sys::IB_SEND_INLINE != 0 => own_memory?.0 as u64,
            // The adapter checks the addresses that come with any other key.
            Some(address) if lkey != own_key => address,
            _ => own_memory?.1,
        };
        let (pieces, mut sges) = (arguments.get::<u8>("sges").unwrap_or(1).into(), KVec::new());
        for piece in 0..pieces {
            let (start, end) = (size * piece / pieces, size * (piece + 1) / pieces);
            let (addr, length) = (address.wrapping_add(start as u64), (end - start) as u32);
            sges.push(sys::ib_sge { addr, length, lkey }, GFP_KERNEL)?;
        }
        Ok(sges)
    }

    /// Posts one chain. Each part of `arguments` adds `count` requests with consecutive IDs, all for
    /// the same memory. Returns how many were accepted, and the verb's result.
    pub(crate) fn post(
        &self,
        send: bool,
        arguments: Arguments<'_>,
        regions: &Regions,
    ) -> Result<(usize, c_int)> {
        let (mut chain, mut lists) = (KVVec::new(), KVec::new());
        let ah = self.ahs.last().copied().unwrap_or(null_mut());
        for part in arguments.parts() {
            let mut sges = self.sges(part)?;
            for index in 0..part.get("count").unwrap_or(1) {
                let id = part.or_zero::<u64>("id").wrapping_add(index);
                let request = match send {
                    true => Request::send(id, &mut sges, part, ah, regions)?,
                    false => Request::receive(id, &mut sges),
                };
                chain.push(request, GFP_KERNEL)?;
            }
            lists.push(sges, GFP_KERNEL)?;
        }

        let head = Request::link(&mut chain).ok_or(EINVAL)?;
        let mut refused = head.wrapping_add(chain.len());
        let bad = &raw mut refused;
        // SAFETY: The objects are live, the chain is well formed, and its SGEs lie within `memory`
        // or a region. Where another endpoint has exposed all of its memory, the test is trusted.
        let result = unsafe {
            match (send, self.srq.is_null()) {
                (true, _) => sys::ib_post_send(self.qp, head.cast(), bad.cast()),
                (false, true) => sys::ib_post_recv(self.qp, head.cast(), bad.cast()),
                (false, false) => sys::ib_post_srq_recv(self.srq, head.cast(), bad.cast()),
            }
        };
        Ok((
            (refused.addr() - head.addr()) / size_of::<Request>(),
            result,
        ))
    }

    /// Returns a completion, with its ID, its queue pair's number and the key that it invalidated.
    pub(crate) fn poll(&self) -> Option<(u64, u32, u32, sys::ib_wc)> {
        let mut wc = sys::ib_wc::default();
        // SAFETY: By the invariant the queue is live, and so is the only queue pair that uses it.
        unsafe {
            (sys::ib_poll_cq(self.cq, 1, &mut wc) == 1).then(|| {
                (
                    wc.__bindgen_anon_1.wr_id,
                    (*wc.qp).qp_num,
                    wc.ex.invalidate_rkey,
                    wc,
                )
            })
        }
    }

    pub(crate) fn arm(&self, solicited: bool) -> c_int {
        let when = if solicited {
            sys::IB_CQ_SOLICITED
        } else {
            sys::IB_CQ_NEXT_COMP
        };
        // SAFETY: By the invariant the queue is live.
        unsafe { sys::ib_req_notify_cq(self.cq, when | sys::IB_CQ_REPORT_MISSED_EVENTS) }
    }

    pub(crate) fn moderate(&self, count: u16, period: u16) -> Result {
        // SAFETY: By the invariant the queue is live.
        to_result(unsafe { sys::rdma_set_cq_moderation(self.cq, count, period) })
    }

    pub(crate) fn store(&mut self, offset: usize, data: &[u8], sync: bool) -> Result {
        let (pointer, address) = self.span(offset, data.len())?;
        // SAFETY: The range lies within the memory and its mapping.
        unsafe {
            sys::rs_memcpy(pointer.cast(), data.as_ptr().cast(), data.len());
            if sync && !data.is_empty() {
                sys::ib_dma_sync_single_for_device(self.device, address, data.len(), BOTH_WAYS);
            }
        }
        Ok(())
    }

    pub(crate) fn load(&self, offset: usize, data: &mut [u8], sync: bool) -> Result {
        let (pointer, address) = self.span(offset, data.len())?;
        // SAFETY: The range lies within the memory and its mapping.
        unsafe {
            if sync && !data.is_empty() {
                sys::ib_dma_sync_single_for_cpu(self.device, address, data.len(), BOTH_WAYS);
            }
            sys::rs_memcpy(data.as_mut_ptr().cast(), pointer.cast(), data.len());
        }
        Ok(())
    }
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        // SAFETY: By the invariant what is not null is live. Each goes before what it was made from.
        unsafe {
            for (gid, lid) in &mut self.groups {
                sys::ib_detach_mcast(self.qp, gid, *lid);
            }
            if !self.qp.is_null() {
                sys::ib_destroy_qp(self.qp);
            }
            while self.destroy_ah().is_ok() {}
            if !self.srq.is_null() {
                sys::ib_destroy_srq(self.srq);
            }
            if !self.cq.is_null() {
                sys::ib_destroy_cq_user(self.cq, null_mut());
            }
            if !self.pd.is_null() {
                sys::ib_dealloc_pd(self.pd);
            }
            if self.address != 0 {
                sys::ib_dma_unmap_single(self.device, self.address, MEMORY, BOTH_WAYS);
            }
        }
    }
}

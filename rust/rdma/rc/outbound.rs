// SPDX-License-Identifier: GPL-2.0

//! The sending end of a connection.

use kernel::{error::to_result, prelude::*, sync::Arc};
use sendring::Rate;
use support::flags::Flags;

use super::Endpoint;
use crate::{
    cm::{Greeting, Id, Status},
    completion::CompletionQueue,
    pair::{Generation, Pair, Parts},
    send::{self, SendCounters, SendQueue},
    Direction, Path,
};

/// A request is sent again after about a second (4 us times two to this power), plus the way.
const RESPONSE_TIMEOUT: u8 = 18;
const REQUEST_RETRIES: u8 = 3;
/// Seven would be for ever.
pub(super) const MAX_RNR_RETRIES: u8 = 6;

/// How far an [`Outbound`] has come.
pub enum Progress {
    /// The peer has yet to answer.
    Asked,
    /// It has agreed, and awaits [`Outbound::establish`].
    Accepted(Greeting),
    /// It has refused or disconnected, or there was no answer.
    Ended,
}

/// A connection that we have asked for.
pub struct Outbound {
    id: Id,
    pair: Arc<Pair>,
    buffer_len: usize,
    is_established: bool,
}

impl Outbound {
    /// Asks for a connection to `service`. Each change in its progress raises `flag` of `flags`.
    pub fn connect(
        from: &Endpoint,
        path: &Path,
        service: u64,
        greeting: Greeting,
        send: Direction,
        (flags, flag): (Arc<Flags>, usize),
    ) -> Result<Self> {
        let port = &from.source.port;
        if !Arc::ptr_eq(&from.domain.device, &port.device) {
            return Err(EXDEV);
        }
        let status = Status::new(flags, flag)?;
        let completions = CompletionQueue::new(&from.domain, port, send)?;
        let capacity = sys::ib_qp_cap {
            max_send_wr: completions.size,
            max_send_sge: port.device.limits().max_send_sge.min(send::MAX_PARTS),
            // Nothing is received, but not every adapter makes an empty queue.
            max_recv_wr: 1,
            max_recv_sge: 1,
            ..Default::default()
        };
        let parts = Parts {
            domain: from.domain.clone(),
            send_completions: completions.clone(),
            receive_completions: completions,
            shared_queue: None,
            status: Some(status.clone()),
        };
        let pair = Pair::new(parts, capacity, 0)?;
        let initial = sys::ib_qp_attr {
            pkey_index: from.pkey_index,
            port_num: port.number,
            ..Default::default()
        };
        let mask = sys::IB_QP_PKEY_INDEX | sys::IB_QP_PORT | sys::IB_QP_ACCESS_FLAGS;
        pair.modify(sys::IB_QPS_INIT, mask, initial)?;

        let id = Id::new(&port.device, status)?;
        let mut record = path.record(&from.source, from.pkey, from.mtu)?;
        let mut request = sys::ib_cm_req_param {
            primary_path: &mut record,
            ppath_sgid_attr: from.source.as_raw(),
            service_id: service.to_be(),
            qp_num: pair.number(),
            qp_type: sys::IB_QPT_RC,
            // `ib_ipoib` expects it.
            starting_psn: 0,
            private_data: greeting.as_ptr().cast(),
            private_data_len: size_of::<Greeting>() as u8,
            remote_cm_response_timeout: RESPONSE_TIMEOUT,
            local_cm_response_timeout: RESPONSE_TIMEOUT,
            max_cm_retries: REQUEST_RETRIES,
            // RFC 4755 leaves loss to the protocols above, but on Ethernet it is common. Soft-RoCE
            // takes seven to mean for ever, and would never notice that a peer has restarted.
            retry_count: if port.is_infiniband() { 0 } else { 6 },
            // `ib_ipoib` would hand any other count back, with a pause of 655 ms for each.
            rnr_retry_count: 0,
            ..Default::default()
        };
        // SAFETY: The ID and the GID entry are valid, and the call copies the rest.
        to_result(unsafe { sys::ib_send_cm_req(id.as_raw(), &mut request) })?;
        Ok(Self {
            id,
            pair,
            buffer_len: from.mtu as usize,
            is_established: false,
        })
    }

    /// How far it has come.
    pub fn progress(&self) -> Progress {
        match self.id.status.reply() {
            _ if self.id.status.has_ended() => Progress::Ended,
            Some(greeting) => Progress::Accepted(greeting),
            None => Progress::Asked,
        }
    }

    /// Completes a connection that has been accepted, and returns its one send queue.
    pub fn establish(
        &mut self,
        rate: Rate,
        counters: &Arc<SendCounters>,
    ) -> Result<KBox<SendQueue>> {
        if core::mem::replace(&mut self.is_established, true) {
            return Err(EBUSY);
        }
        let settings = send::Settings {
            generation: Generation::ONLY,
            size: self.pair.capacity.max_send_wr,
            rate,
            buffer_len: self.buffer_len,
            counters: counters.clone(),
            datagrams: None,
        };
        let queue = SendQueue::new(&self.pair, settings)?;
        self.id.apply(&self.pair, sys::IB_QPS_RTR, |attributes| {
            attributes.max_dest_rd_atomic = 0;
        })?;
        self.id.apply(&self.pair, sys::IB_QPS_RTS, |attributes| {
            attributes.max_rd_atomic = 0;
            attributes.rnr_retry = attributes.rnr_retry.min(MAX_RNR_RETRIES);
        })?;
        // SAFETY: The ID is valid.
        to_result(unsafe { sys::ib_send_cm_rtu(self.id.as_raw(), core::ptr::null(), 0) })?;
        Ok(queue)
    }

    /// Disconnects, and frees what `queue` still holds, or leaks it if the adapter will not let
    /// go. That changes counters, so it is done under the guard that `lock` returns.
    pub fn close<G>(self, mut queue: KBox<SendQueue>, lock: impl FnOnce() -> G) {
        if queue.is_of(&self.pair) && self.pair.reset() {
            let _guard = lock();
            // SAFETY: The queue pair has been reset, and nothing more is posted.
            unsafe { queue.reclaim() };
        }
    }
}

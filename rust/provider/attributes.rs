// SPDX-License-Identifier: GPL-2.0

//! The state and attributes of a queue pair, and changes to them.

use crate::{port, Description, Path};
use kernel::{prelude::*, sync::atomic::AtomicType};

/// The state of a queue pair. Draining the send queue (SQD) is not supported.
#[derive(Clone, Copy, Debug, PartialEq)]
#[repr(u32)]
pub enum State {
    /// Takes no requests.
    Reset = sys::IB_QPS_RESET,
    /// Takes receive requests, but no packets.
    Init = sys::IB_QPS_INIT,
    /// Receives.
    ReadyToReceive = sys::IB_QPS_RTR,
    /// Sends and receives.
    ReadyToSend = sys::IB_QPS_RTS,
    /// Flushes sends, and still receives.
    SendError = sys::IB_QPS_SQE,
    /// Flushes everything.
    Error = sys::IB_QPS_ERR,
}

// SAFETY: `State` has the size and alignment of an `i32`, and survives the round trip.
unsafe impl AtomicType for State {
    type Repr = i32;
}

impl State {
    fn from_raw(raw: sys::ib_qp_state) -> Result<Self> {
        use State::*;
        [Reset, Init, ReadyToReceive, ReadyToSend, SendError, Error]
            .into_iter()
            .find(|&state| state as u32 == raw)
            .ok_or(EINVAL)
    }
}

/// The attributes of a queue pair. All but the first two are for reliable connections.
#[derive(Clone, Copy, Default)]
pub struct Attributes {
    /// Selects the partition.
    pub pkey_index: u16,
    /// What incoming datagrams must carry.
    pub qkey: u32,
    /// The way to the peer.
    pub path: Path,
    /// The path's MTU: `128 << mtu` bytes.
    pub mtu: u8,
    /// The peer's queue pair.
    pub remote_qp: u32,
    /// The sequence number of the next packet to send.
    pub send_psn: u32,
    /// The sequence number of the next packet to accept.
    pub receive_psn: u32,
    /// How long to wait for an acknowledgement: `4096 << timeout` ns, or for ever if zero.
    pub timeout: u8,
    /// How often to try again after a timeout.
    pub retries: u8,
    /// How often to try again if the peer has no receive request; 7 is for ever.
    pub rnr_retries: u8,
    /// How long the peer must wait if we have none, encoded as in an RNR NAK.
    pub rnr_timer: u8,
    /// Whether the peer may use RDMA WRITE.
    pub remote_write: bool,
}

impl Attributes {
    pub(crate) fn to_raw(self, state: State) -> sys::ib_qp_attr {
        let access = if self.remote_write {
            sys::IB_ACCESS_REMOTE_WRITE
        } else {
            0
        };
        sys::ib_qp_attr {
            qp_state: state as u32,
            cur_qp_state: state as u32,
            port_num: port::NUMBER,
            pkey_index: self.pkey_index,
            qkey: self.qkey,
            ah_attr: self.path.to_raw(),
            path_mtu: self.mtu.into(),
            dest_qp_num: self.remote_qp,
            sq_psn: self.send_psn,
            rq_psn: self.receive_psn,
            timeout: self.timeout,
            retry_cnt: self.retries,
            rnr_retry: self.rnr_retries,
            min_rnr_timer: self.rnr_timer,
            qp_access_flags: access as c_int,
            ..Default::default()
        }
    }
}

/// A consumer's request to modify a queue pair.
pub struct Change<'a> {
    pub(crate) raw: &'a sys::ib_qp_attr,
    pub(crate) mask: sys::ib_qp_attr_mask,
    pub(crate) kind: sys::ib_qp_type,
    pub(crate) limits: &'a Description,
}

impl Change<'_> {
    fn has(&self, attribute: sys::ib_qp_attr_mask) -> bool {
        self.mask & attribute != 0
    }

    /// Whether this resets the queue pair.
    pub fn resets(&self) -> bool {
        self.has(sys::IB_QP_STATE) && self.raw.qp_state == sys::IB_QPS_RESET
    }

    /// Works out what becomes of a queue pair, or fails if verbs do not allow the change.
    pub fn apply(&self, state: State, mut new: Attributes) -> Result<(State, Attributes)> {
        let raw = self.raw;
        let next = if self.has(sys::IB_QP_STATE) {
            State::from_raw(raw.qp_state)?
        } else {
            state
        };
        if self.mask & !sys::IB_QP_ATTR_STANDARD_BITS != 0 || self.has(sys::IB_QP_ALT_PATH) {
            return Err(EOPNOTSUPP);
        }
        // SAFETY: The states and the type, which index a table, are all valid.
        let allowed =
            unsafe { sys::ib_modify_qp_is_ok(state as u32, next as u32, self.kind, self.mask) };
        if !allowed
            || self.has(sys::IB_QP_CUR_STATE) && raw.cur_qp_state != state as u32
            || self.has(sys::IB_QP_PORT) && raw.port_num != port::NUMBER
        {
            return Err(EINVAL);
        }
        if self.resets() {
            return Ok((next, Attributes::default()));
        }

        macro_rules! copy {
            ($($bit:ident: $field:ident = $value:expr $(, if in $valid:expr)?;)+) => {$(
                if self.has(sys::$bit) {
                    new.$field = $value;
                    $(if !$valid.contains(&new.$field) {
                        return Err(EINVAL);
                    })?
                }
            )+};
        }
        copy! {
            IB_QP_PKEY_INDEX: pkey_index = raw.pkey_index, if in 0..self.limits.pkeys;
            IB_QP_QKEY: qkey = raw.qkey;
            IB_QP_AV: path = Path::from_raw(&raw.ah_attr);
            IB_QP_PATH_MTU: mtu = raw.path_mtu.try_into()?, if in 1..=5;
            IB_QP_DEST_QPN: remote_qp = raw.dest_qp_num, if in 0..1 << 24;
            IB_QP_SQ_PSN: send_psn = raw.sq_psn;
            IB_QP_RQ_PSN: receive_psn = raw.rq_psn;
            IB_QP_TIMEOUT: timeout = raw.timeout, if in 0..32;
            IB_QP_RETRY_CNT: retries = raw.retry_cnt, if in 0..8;
            IB_QP_RNR_RETRY: rnr_retries = raw.rnr_retry, if in 0..8;
            IB_QP_MIN_RNR_TIMER: rnr_timer = raw.min_rnr_timer, if in 0..32;
            IB_QP_ACCESS_FLAGS: remote_write =
                raw.qp_access_flags as u32 & sys::IB_ACCESS_REMOTE_WRITE != 0;
        }
        Ok((next, new))
    }
}

// SPDX-License-Identifier: GPL-2.0

//! Work requests of every kind, in a form that can be chained.

use crate::{regions::Regions, Arguments};
use kernel::prelude::*;

/// Each kind starts with its link to the next.
#[repr(C)]
pub(crate) union Request {
    next: *mut Self,
    receive: sys::ib_recv_wr,
    plain: sys::ib_send_wr,
    datagram: sys::ib_ud_wr,
    write: sys::ib_rdma_wr,
    register: sys::ib_reg_wr,
}

impl Request {
    pub(crate) fn receive(id: u64, sges: &mut [sys::ib_sge]) -> Self {
        let mut receive = sys::ib_recv_wr {
            sg_list: sges.as_mut_ptr(),
            num_sge: sges.len() as c_int,
            ..Default::default()
        };
        receive.__bindgen_anon_1.wr_id = id;
        Self { receive }
    }

    /// The kind follows from the arguments that are given.
    pub(crate) fn send(
        id: u64,
        sges: &mut [sys::ib_sge],
        arguments: Arguments<'_>,
        ah: *mut sys::ib_ah,
        regions: &Regions,
    ) -> Result<Self> {
        let header = |opcode, key| {
            let mut wr = sys::ib_send_wr {
                sg_list: sges.as_ptr().cast_mut(),
                num_sge: sges.len() as c_int,
                opcode,
                send_flags: arguments.or_zero("flags"),
                ..Default::default()
            };
            (wr.__bindgen_anon_1.wr_id, wr.ex.invalidate_rkey) = (id, key);
            wr
        };
        Ok(if let Some(key) = arguments.get("register") {
            let register = sys::ib_reg_wr {
                wr: header(sys::IB_WR_REG_MR, 0),
                mr: regions.raw(arguments)?,
                key,
                access: arguments.or_zero("access"),
            };
            Self { register }
        } else if let Some(key) = arguments.get("invalidate") {
            let plain = header(sys::IB_WR_LOCAL_INV, key);
            Self { plain }
        } else if let Some(key) = arguments.get("remote_invalidate") {
            let plain = header(sys::IB_WR_SEND_WITH_INV, key);
            Self { plain }
        } else if let Some(remote_addr) = arguments.get("remote_address") {
            let write = sys::ib_rdma_wr {
                wr: header(sys::IB_WR_RDMA_WRITE, 0),
                remote_addr,
                rkey: arguments.or_zero("rkey"),
            };
            Self { write }
        } else {
            let datagram = sys::ib_ud_wr {
                wr: header(sys::IB_WR_SEND, 0),
                ah,
                remote_qpn: arguments.or_zero("qp"),
                remote_qkey: arguments.or_zero("qkey"),
                ..Default::default()
            };
            Self { datagram }
        })
    }

    /// Links each request to the one after it, and returns the first.
    pub(crate) fn link(chain: &mut [Self]) -> Option<*mut Self> {
        chain.iter_mut().rev().fold(None, |next, request| {
            request.next = next.unwrap_or(core::ptr::null_mut());
            Some(core::ptr::from_mut(request))
        })
    }
}

// SPDX-License-Identifier: GPL-2.0

//! Send requests: posting them, and carrying them out.

use crate::{
    ah::{AhObject, Handle},
    errno,
    qp::{Qp, Queues, Shared},
    queue::{post_chain, Locked},
    Path, Provider, Report, Service, Status,
};
use kernel::{prelude::*, sync::Arc};

/// Where a datagram goes.
#[derive(Clone, Copy)]
pub struct Datagram {
    /// Absent if the address handle has been destroyed, or is of another protection domain.
    pub path: Option<Path>,
    /// The destination queue pair.
    pub qp: u32,
    /// The Q_Key as the consumer gave it.
    pub qkey: u32,
    /// Meaningful on QP1 only.
    pub pkey_index: u16,
    /// Whether the adapter is to fill in the IP checksums.
    pub checksum: bool,
}

/// What a send request asks for.
#[derive(Clone, Copy)]
pub enum Operation {
    /// A send on an unreliable datagram or management queue pair.
    Datagram(Datagram),
    /// A send on a reliable connection.
    Send,
    /// An RDMA WRITE; see [`Sending::write_to`].
    Write,
}

enum Target {
    Datagram {
        handle: Arc<Handle>,
        qp: u32,
        qkey: u32,
        pkey_index: u16,
    },
    Peer,
    Memory {
        address: u64,
        key: u32,
    },
}

pub(crate) struct Details {
    target: Target,
    flags: sys::ib_send_flags,
}

impl Details {
    /// # Safety
    ///
    /// `request` must be one that a consumer is posting to `qp`.
    #[inline]
    unsafe fn parse(qp: &Shared, request: *const sys::ib_send_wr) -> Result<Self> {
        // SAFETY: The caller guarantees the request.
        let (opcode, flags) = unsafe { ((*request).opcode, (*request).send_flags) };
        if flags & !qp.known_flags != 0 {
            return Err(EINVAL);
        }
        let target = match (qp.service, opcode) {
            (Service::Reliable, sys::IB_WR_SEND) => Target::Peer,
            (Service::Reliable, sys::IB_WR_RDMA_WRITE) => {
                // SAFETY: A request with this opcode is the start of an `ib_rdma_wr`.
                let request = unsafe { &*request.cast::<sys::ib_rdma_wr>() };
                Target::Memory {
                    address: request.remote_addr,
                    key: request.rkey,
                }
            }
            (_, sys::IB_WR_SEND) => {
                // SAFETY: A request on such a queue pair is the start of an `ib_ud_wr`.
                let request = unsafe { &*request.cast::<sys::ib_ud_wr>() };
                if request.ah.is_null() {
                    return Err(EINVAL);
                }
                Target::Datagram {
                    // SAFETY: The consumer names a live handle of this device.
                    handle: unsafe { AhObject::get(request.ah) }.clone(),
                    qp: request.remote_qpn,
                    qkey: request.remote_qkey,
                    pkey_index: request.pkey_index,
                }
            }
            _ => return Err(EINVAL),
        };
        Ok(Self {
            target,
            flags: flags | qp.implied_flags,
        })
    }
}

/// # Safety
///
/// Only for the RDMA core to call.
pub(crate) unsafe extern "C" fn post<P: Provider>(
    raw: *mut sys::ib_qp,
    chain: *const sys::ib_send_wr,
    refused: *mut *const sys::ib_send_wr,
) -> c_int {
    // SAFETY: The core passes a live queue pair of our device.
    let (provider, qp) = unsafe { Qp::<P>::from_raw(raw) };
    let mut queue = qp.shared.send.lock();
    let post = |request: *const sys::ib_send_wr| {
        provider.admit_send(&qp.context)?;
        // SAFETY: The request is of the consumer's chain, and posting lends its buffers.
        unsafe {
            let details = Details::parse(&qp.shared, request)?;
            let inline = details.flags & sys::IB_SEND_INLINE != 0;
            let sges = ((*request).sg_list.cast_const(), (*request).num_sge);
            queue.post((*request).__bindgen_anon_1.wr_id, sges, inline, details)?;
            Ok((*request).next.cast_const())
        }
    };
    // SAFETY: The core never passes null for `refused`.
    let (count, result) = unsafe { post_chain(chain, refused, post) };
    drop(queue);
    if count > 0 {
        provider.sends_posted(&qp.context, count);
    }
    errno(result)
}

/// The oldest unfinished request of a send queue, which is locked meanwhile. Dropping this leaves
/// the request where it is.
pub struct Sending<'a> {
    qp: &'a Shared,
    queue: Locked<'a, Details>,
    operation: Operation,
    flags: sys::ib_send_flags,
}

impl Queues {
    /// Looks at the oldest unfinished send request. Lock this before any [`crate::Receiving`].
    pub fn next_send(&self) -> Option<Sending<'_>> {
        let qp = &*self.0;
        let queue = qp.send.lock();
        let Details { ref target, flags } = *queue.oldest()?;
        let operation = match *target {
            Target::Datagram {
                ref handle,
                qp: number,
                qkey,
                pkey_index,
            } => Operation::Datagram(Datagram {
                path: handle.path(qp.send.shape.keys),
                qp: number,
                qkey,
                pkey_index,
                checksum: flags & sys::IB_SEND_IP_CSUM != 0,
            }),
            Target::Peer => Operation::Send,
            Target::Memory { .. } => Operation::Write,
        };
        Some(Sending {
            qp,
            queue,
            operation,
            flags,
        })
    }
}

impl Sending<'_> {
    /// What to do.
    pub fn operation(&self) -> Operation {
        self.operation
    }

    /// Whether the message asks for a solicited event where it arrives.
    pub fn solicited(&self) -> bool {
        self.flags & sys::IB_SEND_SOLICITED != 0
    }

    /// Whether the post has copied the message.
    pub fn is_inline(&self) -> bool {
        self.flags & sys::IB_SEND_INLINE != 0
    }

    /// The length of the message.
    pub fn size(&self) -> usize {
        self.queue.size()
    }

    /// Fills `out` with the message, from `offset` on.
    pub fn read(&self, offset: usize, out: &mut [u8]) -> Result<(), Status> {
        self.queue.read(offset, out)
    }

    /// Stores `data` at `offset` in the memory that an RDMA WRITE names, if its key is one of
    /// `responder`.
    pub fn write_to(&self, responder: &Queues, offset: usize, data: &[u8]) -> Result<(), Status> {
        let Some(&Target::Memory { address, key }) = self.queue.oldest().map(|it| &it.target)
        else {
            return Err(Status::LocalOperation);
        };
        if offset.saturating_add(data.len()) > self.size() {
            return Err(Status::LocalLength);
        }
        let shape = &responder.0.receive.shape;
        // Destruction waits for this lock, and the domain outlives the queue pair.
        let _alive = responder.0.receive.lock();
        if shape.keys.remote != Some(key) || responder.0.is_destroyed() {
            return Err(Status::RemoteAccess);
        }
        let memory = shape.addressing.resolve(address).wrapping_add(offset);
        // SAFETY: The responder's consumer has opened its memory to whoever has this key, and the
        // range is within what the requester's consumer named.
        unsafe { sys::rs_memcpy(memory.cast(), data.as_ptr().cast(), data.len()) };
        Ok(())
    }

    /// Gives the request back to the consumer.
    pub fn complete(mut self, result: Result<(), Status>) -> Report {
        if result.is_ok() && self.flags & sys::IB_SEND_SIGNALED == 0 {
            self.queue.finish_silently();
            return Report::Silent;
        }
        let completion = result.map(|()| sys::ib_wc {
            opcode: match self.operation {
                Operation::Write => sys::IB_WC_RDMA_WRITE,
                _ => sys::IB_WC_SEND,
            },
            ..Default::default()
        });
        // SAFETY: The queue and the completion queue are those of this queue pair.
        unsafe {
            self.qp
                .complete(&mut self.queue, &self.qp.send_cq, completion, false)
        }
    }
}

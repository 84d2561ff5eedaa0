// SPDX-License-Identifier: GPL-2.0

//! Send requests: posting them, and carrying them out.

use crate::{
    ah::{AhObject, Handle},
    errno, mr,
    qp::{Qp, Queues, Shared},
    queue::{post_chain, Locked},
    region::{Access, Binding, Extent},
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
    Send {
        /// A key that the responder is to invalidate; see [`crate::Receiving::invalidate`].
        invalidate: Option<u32>,
    },
    /// An RDMA WRITE; see [`Sending::write_to`].
    Write,
    /// A registration or an invalidation, which sends nothing; see [`Sending::manage_memory`].
    Local,
}

enum Target {
    Datagram {
        handle: Arc<Handle>,
        qp: u32,
        qkey: u32,
        pkey_index: u16,
    },
    Peer {
        invalidate: Option<u32>,
    },
    Memory {
        address: u64,
        key: u32,
    },
    Register(Binding, Access),
    Invalidate(u32),
}

pub(crate) struct Details {
    target: Target,
    flags: sys::ib_send_flags,
}

impl Details {
    /// Also returns the number of SGEs, which is not read from a request that has no data.
    ///
    /// # Safety
    ///
    /// `request` must be one that a consumer is posting to `qp`.
    #[inline]
    unsafe fn parse(qp: &Shared, request: *const sys::ib_send_wr) -> Result<(Self, c_int)> {
        // SAFETY: The caller guarantees the request.
        let (opcode, flags) = unsafe { ((*request).opcode, (*request).send_flags) };
        if flags & !qp.known_flags != 0 {
            return Err(EINVAL);
        }
        let flags = flags | qp.implied_flags;
        // SAFETY: The caller guarantees the request, and the union consists of integers.
        let named_key = || unsafe { (*request).ex.invalidate_rkey };
        let target = match (qp.service, opcode) {
            (Service::Reliable, sys::IB_WR_SEND) => Target::Peer { invalidate: None },
            (Service::Reliable, sys::IB_WR_SEND_WITH_INV) => Target::Peer {
                invalidate: Some(named_key()),
            },
            (Service::Reliable, sys::IB_WR_RDMA_WRITE) => {
                // SAFETY: A request with this opcode is the start of an `ib_rdma_wr`.
                let request = unsafe { &*request.cast::<sys::ib_rdma_wr>() };
                Target::Memory {
                    address: request.remote_addr,
                    key: request.rkey,
                }
            }
            (Service::Reliable, sys::IB_WR_REG_MR) if flags & sys::IB_SEND_INLINE == 0 => {
                // SAFETY: A request with this opcode is the start of an `ib_reg_wr`.
                let (binding, access) = unsafe { mr::parse(&*request.cast()) }?;
                let target = Target::Register(binding, access);
                return Ok((Self { target, flags }, 0));
            }
            (Service::Reliable, sys::IB_WR_LOCAL_INV) => {
                let target = Target::Invalidate(named_key());
                return Ok((Self { target, flags }, 0));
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
        // SAFETY: The caller guarantees the request.
        Ok((Self { target, flags }, unsafe { (*request).num_sge }))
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
            let (details, count) = Details::parse(&qp.shared, request)?;
            let inline = details.flags & sys::IB_SEND_INLINE != 0;
            let sges = ((*request).sg_list.cast_const(), count);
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
            Target::Peer { invalidate } => Operation::Send { invalidate },
            Target::Memory { .. } => Operation::Write,
            Target::Register(..) | Target::Invalidate(_) => Operation::Local,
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

    /// Carries out an [`Operation::Local`].
    pub fn manage_memory(&self) -> Result<(), Status> {
        let regions = &self.qp.send.regions;
        match self.target() {
            Some(&Target::Register(binding, access)) => regions
                .register(binding, access)
                .ok_or(Status::MemoryManagement),
            Some(&Target::Invalidate(key)) => regions.invalidate(key, false),
            _ => Err(Status::LocalOperation),
        }
    }

    fn target(&self) -> Option<&Target> {
        self.queue.oldest().map(|details| &details.target)
    }

    /// Stores `data` at `offset` in the memory that an RDMA WRITE names, if its key is one of
    /// `responder` and allows the whole write.
    pub fn write_to(&self, responder: &Queues, offset: usize, data: &[u8]) -> Result<(), Status> {
        let Some(&Target::Memory { address, key }) = self.target() else {
            return Err(Status::LocalOperation);
        };
        let length = self.size();
        if offset.saturating_add(data.len()) > length {
            return Err(Status::LocalLength);
        }
        let (shape, regions) = (&responder.0.receive.shape, &responder.0.receive.regions);
        // Destruction waits for this lock, and the domain outlives the queue pair.
        let _alive = responder.0.receive.lock();
        if responder.0.is_destroyed() {
            return Err(Status::RemoteAccess);
        }
        let store = |memory: *mut u8, at: usize, len: usize| {
            // SAFETY: The responder's consumer has opened the memory to whoever has this key. The
            // piece lies within `data`, and within what the requester's consumer named.
            unsafe { sys::rs_memcpy(memory.cast(), data.as_ptr().add(at).cast(), len) }
        };
        if shape.keys.remote == Some(key) {
            store(
                shape.addressing.resolve(address).wrapping_add(offset),
                0,
                data.len(),
            );
            return Ok(());
        }
        let extent = Extent {
            key,
            address,
            length,
        };
        regions
            .walk(extent, Access::REMOTE_WRITE, (offset, data.len()), store)
            .ok_or(Status::RemoteAccess)
    }

    /// Gives the request back to the consumer.
    pub fn complete(mut self, result: Result<(), Status>) -> Report {
        if result.is_ok() && self.flags & sys::IB_SEND_SIGNALED == 0 {
            self.queue.finish_silently();
            return Report::Silent;
        }
        let completion = result.map(|()| sys::ib_wc {
            opcode: match self.target() {
                Some(Target::Memory { .. }) => sys::IB_WC_RDMA_WRITE,
                Some(Target::Register(..)) => sys::IB_WC_REG_MR,
                Some(Target::Invalidate(_)) => sys::IB_WC_LOCAL_INV,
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

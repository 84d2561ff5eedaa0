// SPDX-License-Identifier: GPL-2.0

//! Addressing on RoCE v2: source GIDs, and the next hop to a destination.

use core::{net::Ipv4Addr, ptr::NonNull};
use kernel::{
    error::{from_err_ptr, to_result},
    prelude::*,
    sync::{
        atomic::{Acquire, Atomic, Release},
        rcu, Arc,
    },
    time::Delta,
    types::Opaque,
};
use netdev::lower::LowerDevice;
use support::work::Waker;

use crate::{Gid, Path, Port, PortAttributes};

/// A counted reference to a RoCE v2 entry of a port's GID table.
///
/// It keeps the entry's memory, not its use: sends from an entry that was deleted fail.
pub struct SourceGid {
    raw: NonNull<sys::ib_gid_attr>,
    pub(crate) port: Port,
}

// SAFETY: The reference can be dropped on any thread.
unsafe impl Send for SourceGid {}
// SAFETY: What we read of an entry never changes, but for `ndev`, which the core reads for us.
unsafe impl Sync for SourceGid {}

impl SourceGid {
    /// The entries that `port` has now.
    pub fn all<'a>(port: &'a Port, attributes: &PortAttributes) -> impl Iterator<Item = Self> + 'a {
        (0..attributes.gid_table_len).filter_map(|index| {
            // SAFETY: The port is valid. The call checks the index, and returns a reference.
            let raw = unsafe { sys::rdma_get_gid_attr(port.device.as_raw(), port.number, index) };
            let entry = Self {
                raw: NonNull::new(from_err_ptr(raw.cast_mut()).ok()?)?,
                port: port.clone(),
            };
            // SAFETY: We own a reference.
            let kind = unsafe { (*entry.as_raw()).gid_type };
            (kind == sys::IB_GID_TYPE_ROCE_UDP_ENCAP).then_some(entry)
        })
    }

    pub(crate) fn as_raw(&self) -> *const sys::ib_gid_attr {
        self.raw.as_ptr()
    }

    pub(crate) fn index(&self) -> u16 {
        // SAFETY: We own a reference.
        unsafe { (*self.as_raw()).index }
    }

    /// The GID.
    pub fn gid(&self) -> Gid {
        // SAFETY: We own a reference.
        Gid::from_raw(unsafe { (*self.as_raw()).gid })
    }

    /// The device that has this address, unless the entry was deleted.
    pub fn netdev(&self) -> Option<LowerDevice> {
        let _rcu = rcu::read_lock();
        // SAFETY: We own a reference. The entry holds its device for an RCU grace period.
        unsafe {
            let device = from_err_ptr(sys::rdma_read_gid_attr_ndev_rcu(self.as_raw())).ok()?;
            sys::dev_hold(device);
            LowerDevice::from_held(device)
        }
    }
}

impl PartialEq for SourceGid {
    /// An address that is removed and added again makes another entry.
    fn eq(&self, other: &Self) -> bool {
        self.raw == other.raw
    }
}

impl Clone for SourceGid {
    fn clone(&self) -> Self {
        // SAFETY: We own a reference.
        unsafe { sys::rdma_hold_gid_attr(self.as_raw()) };
        Self {
            raw: self.raw,
            port: self.port.clone(),
        }
    }
}

impl Drop for SourceGid {
    fn drop(&mut self) {
        // SAFETY: We own a reference.
        unsafe { sys::rdma_put_gid_attr(self.as_raw()) }
    }
}

/// # Invariants
///
/// The core owns `answer` until `status` is no longer `PENDING`.
#[pin_data]
struct Request {
    #[pin]
    answer: Opaque<sys::rdma_dev_addr>,
    status: Atomic<i32>,
    destination: Ipv4Addr,
    source: SourceGid,
    waker: Arc<Waker>,
}

/// One request to the core. Dropping it cancels it.
struct Attempt(Pin<KBox<Request>>);

// SAFETY: A request can be read and cancelled from any thread.
unsafe impl Send for Attempt {}

impl Attempt {
    const PENDING: i32 = 1;

    fn start(
        source: &SourceGid,
        destination: Ipv4Addr,
        timeout: Delta,
        waker: Arc<Waker>,
    ) -> Result<Self> {
        let socket_address = |address: Ipv4Addr| sys::sockaddr_in {
            sin_family: sys::AF_INET as u16,
            sin_addr: sys::in_addr {
                s_addr: u32::from_ne_bytes(address.octets()),
            },
            ..Default::default()
        };
        let mut from = socket_address(source.gid().to_ipv4().ok_or(EAFNOSUPPORT)?);
        let to = socket_address(destination);
        let request = Request {
            answer: Opaque::new(sys::rdma_dev_addr {
                // Required, but replaced by the namespace of the GID's device.
                net: &raw mut sys::init_net,
                sgid_attr: source.as_raw(),
                ..Default::default()
            }),
            status: Atomic::new(Self::PENDING),
            destination,
            source: source.clone(),
            waker,
        };
        let this = Self(KBox::pin(request, GFP_KERNEL)?);
        // SAFETY: Both addresses are copied. The request is pinned and holds the GID entry, and
        // `drop` cancels it.
        to_result(unsafe {
            sys::rdma_resolve_ip(
                (&raw mut from).cast(),
                (&raw const to).cast(),
                this.0.answer.get(),
                timeout.as_millis().try_into()?,
                Some(Self::answered),
                true,
                core::ptr::from_ref(&*this.0).cast_mut().cast(),
            )
        })?;
        Ok(this)
    }

    /// # Safety
    ///
    /// Only for the core to call, with the context that `start` gave it.
    unsafe extern "C" fn answered(
        status: c_int,
        _: *mut sys::sockaddr,
        _: *mut sys::rdma_dev_addr,
        context: *mut c_void,
    ) {
        // SAFETY: Cancelling waits for this call, so the request is alive.
        let request = unsafe { &*context.cast::<Request>() };
        request.status.store(status.min(0), Release);
        request.waker.wake();
    }

    fn outcome(&self) -> Option<Result<Path>> {
        let status = self.0.status.load(Acquire);
        (status != Self::PENDING).then(|| {
            to_result(status)?;
            // SAFETY: By the invariant, the core has finished with it.
            let answer = unsafe { &*self.0.answer.get() };
            let [a, b, c, d, e, f, ..] = answer.dst_dev_addr;
            Ok(Path {
                destination: Gid::from_ipv4(self.0.destination),
                mac: [a, b, c, d, e, f],
                hop_limit: answer.hoplimit.try_into()?,
            })
        })
    }
}

impl Drop for Attempt {
    fn drop(&mut self) {
        // SAFETY: This waits for a running callback, and does nothing if the request has ended.
        unsafe { sys::rdma_addr_cancel(self.0.answer.get()) }
    }
}

/// A look-up of the route and the neighbour that lead to an address. Dropping it cancels it.
///
/// The core asks the neighbour before it listens for the answer, and one that comes in between is
/// only found at the timeout. So this makes short attempts first, and longer ones after.
pub struct RouteQuery {
    attempt: Attempt,
    timeout_millis: i64,
}

impl RouteQuery {
    const FIRST_TIMEOUT_MILLIS: i64 = 2;
    /// All attempts together span the three ARP requests of a default underlay.
    const LAST_TIMEOUT_MILLIS: i64 = 2048;

    /// Starts a look-up, which will wake `waker` whenever it needs to be [polled](Self::poll).
    pub fn start(source: &SourceGid, destination: Ipv4Addr, waker: Arc<Waker>) -> Result<Self> {
        Self::attempt(source, destination, Self::FIRST_TIMEOUT_MILLIS, waker)
    }

    fn attempt(
        source: &SourceGid,
        destination: Ipv4Addr,
        timeout_millis: i64,
        waker: Arc<Waker>,
    ) -> Result<Self> {
        let attempt = Attempt::start(
            source,
            destination,
            Delta::from_millis(timeout_millis),
            waker,
        )?;
        Ok(Self {
            attempt,
            timeout_millis,
        })
    }

    /// Moves the look-up on, and returns its outcome if it has ended.
    pub fn poll(&mut self) -> Option<Result<Path>> {
        let outcome = self.attempt.outcome()?;
        if outcome != Err(ETIMEDOUT) || self.timeout_millis >= Self::LAST_TIMEOUT_MILLIS {
            return Some(outcome);
        }
        let Request {
            source,
            destination,
            waker,
            ..
        } = &*self.attempt.0;
        match Self::attempt(source, *destination, self.timeout_millis * 4, waker.clone()) {
            Ok(next) => *self = next,
            Err(error) => return Some(Err(error)),
        }
        None
    }
}

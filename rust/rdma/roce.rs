// SPDX-License-Identifier: GPL-2.0

//! Finding the next hop to a destination, on RoCE v2.

use core::net::Ipv4Addr;
use kernel::{
    error::to_result,
    prelude::*,
    sync::{
        atomic::{Acquire, Atomic, Release},
        Arc,
    },
    time::Delta,
    types::Opaque,
};
use support::work::Flag;

use crate::{Gid, RocePath, SourceGid};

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
    news: Arc<Flag>,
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
        news: Arc<Flag>,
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
            news,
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
        request.news.raise();
    }

    fn outcome(&self) -> Option<Result<RocePath>> {
        let status = self.0.status.load(Acquire);
        (status != Self::PENDING).then(|| {
            to_result(status)?;
            // SAFETY: By the invariant, the core has finished with it.
            let answer = unsafe { &*self.0.answer.get() };
            let [a, b, c, d, e, f, ..] = answer.dst_dev_addr;
            Ok(RocePath {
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

    /// Starts a look-up, which will raise `news` whenever it needs to be [polled](Self::poll).
    pub fn start(source: &SourceGid, destination: Ipv4Addr, news: Arc<Flag>) -> Result<Self> {
        Self::attempt(source, destination, Self::FIRST_TIMEOUT_MILLIS, news)
    }

    fn attempt(
        source: &SourceGid,
        destination: Ipv4Addr,
        timeout_millis: i64,
        news: Arc<Flag>,
    ) -> Result<Self> {
        let attempt = Attempt::start(
            source,
            destination,
            Delta::from_millis(timeout_millis),
            news,
        )?;
        Ok(Self {
            attempt,
            timeout_millis,
        })
    }

    /// Moves the look-up on, and returns its outcome if it has ended.
    pub fn poll(&mut self) -> Option<Result<RocePath>> {
        let outcome = self.attempt.outcome()?;
        if outcome != Err(ETIMEDOUT) || self.timeout_millis >= Self::LAST_TIMEOUT_MILLIS {
            return Some(outcome);
        }
        let Request {
            source,
            destination,
            news,
            ..
        } = &*self.attempt.0;
        match Self::attempt(source, *destination, self.timeout_millis * 4, news.clone()) {
            Ok(next) => *self = next,
            Err(error) => return Some(Err(error)),
        }
        None
    }
}

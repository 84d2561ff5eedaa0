// SPDX-License-Identifier: GPL-2.0

//! Reliable connections over `rdma_cm` with fast registration: the kernel's [`Link`].
//!
//! This is apart from `rdma` so that only the modules that use it depend on `rdma_cm.ko`.
//!
//! Each channel has its own protection domain, so no peer can use a key given to another. A lent
//! buffer comes back when a successful completion covers its last request, which for a sink is the
//! invalidation, or when its queue pair and its region have been destroyed. Everything may sleep.
//!
//! [`Link`]: lnd_proto::fabric::Link

mod buffer;
mod chain;
mod endpoint;
mod id;
mod link;
mod queues;
mod regions;

pub use buffer::Buffer;
pub use endpoint::{Endpoint, Options};
pub use link::Channel;
pub use regions::Loan;

use kernel::prelude::*;

const __LOG_PREFIX: &[u8] = b"lnd_rs\0";
/// What `rdma resource` shows.
const OWNER: &CStr = c"lnd_rs";

fn named(error: Error) -> lnd_proto::Error {
    match error == ENOMEM {
        true => lnd_proto::Error::NoMemory,
        false => lnd_proto::Error::Device {
            errno: -error.to_errno(),
        },
    }
}

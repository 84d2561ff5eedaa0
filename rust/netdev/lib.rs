// SPDX-License-Identifier: GPL-2.0

//! Safe abstractions for network drivers.
//!
//! A driver implements [`Driver`], holds a [`Device`], and is live while its [`Registration`] is.

mod allocation;
pub mod checksum;
mod context;
mod device;
pub mod ethtool;
pub mod genl;
pub mod kind;
pub mod lower;
pub mod napi;
pub mod notifier;
mod operations;
pub mod page_pool;
pub mod received;
mod refusal;
mod registration;
pub mod skb;
pub mod sysfs;
pub mod trace;
mod upper;

pub use allocation::Blank;
pub use context::{Rtnl, Softirq};
pub use device::{Config, Device, Level, TxGuard, TxQueue};
pub use operations::{Driver, Statistics};
pub use refusal::Refusal;
pub use registration::{Placement, Registration};

/// The hardware type of IP over InfiniBand.
pub const ARPHRD_INFINIBAND: u16 = sys::ARPHRD_INFINIBAND as u16;

/// Whether a message that traffic can cause may be logged now.
pub fn ratelimit() -> bool {
    // SAFETY: There are no preconditions.
    unsafe { sys::net_ratelimit() != 0 }
}

// SPDX-License-Identifier: GPL-2.0

//! A safe layer over as much of libibverbs and librdmacm as a reliable connection needs.
//!
//! A [`Buffer`] moves into a [`QueuePair`] when the adapter gets to use it, and comes back only once
//! no request reads it and no key opens it. Every object holds those that it was made from, so they
//! can be dropped in any order. None can leave its thread.

mod cells;
pub mod cm;
mod completion;
mod device;
mod error;
mod loans;
mod memory;
mod queue_pair;
mod sends;
mod window;

#[allow(
    warnings,
    missing_docs,
    clippy::all,
    clippy::undocumented_unsafe_blocks
)]
mod sys {
    include!(concat!(env!("OUT_DIR"), "/bindings.rs"));
}

pub use completion::{Events, Fired};
pub use device::{Device, Domain, Statistics};
pub use error::{Error, Result};
pub use loans::{Access, Claim, Grant, Source};
pub use memory::Buffer;
pub use queue_pair::{Completion, QueuePair, Shape};
pub use sends::Target;
pub use window::WindowType;

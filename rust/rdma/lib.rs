// SPDX-License-Identifier: GPL-2.0

//! Safe abstractions for consumers of RDMA verbs.
//!
//! Every object keeps alive what it was made from, up to the [`Device`], whose removal waits for
//! them all. Making or dropping one may sleep, except that an [`AddressHandle`] can be dropped
//! anywhere.
//!
//! A buffer moves into a queue when it is posted. It comes back from a completion that covers it,
//! from a queue pair that has been reset or from a shared queue that has been destroyed, and by no
//! other way.

mod address;
pub mod client;
pub mod cm;
mod completion;
mod device;
mod dma;
pub mod event;
mod gid;
mod pair;
mod path;
mod protection;
pub mod rc;
pub mod roce;
pub mod sa;
pub mod send;
mod source;
pub mod ud;

pub use address::AddressHandle;
pub use completion::{CompletionHandler, CompletionQueue, ReceiveInterrupt};
pub use device::{Device, Port, PortAttributes, PortState};
pub use dma::{Cell, Cells};
pub use gid::Gid;
pub use pair::Direction;
pub use path::{InfinibandPath, Path, RocePath};
pub use protection::ProtectionDomain;
pub use source::SourceGid;

const __LOG_PREFIX: &[u8] = b"rdma_rs\0";

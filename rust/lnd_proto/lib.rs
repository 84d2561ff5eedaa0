// SPDX-License-Identifier: GPL-2.0

//! Lustre's o2iblnd protocol, version 0x12, and as much of LNet as a transport needs.
//!
//! The crate does no I/O and takes no lock. Whoever runs it supplies a [`fabric::Fabric`], and calls
//! [`node::Node::turn`] from one thread whenever that has news or the node's alarm is due.
//!
//! From the bottom up: [`wire`] is the codec; [`negotiation`], [`credits`] and [`sends`] are the
//! rules of one connection; [`transport`] moves PUTs and GETs among peers; and [`node`] adds the
//! services that every node has, and the commands of [`control`].

#![cfg_attr(feature = "cargo", no_std)]
#![forbid(unsafe_code)]

#[cfg(feature = "cargo")]
extern crate alloc;

mod arena;
pub mod bench;
pub mod control;
pub mod credits;
mod directory;
mod error;
pub mod fabric;
pub mod gang;
pub mod negotiation;
mod nid;
pub mod node;
pub mod pattern;
pub mod ping;
pub mod pool;
pub mod selftest;
pub mod sends;
pub mod transport;
pub mod tunables;
pub mod wire;

pub use error::{Error, Violation};
pub use nid::{NetworkName, Nid, NidError};

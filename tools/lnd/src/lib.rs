// SPDX-License-Identifier: GPL-2.0

//! A node that speaks Lustre's o2iblnd protocol from userspace, with no kernel module of ours.
//!
//! ```no_run
//! let mut peer = lnd::Peer::dial(&lnd::Config::on("ib0"))?;
//! let pong = peer.ping("192.0.2.2@o2ib".parse()?)?;
//! println!("{} answered in {} ns", pong.nid, pong.nanoseconds);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! A [`Peer`] has no thread, and works only during its calls. One that [listens](Peer::listen) gives
//! the PUTs and GETs of others to a [`Service`], of which [`files`] has one. `examples/mailbox.rs`
//! shows both sides.

mod config;
mod error;
mod fabric;
pub mod files;
mod gang;
mod hub;
mod link;
mod peer;
mod service;

pub use config::{Config, ConnectionConfig, Windows, address_of};
pub use error::{Error, Result};
pub use gang::Gang;
pub use lnd_proto::{
    Error as TransferError, NetworkName, Nid, control,
    gang::{Fault, Plan},
    transport::{Confirmation, Offer, Operation},
    wire::Match,
};
pub use peer::{Peer, span};
pub use service::Service;
pub use verbs::{Buffer, Events, Statistics, WindowType};

/// A part of a [`Buffer`], which it owns.
pub type Span = lnd_proto::pool::Span<Buffer>;
/// The buffers with which a [`Service`] answers.
pub type Pool = lnd_proto::pool::Pool<fabric::Verbs>;
/// The end of an operation from [`Peer::start`], whose number is the tag.
pub type Done = lnd_proto::transport::Done<Buffer, u64>;

// SPDX-License-Identifier: GPL-2.0

//! Moving files: a [`Server`] for a directory, and [`put`] and [`get`] for its clients.
//!
//! With several servers a file is striped: each holds a header and every Nth piece, under the same
//! name. The servers know nothing of that.

mod client;
mod coverage;
mod directory;
mod partial;
mod protocol;
mod server;
mod session;
mod stripes;

use std::hash::{BuildHasher, RandomState};

pub use client::{Remote, get, put};
pub use server::{Server, serve};

fn random() -> u64 {
    RandomState::new().hash_one(())
}

// SPDX-License-Identifier: GPL-2.0

//! What the tests run on.

pub mod cluster;
pub mod memory;
pub mod network;
pub mod port;
pub mod random;
pub mod raw;

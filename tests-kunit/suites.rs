// SPDX-License-Identifier: GPL-2.0

//! KUnit suites for the logic that needs no device. They run when this module is loaded.

use kernel::prelude::*;

// The driver's own files. Each suite uses only a part of them.
#[allow(dead_code)]
#[path = "../rust/ipoib/link/roce/mapping.rs"]
mod mapping;
#[path = "../rust/ipoib/port_list.rs"]
mod port_list;
#[allow(dead_code)]
#[path = "../rust/ipoib/table.rs"]
mod table;
#[path = "../rust/ipoib/tunables.rs"]
mod tunables;
#[path = "../rust/lnd/vector.rs"]
mod vector;
#[path = "../rust/ipoib/moderation/window.rs"]
mod window;
#[allow(dead_code)]
#[path = "../rust/ipoib/wire.rs"]
mod wire;

mod address_tests;
mod checksum_tests;
mod gang_tests;
mod lnd_tests;
mod moderation_tests;
mod ring_tests;
mod table_tests;
mod tunable_tests;

module! {
    type: Suites,
    name: "ipoib_rs_kunit",
    description: "KUnit suites of ipoib-rs",
    license: "GPL",
}

struct Suites;

impl kernel::Module for Suites {
    fn init(_: &'static ThisModule) -> Result<Self> {
        Ok(Self)
    }
}

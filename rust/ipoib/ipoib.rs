// SPDX-License-Identifier: GPL-2.0

//! IP over InfiniBand.

#![forbid(unsafe_code)]

use kernel::prelude::*;

module! {
    type: Ipoib,
    name: "ipoib_rs",
    description: "IP over InfiniBand",
    license: "GPL",
}

struct Ipoib;

impl kernel::Module for Ipoib {
    fn init(_module: &'static ThisModule) -> Result<Self> {
        Ok(Self)
    }
}

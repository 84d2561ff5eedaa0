// SPDX-License-Identifier: GPL-2.0

//! A kernel user of `rdma_cm`, for tests. It loads if it can connect to a listener of its own.
//!
//! The two ends are in different network namespaces, which userspace passes as open files.

#![deny(unsafe_code)]

#[expect(unsafe_code)]
mod handshake;

use kernel::prelude::*;
use netdev::lower::Namespace;

module! {
    type: Probe,
    name: "cm_probe",
    description: "Connection manager consumer for testing ipoib_rs",
    license: "GPL",
}

support::parameters! {
    client_fd = -1, "The network namespace to connect from";
    server_fd = -1, "The network namespace to listen in, on every address";
    address: Text = c"", "The IP address to connect to";
}

struct Probe;

impl kernel::Module for Probe {
    fn init(_: &'static ThisModule) -> Result<Self> {
        let client = Namespace::from_fd(client_fd.get())?;
        let server = Namespace::from_fd(server_fd.get())?;
        let interface = handshake::perform(&client, &server, address.get())?;
        pr_info!("accepted through interface {interface}\n");
        Ok(Self)
    }
}

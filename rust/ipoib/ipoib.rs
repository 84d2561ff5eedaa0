// SPDX-License-Identifier: GPL-2.0

//! IP over InfiniBand, with selective send signaling.
//!
//! A packet goes one way: `interface`, `tx`, `paths`, the send queue; and the receive queue, `rx`,
//! the stack. `control` starts and stops those, and `link` hides from it what kind of port it has.

#![forbid(unsafe_code)]

use kernel::{debugfs, prelude::*, sync::Arc};
use netdev::notifier::Subscription;
use rdma::client::{Client, Registration};

mod control;
mod events;
mod interface;
mod link;
mod paths;
mod port;
mod rx;
mod stats;
mod table;
mod tunables;
mod tx;
mod wire;

use events::Watchers;
use port::AttachedPort;
use tunables::Tunables;

module! {
    type: Module,
    name: "ipoib_rs",
    description: "IP over InfiniBand, with selective send signaling",
    license: "GPL",
}

support::parameters! {
    tx_signal_rate = 16, "Sends per completion: a power of two, 1 to send_queue_size (default 16)";
    send_queue_size = 128, "Send queue entries: a power of two, 128 to 8192 (default 128)";
    recv_queue_size = 256, "Receive queue entries: a power of two, 2 to 8192 (default 256)";
}

const NAME: &CStr = c"ipoib_rs";

struct Ipoib {
    tunables: Tunables,
    debugfs: debugfs::Dir,
    watchers: Arc<Watchers>,
}

impl Client for Ipoib {
    const NAME: &'static CStr = NAME;
    type Attachment = KVec<AttachedPort>;

    fn attach(&self, device: &Arc<rdma::Device>) -> Result<Self::Attachment> {
        let mut attached = KVec::new();
        for port in device.ports().filter(rdma::Port::is_roce_v2) {
            match AttachedPort::new(&port, self) {
                Ok(port) => attached.push(port, GFP_KERNEL)?,
                Err(error) => {
                    let (name, number) = (device.name()?, port.number());
                    pr_warn!("no interface for {} port {number}: {error:?}\n", &*name);
                }
            }
        }
        Ok(attached)
    }
}

struct Module {
    _client: Registration<Ipoib>,
    _notifier: Subscription<Watchers>,
}

impl kernel::Module for Module {
    fn init(_: &'static ThisModule) -> Result<Self> {
        let tunables = Tunables::new(
            send_queue_size.get(),
            recv_queue_size.get(),
            tx_signal_rate.get(),
        );
        send_queue_size.set(tunables.send_queue_size.try_into()?);
        recv_queue_size.set(tunables.recv_queue_size.try_into()?);
        tx_signal_rate.set(tunables.rate.get().try_into()?);

        let debugfs = debugfs::Dir::new(NAME);
        let watchers = Watchers::new()?;
        Ok(Self {
            _notifier: Subscription::new(watchers.clone())?,
            _client: Registration::new(Ipoib {
                tunables,
                debugfs,
                watchers,
            })?,
        })
    }
}

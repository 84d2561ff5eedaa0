// SPDX-License-Identifier: GPL-2.0

//! Connected mode (RFC 4755): the worker's side.
//!
//! As in `ib_ipoib`, a connection carries packets one way, from the side that asked for it. Two
//! peers thus have two, and it does not matter who asks first. `dialer` makes ours, which
//! `tx::connections` sends on; `acceptor` takes the peers', which `rx::connected` polls.

use kernel::{
    prelude::*,
    sync::Arc,
    time::{Delta, Instant, Monotonic},
};
use rdma::{cm::Greeting, rc::Endpoint};
use zerocopy_derive::Immutable;

use crate::{
    interface::Interface,
    link::Parameters,
    tx::{connections::Connections, sender::Sender},
    wire::Encapsulation,
};

mod acceptor;
mod dialer;

use acceptor::Acceptor;
use dialer::Dialer;

/// The largest MTU, on any adapter.
pub(crate) const MAX_MTU: u32 = 65520;
/// The largest TCP packet that we ask the stack for. Within the usual 64 KiB, one would hold only a
/// single segment of connected mode.
pub(crate) const LARGE_SEND: u32 = 256 << 10;
/// We close a connection of ours when a whole period passes without a packet on it.
const SWEEP_PERIOD: Delta = Delta::from_secs(300);

/// The largest MTU of connected mode on `device`, if it has that mode.
pub(crate) fn max_mtu(device: &rdma::Device) -> Option<u32> {
    // `ib_ipoib` leaves this much of its buffers unused.
    const SLACK: u32 = 16;
    Some(device.longest_message().checked_sub(SLACK)?.min(MAX_MTU))
}

/// Where the interface that has datagram queue pair `qpn` listens. This is Linux's prefix.
fn service_of(qpn: u32) -> u64 {
    0x1000_0000_0000_0000 | u64::from(qpn)
}

/// The private data of a request and of its reply.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Hello {
    qpn: [u8; 4],
    longest_message: [u8; 4],
}

impl Hello {
    fn of(interface: &Interface) -> Greeting {
        let mtu = max_mtu(interface.pair.port().device()).unwrap_or(0);
        zerocopy::transmute!(Self {
            qpn: interface.pair.number().to_be_bytes(),
            longest_message: (mtu + Encapsulation::LEN as u32).to_be_bytes(),
        })
    }

    fn longest_message(greeting: Greeting) -> u32 {
        let this: Self = zerocopy::transmute!(greeting);
        u32::from_be_bytes(this.longest_message)
    }
}

pub(crate) struct Connected {
    acceptor: Acceptor,
    dialer: Dialer,
    /// When the connections were last swept, or began. Absent while there are none.
    swept: Option<Instant<Monotonic>>,
}

impl Connected {
    /// Starts listening. The second result is for the transmit path.
    pub(crate) fn start(
        interface: &Arc<Interface>,
        parameters: &Parameters,
    ) -> Result<(KBox<Self>, KBox<Connections>)> {
        let endpoint = Endpoint {
            domain: interface.pair.domain().clone(),
            source: parameters.source.clone(),
            pkey: parameters.pkey,
            pkey_index: parameters.pkey_index,
            mtu: parameters.mtu,
        };
        let (dialer, connections) = Dialer::new(interface, endpoint.clone())?;
        let this = Self {
            acceptor: Acceptor::new(interface, endpoint)?,
            dialer,
            swept: None,
        };
        Ok((KBox::new(this, GFP_KERNEL)?, connections))
    }

    /// Does what is due, and returns when more is.
    pub(crate) fn maintain(&mut self, interface: &Arc<Interface>) -> Option<Delta> {
        if (self.swept.take_if(|at| at.elapsed() >= SWEEP_PERIOD)).is_some() {
            self.dialer.sweep(interface);
            self.acceptor.sweep();
        }
        let has_own = self.dialer.maintain(interface);
        let next_step = self.acceptor.maintain(interface);
        let next_sweep = (has_own || !self.acceptor.is_empty())
            .then(|| SWEEP_PERIOD - self.swept.get_or_insert_with(Instant::now).elapsed());
        [next_step, self.dialer.next_check(), next_sweep]
            .into_iter()
            .flatten()
            .min()
    }

    pub(crate) fn moderate(&mut self, interface: &Interface) {
        for inlet in self.acceptor.inlets() {
            inlet.moderate(interface);
        }
    }

    /// Closes every connection. `senders` are those that the transmit path had.
    pub(crate) fn stop(
        self,
        interface: &Interface,
        senders: impl Iterator<Item = (usize, KBox<Sender>)>,
    ) {
        self.acceptor.stop(interface);
        self.dialer.stop(interface, senders);
    }
}

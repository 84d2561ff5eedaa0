// SPDX-License-Identifier: GPL-2.0

//! A simulated InfiniBand fabric: adapters on one switch, for a subnet manager to bring up.
//!
//! An [`adapter`] takes verbs and rings the doorbell of the [`engine`]. A little later the engine
//! has the [`subnet`] carry out each request, as a [`datagram`] or over a [`reliable`] connection.
//! The subnet manager configures the [`port`]s and the [`switch`] through their agents ([`sma`]).
//!
//! Locks nest in this order: the subnet, a send queue, a receive queue, and then a completion
//! queue or a domain's regions.

#![forbid(unsafe_code)]

mod adapter;
mod checksum;
mod counters;
mod datagram;
mod debugfs;
mod engine;
mod faults;
mod mad;
mod node;
mod pma;
mod port;
mod qp;
mod reliable;
mod settings;
mod slot;
mod sma;
mod subnet;
mod switch;

use engine::Engine;
use kernel::{prelude::*, sync::Arc};
use provider::InterruptController;
use settings::Settings;
use slot::Slot;

module! {
    type: Hwsim,
    name: "ib_hwsim",
    description: "Simulated InfiniBand fabric",
    license: "GPL",
}

/// The fields are dropped in order: consumers still need the engine while they let go.
struct Hwsim {
    _files: support::debugfs::Directory,
    _slots: KVec<Arc<Slot>>,
    _engine: Engine,
}

impl kernel::Module for Hwsim {
    fn init(module: &'static ThisModule) -> Result<Self> {
        let settings = Settings::from_parameters()?;
        let engine = Engine::start(settings)?;
        let interrupts = Arc::new(InterruptController::new()?, GFP_KERNEL)?;
        let mut slots = KVec::new();
        for index in 0..settings.hcas {
            let slot = Slot::new(module, engine.fabric(), &interrupts, index)?;
            slot.plug()?;
            slots.push(slot, GFP_KERNEL)?;
        }
        Ok(Self {
            _files: debugfs::create(engine.fabric(), &slots)?,
            _slots: slots,
            _engine: engine,
        })
    }
}

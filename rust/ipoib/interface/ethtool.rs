// SPDX-License-Identifier: GPL-2.0

//! What `ethtool` shows and sets.

use kernel::{
    prelude::*,
    str::CString,
    sync::{atomic::Relaxed, Arc},
};
use netdev::{
    ethtool::{Coalescing, Ethtool, Rings, Statistic},
    Rtnl,
};

use super::Interface;
use crate::{stats, tunables::Tunables};

/// How `ethtool -i` describes the adapter.
pub(super) struct Labels {
    bus: CString,
    firmware: CString,
}

impl Labels {
    pub(super) fn new(adapter: &rdma::Device) -> Result<Self> {
        Ok(Self {
            bus: match adapter.parent() {
                Some(parent) => parent.name().try_into()?,
                None => adapter.name()?,
            },
            firmware: adapter.firmware_version()?,
        })
    }
}

impl From<Tunables> for Rings {
    fn from(tunables: Tunables) -> Self {
        Self {
            tx: tunables.send_queue_size,
            rx: tunables.recv_queue_size,
        }
    }
}

impl Ethtool for Interface {
    const NAME: &'static CStr = crate::NAME;
    const STATISTICS: &'static [Statistic<Self>] = stats::ETHTOOL;

    fn bus_info(&self) -> &CStr {
        &self.labels.bus
    }

    fn firmware_version(&self) -> &CStr {
        &self.labels.firmware
    }

    fn speed(&self) -> Option<u32> {
        self.attributes.lock().speed
    }

    fn rings(&self) -> Rings {
        self.tunables().into()
    }

    /// Larger ones would take another queue pair, and so change the interface's address.
    fn max_rings(&self) -> Rings {
        self.common.tunables.into()
    }

    fn set_rings(self: &Arc<Self>, rtnl: &Rtnl, wanted: Rings) {
        let new = self.common.tunables.with_rings(wanted.tx, wanted.rx);
        if Rings::from(new) != self.rings() {
            self.send_queue_size.store(new.send_queue_size, Relaxed);
            self.recv_queue_size.store(new.recv_queue_size, Relaxed);
            self.control.lock().restart(self, rtnl);
            self.events.moderation_changed.raise();
        }
    }

    fn coalescing(&self) -> Coalescing {
        let mut settings = Coalescing {
            tx_frames: self.rate().get(),
            ..Default::default()
        };
        self.moderation.read(&mut settings);
        settings
    }

    fn set_coalescing(&self, settings: &Coalescing) -> Result {
        self.rate.store(settings.tx_frames, Relaxed);
        self.with_transmitter(|tx, _| tx.set_rate(self.rate()));
        self.moderation.write(settings);
        self.events.moderation_changed.raise();
        Ok(())
    }
}

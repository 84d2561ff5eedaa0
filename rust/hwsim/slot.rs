// SPDX-License-Identifier: GPL-2.0

//! Plugging and unplugging an adapter, and its cable.

use crate::{adapter::Adapter, engine::Fabric, node::Node};
use kernel::{
    new_mutex,
    prelude::*,
    str::CString,
    sync::{Arc, Mutex},
};
use provider::{InterruptController, Registration};

/// A place for an adapter. Dropping it unregisters that.
#[pin_data]
pub(crate) struct Slot {
    pub(crate) name: CString,
    pub(crate) adapter: Arc<Adapter>,
    #[pin]
    registration: Mutex<Option<Registration<Adapter>>>,
    interrupts: Arc<InterruptController>,
    module: &'static ThisModule,
}

impl Slot {
    pub(crate) fn new(
        module: &'static ThisModule,
        fabric: &Arc<Fabric>,
        interrupts: &Arc<InterruptController>,
        index: u8,
    ) -> Result<Arc<Self>> {
        let slot = try_pin_init!(Self {
            name: CString::try_from_fmt(fmt!("hwsim{}", index))?,
            adapter: Arc::new(Adapter::new(fabric, index)?, GFP_KERNEL)?,
            registration <- new_mutex!(None, "Slot::registration"),
            interrupts: interrupts.clone(),
            module,
        });
        Arc::pin_init(slot, GFP_KERNEL)
    }

    /// Changes something that the link depends on, and trains it if `change` returns true.
    fn rewire(&self, change: impl FnOnce(&mut Node) -> bool) {
        let index = self.adapter.index;
        self.adapter.fabric.with_subnet(|subnet| {
            if subnet.node(index).is_ok_and(change) {
                subnet.train_link(index);
            }
        });
    }

    pub(crate) fn set_cable(&self, cabled: bool) {
        self.rewire(|node| core::mem::replace(&mut node.cabled, cabled) != cabled);
    }

    pub(crate) fn plug(&self) -> Result {
        let mut registration = self.registration.lock();
        if registration.is_none() {
            let (adapter, description) = (self.adapter.clone(), self.adapter.description()?);
            let new = Registration::new(
                self.module,
                &self.name,
                &description,
                adapter,
                &self.interrupts,
            )?;
            self.rewire(|node| node.events.replace(new.port_events()).is_none());
            *registration = Some(new);
        }
        Ok(())
    }

    /// Consumers let go while the link is still up, as when a driver is unbound.
    pub(crate) fn unplug(&self) {
        let mut registration = self.registration.lock();
        *registration = None;
        self.rewire(|node| node.events.take().is_some());
        drop(self.adapter.with_node(Node::power_off));
    }
}

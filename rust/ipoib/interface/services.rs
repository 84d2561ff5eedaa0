// SPDX-License-Identifier: GPL-2.0

//! Everything besides the stack that calls an interface.

use kernel::{fmt, prelude::*, str::CString, sync::Arc};
use netdev::Blank;
use rdma::{Port, PortAttributes};
use support::{debugfs, work::Worker};

use super::{children::Lineage, Interface};
use crate::{
    events::{Events, Watcher},
    Common,
};

/// Once started, these last until the stack has finished with the device, since the worker cannot
/// be waited for under the RTNL.
///
/// Fields drop in this order: first what would wake the worker, then the worker.
pub(crate) struct Services {
    _debugfs: debugfs::Directory,
    _port_events: rdma::event::Subscription<Events>,
    _device_events: Watcher,
    worker: Worker,
}

impl Services {
    /// Makes an interface that has yet to be registered. The RTNL may be held.
    pub(crate) fn with_interface(
        common: &Arc<Common>,
        port: &Port,
        attributes: PortAttributes,
        blank: Blank<Interface>,
        lineage: Lineage,
    ) -> Result<(Self, Arc<Interface>)> {
        let worker = Worker::new(kernel::static_lock_class!())?;
        let events = Events::new(&worker)?;
        let interface = Interface::new(common, port, attributes, blank, lineage, events.clone())?;

        // Names change, and repeat from one namespace to the next.
        let (device, number) = (port.device().name()?, port.number());
        let name = match interface.netdev.parent() {
            None => CString::try_from_fmt(fmt!("{}-{number}", &*device)),
            Some(_) => {
                let qpn = interface.pair.number();
                CString::try_from_fmt(fmt!("{}-{number}-{qpn:06x}", &*device))
            }
        }?;
        let mut directory = common.debugfs.subdirectory(&name);
        let list = |write| List(interface.clone(), write);
        directory
            .files()
            .add(c"paths", list(Interface::write_paths))?;
        directory
            .files()
            .add(c"groups", list(Interface::write_groups))?;

        let this = Self {
            _debugfs: directory,
            _port_events: rdma::event::Subscription::new(port.clone(), events.clone())?,
            _device_events: common.watchers.add(events)?,
            worker,
        };
        Ok((this, interface))
    }

    /// Starts the worker of an interface that has been registered.
    pub(crate) fn start(mut self, interface: &Arc<Interface>) -> Result {
        // This look covers what changed before anything was watched.
        interface.events.link_changed.raise();
        self.worker.start(interface.clone())?;
        *interface.services.lock() = Some(self);
        Ok(())
    }
}

type Writer = fn(&Interface, &mut fmt::Formatter<'_>) -> fmt::Result;

struct List(Arc<Interface>, Writer);

impl debugfs::File for List {
    fn show(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.1(&self.0, out)
    }
}

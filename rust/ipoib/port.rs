// SPDX-License-Identifier: GPL-2.0

//! An interface, joined to everything that calls it.

use kernel::{fmt, prelude::*, str::CString, sync::Arc};
use netdev::{
    lower::{LowerDevice, Namespace},
    Placement, Rtnl,
};
use rdma::{client::ConnectRequest, Port};
use support::{debugfs, work::Worker};

use crate::{
    events::{Events, Watcher},
    interface::Interface,
    Ipoib,
};

/// Fields drop in this order: first what would wake the worker, then the worker, and only then
/// the device that it changes.
pub(crate) struct AttachedPort {
    _debugfs: debugfs::Directory,
    _port_events: rdma::event::Subscription<Events>,
    _device_events: Watcher,
    _worker: Worker,
    registration: netdev::Registration<Interface>,
    interface: Arc<Interface>,
}

impl AttachedPort {
    pub(crate) fn new(port: &Port, module: &Ipoib) -> Result<Self> {
        let mut worker = Worker::new()?;
        let events = Events::new(&worker)?;
        let interface = Interface::new(port, module.tunables, events.clone())?;
        let port_events = rdma::event::Subscription::new(port.clone(), events.clone())?;
        let device_events = module.watchers.add(events)?;

        let name = CString::try_from_fmt(fmt!("{}-{}", &*port.device().name()?, port.number()))?;
        let mut directory = module.debugfs.subdirectory(&name);
        directory
            .files()
            .add(c"paths", PathsFile(interface.clone()))?;

        // The second look, by the worker, covers what changed before anything was watched.
        interface.follow_link()?;
        interface.events.link_changed.raise();
        let namespace = match port.netdev() {
            Some(underlay) => Rtnl::with(|rtnl| underlay.namespace(rtnl)).ok_or(ENODEV)?,
            None => Namespace::initial(),
        };
        let placement = Placement {
            namespace,
            parent: port.device().parent(),
            port: port.number().saturating_sub(1).try_into()?,
        };
        let registration = netdev::Registration::new(interface.clone(), placement)?;
        worker.start(interface.clone())?;

        Ok(Self {
            _debugfs: directory,
            _port_events: port_events,
            _device_events: device_events,
            _worker: worker,
            registration,
            interface,
        })
    }

    pub(crate) fn find_netdev(&self, request: &ConnectRequest) -> Option<LowerDevice> {
        let is_ours = self.interface.is_target_of(request);
        is_ours.then(|| self.registration.addressed_device())?
    }
}

struct PathsFile(Arc<Interface>);

impl debugfs::File for PathsFile {
    fn show(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.write_paths(out)
    }
}

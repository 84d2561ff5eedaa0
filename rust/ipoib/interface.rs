// SPDX-License-Identifier: GPL-2.0

//! A network interface: that of a port, or a child of that.

use kernel::{
    fmt, new_mutex,
    prelude::*,
    sync::{
        atomic::{Atomic, Relaxed},
        Arc, Mutex,
    },
    time::Delta,
};
use netdev::{
    napi::Napi,
    skb::{DropReason, SkBuff},
    sysfs::File,
    Blank, Config, Device, Driver, Refusal, Rtnl, Statistics, TxQueue,
};
use rdma::{ud::QueuePair, Direction, Port, PortAttributes, ProtectionDomain};
use sendring::Rate;
use support::{timer, work::Job};

use crate::{
    connected,
    control::Control,
    events::{Events, Interrupts, ReceiveInterrupt, SendInterrupt},
    link::{self, Identity, Ledger, Wishes},
    moderation::Moderation,
    stats::{self, Stats},
    table::Section,
    tunables::Tunables,
    tx::{sender, Transmitter},
    wire::{self, Encapsulation, HardwareAddress, LinkHeader},
    Common,
};

mod children;
mod ethtool;
mod netlink;
mod services;
mod sysfs;

pub(crate) use children::Lineage;
use children::Origin;
pub(crate) use services::Services;

const MIN_MTU: u32 = 72;

#[pin_data]
pub(crate) struct Interface {
    #[pin]
    control: Mutex<Control>,
    /// A lock of its own, since `rdma_cm` reads it and must not wait for a wedged adapter.
    #[pin]
    identity: Mutex<Identity>,
    /// What the port last said. Some providers take the RTNL to answer, so its holders read this.
    #[pin]
    attributes: Mutex<PortAttributes>,
    /// Present while the stack knows the device.
    #[pin]
    services: Mutex<Option<Services>>,
    pub(crate) netdev: Device<Self>,
    pub(crate) pair: Arc<QueuePair>,
    pub(crate) interrupts: Arc<Interrupts>,
    pub(crate) events: Arc<Events>,
    pub(crate) stats: Stats,
    pub(crate) moderation: Moderation,
    port: Port,
    common: Arc<Common>,
    ledger: Arc<Ledger>,
    labels: ethtool::Labels,
    origin: Origin,
    /// The partition of a child.
    fixed_pkey: Option<u16>,
    umcast: Atomic<bool>,
    rate: Atomic<u32>,
    /// The longest packet that a datagram of this port can ever carry.
    port_mtu: u32,
    /// The rest change under the RTNL.
    is_connected: Atomic<bool>,
    send_queue_size: Atomic<u32>,
    recv_queue_size: Atomic<u32>,
    /// The P_Key of `identity`, for those who may not sleep.
    pkey: Atomic<u32>,
    /// Zero stands for the port's own.
    guid: Atomic<u64>,
    /// In datagram mode the MTU is the lesser of these two.
    wanted_mtu: Atomic<u32>,
    link_mtu: Atomic<u32>,
    /// Whether peers have yet to hear of a new address.
    unannounced: Atomic<bool>,
}

fn payload_mtu(datagram_mtu: u32) -> u32 {
    datagram_mtu.saturating_sub(Encapsulation::LEN as u32)
}

impl Interface {
    fn new(
        common: &Arc<Common>,
        port: &Port,
        attributes: PortAttributes,
        blank: Blank<Self>,
        lineage: Lineage,
        events: Arc<Events>,
    ) -> Result<Arc<Self>> {
        let (tunables, max_mtu) = (common.tunables, payload_mtu(attributes.max_mtu));
        let (domain, ledger) = match &lineage.parent {
            Some(parent) => (parent.pair.domain().clone(), parent.ledger.clone()),
            None => (
                ProtectionDomain::new(port.device(), crate::NAME)?,
                Ledger::new()?,
            ),
        };
        let config = Config {
            parent: lineage.parent,
            hardware_type: netdev::ARPHRD_INFINIBAND,
            broadcast: HardwareAddress::broadcast(wire::DEFAULT_PKEY),
            mtu_range: MIN_MTU..=connected::MAX_MTU,
            max_segments: tunables.send_queue_size.try_into()?,
            watchdog: Delta::from_secs(10),
        };
        let netdev = Device::new(blank, config, None)?;
        let interrupts = Interrupts::new(Napi::new(&netdev)?)?;

        let send = Direction {
            size: tunables.send_queue_size,
            handler: Arc::new(SendInterrupt(interrupts.clone()), GFP_KERNEL)?,
        };
        let receive = Direction {
            size: tunables.recv_queue_size,
            handler: Arc::new(ReceiveInterrupt(interrupts.clone()), GFP_KERNEL)?,
        };
        let pair = QueuePair::new(&domain, port, send, receive)?;
        let link = link::new(port.clone(), pair.clone(), events.clone(), ledger.clone())?;

        let labels = ethtool::Labels::new(port.device())?;
        let this = pin_init!(Self {
            control <- new_mutex!(Control::new(link)),
            identity <- new_mutex!(Identity::default()),
            attributes <- new_mutex!(attributes),
            services <- new_mutex!(None),
            netdev,
            pair,
            interrupts,
            events,
            stats: Stats::default(),
            moderation: Moderation::new(),
            port: port.clone(),
            common: common.clone(),
            ledger,
            labels,
            origin: lineage.origin,
            fixed_pkey: lineage.wishes.pkey,
            umcast: Atomic::new(false),
            send_queue_size: Atomic::new(tunables.send_queue_size),
            recv_queue_size: Atomic::new(tunables.recv_queue_size),
            pkey: Atomic::new(0),
            guid: Atomic::new(lineage.wishes.guid.unwrap_or(0)),
            port_mtu: max_mtu,
            is_connected: Atomic::new(false),
            rate: Atomic::new(tunables.rate.get()),
            wanted_mtu: Atomic::new(max_mtu),
            link_mtu: Atomic::new(max_mtu),
            unannounced: Atomic::new(false),
        });
        Arc::pin_init(this, GFP_KERNEL)
    }

    pub(crate) fn rate(&self) -> Rate {
        Rate::new(
            self.rate.load(Relaxed).into(),
            self.tunables().send_queue_size,
        )
    }

    /// Those of the module, with the sizes that `ethtool -G` has set.
    pub(crate) fn tunables(&self) -> Tunables {
        Tunables {
            send_queue_size: self.send_queue_size.load(Relaxed),
            recv_queue_size: self.recv_queue_size.load(Relaxed),
            ..self.common.tunables
        }
    }

    pub(crate) fn is_connected(&self) -> bool {
        self.is_connected.load(Relaxed)
    }

    /// Changes to connected mode or to datagram mode, with the largest MTU that it has.
    fn set_connected(self: &Arc<Self>, rtnl: &Rtnl, is_connected: bool) -> Result<(), Refusal> {
        if is_connected == self.is_connected() {
            return Ok(());
        }
        let mtu = match is_connected {
            true => connected::max_mtu(self.port.device())
                .ok_or(Refusal(EOPNOTSUPP, c"the adapter cannot do connected mode"))?,
            false => self.wanted_mtu.load(Relaxed).min(self.port_mtu),
        };
        self.is_connected.store(is_connected, Relaxed);
        self.wanted_mtu.store(mtu, Relaxed);
        self.netdev
            .set_send_size(rtnl, is_connected.then_some(connected::LARGE_SEND));
        self.netdev.keep_routes(rtnl, is_connected);
        let identity = *self.identity.lock();
        self.show(rtnl, &identity);
        self.control.lock().reconcile(self, rtnl);
        // The address says what the mode is, so the worker has it to announce.
        self.events.link_changed.raise();
        Ok(())
    }

    fn mtu_for(&self, wanted: u32) -> u32 {
        match self.is_connected() {
            true => wanted,
            false => wanted.min(self.link_mtu.load(Relaxed)),
        }
    }

    fn pkey(&self) -> u16 {
        self.pkey.load(Relaxed) as u16
    }

    fn wishes(&self) -> Wishes {
        Wishes {
            pkey: self.fixed_pkey,
            guid: Some(self.guid.load(Relaxed)).filter(|&guid| guid != 0),
        }
    }

    /// Whether to leave the groups that others on the port have joined to them.
    pub(crate) fn umcast(&self) -> bool {
        self.umcast.load(Relaxed)
    }

    fn set_umcast(&self, umcast: bool) {
        self.umcast.store(umcast, Relaxed);
        self.events.subscriptions_changed.raise();
    }

    /// Runs `f` under the transmit queue's lock, if the data path is running.
    #[inline]
    pub(crate) fn with_transmitter<R>(
        &self,
        f: impl FnOnce(&mut Transmitter, &TxQueue) -> R,
    ) -> Option<R> {
        let mut guard = self.netdev.lock_tx();
        let (tx, stack) = guard.parts();
        Some(f(tx.as_mut()?, stack))
    }

    /// Brings the address, the MTU and the data path into line with what is known of the port.
    pub(crate) fn follow(self: &Arc<Self>, rtnl: &Rtnl) {
        let attributes = *self.attributes.lock();
        let identity = self.control.lock().update(rtnl, &attributes, self.wishes());
        // Without the mutex: notifiers run, and may open or stop the interface.
        self.show(rtnl, &identity);
        self.control.lock().reconcile(self, rtnl);
    }

    /// The same, after asking the port.
    fn follow_link(self: &Arc<Self>) -> Result {
        // Our notifier may run before the provider's, so let the change that woke us finish.
        Rtnl::with(|_| ());
        // Even if it fails, there may be a device below us to let go of.
        let queried = self.port.query();
        *self.attributes.lock() = queried.unwrap_or(PortAttributes::UNKNOWN);

        Rtnl::with(|rtnl| {
            self.follow(rtnl);
            if self.unannounced.load(Relaxed) && self.netdev.has_carrier() {
                if self.netdev.notify_peers(rtnl) {
                    self.unannounced.store(false, Relaxed);
                } else {
                    self.control.lock().retry_later();
                }
            }
        });
        queried.map(|_| ())
    }

    fn show(&self, rtnl: &Rtnl, identity: &Identity) {
        *self.identity.lock() = *identity;
        self.pkey.store(identity.pkey.into(), Relaxed);
        self.netdev
            .set_broadcast(rtnl, &HardwareAddress::broadcast(identity.pkey));
        let address = HardwareAddress::new(self.pair.number(), identity.gid)
            .with_connections(self.is_connected());
        if self
            .netdev
            .set_address(rtnl, &address, self.wishes().guid.is_none())
        {
            self.unannounced.store(self.netdev.is_up(), Relaxed);
        }

        let wanted = self.wanted_mtu.load(Relaxed);
        self.link_mtu.store(payload_mtu(identity.mtu), Relaxed);
        // A device above us can refuse. Packets that no longer fit are then counted as oversized.
        let _ = self.netdev.set_mtu(rtnl, self.mtu_for(wanted));
        // That went through `change_mtu`, but was not the administrator's wish.
        self.wanted_mtu.store(wanted, Relaxed);
    }

    /// Lists the destinations that have a path.
    fn write_paths(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut result = Ok(());
        for section in Section::all() {
            self.with_transmitter(|tx, _| {
                tx.paths.for_each(&section, |destination, handle| {
                    result = result
                        .and_then(|()| f.write_fmt(fmt!("{destination} {}\n", handle.path())));
                });
            });
        }
        result
    }

    fn write_groups(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.control.lock().write_groups(f)
    }
}

impl Job for Interface {
    fn run(self: &Arc<Self>) -> Option<Delta> {
        let retry = self.control.lock().take_retry();
        if (self.events.link_changed.take() || retry) && self.follow_link().is_err() {
            self.control.lock().retry_later();
        }
        self.control.lock().maintain(self)
    }
}

impl timer::Handler for Interface {
    fn expired(&self) {
        self.with_transmitter(|tx, stack| tx.idle_timer_expired(self, stack));
    }
}

impl Driver for Interface {
    type Address = HardwareAddress;
    type Header = LinkHeader;
    type Tx = Option<Transmitter>;

    fn device(&self) -> &Device<Self> {
        &self.netdev
    }

    fn files(&self) -> impl Iterator<Item = &'static File<Self>> {
        sysfs::files(self.origin).iter().copied()
    }

    fn unregistered(&self) {
        let services = self.services.lock().take();
        drop(services);
        if self.origin == Origin::Port {
            self.common.deletions.flush();
        }
    }

    fn open(self: &Arc<Self>, rtnl: &Rtnl) -> Result {
        self.control.lock().open(self, rtnl)?;
        self.lead_children(rtnl, true);
        Ok(())
    }

    fn stop(&self, rtnl: &Rtnl) {
        self.unannounced.store(false, Relaxed);
        self.control.lock().stop(self, rtnl);
        self.lead_children(rtnl, false);
    }

    #[inline]
    fn transmit(&self, tx: &mut Self::Tx, stack: &TxQueue, packet: SkBuff, more: bool) {
        match tx {
            Some(tx) => tx.transmit(self, stack, packet, more),
            None => self.stats.tx.discard(packet, DropReason::NotReady),
        }
    }

    #[inline]
    fn can_segment(packet: &SkBuff) -> bool {
        sender::can_segment(packet)
    }

    fn tx_timeout(&self) {
        self.events.queue_failed.raise();
    }

    fn multicast_changed(&self) {
        self.events.subscriptions_changed.raise();
    }

    fn change_mtu(&self, _: &Rtnl, wanted: u32) -> Result<u32> {
        let connected_mtu = connected::max_mtu(self.port.device()).filter(|_| self.is_connected());
        if wanted > connected_mtu.unwrap_or(self.port_mtu) {
            return Err(EINVAL);
        }
        self.wanted_mtu.store(wanted, Relaxed);
        Ok(self.mtu_for(wanted))
    }

    fn change_address(
        self: &Arc<Self>,
        rtnl: &Rtnl,
        wanted: HardwareAddress,
    ) -> Result<(), Refusal> {
        if self.netdev.is_up() {
            return Err(Refusal(
                EBUSY,
                c"the address can be changed only while it is down",
            ));
        }
        let guid = link::alias(&self.port, wanted.gid.guid())?;
        let gid = self.identity.lock().gid.with_guid(wanted.gid.guid());
        if wanted.qpn() != self.pair.number() || wanted.gid != gid {
            return Err(Refusal(
                EINVAL,
                c"only the last 8 bytes of the address can be changed",
            ));
        }
        self.use_guid(rtnl, guid);
        Ok(())
    }

    fn statistics(&self, statistics: &mut Statistics) {
        stats::fill(self, statistics);
    }

    #[inline]
    fn header(ethertype: u16, destination: HardwareAddress) -> LinkHeader {
        LinkHeader {
            destination,
            encapsulation: Encapsulation::new(ethertype),
        }
    }

    fn readdress(header: &mut LinkHeader, destination: HardwareAddress) {
        header.destination = destination;
    }
}

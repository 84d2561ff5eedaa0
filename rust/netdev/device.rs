// SPDX-License-Identifier: GPL-2.0

//! A driver's own `net_device`.

use core::{
    cell::UnsafeCell,
    marker::PhantomData,
    ops::Deref,
    ptr::{self, NonNull},
};
use kernel::{container_of, error::to_result, fmt, prelude::*, sync::Arc, time::Delta};

use crate::{
    ethtool,
    lower::{LowerDevice, Namespace},
    operations, Driver, Rtnl, Softirq,
};

/// An allocated `net_device` with one transmit queue, and room for a [`Private`].
pub(crate) struct Allocation(NonNull<sys::net_device>);

// SAFETY: A `net_device` is not tied to a thread.
unsafe impl Send for Allocation {}
// SAFETY: The type has no operation but handing out the pointer.
unsafe impl Sync for Allocation {}

impl Allocation {
    #[inline]
    pub(crate) fn as_raw(&self) -> *mut sys::net_device {
        self.0.as_ptr()
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        // SAFETY: A `Registration` and a `Napi` each keep `self` alive, so none is left.
        unsafe { sys::free_netdev(self.as_raw()) }
    }
}

/// What callbacks find in the private area of a registered device.
pub(crate) struct Private<T: Driver> {
    device: *const Device<T>,
    driver: Arc<T>,
}

impl<T: Driver> Private<T> {
    /// # Safety
    ///
    /// `raw` must belong to a `Device<T>`.
    #[inline]
    unsafe fn of(raw: *mut sys::net_device) -> *mut Self {
        // SAFETY: The caller guarantees that `raw` is valid.
        unsafe { (&raw mut (*raw).priv_).cast() }
    }

    /// # Safety
    ///
    /// `raw` must belong to a `Registration<T>` whose `drop` does not return during `'a`.
    #[inline]
    pub(crate) unsafe fn get<'a>(raw: *mut sys::net_device) -> (&'a Arc<T>, &'a Device<T>) {
        // SAFETY: `Registration::new` wrote the area, and `driver` keeps `device` valid.
        unsafe {
            let private = &*Self::of(raw);
            (&private.driver, &*private.device)
        }
    }

    /// # Safety
    ///
    /// The area must have been written, and never be used again.
    unsafe fn take_driver(raw: *mut sys::net_device) -> Arc<T> {
        // SAFETY: By the caller's guarantees.
        unsafe { Self::of(raw).read().driver }
    }
}

/// The fixed properties of a device.
pub struct Config<'a, A> {
    /// The name, in which `%d` stands for the first free number.
    pub name: &'a CStr,
    /// An `ARPHRD_*` constant.
    pub hardware_type: u16,
    /// The broadcast address.
    pub broadcast: A,
    /// The MTUs that an administrator may ask for.
    pub mtu_range: core::ops::RangeInclusive<u32>,
    /// The most segments that a packet may stand for.
    pub max_segments: u16,
    /// How long a stopped queue may stay so before [`Driver::tx_timeout`].
    pub watchdog: Delta,
}

/// The severity of a log line.
#[derive(Clone, Copy)]
pub enum Level {
    /// Something is wrong.
    Warning,
    /// Something is worth knowing.
    Notice,
}

/// A broadcast-capable device with one transmit queue, whose lock protects a `T::Tx`.
///
/// Its driver takes scattered packets, computes checksums, and segments and merges TCP and UDP.
pub struct Device<T: Driver> {
    pub(crate) allocation: Arc<Allocation>,
    tx: UnsafeCell<T::Tx>,
}

// SAFETY: `tx` is `Send` and is only reached under the queue's lock. The other methods take a
// token for the lock that the core asks for, or need none.
unsafe impl<T: Driver> Sync for Device<T> {}

impl<T: Driver> Device<T> {
    /// Allocates a device, without carrier.
    pub fn new(config: Config<'_, T::Address>, tx: T::Tx) -> Result<Self> {
        /// A device that has no queue length when this returns gets no queueing discipline.
        ///
        /// # Safety
        ///
        /// `dev` must be valid, and known to nobody else.
        unsafe extern "C" fn setup(dev: *mut sys::net_device) {
            // SAFETY: By the caller's guarantees.
            unsafe { (*dev).tx_queue_len = sys::DEFAULT_TX_QUEUE_LEN };
        }

        const_assert!(size_of::<T::Address>() <= sys::MAX_ADDR_LEN as usize);
        if config.name.count_bytes() >= sys::IFNAMSIZ as usize {
            return Err(EINVAL);
        }

        let private = size_of::<Private<T>>() as c_int;
        // SAFETY: The name is a C string that fits.
        let raw = unsafe { sys::rs_alloc_netdev(private, config.name.as_char_ptr(), Some(setup)) };
        let allocation = Arc::new(Allocation(NonNull::new(raw).ok_or(ENOMEM)?), GFP_KERNEL)?;

        // SAFETY: Nobody else knows the device yet.
        let dev = unsafe { &mut *raw };
        dev.netdev_ops = operations::Tables::<T>::DEVICE;
        dev.header_ops = operations::Tables::<T>::HEADER;
        dev.ethtool_ops = ethtool::Table::<T>::OPERATIONS;
        dev.type_ = config.hardware_type;
        dev.flags = sys::IFF_BROADCAST | sys::IFF_MULTICAST;
        dev.addr_len = size_of::<T::Address>() as u8;
        dev.hard_header_len = size_of::<T::Header>() as u16;
        dev.broadcast[..size_of::<T::Address>()].copy_from_slice(config.broadcast.as_bytes());
        (dev.min_mtu, dev.max_mtu) = config.mtu_range.into_inner();
        dev.mtu = dev.max_mtu;
        dev.watchdog_timeo =
            kernel::time::msecs_to_jiffies(config.watchdog.as_millis() as u32) as c_int;
        dev.hw_features = sys::RS_NETIF_F_OFFLOADS;
        (dev.tso_max_segs, dev.gso_max_segs) = (config.max_segments, config.max_segments);
        dev.features = dev.hw_features | sys::RS_NETIF_F_HIGHDMA | sys::RS_NETIF_F_VLAN_CHALLENGED;
        // SAFETY: Both members of the union have the same layout.
        let flags = unsafe { &mut dev.__bindgen_anon_1.priv_flags_fast };
        // Netpoll transmits and polls with interrupts off, where a `Softirq` would be a lie.
        flags.set_priv_flags(flags.priv_flags() | sys::IFF_DISABLE_NETPOLL as c_ulong);
        // SAFETY: The device is valid.
        unsafe { sys::netif_carrier_off(raw) };

        Ok(Self {
            allocation,
            tx: UnsafeCell::new(tx),
        })
    }

    #[inline]
    fn as_raw(&self) -> *mut sys::net_device {
        self.allocation.as_raw()
    }

    /// Notifiers and link events are for registered devices only.
    fn is_registered(&self, _: &Rtnl) -> bool {
        // SAFETY: The device is valid, and enters and leaves that state under the RTNL.
        u32::from(unsafe { (*self.as_raw()).reg_state }) == sys::NETREG_REGISTERED
    }

    /// Logs a line that begins with the device's name.
    pub fn log(&self, level: Level, message: fmt::Arguments<'_>) {
        let level = match level {
            Level::Warning => c"\x014",
            Level::Notice => c"\x015",
        };
        let message = (&raw const message).cast();
        // SAFETY: The device is valid, and `%pA` takes a pointer to `fmt::Arguments`.
        unsafe { sys::rs_netdev_printk(level.as_char_ptr(), self.as_raw(), message) }
    }

    /// Tells the stack whether the link works.
    pub fn set_carrier(&self, rtnl: &Rtnl, on: bool) {
        if !self.is_registered(rtnl) {
            return;
        }
        let set = if on {
            sys::netif_carrier_on
        } else {
            sys::netif_carrier_off
        };
        // SAFETY: The device is registered.
        unsafe { set(self.as_raw()) }
    }

    /// Whether an administrator has brought it up.
    pub fn is_up(&self) -> bool {
        // SAFETY: The device is valid.
        unsafe { sys::netif_running(self.as_raw()) }
    }

    /// What [`Self::set_carrier`] last said.
    pub fn has_carrier(&self) -> bool {
        // SAFETY: The device is valid.
        unsafe { sys::netif_carrier_ok(self.as_raw()) }
    }

    /// Changes the MTU as an administrator would: through [`Driver::change_mtu`] and notifiers.
    pub fn set_mtu(&self, rtnl: &Rtnl, mtu: u32) -> Result {
        if self.is_registered(rtnl) {
            // SAFETY: The device is registered, and the RTNL is held.
            return to_result(unsafe { sys::dev_set_mtu(self.as_raw(), mtu.try_into()?) });
        }
        // SAFETY: The device is valid, and the RTNL protects the field.
        unsafe { (*self.as_raw()).mtu = mtu };
        Ok(())
    }

    /// Changes the hardware address, and returns whether it was another.
    pub fn set_address(&self, rtnl: &Rtnl, address: &T::Address) -> bool {
        let (raw, new) = (self.as_raw(), address.as_bytes());
        // SAFETY: `dev_addr` has `MAX_ADDR_LEN` bytes, which the RTNL protects.
        if unsafe { core::slice::from_raw_parts((*raw).dev_addr, new.len()) } == new {
            return false;
        }
        // SAFETY: The address fits, and the RTNL is held.
        unsafe { sys::dev_addr_mod(raw, 0, new.as_ptr().cast(), new.len()) };
        if self.is_registered(rtnl) {
            // SAFETY: The device is registered, and the RTNL is held.
            unsafe { sys::call_netdevice_notifiers(sys::NETDEV_CHANGEADDR as c_ulong, raw) };
        }
        true
    }

    /// Whether packets come with their routes, which [`SkBuff::lower_route_mtu`] needs.
    ///
    /// [`SkBuff::lower_route_mtu`]: crate::skb::SkBuff::lower_route_mtu
    pub fn keep_routes(&self, rtnl: &Rtnl, keep: bool) {
        const RELEASE: c_ulong = sys::IFF_XMIT_DST_RELEASE as c_ulong;
        // SAFETY: The device is valid, and writers of these flags hold the RTNL. Both members of
        // the union have the same layout.
        unsafe {
            let flags = &raw mut (*self.as_raw()).__bindgen_anon_1.priv_flags_fast;
            let mut copy = flags.read_volatile();
            // A classifier that needs routes has cleared this one.
            let may_release = copy.priv_flags() & sys::IFF_XMIT_DST_RELEASE_PERM as c_ulong != 0;
            let release = if may_release && !keep { RELEASE } else { 0 };
            copy.set_priv_flags((copy.priv_flags() & !RELEASE) | release);
            flags.write_volatile(copy);
        }
        if self.is_registered(rtnl) {
            // SAFETY: The device is registered, and the RTNL is held. This makes a bond follow.
            unsafe { sys::netdev_features_change(self.as_raw()) };
        }
    }

    /// Changes the broadcast address.
    pub fn set_broadcast(&self, _: &Rtnl, address: &T::Address) {
        // SAFETY: The device is valid, and the address fits. Writers hold the RTNL.
        unsafe {
            let field = (&raw mut (*self.as_raw()).broadcast).cast::<u8>();
            field.copy_from_nonoverlapping(address.as_bytes().as_ptr(), size_of::<T::Address>());
        }
    }

    /// The addresses of the groups that the stack wants to receive.
    pub fn multicast_addresses(&self) -> Result<KVVec<T::Address>> {
        let (raw, mut addresses) = (self.as_raw(), KVVec::new());
        loop {
            // SAFETY: The device is valid, and the lock protects the list. Its entries hold
            // `addr_len` bytes, any of which make a `T::Address`.
            let count = unsafe {
                sys::netif_addr_lock_bh(raw);
                let head = &raw mut (*raw).mc.list;
                let mut link = (*head).next;
                while link != head {
                    let entry = container_of!(link, sys::netdev_hw_addr, list);
                    let address = (&raw const (*entry).addr).cast::<T::Address>();
                    let _ = addresses.push_within_capacity(address.read_unaligned());
                    link = (*link).next;
                }
                let count = (*raw).mc.count as usize;
                sys::netif_addr_unlock_bh(raw);
                count
            };
            if addresses.len() >= count {
                return Ok(addresses);
            }
            addresses = KVVec::with_capacity(count.saturating_mul(2), GFP_KERNEL)?;
        }
    }

    /// Advertises the address to the link by ARP and ND.
    ///
    /// Returns `false` if the stack has yet to notice the carrier and would drop those packets.
    pub fn notify_peers(&self, rtnl: &Rtnl) -> bool {
        // SAFETY: The device is valid.
        let ready = self.is_registered(rtnl) && unsafe { sys::netif_oper_up(self.as_raw()) };
        if ready {
            // SAFETY: The device is registered, and the RTNL is held.
            unsafe { sys::__netdev_notify_peers(self.as_raw()) };
        }
        ready
    }

    #[inline]
    fn raw_queue(&self) -> *mut sys::netdev_queue {
        // SAFETY: The device is valid, and the field never changes.
        unsafe { (*self.as_raw())._tx }
    }

    /// Takes the lock that the stack holds around [`Driver::transmit`].
    #[inline]
    pub fn lock_tx(&self) -> TxGuard<'_, T> {
        // SAFETY: The queue is valid. The lock disables bottom halves, and the guard releases it.
        unsafe {
            sys::__netif_tx_lock_bh(self.raw_queue());
            let (state, queue) = self.assume_tx_locked();
            TxGuard { state, queue }
        }
    }

    /// # Safety
    ///
    /// The queue's lock must be held, with bottom halves off, for as long as the results live, and
    /// this must be the only call under that hold.
    #[inline]
    #[allow(clippy::mut_from_ref)]
    pub(crate) unsafe fn assume_tx_locked(&self) -> (&mut T::Tx, TxQueue) {
        // SAFETY: By the caller's guarantees.
        let (state, softirq) = unsafe { (&mut *self.tx.get(), Softirq::assume()) };
        let raw = self.raw_queue();
        (state, TxQueue { raw, softirq })
    }
}

/// The stack's transmit queue, whose lock is held.
pub struct TxQueue {
    raw: *mut sys::netdev_queue,
    softirq: Softirq,
}

impl TxQueue {
    #[inline]
    pub(crate) fn device(&self) -> *const sys::net_device {
        // SAFETY: The queue outlives the lock on it, and the field never changes.
        unsafe { (*self.raw).dev }
    }

    /// Stops the stack from calling [`Driver::transmit`].
    pub fn stop(&self) {
        // SAFETY: The queue outlives the lock on it.
        unsafe { sys::netif_tx_stop_queue(self.raw) }
    }

    /// Undoes [`Self::stop`], and sends what has been waiting.
    pub fn wake(&self) {
        // SAFETY: The queue outlives the lock on it.
        unsafe { sys::netif_tx_wake_queue(self.raw) }
    }
}

impl Deref for TxQueue {
    type Target = Softirq;

    #[inline]
    fn deref(&self) -> &Softirq {
        &self.softirq
    }
}

/// A hold on the transmit queue's lock.
pub struct TxGuard<'a, T: Driver> {
    state: &'a mut T::Tx,
    queue: TxQueue,
}

impl<T: Driver> TxGuard<'_, T> {
    /// What the lock protects, and the queue.
    #[inline]
    pub fn parts(&mut self) -> (&mut T::Tx, &TxQueue) {
        (self.state, &self.queue)
    }
}

impl<T: Driver> Drop for TxGuard<'_, T> {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: `lock_tx` took the lock.
        unsafe { sys::__netif_tx_unlock_bh(self.queue.raw) }
    }
}

/// Where a device appears.
pub struct Placement<'a> {
    /// Its network namespace.
    pub namespace: Namespace,
    /// Its parent in sysfs.
    pub parent: Option<&'a kernel::device::Device>,
    /// Its number among the parent's ports, from zero.
    pub port: u16,
}

/// A device that the stack knows. Dropping it takes the RTNL, stops the device and removes it.
pub struct Registration<T: Driver> {
    allocation: Arc<Allocation>,
    _driver: PhantomData<Arc<T>>,
}

impl<T: Driver> Registration<T> {
    /// Registers the driver's device, which can be tried once per device. Takes the RTNL.
    pub fn new(driver: Arc<T>, placement: Placement<'_>) -> Result<Self> {
        let device = driver.device();
        let raw = device.as_raw();
        let parent = placement.parent.map_or(ptr::null(), ptr::from_ref);
        Rtnl::with(|_| {
            // SAFETY: The private area began zeroed, and the RTNL orders attempts to claim it, so
            // the fields are written on a device that the stack does not know. `placement` keeps
            // the namespace and the parent alive until registration has tied the device to them.
            unsafe {
                let private = Private::<T>::of(raw);
                if !(*private).device.is_null() {
                    return Ok(Err(EBUSY));
                }
                private.write(Private {
                    device,
                    driver: driver.clone(),
                });
                sys::dev_net_set(raw, placement.namespace.as_raw());
                // A `kernel::device::Device` is a transparent wrapper of `struct device`.
                (*raw).dev.parent = parent.cast_mut().cast();
                (*raw).dev_port = placement.port;
                to_result(sys::register_netdevice(raw)).map(Ok)
            }
        })
        // SAFETY: The area was written above. Releasing the RTNL has finished undoing a failed
        // registration, so no callback is left.
        .inspect_err(|_| drop(unsafe { Private::<T>::take_driver(raw) }))??;

        Ok(Self {
            allocation: device.allocation.clone(),
            _driver: PhantomData,
        })
    }

    /// The device that has this one's IP addresses: the bond that it is part of, or itself.
    pub fn addressed_device(&self) -> Option<LowerDevice> {
        let raw = self.allocation.as_raw();
        let _rcu = kernel::sync::rcu::read_lock();
        // SAFETY: The device is registered, and RCU keeps its master until that is held.
        unsafe {
            let master = sys::netdev_master_upper_dev_get_rcu(raw);
            let device = if master.is_null() || sys::netif_is_l3_master(master) {
                raw
            } else {
                master
            };
            sys::dev_hold(device);
            LowerDevice::from_held(device)
        }
    }
}

impl<T: Driver> Drop for Registration<T> {
    fn drop(&mut self) {
        let raw = self.allocation.as_raw();
        // SAFETY: The device is registered: without `rtnl_link_ops`, nobody else unregisters it.
        // The call returns when the last reference, and so the last callback, has gone.
        unsafe {
            sys::unregister_netdev(raw);
            drop(Private::<T>::take_driver(raw));
        }
    }
}

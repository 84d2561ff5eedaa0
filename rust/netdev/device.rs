// SPDX-License-Identifier: GPL-2.0

//! A driver's own `net_device`.

use core::{cell::UnsafeCell, ops::Deref};
use kernel::{
    container_of,
    error::to_result,
    fmt, new_mutex,
    prelude::*,
    sync::{Arc, Mutex},
    time::Delta,
};

use crate::{
    allocation::Allocation, lower::Name, registration::Child, Blank, Driver, Rtnl, Softirq,
};

/// The fixed properties of a device.
pub struct Config<T: Driver> {
    /// The driver of the device that this one is a child of.
    pub parent: Option<Arc<T>>,
    /// An `ARPHRD_*` constant.
    pub hardware_type: u16,
    /// The broadcast address.
    pub broadcast: T::Address,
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
    parent: Option<Arc<T>>,
    /// It changes under the RTNL too.
    pub(crate) children: Pin<KBox<Mutex<KVec<Child<T>>>>>,
}

// SAFETY: `tx` is `Send` and is only reached under the queue's lock. The other methods take a
// token for the lock that the core asks for, or need none.
unsafe impl<T: Driver> Sync for Device<T> {}

impl<T: Driver> Device<T> {
    /// Makes a device, without carrier.
    pub fn new(blank: Blank<T>, config: Config<T>, tx: T::Tx) -> Result<Self> {
        let raw = blank.allocation.as_raw();
        // SAFETY: Nobody else knows the device yet.
        let dev = unsafe { &mut *raw };
        dev.type_ = config.hardware_type;
        dev.flags = sys::IFF_BROADCAST | sys::IFF_MULTICAST;
        dev.broadcast[..size_of::<T::Address>()].copy_from_slice(config.broadcast.as_bytes());
        (dev.min_mtu, dev.max_mtu) = config.mtu_range.into_inner();
        dev.mtu = dev.max_mtu;
        dev.watchdog_timeo =
            kernel::time::msecs_to_jiffies(config.watchdog.as_millis() as u32) as c_int;
        dev.hw_features = sys::RS_NETIF_F_OFFLOADS;
        dev.tso_max_size = sys::GSO_MAX_SIZE;
        dev.tso_max_segs = config.max_segments;
        dev.gso_max_segs = dev.gso_max_segs.min(config.max_segments);
        dev.features = dev.hw_features | sys::RS_NETIF_F_HIGHDMA | sys::RS_NETIF_F_VLAN_CHALLENGED;
        // SAFETY: Both members of the union have the same layout.
        let flags = unsafe { &mut dev.__bindgen_anon_1.priv_flags_fast };
        // Netpoll transmits and polls with interrupts off, where a `Softirq` would be a lie.
        flags.set_priv_flags(flags.priv_flags() | sys::IFF_DISABLE_NETPOLL as c_ulong);
        // SAFETY: The device is valid.
        unsafe { sys::netif_carrier_off(raw) };

        Ok(Self {
            allocation: blank.allocation,
            tx: UnsafeCell::new(tx),
            parent: config.parent,
            children: KBox::pin_init(new_mutex!(KVec::new()), GFP_KERNEL)?,
        })
    }

    #[inline]
    pub(crate) fn as_raw(&self) -> *mut sys::net_device {
        self.allocation.as_raw()
    }

    /// Notifiers and link events are for registered devices only.
    fn is_registered(&self, _: &Rtnl) -> bool {
        self.allocation.state() == sys::NETREG_REGISTERED
    }

    /// Whether it is registered, and its removal has not begun.
    pub fn is_staying(&self, rtnl: &Rtnl) -> bool {
        // SAFETY: The device is valid, and the RTNL protects the field.
        self.is_registered(rtnl) && !unsafe { (*self.as_raw()).dismantle }
    }

    /// The driver of the device that this one is a child of.
    pub fn parent(&self) -> Option<&Arc<T>> {
        self.parent.as_ref()
    }

    /// Its name at this moment.
    pub fn name(&self) -> Name {
        // SAFETY: The device is valid. A concurrent rename can only garble the copy.
        let mut name = unsafe { (&raw const (*self.as_raw()).name).read_volatile() };
        name[sys::IFNAMSIZ as usize - 1] = 0;
        Name(name)
    }

    /// Brings the device up or takes it down, as an administrator would.
    pub fn set_up(&self, rtnl: &Rtnl, up: bool) -> Result {
        if !self.is_staying(rtnl) {
            return Err(ENODEV);
        }
        // SAFETY: The device is registered, and the RTNL is held.
        unsafe {
            if up {
                return to_result(sys::dev_open(self.as_raw(), core::ptr::null_mut()));
            }
            sys::dev_close(self.as_raw());
        }
        Ok(())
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

    /// Changes the hardware address, and returns whether it was another. `is_permanent` says that
    /// it is the device's own, and no administrator's choice.
    pub fn set_address(&self, rtnl: &Rtnl, address: &T::Address, is_permanent: bool) -> bool {
        let (raw, new) = (self.as_raw(), address.as_bytes());
        if is_permanent {
            // SAFETY: The address fits, and the RTNL protects the field.
            unsafe {
                (&raw mut (*raw).perm_addr)
                    .cast::<u8>()
                    .copy_from_nonoverlapping(new.as_ptr(), new.len())
            };
        }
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

    /// Sets the size of the TCP packets that the stack makes for the driver to segment. Without
    /// one it is the usual 64 KiB.
    pub fn set_send_size(&self, _: &Rtnl, size: Option<u32>) {
        let size = size
            .unwrap_or(sys::GSO_LEGACY_MAX_SIZE)
            .clamp(sys::GSO_LEGACY_MAX_SIZE, sys::GSO_MAX_SIZE);
        // SAFETY: The device is valid, and writers of these fields hold the RTNL.
        unsafe {
            (&raw mut (*self.as_raw()).gso_max_size).write_volatile(size);
            (&raw mut (*self.as_raw()).gso_ipv4_max_size).write_volatile(size);
        }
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

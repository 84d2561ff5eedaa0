// SPDX-License-Identifier: GPL-2.0

//! The callbacks of a network device.

use core::marker::PhantomData;
use kernel::{
    error::from_result,
    prelude::*,
    sync::{
        atomic::{Atomic, Release},
        Arc,
    },
};
use zerocopy::Immutable;

use crate::{
    ethtool::Ethtool, registration::Private, skb::SkBuff, sysfs::File, Device, Refusal, Rtnl,
    TxQueue,
};

pub use sys::rtnl_link_stats64 as Statistics;

/// A network driver. One value drives one device.
pub trait Driver: Ethtool + Sized + Send + Sync + 'static {
    /// A hardware address.
    type Address: FromBytes + IntoBytes + Immutable;
    /// The link header of a packet, as the stack and packet sockets see it.
    type Header: FromBytes + IntoBytes + Immutable;
    /// What the transmit queue's lock protects.
    type Tx: Send;

    /// The device.
    fn device(&self) -> &Device<Self>;

    /// The files to add to the device's directory in sysfs.
    fn files(&self) -> impl Iterator<Item = &'static File<Self>>;

    /// Reports that the stack has finished with a device that it knew. The RTNL is not held.
    fn unregistered(&self);

    /// Brings the device up.
    fn open(self: &Arc<Self>, rtnl: &Rtnl) -> Result;

    /// Takes the device down.
    fn stop(&self, rtnl: &Rtnl);

    /// Takes a packet, with its link header. If `more`, another call follows unless the queue is
    /// stopped.
    fn transmit(&self, tx: &mut Self::Tx, queue: &TxQueue, packet: SkBuff, more: bool);

    /// Whether [`Self::transmit`] can segment this GSO packet. If not, the stack does.
    fn can_segment(packet: &SkBuff) -> bool;

    /// Reports that the queue has been stopped for too long. May not sleep or lock the queue.
    fn tx_timeout(&self);

    /// Reports that [`Device::multicast_addresses`] changed. May not sleep or call that.
    fn multicast_changed(&self);

    /// Takes a request for an MTU within the device's range, and returns the one to use.
    fn change_mtu(&self, rtnl: &Rtnl, wanted: u32) -> Result<u32>;

    /// Takes a request for another hardware address.
    fn change_address(self: &Arc<Self>, rtnl: &Rtnl, wanted: Self::Address) -> Result<(), Refusal>;

    /// Fills in the standard counters. May not sleep.
    fn statistics(&self, statistics: &mut Statistics);

    /// Makes the link header of a packet.
    fn header(ethertype: u16, destination: Self::Address) -> Self::Header;

    /// Changes the destination of a link header.
    fn readdress(header: &mut Self::Header, destination: Self::Address);
}

/// The C tables. Only a `Device<T>` points to them, and the core calls them only while that is
/// registered: this is the precondition of every function here.
pub(crate) struct Tables<T>(PhantomData<T>);

impl<T: Driver> Tables<T> {
    pub(crate) const DEVICE: &'static sys::net_device_ops = &sys::net_device_ops {
        ndo_uninit: Some(Self::uninit),
        ndo_open: Some(Self::open),
        ndo_stop: Some(Self::stop),
        ndo_start_xmit: Some(Self::start_xmit),
        ndo_features_check: Some(Self::features_check),
        ndo_tx_timeout: Some(Self::tx_timeout),
        ndo_set_rx_mode: Some(Self::set_rx_mode),
        ndo_change_mtu: Some(Self::change_mtu),
        ndo_set_mac_address: Some(Self::set_mac_address),
        ndo_get_iflink: Some(Self::get_iflink),
        ndo_get_stats64: Some(Self::get_stats64),
        // SAFETY: Every callback is optional, and zero is `None`.
        ..unsafe { core::mem::zeroed() }
    };

    pub(crate) const HEADER: &'static sys::header_ops = &sys::header_ops {
        create: Some(Self::create_header),
        cache: Some(Self::cache_header),
        cache_update: Some(Self::update_cached_header),
        // SAFETY: Every callback is optional, and zero is `None`.
        ..unsafe { core::mem::zeroed() }
    };

    /// # Safety
    ///
    /// Only for the core to call, as `ndo_uninit`.
    unsafe extern "C" fn uninit(dev: *mut sys::net_device) {
        // SAFETY: The destructor has yet to run, and the core holds the RTNL.
        unsafe { Private::<T>::get(dev).1.leave_parent(&Rtnl::assume()) }
    }

    /// # Safety
    ///
    /// Only for the core to call, as `ndo_open`.
    unsafe extern "C" fn open(dev: *mut sys::net_device) -> c_int {
        // SAFETY: The device is registered, and the core holds the RTNL.
        let ((driver, _), rtnl) = unsafe { (Private::<T>::get(dev), Rtnl::assume()) };
        from_result(|| driver.open(&rtnl).map(|()| 0))
    }

    /// # Safety
    ///
    /// Only for the core to call, as `ndo_stop`.
    unsafe extern "C" fn stop(dev: *mut sys::net_device) -> c_int {
        // SAFETY: The device is registered, and the core holds the RTNL.
        let ((driver, _), rtnl) = unsafe { (Private::<T>::get(dev), Rtnl::assume()) };
        driver.stop(&rtnl);
        0
    }

    /// # Safety
    ///
    /// Only for the core to call, as `ndo_start_xmit`.
    unsafe extern "C" fn start_xmit(
        skb: *mut sys::sk_buff,
        dev: *mut sys::net_device,
    ) -> sys::netdev_tx_t {
        // SAFETY: The device is registered. It is neither `lltx` nor open to netpoll, so the core
        // holds the queue's lock with bottom halves off. Without `IFF_TX_SKB_SHARING` the packet
        // is ours alone.
        unsafe {
            let (driver, device) = Private::<T>::get(dev);
            let (tx, queue) = device.assume_tx_locked();
            driver.transmit(tx, &queue, SkBuff::from_raw(skb), sys::netdev_xmit_more());
        }
        sys::netdev_tx::NETDEV_TX_OK
    }

    /// # Safety
    ///
    /// Only for the core to call, as `ndo_features_check`.
    unsafe extern "C" fn features_check(
        skb: *mut sys::sk_buff,
        _dev: *mut sys::net_device,
        features: sys::netdev_features_t,
    ) -> sys::netdev_features_t {
        // SAFETY: The core lends the packet.
        match unsafe {
            SkBuff::with_borrowed(skb, |packet| !packet.is_gso() || T::can_segment(packet))
        } {
            true => features,
            false => features & !sys::RS_NETIF_F_GSO_MASK,
        }
    }

    /// # Safety
    ///
    /// Only for the core to call, as `ndo_tx_timeout`.
    unsafe extern "C" fn tx_timeout(dev: *mut sys::net_device, _queue: c_uint) {
        // SAFETY: The device is registered.
        unsafe { Private::<T>::get(dev) }.0.tx_timeout();
    }

    /// # Safety
    ///
    /// Only for the core to call, as `ndo_set_rx_mode`.
    unsafe extern "C" fn set_rx_mode(dev: *mut sys::net_device) {
        // SAFETY: The device is registered.
        unsafe { Private::<T>::get(dev) }.0.multicast_changed();
    }

    /// # Safety
    ///
    /// Only for the core to call, as `ndo_change_mtu`.
    unsafe extern "C" fn change_mtu(dev: *mut sys::net_device, wanted: c_int) -> c_int {
        // SAFETY: The device is registered, and the core holds the RTNL, which protects `mtu`
        // from other writers.
        from_result(|| unsafe {
            let (driver, _) = Private::<T>::get(dev);
            let mtu = driver.change_mtu(&Rtnl::assume(), wanted as u32)?;
            (&raw mut (*dev).mtu).write_volatile(mtu);
            Ok(0)
        })
    }

    /// # Safety
    ///
    /// Only for the core to call, as `ndo_set_mac_address`.
    unsafe extern "C" fn set_mac_address(dev: *mut sys::net_device, wanted: *mut c_void) -> c_int {
        // SAFETY: The device is registered, and the core holds the RTNL. It lends a socket address
        // with `addr_len` bytes after the family, any of which make a `T::Address`.
        let ((driver, device), rtnl, wanted) = unsafe {
            let data = wanted.byte_add(size_of::<sys::sa_family_t>());
            let wanted = data.cast::<T::Address>().read_unaligned();
            (Private::<T>::get(dev), Rtnl::assume(), wanted)
        };
        Refusal::log(driver.change_address(&rtnl, wanted), device)
    }

    /// # Safety
    ///
    /// Only for the core to call, as `ndo_get_iflink`.
    unsafe extern "C" fn get_iflink(dev: *const sys::net_device) -> c_int {
        // SAFETY: The device is registered, and holds its parent. A move to another namespace can
        // change the field.
        unsafe {
            let (_, device) = Private::<T>::get(dev.cast_mut());
            let link = device.parent().map_or(device, |parent| parent.device());
            (&raw const (*link.as_raw()).ifindex).read_volatile()
        }
    }

    /// # Safety
    ///
    /// Only for the core to call, as `ndo_get_stats64`.
    unsafe extern "C" fn get_stats64(dev: *mut sys::net_device, statistics: *mut Statistics) {
        // SAFETY: The device is registered, and the core lends a zeroed structure.
        unsafe { Private::<T>::get(dev).0.statistics(&mut *statistics) }
    }

    /// # Safety
    ///
    /// Only for the core to call, as `header_ops::create`.
    unsafe extern "C" fn create_header(
        skb: *mut sys::sk_buff,
        _dev: *mut sys::net_device,
        ethertype: c_ushort,
        destination: *const c_void,
        _source: *const c_void,
        _len: c_uint,
    ) -> c_int {
        if destination.is_null() {
            return EDESTADDRREQ.to_errno();
        }
        let len = size_of::<T::Header>();
        // SAFETY: The caller gives an address of `addr_len` bytes, any of which make a
        // `T::Address`, and a writable packet with `hard_header_len` bytes of headroom.
        unsafe {
            let header = T::header(ethertype, destination.cast::<T::Address>().read_unaligned());
            sys::skb_push(skb, len as c_uint)
                .cast::<T::Header>()
                .write_unaligned(header);
        }
        len as c_int
    }

    /// Where a neighbour's cache has the header: it ends on a boundary, to be copied in blocks.
    ///
    /// # Safety
    ///
    /// `cache` must be valid.
    unsafe fn cached_header(cache: *mut sys::hh_cache) -> *mut T::Header {
        // The least that `LL_MAX_HEADER` is.
        const_assert!(size_of::<T::Header>() <= 32);
        let len = size_of::<T::Header>();
        let offset = len.next_multiple_of(sys::HH_DATA_MOD as usize) - len;
        // SAFETY: The field is at least as long as the header and its padding.
        unsafe { (&raw mut (*cache).hh_data).byte_add(offset).cast() }
    }

    /// # Safety
    ///
    /// Only for the core to call, as `header_ops::cache`.
    unsafe extern "C" fn cache_header(
        neighbour: *const sys::neighbour,
        cache: *mut sys::hh_cache,
        ethertype: sys::__be16,
    ) -> c_int {
        // SAFETY: The core holds the neighbour's lock, and nobody reads the header until it has a
        // length.
        unsafe {
            let destination = (&raw const (*neighbour).ha)
                .cast::<T::Address>()
                .read_unaligned();
            Self::cached_header(cache)
                .write_unaligned(T::header(u16::from_be(ethertype), destination));
            Atomic::from_ptr(&raw mut (*cache).hh_len)
                .store(size_of::<T::Header>() as c_uint, Release);
        }
        0
    }

    /// # Safety
    ///
    /// Only for the core to call, as `header_ops::cache_update`.
    unsafe extern "C" fn update_cached_header(
        cache: *mut sys::hh_cache,
        _dev: *const sys::net_device,
        destination: *const u8,
    ) {
        // SAFETY: The core holds the cache's sequence lock, and gives an address of `addr_len` bytes.
        unsafe {
            let mut header = Self::cached_header(cache).read_unaligned();
            T::readdress(
                &mut header,
                destination.cast::<T::Address>().read_unaligned(),
            );
            Self::cached_header(cache).write_unaligned(header);
        }
    }
}

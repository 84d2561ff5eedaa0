// SPDX-License-Identifier: GPL-2.0

//! What `ethtool` asks of a driver.

use core::marker::PhantomData;
use kernel::{prelude::*, sync::Arc};

use crate::{registration::Private, Driver, Refusal, Rtnl};

/// A line of `ethtool -S`: its name, and how to read it.
pub type Statistic<T> = (&'static str, fn(&T) -> u64);

/// How seldom a device interrupts.
#[derive(Clone, Copy, Default)]
pub struct Coalescing {
    /// Packets sent per completion.
    pub tx_frames: u32,
    /// Packets received per interrupt.
    pub rx_frames: u16,
    /// How long one of those may wait for the others.
    pub rx_micros: u16,
    /// Whether the driver chooses the last two to suit the traffic.
    pub is_rx_adaptive: bool,
}

/// The sizes of a device's queues.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Rings {
    /// Packets being sent.
    pub tx: u32,
    /// Receive buffers.
    pub rx: u32,
}

/// The `ethtool` side of a [`Driver`].
pub trait Ethtool: 'static {
    /// The driver's name.
    const NAME: &'static CStr;
    /// The lines of `ethtool -S`.
    const STATISTICS: &'static [Statistic<Self>];

    /// Where the adapter is attached.
    fn bus_info(&self) -> &CStr;

    /// The version of its firmware.
    fn firmware_version(&self) -> &CStr;

    /// The speed of its link in Mbit/s, if that is known.
    fn speed(&self) -> Option<u32>;

    /// The settings of `ethtool -g`.
    fn rings(&self) -> Rings;

    /// The most that those can be.
    fn max_rings(&self) -> Rings;

    /// Takes a request to change them, within that.
    fn set_rings(self: &Arc<Self>, rtnl: &Rtnl, wanted: Rings);

    /// The settings of `ethtool -c`.
    fn coalescing(&self) -> Coalescing;

    /// Takes a request to change those.
    fn set_coalescing(&self, settings: &Coalescing) -> Result;
}

/// The C table. Only a `Device<T>` points to it, and the core calls it only while that is
/// registered.
pub(crate) struct Table<T>(PhantomData<T>);

/// Copies as much of `text` as leaves room for a NUL.
fn copy_string(field: &mut [u8], text: &[u8]) {
    field.fill(0);
    let room = field.len().saturating_sub(1);
    for (to, from) in field.iter_mut().take(room).zip(text) {
        *to = *from;
    }
}

impl<T: Driver> Table<T> {
    pub(crate) const OPERATIONS: &'static sys::ethtool_ops = &sys::ethtool_ops {
        supported_coalesce_params: sys::RS_ETHTOOL_COALESCE_SUPPORTED,
        get_link: Some(sys::ethtool_op_get_link),
        get_drvinfo: Some(Self::get_drvinfo),
        get_link_ksettings: Some(Self::get_link_ksettings),
        get_ringparam: Some(Self::get_ringparam),
        set_ringparam: Some(Self::set_ringparam),
        get_coalesce: Some(Self::get_coalesce),
        set_coalesce: Some(Self::set_coalesce),
        get_sset_count: Some(Self::get_sset_count),
        get_strings: Some(Self::get_strings),
        get_ethtool_stats: Some(Self::get_stats),
        // SAFETY: Every callback and capability is optional, and zero is its absence.
        ..unsafe { core::mem::zeroed() }
    };

    /// # Safety
    ///
    /// Only for the core to call, as `get_drvinfo`.
    unsafe extern "C" fn get_drvinfo(dev: *mut sys::net_device, info: *mut sys::ethtool_drvinfo) {
        // SAFETY: The device is registered, and the core lends `info`.
        let ((driver, _), info) = unsafe { (Private::<T>::get(dev), &mut *info) };
        copy_string(&mut info.driver, T::NAME.to_bytes());
        copy_string(&mut info.bus_info, driver.bus_info().to_bytes());
        copy_string(&mut info.fw_version, driver.firmware_version().to_bytes());
    }

    /// # Safety
    ///
    /// Only for the core to call, as `get_link_ksettings`.
    unsafe extern "C" fn get_link_ksettings(
        dev: *mut sys::net_device,
        settings: *mut sys::ethtool_link_ksettings,
    ) -> c_int {
        // SAFETY: The device is registered, and the core lends `settings`.
        let ((driver, device), link) = unsafe { (Private::<T>::get(dev), &mut (*settings).base) };
        let Some(speed) = driver.speed().filter(|_| device.has_carrier()) else {
            (link.speed, link.duplex) = (sys::SPEED_UNKNOWN as u32, sys::DUPLEX_UNKNOWN as u8);
            return 0;
        };
        (link.speed, link.duplex) = (speed, sys::DUPLEX_FULL as u8);
        (link.autoneg, link.port) = (sys::AUTONEG_ENABLE as u8, sys::PORT_OTHER as u8);
        link.phy_address = u8::MAX;
        0
    }

    /// # Safety
    ///
    /// Only for the core to call, as `get_ringparam`.
    unsafe extern "C" fn get_ringparam(
        dev: *mut sys::net_device,
        sizes: *mut sys::ethtool_ringparam,
        _: *mut sys::kernel_ethtool_ringparam,
        _: *mut sys::netlink_ext_ack,
    ) {
        // SAFETY: The device is registered, and the core lends `sizes`.
        let ((driver, _), sizes) = unsafe { (Private::<T>::get(dev), &mut *sizes) };
        let (now, max) = (driver.rings(), driver.max_rings());
        (sizes.tx_pending, sizes.tx_max_pending) = (now.tx, max.tx);
        (sizes.rx_pending, sizes.rx_max_pending) = (now.rx, max.rx);
    }

    /// # Safety
    ///
    /// Only for the core to call, as `set_ringparam`.
    unsafe extern "C" fn set_ringparam(
        dev: *mut sys::net_device,
        sizes: *mut sys::ethtool_ringparam,
        _: *mut sys::kernel_ethtool_ringparam,
        _: *mut sys::netlink_ext_ack,
    ) -> c_int {
        // SAFETY: The device is registered, and the core holds the RTNL and lends `sizes`.
        let ((driver, _), rtnl, sizes) =
            unsafe { (Private::<T>::get(dev), Rtnl::assume(), &*sizes) };
        let (tx, rx) = (sizes.tx_pending, sizes.rx_pending);
        driver.set_rings(&rtnl, Rings { tx, rx });
        0
    }

    /// # Safety
    ///
    /// Only for the core to call, as `get_coalesce`.
    unsafe extern "C" fn get_coalesce(
        dev: *mut sys::net_device,
        settings: *mut sys::ethtool_coalesce,
        _: *mut sys::kernel_ethtool_coalesce,
        _: *mut sys::netlink_ext_ack,
    ) -> c_int {
        // SAFETY: The device is registered, and the core lends `settings`.
        let ((driver, _), settings) = unsafe { (Private::<T>::get(dev), &mut *settings) };
        let current = driver.coalescing();
        settings.tx_max_coalesced_frames = current.tx_frames;
        settings.rx_max_coalesced_frames = current.rx_frames.into();
        settings.rx_coalesce_usecs = current.rx_micros.into();
        settings.use_adaptive_rx_coalesce = current.is_rx_adaptive.into();
        0
    }

    /// # Safety
    ///
    /// Only for the core to call, as `set_coalesce`.
    unsafe extern "C" fn set_coalesce(
        dev: *mut sys::net_device,
        settings: *mut sys::ethtool_coalesce,
        _: *mut sys::kernel_ethtool_coalesce,
        extack: *mut sys::netlink_ext_ack,
    ) -> c_int {
        // SAFETY: The device is registered, and the core lends `settings`.
        let ((driver, _), settings) = unsafe { (Private::<T>::get(dev), &*settings) };
        let short = |value: u32| {
            u16::try_from(value)
                .map_err(|_| Refusal(EINVAL, c"rx-usecs and rx-frames are at most 65535"))
        };
        let apply = || {
            Ok(driver.set_coalescing(&Coalescing {
                tx_frames: settings.tx_max_coalesced_frames,
                rx_frames: short(settings.rx_max_coalesced_frames)?,
                rx_micros: short(settings.rx_coalesce_usecs)?,
                is_rx_adaptive: settings.use_adaptive_rx_coalesce != 0,
            })?)
        };
        // SAFETY: The core lends `extack`, if it has one.
        unsafe { Refusal::answer(apply(), extack) }
    }

    extern "C" fn get_sset_count(_: *mut sys::net_device, set: c_int) -> c_int {
        match set as sys::ethtool_stringset {
            sys::ETH_SS_STATS => T::STATISTICS.len() as c_int,
            _ => EOPNOTSUPP.to_errno(),
        }
    }

    /// # Safety
    ///
    /// Only for the core to call, as `get_strings`.
    unsafe extern "C" fn get_strings(_: *mut sys::net_device, set: u32, strings: *mut u8) {
        if set != sys::ETH_SS_STATS {
            return;
        }
        let strings = strings.cast::<[u8; sys::ETH_GSTRING_LEN as usize]>();
        for (index, (name, _)) in T::STATISTICS.iter().enumerate() {
            // SAFETY: The core lends as many zeroed strings as `get_sset_count` said.
            copy_string(unsafe { &mut *strings.add(index) }, name.as_bytes());
        }
    }

    /// # Safety
    ///
    /// Only for the core to call, as `get_ethtool_stats`.
    unsafe extern "C" fn get_stats(
        dev: *mut sys::net_device,
        _: *mut sys::ethtool_stats,
        values: *mut u64,
    ) {
        // SAFETY: The device is registered.
        let (driver, _) = unsafe { Private::<T>::get(dev) };
        for (index, (_, read)) in T::STATISTICS.iter().enumerate() {
            // SAFETY: The core lends as many values as `get_sset_count` said.
            unsafe { values.add(index).write(read(driver)) };
        }
    }
}

// SPDX-License-Identifier: GPL-2.0

//! Finding the device, ours or one stacked on it, that has an IP address.

use core::{net::IpAddr, ptr};
use kernel::{prelude::*, sync::rcu};

use crate::{lower::LowerDevice, Device, Driver};

struct Search {
    address: IpAddr,
    found: *mut sys::net_device,
}

impl Search {
    /// # Safety
    ///
    /// RCU must keep `dev` registered, and `nested` must point to a pointer to a `Search`.
    unsafe extern "C" fn visit(
        dev: *mut sys::net_device,
        nested: *mut sys::netdev_nested_priv,
    ) -> c_int {
        // SAFETY: By the caller's guarantees. The address is copied to where it is aligned.
        unsafe {
            let (this, net) = (&mut *(*nested).data.cast::<Self>(), sys::dev_net(dev));
            let has_address = match this.address {
                IpAddr::V4(address) => {
                    let inet = sys::__in_dev_get_rcu(dev);
                    let (local, scope) = (u32::from_ne_bytes(address.octets()), sys::RT_SCOPE_HOST);
                    !inet.is_null()
                        && sys::inet_confirm_addr(net, inet, 0, local, scope as c_int) != 0
                }
                #[cfg(CONFIG_IPV6)]
                IpAddr::V6(address) => {
                    let words: [u32; 4] = zerocopy::transmute!(address.octets());
                    sys::ipv6_chk_addr(net, words.as_ptr().cast(), dev, 1) != 0
                }
                #[cfg(not(CONFIG_IPV6))]
                IpAddr::V6(_) => false,
            };
            if has_address {
                this.found = dev;
            }
            has_address.into()
        }
    }
}

impl<T: Driver> Device<T> {
    /// Holds what `find` returns, which must be null or a device that RCU keeps.
    fn find_under_rcu(
        &self,
        find: impl FnOnce(*mut sys::net_device) -> *mut sys::net_device,
    ) -> Option<LowerDevice> {
        let _rcu = rcu::read_lock();
        // Unregistration waits for a grace period after it has left this state.
        if self.allocation.state() != sys::NETREG_REGISTERED {
            return None;
        }
        let found = find(self.as_raw());
        // SAFETY: RCU keeps the device until it is held, and holding null does nothing.
        unsafe {
            sys::dev_hold(found);
            LowerDevice::from_held(found)
        }
    }

    /// The device that has this one's IP addresses: the bond that it is part of, or itself.
    pub fn addressed_device(&self) -> Option<LowerDevice> {
        // SAFETY: The device is registered, and RCU keeps its master.
        self.find_under_rcu(|raw| unsafe {
            let master = sys::netdev_master_upper_dev_get_rcu(raw);
            if master.is_null() || sys::netif_is_l3_master(master) {
                raw
            } else {
                master
            }
        })
    }

    /// The device that has `address`: this one, or one above it.
    pub fn device_with(&self, address: IpAddr) -> Option<LowerDevice> {
        self.find_under_rcu(|raw| {
            let found = ptr::null_mut();
            let mut search = Search { address, found };
            let mut nested = sys::netdev_nested_priv {
                data: (&raw mut search).cast(),
                ..Default::default()
            };
            // SAFETY: The device is registered, and RCU keeps those above it.
            unsafe {
                if Search::visit(raw, &mut nested) == 0 {
                    sys::netdev_walk_all_upper_dev_rcu(raw, Some(Search::visit), &mut nested);
                }
            }
            search.found
        })
    }
}

// SPDX-License-Identifier: GPL-2.0

//! Follows the devices as they come and go, and closes the endpoints of one that goes.

use crate::{regions::Regions, verbs::Endpoint, Arguments};
use kernel::{error::to_result, prelude::*, sync::GlobalGuard, types::Opaque};

/// The devices that exist, and the endpoints on them.
pub(crate) struct Bench {
    devices: KVec<*mut sys::ib_device>,
    pub(crate) endpoints: [Option<Endpoint>; 8],
    pub(crate) regions: Regions,
}

// SAFETY: Verbs objects can be used from any thread.
unsafe impl Send for Bench {}

kernel::sync::global_lock! {
    // SAFETY: `Client::register` initialises it before anything else can run.
    pub(crate) unsafe(uninit) static BENCH: Mutex<Bench> =
        Bench { devices: KVec::new(), endpoints: [const { None }; 8], regions: Regions::new() };
}

impl Bench {
    pub(crate) fn open(&mut self, index: usize, arguments: Arguments<'_>) -> Result {
        let guid = arguments.or_zero::<u64>("guid").to_be();
        // SAFETY: A device is in the list only while it is registered.
        let wanted = |device: &&*mut sys::ib_device| unsafe { (***device).node_guid } == guid;
        let device = self.devices.iter().find(wanted).copied();
        let slot = self.close(index)?;
        // SAFETY: As above, and `Client::remove` drops the endpoint.
        *slot = Some(unsafe { Endpoint::new(device.ok_or(ENODEV)?, arguments) }?);
        Ok(())
    }

    /// Returns the slot, which is then empty.
    pub(crate) fn close(&mut self, index: usize) -> Result<&mut Option<Endpoint>> {
        let slot = self.endpoints.get_mut(index).ok_or(EINVAL)?;
        if let Some(endpoint) = slot.take() {
            self.regions.release(&endpoint);
        }
        Ok(slot)
    }
}

pub(crate) struct Client(KBox<Opaque<sys::ib_client>>);

// SAFETY: Any thread may unregister a client.
unsafe impl Send for Client {}
// SAFETY: It has no methods that take `&self`.
unsafe impl Sync for Client {}

impl Client {
    /// Only for the module's `init` to call.
    pub(crate) fn register() -> Result<Self> {
        let client = sys::ib_client {
            name: c"ib_probe".as_char_ptr(),
            add: Some(Self::add),
            remove: Some(Self::remove),
            ..Default::default()
        };
        let client = KBox::new(Opaque::new(client), GFP_KERNEL)?;
        // SAFETY: This runs once, and first. The client stays in place until `drop`.
        to_result(unsafe {
            BENCH.init();
            sys::ib_register_client(client.get())
        })?;
        Ok(Self(client))
    }

    pub(crate) fn bench() -> GlobalGuard<BENCH> {
        BENCH.lock()
    }

    extern "C" fn add(device: *mut sys::ib_device) -> c_int {
        BENCH
            .lock()
            .devices
            .push(device, GFP_KERNEL)
            .map_or(ENOMEM.to_errno(), |()| 0)
    }

    extern "C" fn remove(device: *mut sys::ib_device, _data: *mut c_void) {
        let mut bench = BENCH.lock();
        bench.devices.retain(|it| *it != device);
        for index in 0..bench.endpoints.len() {
            if bench.endpoints[index]
                .as_ref()
                .is_some_and(|it| it.device == device)
            {
                let _ = bench.close(index);
            }
        }
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        // SAFETY: The client is registered.
        unsafe { sys::ib_unregister_client(self.0.get()) };
        BENCH.lock().devices = KVec::new();
    }
}

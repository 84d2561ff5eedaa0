// SPDX-License-Identifier: GPL-2.0

//! Being told of every adapter, present or to come.

use core::{
    net::IpAddr,
    ptr::{self, NonNull},
};
use kernel::{
    error::{from_result, to_result},
    prelude::*,
    sync::{
        atomic::{Acquire, Atomic, Full, Release},
        Arc, Completion,
    },
    types::{Opaque, ScopeGuard},
};
use netdev::lower::LowerDevice;
use support::work::OrderedQueue;

use crate::{device::Lifetime, Device, Gid};

/// A user of adapters.
pub trait Client: Send + Sync + 'static {
    /// Its name.
    const NAME: &'static CStr;

    /// What it keeps for an adapter. This is dropped when the adapter or the client goes, which
    /// then waits until every object made from the adapter has been dropped too.
    type Attachment: Send + Sync;

    /// Attaches to an adapter.
    fn attach(&self, device: &Arc<Device>) -> Result<Self::Attachment>;

    /// The network device whose addresses an incoming `rdma_cm` connection is for, on InfiniBand.
    fn find_netdev(attachment: &Self::Attachment, request: &ConnectRequest) -> Option<LowerDevice>;
}

/// Where a connection request arrived.
pub struct ConnectRequest {
    /// The port's number.
    pub port: u32,
    /// The partition.
    pub pkey: u16,
    /// The GID that it was sent to, if known.
    pub gid: Option<Gid>,
    /// The IP address that it was sent to, if any.
    pub address: Option<IpAddr>,
}

/// # Safety
///
/// `address` must be null, or point to a socket address that is as long as its family says.
unsafe fn ip_address(address: *const sys::sockaddr) -> Option<IpAddr> {
    // SAFETY: By the caller's guarantee. Each family's structure begins as `sockaddr_in` does.
    unsafe {
        let ipv4 = address.cast::<sys::sockaddr_in>().as_ref()?;
        match ipv4.sin_family.into() {
            sys::AF_INET => Some(ipv4.sin_addr.s_addr.to_ne_bytes().into()),
            sys::AF_INET6 => {
                let ipv6 = &*address.cast::<sys::sockaddr_in6>();
                Some(ipv6.sin6_addr.in6_u.u6_addr8.into())
            }
            _ => None,
        }
    }
}

#[pin_data]
struct Registered<T> {
    #[pin]
    raw: Opaque<sys::ib_client>,
    client: T,
}

/// The module's `Registered<T>`. The core's callbacks carry no context to find it by.
static REGISTERED: Atomic<*mut c_void> = Atomic::new(ptr::null_mut());

/// Waits, when dropped, until nothing uses the device.
struct Removal(Pin<KBox<Lifetime>>);

impl Drop for Removal {
    fn drop(&mut self) {
        self.0.released.wait_for_completion();
    }
}

/// The client's data for one adapter. Fields drop in this order.
struct Attached<T: Client> {
    attachment: T::Attachment,
    _removal: Removal,
}

/// A registered client. A module can have one at a time.
pub struct Registration<T: Client>(Pin<KBox<Registered<T>>>);

// SAFETY: A client can be unregistered from any thread, and `T` is `Send`.
unsafe impl<T: Client> Send for Registration<T> {}
// SAFETY: The type has no methods that take `&self`.
unsafe impl<T: Client> Sync for Registration<T> {}

impl<T: Client> Registration<T> {
    /// Registers `client`, and attaches it to the adapters that are there.
    pub fn new(client: T) -> Result<Self> {
        let raw = Opaque::new(sys::ib_client {
            name: T::NAME.as_char_ptr(),
            add: Some(Self::add),
            remove: Some(Self::remove),
            get_net_dev_by_params: Some(Self::find_netdev),
            ..Default::default()
        });
        let registered = KBox::pin(Registered { raw, client }, GFP_KERNEL)?;
        let address = ptr::from_ref(&*registered).cast_mut().cast();
        REGISTERED
            .cmpxchg(ptr::null_mut(), address, Full)
            .map_err(|_| EBUSY)?;
        let unpublish = ScopeGuard::new(|| REGISTERED.store(ptr::null_mut(), Release));
        // SAFETY: The structure is pinned, and `drop` unregisters it.
        to_result(unsafe { sys::ib_register_client(registered.raw.get()) })?;
        unpublish.dismiss();
        Ok(Self(registered))
    }

    /// # Safety
    ///
    /// Only for the core to call, as `ib_client::add`.
    unsafe extern "C" fn add(raw: *mut sys::ib_device) -> c_int {
        from_result(|| {
            // SAFETY: `new` published a `Registered<T>`, which stays until callbacks have ended.
            let registered = unsafe { &*REGISTERED.load(Acquire).cast::<Registered<T>>() };
            let adapter = NonNull::new(raw).ok_or(ENODEV)?;
            let reaper = OrderedQueue::new(T::NAME)?;
            let lifetime = pin_init!(Lifetime { released <- Completion::new(), reaper });
            let removal = Removal(KBox::pin_init(lifetime, GFP_KERNEL)?);

            let attachment = {
                // SAFETY: `removal` waits for the device: here if attaching fails, else in
                // `remove`.
                let device = unsafe { Device::new(adapter, &removal.0) };
                registered.client.attach(&Arc::new(device, GFP_KERNEL)?)?
            };
            let attached = Attached::<T> {
                attachment,
                _removal: removal,
            };
            let attached = KBox::into_raw(KBox::new(attached, GFP_KERNEL)?);
            // SAFETY: We are in this client's `add` for this device.
            unsafe { sys::ib_set_client_data(raw, registered.raw.get(), attached.cast()) };
            Ok(0)
        })
    }

    /// # Safety
    ///
    /// Only for the core to call, as `ib_client::remove`.
    unsafe extern "C" fn remove(_: *mut sys::ib_device, attached: *mut c_void) {
        // SAFETY: The core calls this once for each `add` that succeeded, with its data.
        drop(unsafe { KBox::from_raw(attached.cast::<Attached<T>>()) });
    }

    /// # Safety
    ///
    /// Only for the core to call, as `ib_client::get_net_dev_by_params`.
    unsafe extern "C" fn find_netdev(
        _: *mut sys::ib_device,
        port: u32,
        pkey: u16,
        gid: *const sys::ib_gid,
        address: *const sys::sockaddr,
        attached: *mut c_void,
    ) -> *mut sys::net_device {
        // SAFETY: The core passes the data of an `add`, and holds off `remove` meanwhile. The GID
        // and the address are valid or null.
        let (attached, gid, address) = unsafe {
            (
                &*attached.cast::<Attached<T>>(),
                gid.as_ref(),
                ip_address(address),
            )
        };
        let gid = gid.copied().map(Gid::from_raw);
        let found = T::find_netdev(
            &attached.attachment,
            &ConnectRequest {
                port,
                pkey,
                gid,
                address,
            },
        );
        found.map_or(ptr::null_mut(), LowerDevice::into_raw)
    }
}

impl<T: Client> Drop for Registration<T> {
    fn drop(&mut self) {
        // SAFETY: `new` registered it. No callback runs after this returns.
        unsafe { sys::ib_unregister_client(self.0.raw.get()) };
        REGISTERED.store(ptr::null_mut(), Release);
    }
}

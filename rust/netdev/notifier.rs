// SPDX-License-Identifier: GPL-2.0

//! News of other devices, in every namespace.

use kernel::{container_of, error::to_result, prelude::*, sync::Arc, types::Opaque};

use crate::lower::DeviceId;

/// What a [`Subscription`] calls.
pub trait Subscriber: Send + Sync + 'static {
    /// Reports, under the RTNL, that a device came or went, or changed its state, MTU, address
    /// or master.
    fn device_changed(&self, device: DeviceId);
}

#[pin_data]
struct Block<S> {
    #[pin]
    block: Opaque<sys::notifier_block>,
    subscriber: Arc<S>,
}

/// A registered notifier. Making and dropping one take the RTNL, and before it the lock
/// that namespaces are created under.
pub struct Subscription<S: Subscriber>(Pin<KBox<Block<S>>>);

// SAFETY: A notifier can be unregistered from any thread, and `S` is `Send + Sync`.
unsafe impl<S: Subscriber> Send for Subscription<S> {}
// SAFETY: The type has no methods that take `&self`.
unsafe impl<S: Subscriber> Sync for Subscription<S> {}

impl<S: Subscriber> Subscription<S> {
    /// Subscribes. The devices that exist already are reported at once.
    pub fn new(subscriber: Arc<S>) -> Result<Self> {
        let block = Opaque::new(sys::notifier_block {
            notifier_call: Some(Self::notify),
            ..Default::default()
        });
        let block = KBox::pin(Block { block, subscriber }, GFP_KERNEL)?;
        // SAFETY: The block is pinned, and `drop` unregisters it.
        to_result(unsafe { sys::register_netdevice_notifier(block.block.get()) })?;
        Ok(Self(block))
    }

    /// # Safety
    ///
    /// Only for the netdevice notifier chain to call, on a block that `new` registered.
    unsafe extern "C" fn notify(
        block: *mut sys::notifier_block,
        event: c_ulong,
        info: *mut c_void,
    ) -> c_int {
        if let sys::NETDEV_REGISTER
        | sys::NETDEV_UNREGISTER
        | sys::NETDEV_UP
        | sys::NETDEV_DOWN
        | sys::NETDEV_CHANGE
        | sys::NETDEV_CHANGEUPPER
        | sys::NETDEV_CHANGEMTU
        | sys::NETDEV_CHANGEADDR = event as sys::netdev_cmd
        {
            // SAFETY: The block is part of a `Block<S>`, and the chain passes this kind of `info`.
            let (block, device) = unsafe {
                (
                    &*container_of!(Opaque::cast_from(block), Block<S>, block),
                    (*info.cast::<sys::netdev_notifier_info>()).dev,
                )
            };
            block.subscriber.device_changed(device.addr());
        }
        sys::NOTIFY_DONE as c_int
    }
}

impl<S: Subscriber> Drop for Subscription<S> {
    fn drop(&mut self) {
        // SAFETY: `new` registered the block. No call runs after this returns.
        unsafe { sys::unregister_netdevice_notifier(self.0.block.get()) };
    }
}

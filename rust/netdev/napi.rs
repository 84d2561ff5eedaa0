// SPDX-License-Identifier: GPL-2.0

//! Polling for received packets, and handing them to the stack.

use core::{cell::UnsafeCell, ops::Deref};
use kernel::{
    container_of,
    prelude::*,
    sync::{
        atomic::{Acquire, AtomicFlag, Release},
        Arc,
    },
    types::Opaque,
};

use crate::{
    allocation::Allocation,
    page_pool::{Fragment, PagePool},
    received::Received,
    Device, Driver, Softirq,
};

/// The means to ask for an interrupt.
pub trait Interrupt {
    /// Asks for one, and returns whether work arrived too early to raise it.
    fn unmask(self) -> bool;
}

/// State that one NAPI poll at a time owns.
pub trait Poller: Send + 'static {
    /// See [`Self::interrupt`].
    type Interrupt: Interrupt;

    /// Handles up to `budget` packets, and returns how many.
    fn poll(&mut self, context: &Context, budget: usize) -> usize;

    /// What to unmask when polling ends. It cannot borrow from `self`, which by then the next
    /// poll may own. It is dropped in softirq context, up to an RCU grace period after the instance
    /// is disabled, so it must not be the last owner of anything whose destructor sleeps.
    fn interrupt(&self) -> Self::Interrupt;
}

/// What polls keep for building and delivering packets.
struct Delivery {
    heads: PagePool,
    /// Whether GRO may have a packet that it began from a single segment.
    gro_has_own: bool,
}

/// A NAPI instance of full weight.
///
/// # Invariants
///
/// While the instance is enabled, `claimed` is set and `poller` belongs to whoever holds its
/// `NAPI_STATE_SCHED` bit. Otherwise `poller` belongs to whoever has set `claimed`.
#[pin_data(PinnedDrop)]
pub struct Napi<P: Poller> {
    #[pin]
    napi: Opaque<sys::napi_struct>,
    poller: UnsafeCell<Option<P>>,
    /// It has the same owner as `poller`.
    delivery: UnsafeCell<Delivery>,
    claimed: AtomicFlag,
    _device: Arc<Allocation>,
}

// SAFETY: The instance is not tied to a thread, and `P` is `Send`.
unsafe impl<P: Poller> Send for Napi<P> {}
// SAFETY: The core synchronises `napi`, and by the invariant `poller` has one user at a time.
unsafe impl<P: Poller> Sync for Napi<P> {}

impl<P: Poller> Napi<P> {
    /// Adds a disabled instance to `device`.
    pub fn new<T: Driver>(device: &Device<T>) -> Result<Arc<Self>> {
        let (device, heads) = (&device.allocation, Received::pool()?);
        let napi = Opaque::ffi_init(|slot: *mut sys::napi_struct| {
            // SAFETY: `slot` is valid and pinned. `_device` keeps the device until it is deleted.
            unsafe {
                slot.write_bytes(0, 1);
                sys::netif_napi_add(device.as_raw(), slot, Some(Self::poll));
            }
        });
        let init = pin_init!(Self {
            napi <- napi,
            poller: UnsafeCell::new(None),
            delivery: UnsafeCell::new(Delivery { heads, gro_has_own: false }),
            claimed: AtomicFlag::new(false),
            _device: device.clone(),
        });
        Arc::pin_init(init, GFP_KERNEL)
    }

    /// Asks for a poll, if the instance is enabled. Any context may call this.
    #[inline]
    pub fn schedule(&self) {
        // SAFETY: The instance has been added.
        unsafe { sys::napi_schedule(self.napi.get()) };
    }

    /// Starts polling with `poller`, or gives that back if the instance has one.
    pub fn enable(self: &Arc<Self>, poller: P) -> Result<Enabled<P>, P> {
        if self.claimed.xchg(true, Acquire) {
            return Err(poller);
        }
        // SAFETY: We set `claimed`, so the instance is disabled and `poller` is ours.
        unsafe {
            *self.poller.get() = Some(poller);
            sys::napi_enable(self.napi.get());
        }
        // An interrupt that came while it was disabled is lost.
        Softirq::with(|_| self.schedule());
        Ok(Enabled(Some(self.clone())))
    }

    /// # Safety
    ///
    /// Only for the core to call, as the poll function of a `Napi<P>`.
    unsafe extern "C" fn poll(raw: *mut sys::napi_struct, budget: c_int) -> c_int {
        // SAFETY: The container is there: deleting the instance waits for a grace period. The core
        // holds `NAPI_STATE_SCHED` for us, with bottom halves off.
        let (this, poller, softirq) = unsafe {
            let this = &*container_of!(Opaque::cast_from(raw), Self, napi);
            (this, &mut *this.poller.get(), Softirq::assume())
        };
        let Some(poller) = poller else { return 0 };
        let budget = budget as usize;
        let delivery = this.delivery.get();
        let done = poller
            .poll(
                &Context {
                    raw,
                    delivery,
                    softirq,
                },
                budget,
            )
            .min(budget);
        if done < budget {
            let interrupt = poller.interrupt();
            // SAFETY: We hold `NAPI_STATE_SCHED`, and have finished with `poller`.
            if unsafe { sys::napi_complete_done(raw, done as c_int) } && interrupt.unmask() {
                this.schedule();
            }
        }
        done as c_int
    }
}

#[pinned_drop]
impl<P: Poller> PinnedDrop for Napi<P> {
    fn drop(self: Pin<&mut Self>) {
        // SAFETY: The instance has been added, and is disabled since no `Enabled` holds it.
        unsafe { sys::netif_napi_del(self.napi.get()) }
    }
}

/// A [`Napi`] that is polling. Dropping it disables that, and may sleep.
pub struct Enabled<P: Poller>(Option<Arc<Napi<P>>>);

impl<P: Poller> Enabled<P> {
    /// Waits for polling to end, and gives the poller back.
    pub fn disable(mut self) -> Option<P> {
        self.take_poller()
    }

    fn take_poller(&mut self) -> Option<P> {
        let napi = self.0.take()?;
        // SAFETY: The instance is enabled. Once it is not, `poller` is ours, as we set `claimed`.
        let poller = unsafe {
            sys::napi_disable(napi.napi.get());
            (*napi.poller.get()).take()
        };
        napi.claimed.store(false, Release);
        poller
    }
}

impl<P: Poller> Drop for Enabled<P> {
    fn drop(&mut self) {
        self.take_poller();
    }
}

/// Proof of being in a NAPI poll.
pub struct Context {
    raw: *mut sys::napi_struct,
    delivery: *mut Delivery,
    softirq: Softirq,
}

impl Context {
    #[inline]
    pub(crate) fn as_raw(&self) -> *mut sys::napi_struct {
        self.raw
    }

    #[inline]
    pub(crate) fn allocate_head(&self) -> Option<Fragment> {
        // SAFETY: The pool is this poll's, and a context stays on its thread.
        unsafe { &mut (*self.delivery).heads }.try_allocate(self)
    }

    /// Hands a packet to GRO.
    ///
    /// # Safety
    ///
    /// The caller must own `skb`, and give it up.
    #[inline]
    pub(crate) unsafe fn gro_receive(&self, skb: *mut sys::sk_buff, is_merged: bool) {
        // SAFETY: By the caller's guarantee. The flag is this poll's.
        unsafe {
            let gro_has_own = &raw mut (*self.delivery).gro_has_own;
            // GRO judges IPv4 IDs by the first segment of a packet. It would add a merged one whose
            // IDs count up to one of its own whose IDs are fixed, and so change them.
            if is_merged && gro_has_own.replace(false) {
                sys::napi_gro_flush(self.raw, false);
            }
            let is_held = sys::napi_gro_receive(self.raw, skb) == sys::gro_result::GRO_HELD;
            *gro_has_own |= is_held && !is_merged;
        }
    }

    #[inline]
    fn device(&self) -> *mut sys::net_device {
        // SAFETY: The instance is valid, and the field never changes.
        unsafe { (*self.raw).dev }
    }

    #[inline]
    fn has_features(&self, wanted: sys::netdev_features_t) -> bool {
        // SAFETY: The device outlives its instances. An administrator can change the field.
        (unsafe { (&raw const (*self.device()).features).read_volatile() }) & wanted == wanted
    }

    /// Whether the stack may be told that a checksum has been verified.
    #[inline]
    pub fn may_verify(&self) -> bool {
        self.has_features(sys::RS_NETIF_F_RXCSUM)
    }

    /// The length that merged packets must stay below: zero if the driver may not merge.
    #[inline]
    pub fn merge_limit(&self) -> u32 {
        if !self.has_features(sys::RS_NETIF_F_GRO_HW | sys::RS_NETIF_F_GRO) {
            return 0;
        }
        let device = self.device();
        // SAFETY: As in `has_features`.
        unsafe {
            let ipv4 = (&raw const (*device).gro_ipv4_max_size).read_volatile();
            ipv4.min((&raw const (*device).gro_max_size).read_volatile())
        }
    }

    /// Whether a flow goes to a UDP socket that has set `UDP_GRO`, and is no tunnel's.
    ///
    /// `addresses` and `ports` are the source's and then the destination's, as on the wire.
    pub fn udp_socket_takes_merged(&self, addresses: &[u8], ports: [u8; 4]) -> bool {
        let device = self.device();
        let [source_port, port]: [u16; 2] = zerocopy::transmute!(ports);
        let _rcu = kernel::sync::rcu::read_lock();
        // SAFETY: The device is valid, and RCU keeps its namespace and any socket that is found.
        // The addresses are copied to where they are aligned.
        unsafe {
            let (net, index) = (sys::dev_net(device), (*device).ifindex);
            let no_packet = core::ptr::null_mut();
            let socket = if let Ok([source, to]) = <[u32; 2]>::read_from_bytes(addresses) {
                sys::__udp4_lib_lookup(net, source, source_port, to, port, index, 0, no_packet)
            } else {
                match <[[u32; 4]; 2]>::read_from_bytes(addresses) {
                    #[cfg(CONFIG_IPV6)]
                    Ok([source, to]) => {
                        let (source, to) = (source.as_ptr().cast(), to.as_ptr().cast());
                        sys::__udp6_lib_lookup(
                            net,
                            source,
                            source_port,
                            to,
                            port,
                            index,
                            0,
                            no_packet,
                        )
                    }
                    _ => return false,
                }
            };
            !socket.is_null() && sys::rs_udp_gro_enabled(socket) && !sys::rs_udp_is_tunnel(socket)
        }
    }
}

impl Deref for Context {
    type Target = Softirq;

    #[inline]
    fn deref(&self) -> &Softirq {
        &self.softirq
    }
}

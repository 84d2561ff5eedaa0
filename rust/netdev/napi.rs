// SPDX-License-Identifier: GPL-2.0

//! Polling for received packets, and handing them to the stack.

use core::{
    cell::UnsafeCell,
    ops::{Deref, Range},
};
use kernel::{
    container_of,
    prelude::*,
    sync::{
        atomic::{Acquire, AtomicFlag, Release},
        Arc,
    },
    types::Opaque,
};
use zerocopy::Immutable;

use crate::{device::Allocation, page_pool::Fragment, Device, Driver, Softirq};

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
    /// poll may own.
    fn interrupt(&self) -> Self::Interrupt;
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
        let device = &device.allocation;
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
        let done = poller.poll(&Context { raw, softirq }, budget).min(budget);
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

/// To whom a packet was addressed.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u8)]
pub enum PacketType {
    /// To us.
    Host = sys::PACKET_HOST as u8,
    /// To all.
    Broadcast = sys::PACKET_BROADCAST as u8,
    /// To a group.
    Multicast = sys::PACKET_MULTICAST as u8,
}

/// The data of a received packet, from its network header on.
pub enum Payload<'a> {
    /// Bytes to copy.
    Bytes(&'a [u8]),
    /// Part of a buffer to hand over.
    Fragment(Fragment, Range<usize>),
}

/// Proof of being in a NAPI poll.
pub struct Context {
    raw: *mut sys::napi_struct,
    softirq: Softirq,
}

impl Context {
    /// Room for the stack to pull headers out of a fragment without reallocating.
    const HEADER_ROOM: usize = 128;
    /// The least that `NET_SKB_PAD` is on any architecture.
    const MIN_HEADROOM: usize = 32;

    /// Hands a packet to GRO.
    #[inline]
    pub fn deliver<H: IntoBytes + Immutable>(
        &self,
        header: H,
        ethertype: u16,
        kind: PacketType,
        payload: Payload<'_>,
    ) -> Result {
        const_assert!(size_of::<H>() <= Self::MIN_HEADROOM);
        let room = match &payload {
            Payload::Bytes(bytes) => bytes.len(),
            Payload::Fragment(fragment, range)
                if range.end <= fragment.size() && !range.is_empty() =>
            {
                Self::HEADER_ROOM
            }
            Payload::Fragment(..) => return Err(EINVAL),
        };
        // SAFETY: We are in this instance's poll.
        let skb = unsafe { sys::napi_alloc_skb(self.raw, u16::try_from(room)?.into()) };
        if skb.is_null() {
            return Err(ENOMEM);
        }

        // SAFETY: The packet is ours and empty, with `NET_SKB_PAD` bytes of headroom and `room`
        // bytes of tailroom. A fragment's range lies within it, and its reference moves to the
        // packet, which is marked to return it to its pool.
        unsafe {
            match payload {
                Payload::Bytes(bytes) => {
                    (*skb).data.copy_from_nonoverlapping(bytes.as_ptr(), room);
                    (*skb).len = room as u32;
                    (*skb).tail += room as u32;
                }
                Payload::Fragment(fragment, range) => {
                    let whole = fragment.into_raw();
                    let offset = whole.offset as usize + range.start;
                    sys::skb_add_rx_frag(
                        skb,
                        0,
                        whole.page,
                        offset as c_int,
                        range.len() as c_int,
                        whole.len,
                    );
                }
            }
            let link_header = (*skb).data.sub(size_of::<H>());
            link_header.cast::<H>().write_unaligned(header);
            let fields = (*skb).__bindgen_anon_4.headers.as_mut();
            fields.mac_header = link_header.offset_from((*skb).head) as u16;
            fields.protocol = ethertype.to_be();
            fields.set_pkt_type(kind as u8);
            // Copies too, since GRO merges only packets that agree on this.
            sys::skb_mark_for_recycle(skb);
            sys::napi_gro_receive(self.raw, skb);
        }
        Ok(())
    }
}

impl Deref for Context {
    type Target = Softirq;

    #[inline]
    fn deref(&self) -> &Softirq {
        &self.softirq
    }
}

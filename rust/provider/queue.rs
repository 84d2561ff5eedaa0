// SPDX-License-Identifier: GPL-2.0

//! What send, receive and shared receive queues have in common.

use crate::{
    bus::Addressing,
    cq::Entry,
    pd::Keys,
    region::{Access, Extent, Regions},
    ring::Ring,
    Status,
};
use core::{ops::Range, ptr::NonNull, slice};
use kernel::{
    prelude::*,
    sync::{
        atomic::{Atomic, Relaxed},
        lock::spinlock::SpinLockIrqGuard,
        Arc, LockClassKey, SpinLockIrq,
    },
};

/// The dimensions of a queue, and the memory that its requests may name.
#[derive(Clone, Copy)]
pub(crate) struct Shape {
    pub(crate) depth: u32,
    pub(crate) max_sges: u32,
    pub(crate) max_inline: u32,
    pub(crate) keys: Keys,
    pub(crate) addressing: Addressing,
}

/// Where the data of a request is.
#[derive(Clone, Copy)]
enum Payload {
    /// In the consumer's memory, as so many SGEs describe.
    Scattered(usize),
    /// In the queue, and so many bytes long.
    Inline(usize),
}

struct Request<T> {
    id: u64,
    payload: Payload,
    details: T,
}

/// # Invariants
///
/// The consumer has lent the adapter all memory that the SGEs of `requests` name with a valid key.
struct Pending<T> {
    /// Those that the adapter has not finished.
    requests: Ring<Request<T>>,
    /// `max_sges` for each slot of `requests`.
    sges: KVVec<sys::ib_sge>,
    /// `max_inline` bytes for each slot of `requests`.
    inline: KVVec<u8>,
    /// How many requests were ever posted.
    posted: u32,
    /// How many have finished in silence since the last completion.
    unreported: u32,
}

#[pin_data]
pub(crate) struct WorkQueue<T> {
    #[pin]
    pending: SpinLockIrq<Pending<T>>,
    /// How many requests were ever covered by a completion that was then polled.
    freed: Atomic<u32>,
    pub(crate) shape: Shape,
    /// Those of its protection domain.
    pub(crate) regions: Arc<Regions>,
}

/// The first `len` of the `stride` items that belong to `slot`.
#[inline]
fn span(slot: usize, stride: u32, len: usize) -> Range<usize> {
    let start = slot.wrapping_mul(stride as usize);
    start..start.wrapping_add(len)
}

impl<T: Unpin> WorkQueue<T> {
    /// Queues of different kinds are locked together, so each kind brings its own lock class.
    pub(crate) fn new(
        shape: Shape,
        regions: Arc<Regions>,
        name: &'static CStr,
        class: Pin<&'static LockClassKey>,
    ) -> Result<impl PinInit<Self>> {
        let depth = shape.depth as usize;
        let sges = depth * shape.max_sges as usize;
        let pending = Pending {
            requests: Ring::new(depth)?,
            sges: KVVec::from_elem(sys::ib_sge::default(), sges, GFP_KERNEL)?,
            inline: KVVec::from_elem(0, depth * shape.max_inline as usize, GFP_KERNEL)?,
            posted: 0,
            unreported: 0,
        };
        Ok(pin_init!(Self {
            pending <- SpinLockIrq::new(pending, name, class),
            freed: Atomic::new(0),
            shape,
            regions,
        }))
    }

    #[inline]
    pub(crate) fn lock(&self) -> Locked<'_, T> {
        Locked {
            queue: self,
            pending: self.pending.lock(),
        }
    }
}

pub(crate) struct Locked<'a, T> {
    queue: &'a WorkQueue<T>,
    pending: SpinLockIrqGuard<'a, Pending<T>>,
}

impl<T: Unpin> Locked<'_, T> {
    /// How many slots are taken.
    #[inline]
    pub(crate) fn taken(&self) -> u32 {
        let freed = self.queue.freed.load(Relaxed);
        self.pending.posted.wrapping_sub(freed)
    }

    /// Adds a request, whose data is copied now if it is `inline`.
    ///
    /// # Safety
    ///
    /// `list` must point to `count` SGEs. If `inline`, they must hold readable kernel addresses.
    /// If not, the memory that they name is lent until the request finishes or is discarded.
    #[inline]
    pub(crate) unsafe fn post(
        &mut self,
        id: u64,
        (list, count): (*const sys::ib_sge, c_int),
        inline: bool,
        details: T,
    ) -> Result {
        let shape = &self.queue.shape;
        if count as u32 > shape.max_sges {
            return Err(EINVAL);
        }
        if self.taken() >= shape.depth {
            return Err(ENOMEM);
        }
        let sges = match count {
            // The list may be null.
            0 => &[],
            // SAFETY: The caller guarantees the list.
            _ => unsafe { slice::from_raw_parts(list, count as usize) },
        };

        let pending = &mut *self.pending;
        let slot = pending.requests.back_slot();
        let payload = if inline {
            let room = span(slot, shape.max_inline, shape.max_inline as usize);
            let room = pending.inline.get_mut(room).ok_or(EINVAL)?;
            let mut len = 0;
            for sge in sges {
                let part = room.get_mut(len..len + sge.length as usize).ok_or(EINVAL)?;
                // SAFETY: The caller guarantees the source, and `part` is as long.
                unsafe {
                    sys::rs_memcpy(part.as_mut_ptr().cast(), sge.addr as *const _, part.len())
                };
                len += part.len();
            }
            Payload::Inline(len)
        } else {
            let room = pending.sges.get_mut(span(slot, shape.max_sges, sges.len()));
            room.ok_or(EINVAL)?.copy_from_slice(sges);
            Payload::Scattered(sges.len())
        };
        pending.requests.push(Request {
            id,
            payload,
            details,
        })?;
        pending.posted = pending.posted.wrapping_add(1);
        Ok(())
    }

    /// Drops the unfinished requests, and frees every slot. No completion may be left to poll.
    pub(crate) fn discard_all(&mut self) {
        while self.pending.requests.pop().is_some() {}
        self.pending.posted = self.queue.freed.load(Relaxed);
        self.pending.unreported = 0;
    }

    /// The details of the oldest unfinished request, on which the methods below act.
    pub(crate) fn oldest(&self) -> Option<&T> {
        Some(&self.pending.requests.front()?.details)
    }

    /// Its SGEs and its inline data, of which at least one is empty.
    fn payload(&self) -> (&[sys::ib_sge], &[u8]) {
        let (shape, pending) = (&self.queue.shape, &*self.pending);
        let slot = pending.requests.front_slot();
        let (sges, inline) = match pending.requests.front().map(|request| request.payload) {
            Some(Payload::Scattered(count)) => (count, 0),
            Some(Payload::Inline(len)) => (0, len),
            None => (0, 0),
        };
        let sges = pending.sges.get(span(slot, shape.max_sges, sges));
        let inline = pending.inline.get(span(slot, shape.max_inline, inline));
        (sges.unwrap_or_default(), inline.unwrap_or_default())
    }

    /// How many bytes it has, or has room for.
    pub(crate) fn size(&self) -> usize {
        let (sges, inline) = self.payload();
        inline.len() + sges.iter().map(|sge| sge.length as usize).sum::<usize>()
    }

    /// Calls `visit` with each piece of memory that holds some of the `len` bytes at `offset`,
    /// with the piece's position among those bytes, and with its length.
    fn walk(
        &self,
        access: Access,
        mut offset: usize,
        len: usize,
        visit: impl Fn(*mut u8, usize, usize) + Copy,
    ) -> Result<(), Status> {
        let shape = &self.queue.shape;
        let mut done = 0;
        for sge in self.payload().0 {
            let skipped = offset.min(sge.length as usize);
            let piece = (sge.length as usize - skipped).min(len - done);
            offset -= skipped;
            if piece == 0 {
                continue;
            }
            if sge.lkey == shape.keys.local {
                let memory = shape.addressing.resolve(sge.addr);
                visit(memory.wrapping_add(skipped), done, piece);
            } else {
                let extent = Extent {
                    key: sge.lkey,
                    address: sge.addr,
                    length: sge.length as usize,
                };
                let visit = move |memory, at, len| visit(memory, done + at, len);
                let regions = &self.queue.regions;
                regions
                    .walk(extent, access, (skipped, piece), visit)
                    .ok_or(Status::LocalProtection)?;
            }
            done += piece;
        }
        if done < len || offset > 0 {
            return Err(Status::LocalLength);
        }
        Ok(())
    }

    /// Fills `out` with its data from `offset` on.
    pub(crate) fn read(&self, offset: usize, out: &mut [u8]) -> Result<(), Status> {
        let inline = self.payload().1.get(offset..);
        if let Some(inline) = inline.and_then(|inline| inline.get(..out.len())) {
            out.copy_from_slice(inline);
            return Ok(());
        }
        let start = out.as_mut_ptr();
        self.walk(
            Access::LOCAL_READ,
            offset,
            out.len(),
            move |memory, at, len| {
                // SAFETY: By the invariant the memory is lent to us. The piece lies within `out`.
                unsafe { sys::rs_memcpy(start.add(at).cast(), memory.cast(), len) }
            },
        )
    }

    /// Stores `data` in its buffers, from `offset` on.
    ///
    /// # Safety
    ///
    /// The buffers must have been lent for writing.
    pub(crate) unsafe fn write(&self, offset: usize, data: &[u8]) -> Result<(), Status> {
        self.walk(
            Access::LOCAL_WRITE,
            offset,
            data.len(),
            move |memory, at, len| {
                // SAFETY: By the invariant the memory is lent to us. The piece lies within `data`.
                unsafe { sys::rs_memcpy(memory.cast(), data.as_ptr().add(at).cast(), len) }
            },
        )
    }

    /// Finishes it without a completion. Its slot stays taken until a later one is polled.
    pub(crate) fn finish_silently(&mut self) {
        if self.pending.requests.pop().is_some() {
            self.pending.unreported += 1;
        }
    }

    /// Finishes it, and returns the entry that reports that.
    pub(crate) fn finish(&mut self, mut completion: sys::ib_wc) -> Option<Entry> {
        completion.__bindgen_anon_1.wr_id = self.pending.requests.pop()?.id;
        Some(Entry {
            completion,
            freed: NonNull::from(&self.queue.freed),
            slots: core::mem::take(&mut self.pending.unreported) + 1,
        })
    }
}

/// Posts each request of a chain until one is refused, which is then stored in `refused`. Returns
/// how many were accepted. `post` returns the next request.
///
/// # Safety
///
/// `refused` must be valid for writes.
#[inline]
pub(crate) unsafe fn post_chain<W>(
    mut request: *const W,
    refused: *mut *const W,
    mut post: impl FnMut(*const W) -> Result<*const W>,
) -> (usize, Result) {
    let mut count = 0;
    while !request.is_null() {
        match post(request) {
            Ok(next) => request = next,
            Err(error) => {
                // SAFETY: The caller guarantees it.
                unsafe { refused.write(request) };
                return (count, Err(error));
            }
        }
        count += 1;
    }
    (count, Ok(()))
}

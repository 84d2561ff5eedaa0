// SPDX-License-Identifier: GPL-2.0

//! The completion queues of a connection, on one channel, and the acknowledgement of their events.

use std::{
    ffi::CStr,
    mem::MaybeUninit,
    num::NonZeroU32,
    os::fd::{AsFd, BorrowedFd},
    ptr::{self, NonNull},
    rc::Rc,
    slice,
    time::Duration,
};

use nix::{
    errno::Errno,
    poll::{PollFd, PollFlags, ppoll},
};

use crate::{
    Device, Error, Result,
    error::{done, found, made, never_block},
    sys,
};

/// How many completions to take from a queue at once.
pub(crate) const BATCH: usize = 32;

/// How a connection reports completions.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Events {
    /// Whether receives have a completion queue of their own.
    pub receive_queue: bool,
    /// A queue acknowledges its events when it has had this many, and the rest when it is dropped.
    pub max_unacked: NonZeroU32,
}

impl Default for Events {
    fn default() -> Self {
        Self {
            receive_queue: false,
            max_unacked: const { NonZeroU32::new(64).unwrap() },
        }
    }
}

/// Which completion queue has had an event.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fired {
    /// That for sends, which is also that for receives unless they have their own.
    Send,
    /// That for receives.
    Receive,
}

struct Channel {
    raw: NonNull<sys::ibv_comp_channel>,
    device: Rc<Device>,
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: The channel is alive, and keeps its descriptor open.
        unsafe { BorrowedFd::borrow_raw(self.raw.as_ref().fd) }
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        // SAFETY: Each queue holds its channel, so none is left.
        unsafe { sys::ibv_destroy_comp_channel(self.raw.as_ptr()) };
    }
}

pub(crate) struct Queue {
    pub(crate) raw: NonNull<sys::ibv_cq>,
    channel: Rc<Channel>,
    unacked: u32,
    is_armed: bool,
}

impl Queue {
    fn new(channel: &Rc<Channel>, size: u32) -> Result<Self> {
        let (context, size) = (channel.device.context.as_ptr(), size as _);
        // SAFETY: The device and the channel are alive.
        let raw =
            unsafe { sys::ibv_create_cq(context, size, ptr::null_mut(), channel.raw.as_ptr(), 0) };
        Ok(Self {
            raw: made("ibv_create_cq", raw).map_err(Error::while_pinning)?,
            channel: channel.clone(),
            unacked: 0,
            is_armed: false,
        })
    }

    fn acknowledge(&mut self) {
        // SAFETY: The queue is alive, and has had that many events since the last time.
        unsafe { sys::ibv_ack_cq_events(self.raw.as_ptr(), self.unacked) };
        self.unacked = 0;
        self.channel.device.count(|it| &mut it.acks);
    }

    pub(crate) fn poll<'a>(
        &self,
        room: &'a mut MaybeUninit<[sys::ibv_wc; BATCH]>,
    ) -> Result<&'a [sys::ibv_wc]> {
        let first = room.as_mut_ptr().cast();
        // SAFETY: The queue is alive, and there is room for that many.
        let count = unsafe { sys::ibv_poll_cq(self.raw.as_ptr(), BATCH as _, first) };
        let count = usize::try_from(count).or(Err(Error::Call("ibv_poll_cq", Errno::EIO)))?;
        // SAFETY: It has written that many.
        Ok(unsafe { slice::from_raw_parts(first, count) })
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        // Destroying it would wait for ever for these.
        if self.unacked > 0 {
            self.acknowledge();
        }
        // SAFETY: The queue is alive, and its queue pair has gone first.
        unsafe { sys::ibv_destroy_cq(self.raw.as_ptr()) };
    }
}

pub(crate) fn outcome(completion: &sys::ibv_wc) -> Result<()> {
    if completion.status == sys::IBV_WC_SUCCESS {
        return Ok(());
    }
    // SAFETY: It returns a static string for any number.
    let text = unsafe { CStr::from_ptr(sys::ibv_wc_status_str(completion.status)) };
    Err(Error::Completion(text.to_str().unwrap_or_default()))
}

pub(crate) struct Queues {
    pub(crate) send: Queue,
    pub(crate) receive: Option<Queue>,
    max_unacked: NonZeroU32,
}

impl Queues {
    pub(crate) fn new(device: &Rc<Device>, sends: u32, receives: u32, how: Events) -> Result<Self> {
        // SAFETY: The device is open.
        let raw = unsafe { sys::ibv_create_comp_channel(device.context.as_ptr()) };
        let channel = Rc::new(Channel {
            raw: made("ibv_create_comp_channel", raw)?,
            device: device.clone(),
        });
        never_block(channel.as_fd())?;
        let (size, receive) = match how.receive_queue {
            true => (sends, Some(Queue::new(&channel, receives)?)),
            false => (sends.saturating_add(receives), None),
        };
        Ok(Self {
            send: Queue::new(&channel, size)?,
            receive,
            max_unacked: how.max_unacked,
        })
    }

    pub(crate) fn arm(&mut self) -> Result<bool> {
        let mut has_armed = false;
        let queues = [&mut self.send].into_iter().chain(&mut self.receive);
        for queue in queues.filter(|it| !it.is_armed) {
            // SAFETY: The queue is alive.
            let status = unsafe { sys::ibv_req_notify_cq(queue.raw.as_ptr(), 0) };
            done("ibv_req_notify_cq", status)?;
            (queue.is_armed, has_armed) = (true, true);
        }
        Ok(has_armed)
    }

    pub(crate) fn wait(&mut self, timeout: Option<Duration>) -> Result<Option<Fired>> {
        if timeout != Some(Duration::ZERO) {
            let channel = PollFd::new(self.as_fd(), PollFlags::POLLIN);
            match ppoll(&mut [channel], timeout.map(Into::into), None) {
                Ok(_) | Err(Errno::EINTR) => (),
                Err(errno) => return Err(Error::Call("ppoll", errno)),
            }
        }
        let (channel, mut raw) = (self.send.channel.raw.as_ptr(), ptr::null_mut());
        // SAFETY: The channel is alive.
        let status = unsafe { sys::ibv_get_cq_event(channel, &mut raw, &mut ptr::null_mut()) };
        if !found("ibv_get_cq_event", status)? {
            return Ok(None);
        }
        let (fired, queue) = match &mut self.receive {
            Some(queue) if queue.raw.as_ptr() == raw => (Fired::Receive, queue),
            _ => (Fired::Send, &mut self.send),
        };
        queue.channel.device.count(|it| &mut it.events);
        (queue.is_armed, queue.unacked) = (false, queue.unacked + 1);
        if queue.unacked == self.max_unacked.get() {
            queue.acknowledge();
        }
        Ok(Some(fired))
    }
}

impl AsFd for Queues {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.send.channel.as_fd()
    }
}

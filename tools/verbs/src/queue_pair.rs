// SPDX-License-Identifier: GPL-2.0

//! A reliable connection.

use std::{
    mem::MaybeUninit,
    ops::Range,
    os::fd::{AsFd, BorrowedFd},
    rc::Rc,
    time::Duration,
};

use crate::{
    Access, Buffer, Claim, Domain, Error, Events, Fired, Grant, Result, Source, Target, WindowType,
    cells::{Cells, RECEIVE, Refill},
    cm::{Id, private_len},
    completion::{Queues, outcome},
    error::done,
    loans::{Lent, Loans},
    sends::{Request, SendQueue},
    sys,
};

/// The size of a connection's queues.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shape {
    /// The most requests that are staged or posted, and not covered by a completion.
    pub requests: u32,
    /// How many of those can be messages.
    pub messages: u32,
    /// The receives to keep posted.
    pub receives: u32,
    /// The longest message.
    pub message_size: u32,
}

/// What has completed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Completion<'a> {
    /// The request at this position, and all before it.
    Sent(u64),
    /// A message.
    Received(&'a [u8]),
}

/// Destroys the queue pair of an identifier.
struct Attachment(Rc<Id>);

impl Drop for Attachment {
    fn drop(&mut self) {
        // SAFETY: The identifier is alive, and has a queue pair that nothing will use again.
        unsafe { sys::rdma_destroy_qp(self.0.raw) }
    }
}

/// A reliable connection, with its completion queues and the buffers of its messages.
///
/// Requests are staged one by one, and [posted](Self::post) together. Its descriptor is readable
/// when [`Self::wait`] has something.
pub struct QueuePair {
    // Windows go before the queue pair, and that before its queues and their memory.
    loans: Loans,
    attachment: Attachment,
    queues: Queues,
    /// Those for sending, then those for receiving.
    cells: Cells,
    /// For each of the former, the count of completed requests at which it is free.
    cells_free_at: Vec<u64>,
    next_cell: usize,
    raw: *mut sys::ibv_qp,
    sends: SendQueue,
    refill: Refill,
    is_closed: bool,
}

/// Soft-RoCE gives the kernel's bit for this, which here means a checksum that no connection has.
const WITH_INVALIDATE: u32 = sys::IBV_WC_WITH_INV | sys::IBV_WC_IP_CSUM_OK;
const CLOSED: Error = Error::Invalid("the connection is closed");

impl QueuePair {
    /// Makes it for an identifier that has a route or a request, and posts the receives. With no
    /// type of window, each grant is a registration.
    pub fn new(
        id: &Rc<Id>,
        domain: &Rc<Domain>,
        shape: Shape,
        windows: Option<WindowType>,
        events: Events,
    ) -> Result<Self> {
        if id.context()? != domain.device.context {
            return Err(Error::Invalid("the route leads through another adapter"));
        }
        let (messages, requests) = (shape.messages as usize, shape.requests);
        let requests = requests.saturating_add(SendQueue::SPARE);
        let receiving = messages..messages + shape.receives as usize;
        let cells = Cells::new(domain, receiving.end, shape.message_size)?;
        let queues = Queues::new(&domain.device, requests, shape.receives, events)?;
        let mut attributes = sys::ibv_qp_init_attr {
            send_cq: queues.send.raw.as_ptr(),
            recv_cq: queues.receive.as_ref().unwrap_or(&queues.send).raw.as_ptr(),
            cap: sys::ibv_qp_cap {
                max_send_wr: requests,
                max_recv_wr: shape.receives,
                max_send_sge: 1,
                max_recv_sge: 1,
                max_inline_data: 0,
            },
            qp_type: sys::IBV_QPT_RC,
            ..Default::default()
        };
        // SAFETY: The identifier, the domain and the queues are alive, and outlive the result.
        let status = unsafe { sys::rdma_create_qp(id.raw, domain.raw.as_ptr(), &mut attributes) };
        done("rdma_create_qp", status).map_err(Error::while_pinning)?;
        // SAFETY: The identifier is alive.
        let raw = unsafe { (*id.raw).qp };
        let mut this = Self {
            loans: Loans::new(domain, windows),
            attachment: Attachment(id.clone()),
            queues,
            cells,
            cells_free_at: vec![0; messages],
            next_cell: 0,
            raw,
            sends: SendQueue::new(raw, domain.device.repeats_binds()),
            refill: Refill::default(),
            is_closed: false,
        };
        receiving.for_each(|index| this.refill.add(&this.cells, index));
        this.flush().map(|()| this)
    }

    fn parameters(private_data: &[u8]) -> Result<sys::rdma_conn_param> {
        Ok(sys::rdma_conn_param {
            private_data: private_data.as_ptr().cast(),
            private_data_len: private_len(private_data)?,
            flow_control: 1,
            retry_count: 5,
            rnr_retry_count: 6,
            ..Default::default()
        })
    }

    /// Asks the peer to connect.
    pub fn connect(&mut self, private_data: &[u8]) -> Result<()> {
        let mut parameters = Self::parameters(private_data)?;
        // SAFETY: The identifier is alive and has a device, and the data is that long.
        let status = unsafe { sys::rdma_connect(self.attachment.0.raw, &mut parameters) };
        done("rdma_connect", status)
    }

    /// Accepts the peer's request.
    pub fn accept(&mut self, private_data: &[u8]) -> Result<()> {
        let mut parameters = Self::parameters(private_data)?;
        // SAFETY: As above.
        let status = unsafe { sys::rdma_accept(self.attachment.0.raw, &mut parameters) };
        done("rdma_accept", status)
    }

    /// The number of the next request, counted from zero.
    pub fn position(&self) -> u64 {
        self.sends.staged()
    }

    /// Stages a message, which `fill` writes and returns the length of. It can invalidate a key of
    /// the peer's, which must be that of a type 2 window or of a fast registration.
    pub fn send(
        &mut self,
        invalidate: Option<u32>,
        fill: impl FnOnce(&mut [u8]) -> usize,
    ) -> Result<()> {
        let index = self.next_cell;
        let free_at = self.cells_free_at.get_mut(index);
        let free_at = free_at.filter(|it| **it <= self.sends.completed);
        let free_at = free_at.ok_or(Error::Invalid("too many messages are outstanding"))?;
        // SAFETY: The last request for this cell has completed.
        let len = fill(unsafe { self.cells.bytes(index) });
        let request = Request::Send(self.cells.piece(index, len), invalidate);
        *free_at = self.sends.stage(request);
        self.next_cell = (index + 1) % self.cells_free_at.len();
        Ok(())
    }

    /// Takes `range` of a buffer to write from. The peer gets no access.
    pub fn source(&mut self, buffer: Buffer, range: Range<usize>) -> Lent<Source> {
        self.loans.source(buffer, range)
    }

    /// Stages an RDMA WRITE of `part` of what was lent.
    pub fn write(&mut self, source: &Source, part: Range<u32>, to: Target) -> Result<()> {
        self.check_open()?;
        self.loans.write(source, part, to, &mut self.sends)
    }

    /// Opens `range` of a buffer to the peer, under a fresh key. A window takes one request, so
    /// the key works for a peer that learns it from a later message.
    pub fn grant(
        &mut self,
        buffer: Buffer,
        range: Range<usize>,
        access: Access,
    ) -> Lent<(Grant, Target)> {
        match self.check_open() {
            Ok(()) => self.loans.grant(buffer, range, access, &mut self.sends),
            Err(error) => Err((error, buffer)),
        }
    }

    /// Ends that access. It takes one request, if there is a window that the peer has left open.
    pub fn revoke(&mut self, grant: Grant) -> Claim {
        self.loans.revoke(grant, &mut self.sends)
    }

    /// Returns a buffer if its requests have completed or the connection is closed.
    pub fn reclaim(&mut self, claim: Claim) -> Result<Buffer, Claim> {
        self.loans.reclaim(claim, &self.sends)
    }

    /// Posts what is staged. `is_signaled` is asked once for each request, in order.
    pub fn post(&mut self, is_signaled: impl FnMut() -> bool) -> Result<()> {
        self.sends.decide(is_signaled);
        self.flush()
    }

    fn check_open(&self) -> Result<()> {
        (!self.is_closed).then_some(()).ok_or(CLOSED)
    }

    fn flush(&mut self) -> Result<()> {
        self.check_open()?;
        // SAFETY: The queue pair is alive. Until it is closed, a loan keeps its window and region
        // while a request for it waits. A cell is touched only between its completion and here.
        let result = unsafe { self.refill.post(self.raw).and_then(|()| self.sends.flush()) };
        result.inspect_err(|_| self.close())
    }

    /// Gives a batch of completions to `each`, posts those receives again, and returns how many
    /// there were. Any error closes the connection.
    pub fn poll<E: From<Error>>(
        &mut self,
        mut each: impl FnMut(Completion<'_>) -> Result<(), E>,
    ) -> Result<usize, E> {
        self.check_open()?;
        let mut count = 0;
        for queue in [Fired::Send, Fired::Receive] {
            count += self.take(queue, &mut each).inspect_err(|_| self.close())?;
        }
        self.flush()?;
        Ok(count)
    }

    fn take<E: From<Error>>(
        &mut self,
        queue: Fired,
        each: &mut impl FnMut(Completion<'_>) -> Result<(), E>,
    ) -> Result<usize, E> {
        let mut room = MaybeUninit::uninit();
        let batch = match (queue, &self.queues.receive) {
            (Fired::Send, _) => self.queues.send.poll(&mut room)?,
            (Fired::Receive, Some(queue)) => queue.poll(&mut room)?,
            (Fired::Receive, None) => &[],
        };
        for completion in batch {
            outcome(completion)?;
            if completion.wr_id & RECEIVE == 0 {
                self.sends.completed = completion.wr_id;
                each(Completion::Sent(completion.wr_id - 1))?;
                continue;
            }
            if completion.opcode != sys::IBV_WC_RECV {
                return Err(Error::Completion("a write with immediate data").into());
            }
            if completion.wc_flags & WITH_INVALIDATE != 0 {
                // SAFETY: The flag says which member of the union it is.
                let key = unsafe { completion.__bindgen_anon_1.invalidated_rkey };
                self.loans.invalidated(key, &self.sends);
            }
            let index = (completion.wr_id & !RECEIVE) as usize;
            // SAFETY: This is the completion of that cell's only request.
            let cell = unsafe { self.cells.bytes(index) };
            each(Completion::Received(&cell[..completion.byte_len as usize]))?;
            self.refill.add(&self.cells, index);
        }
        Ok(batch.len())
    }

    /// Has each queue fire at its next completion. Returns whether one was not yet set to, in which
    /// case only [`Self::poll`] tells whether it has had any meanwhile.
    pub fn arm(&mut self) -> Result<bool> {
        self.queues.arm()
    }

    /// Waits until an armed queue fires, and says which. Gives up at the timeout, or at a signal.
    pub fn wait(&mut self, timeout: Option<Duration>) -> Result<Option<Fired>> {
        self.queues.wait(timeout)
    }

    /// Frees the windows that are kept for reuse.
    pub fn trim(&mut self) {
        self.loans.trim();
    }

    /// Disconnects and closes every window, after which all buffers can be reclaimed.
    pub fn close(&mut self) {
        if !std::mem::replace(&mut self.is_closed, true) {
            // SAFETY: The identifier is alive, and has a device. This stops the queues even if
            // there is no connection.
            unsafe { sys::rdma_disconnect(self.attachment.0.raw) };
            self.loans.abandon();
        }
    }
}

impl AsFd for QueuePair {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.queues.as_fd()
    }
}

impl Drop for QueuePair {
    fn drop(&mut self) {
        self.close();
    }
}

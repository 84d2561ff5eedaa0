// SPDX-License-Identifier: GPL-2.0

//! What an adapter counts. Traffic on QP0 and QP1 is left out.

use kernel::{
    fmt,
    sync::atomic::{Atomic, Relaxed},
};

macro_rules! events {
    ($($event:ident $name:literal,)+) => {
        #[derive(Clone, Copy)]
        pub(crate) enum Event { $($event),+ }

        const NAMES: &[&str] = &[$($name),+];
    };
}

events! {
    Doorbell "doorbells",
    SendRequest "send_requests",
    Inline "send_inline",
    Checksummed "send_checksummed",
    SendCompletion "send_completions",
    ReceivePost "recv_posts",
    ReceiveRequest "recv_requests",
    ReceiveCompletion "recv_completions",
    ErrorCompletion "error_completions",
    FlushCompletion "flush_completions",
    Poll "polls",
    EmptyPoll "empty_polls",
    Arm "arms",
    Interrupt "interrupts",
    Overrun "cq_overruns",
    Retry "retries",
    AhCreated "ahs_created",
    AhDestroyed "ahs_destroyed",
    RegionCreated "mrs_created",
    RegionDestroyed "mrs_destroyed",
    Registration "registrations",
    Invalidation "invalidations",
    ValidKey "valid_keys",
    ValidRemoteKey "valid_remote_keys",
    Sent "tx_messages",
    SentBytes "tx_bytes",
    Received "rx_messages",
    ReceivedBytes "rx_bytes",
    PortDown "drop_port_down",
    NoRoute "drop_no_route",
    NoQp "drop_no_qp",
    BadPkey "drop_pkey",
    BadQkey "drop_qkey",
    NoBuffer "drop_no_buffer",
    Wedged "drop_wedged",
}

pub(crate) struct Counters([Atomic<usize>; NAMES.len()]);

impl Counters {
    pub(crate) fn new() -> Self {
        Self([const { Atomic::new(0) }; NAMES.len()])
    }

    #[inline]
    pub(crate) fn add(&self, event: Event, amount: usize) {
        if let Some(counter) = self.0.get(event as usize) {
            counter.add(amount, Relaxed);
        }
    }

    #[inline]
    pub(crate) fn count(&self, event: Event) {
        self.add(event, 1);
    }

    /// For the counters that say how many there are now.
    pub(crate) fn subtract(&self, event: Event, amount: usize) {
        self.add(event, amount.wrapping_neg());
    }

    /// Prints the sums of `all`.
    pub(crate) fn show<'a>(
        all: impl Iterator<Item = &'a Self> + Clone,
        out: &mut fmt::Formatter<'_>,
    ) -> fmt::Result {
        NAMES.iter().enumerate().try_for_each(|(index, name)| {
            let values = all.clone().filter_map(|counters| counters.0.get(index));
            let sum = values
                .map(|value| value.load(Relaxed))
                .fold(0, usize::wrapping_add);
            writeln!(out, "{name} {sum}")
        })
    }
}

// SPDX-License-Identifier: GPL-2.0

//! The module's parameters, made safe.

use sendring::{power_of_two_within, Rate};

const MAX_QUEUE_SIZE: u32 = 8192;

/// The sizes have the ranges of `ib_ipoib`'s.
#[derive(Clone, Copy)]
pub(crate) struct Tunables {
    pub(crate) send_queue_size: u32,
    pub(crate) recv_queue_size: u32,
    pub(crate) rate: Rate,
    /// Each way, for each interface.
    pub(crate) max_connections: u32,
    /// Of those that peers open, where each needs a receive queue of its own.
    pub(crate) max_unshared_connections: u32,
}

impl Tunables {
    pub(crate) fn new(send_queue_size: i32, recv_queue_size: i32, rate: i32) -> Self {
        let send_queue_size = power_of_two_within(send_queue_size.into(), 128, MAX_QUEUE_SIZE);
        Self {
            send_queue_size,
            recv_queue_size: power_of_two_within(recv_queue_size.into(), 2, MAX_QUEUE_SIZE),
            rate: Rate::new(rate.into(), send_queue_size),
            max_connections: 0,
            max_unshared_connections: 0,
        }
    }

    /// Uses less of the queues.
    pub(crate) fn with_rings(self, send: u32, receive: u32) -> Self {
        Self {
            send_queue_size: power_of_two_within(send.into(), 16, self.send_queue_size),
            recv_queue_size: power_of_two_within(receive.into(), 2, self.recv_queue_size),
            ..self
        }
    }

    pub(crate) fn with_connections(self, most: i32, most_unshared: i32) -> Self {
        Self {
            max_connections: most.clamp(0, 65536).unsigned_abs(),
            max_unshared_connections: most_unshared.clamp(0, 4096).unsigned_abs(),
            ..self
        }
    }
}

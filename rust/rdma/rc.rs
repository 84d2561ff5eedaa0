// SPDX-License-Identifier: GPL-2.0

//! Reliable connections that carry packets one way: from the side that asked for them.

use kernel::sync::Arc;

use crate::{Device, ProtectionDomain, SourceGid};

mod inbound;
mod message;
mod outbound;
mod receive;

pub use inbound::Inbound;
pub use message::Message;
pub use outbound::{Outbound, Progress};
pub use receive::{ReceiveQueue, SharedQueue};

/// Our end of every connection on one link.
#[derive(Clone)]
pub struct Endpoint {
    /// The domain of the queue pairs.
    pub domain: Arc<ProtectionDomain>,
    /// Our port and address.
    pub source: SourceGid,
    /// The partition.
    pub pkey: u16,
    /// Its place in the port's table.
    pub pkey_index: u16,
    /// The longest datagram of the link.
    pub mtu: u32,
}

impl Device {
    /// Whether connections can share a receive queue.
    pub fn has_shared_queues(&self) -> bool {
        self.operations().create_srq.is_some() && self.limits().max_srq > 0
    }

    /// The longest message that a connection can receive. Zero if there can be none.
    pub fn longest_message(&self) -> u32 {
        if self.limits().max_send_sge < 2 {
            return 0;
        }
        receive::parts_of(self) * receive::PART_LEN as u32
    }
}

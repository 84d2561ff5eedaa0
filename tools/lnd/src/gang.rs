// SPDX-License-Identifier: GPL-2.0

//! The operations of a gang, from when the program has them until the scheduler asks for them.

use std::collections::VecDeque;

use lnd_proto::gang::{Fault, GangId};

use crate::{Done, Nid, Operation, Span};

/// Streams of operations that are scheduled together. See [`Peer::open_gang`](crate::Peer::open_gang).
#[derive(Debug)]
pub struct Gang {
    pub(crate) id: GangId,
    pub(crate) number: u64,
}

/// An operation, and its number.
pub(crate) type Ready = (Operation, Span, u64);

pub(crate) struct Backlog {
    members: Vec<(Nid, VecDeque<Ready>)>,
    /// What the operations that have not started fail with, once the gang has ended.
    pub(crate) end: Option<Fault>,
}

impl Backlog {
    pub(crate) fn new(members: impl Iterator<Item = Nid>) -> Self {
        let members = members.map(|nid| (nid, VecDeque::new())).collect();
        Self { members, end: None }
    }

    pub(crate) fn of(&mut self, member: usize) -> &mut VecDeque<Ready> {
        &mut self.members[member].1
    }

    /// Ends the operations that will never start.
    pub(crate) fn refuse(&mut self, mut each: impl FnMut(Done)) {
        let Some(Fault { peer, error }) = self.end else {
            return;
        };
        for (nid, waiting) in &mut self.members {
            for (_, span, tag) in waiting.drain(..) {
                each(Done {
                    tag,
                    peer: peer.unwrap_or(*nid),
                    outcome: Err(error),
                    span: Some(span),
                    receipt: None,
                });
            }
        }
    }
}

// SPDX-License-Identifier: GPL-2.0

//! What a program does for other nodes.

use std::collections::{HashMap, HashSet, VecDeque};

use lnd_proto::{
    control::Client,
    node::{Application, Node},
};

use crate::{
    Done, Fault, Nid, Offer, Pool, Span, TransferError,
    fabric::Verbs,
    gang::{Backlog, Ready},
};

/// Answers the PUTs and GETs of other nodes. Pings and loads never get here, so `()` answers those
/// and nothing else.
pub trait Service {
    /// Whether that node may connect. The address in its NID is that of its connection.
    fn admits(&mut self, _peer: Nid) -> bool {
        true
    }

    /// The sink for a PUT, or the data for a GET, which must come from `pool`. The shorter of the
    /// offer and the span is transferred.
    ///
    /// A node can claim to have filled a sink and not have, so take that from [`Pool::zeros`].
    fn offer(&mut self, _: &Offer, _pool: &mut Pool) -> Result<Span, TransferError> {
        Err(TransferError::NoMatch)
    }

    /// Takes the data of a PUT, and returns how many bytes to acknowledge.
    fn receive(&mut self, _put: &Offer, data: &[u8]) -> usize {
        data.len()
    }

    /// Hears why a connection or a buffer was refused or lost, at most twice a second on average.
    fn complain(&mut self, _peer: Nid, _: TransferError) {}
}

impl Service for () {}

/// Sorts the operations that end into the service's and the program's own.
pub(crate) struct Host<S> {
    pub(crate) service: S,
    offers: HashMap<u64, Offer>,
    pub(crate) done: VecDeque<Done>,
    /// Operations of the program's whose end nobody wants.
    pub(crate) forgotten: HashSet<u64>,
    pub(crate) gangs: HashMap<u64, Backlog>,
    last_number: u64,
}

impl<S> Host<S> {
    pub(crate) fn new(service: S) -> Self {
        Self {
            service,
            offers: HashMap::new(),
            done: VecDeque::new(),
            forgotten: HashSet::new(),
            gangs: HashMap::new(),
            last_number: 0,
        }
    }

    pub(crate) fn next_number(&mut self) -> u64 {
        self.last_number += 1;
        self.last_number
    }

    pub(crate) fn keep(&mut self, done: Done) {
        if !self.forgotten.remove(&done.tag) {
            self.done.push_back(done);
        }
    }

    /// Ends what waits in a gang, if that has ended.
    pub(crate) fn settle(&mut self, gang: u64, end: Option<Fault>) {
        let mut refused = Vec::new();
        if let Some(backlog) = self.gangs.get_mut(&gang) {
            backlog.end = backlog.end.or(end);
            backlog.refuse(|done| refused.push(done));
        }
        refused.into_iter().for_each(|done| self.keep(done));
    }
}

impl<S: Service> Application<Verbs> for Host<S> {
    fn admits(&mut self, peer: Nid) -> bool {
        self.service.admits(peer)
    }

    fn offer(&mut self, offer: &Offer, pool: &mut Pool) -> Result<(Span, u64), TransferError> {
        let (span, number) = (self.service.offer(offer, pool)?, self.next_number());
        self.offers.insert(number, *offer);
        Ok((span, number))
    }

    fn finished<C: Client>(&mut self, done: Done, node: &mut Node<Verbs, C>) {
        let Some(offer) = self.offers.remove(&done.tag) else {
            return self.keep(done);
        };
        if let (Some(_), Ok(len), Some(sink)) = (offer.put_data, done.outcome, &done.span) {
            let accepted = self.service.receive(&offer, &sink.bytes()[..len as usize]);
            if let Some(receipt) = done.receipt {
                node.acknowledge(receipt, accepted.min(len as usize) as u32);
            }
        }
        node.recycle(done.span);
    }

    fn next_transfer(&mut self, gang: u64, member: usize, _: u64) -> Result<Ready, TransferError> {
        let ready = self
            .gangs
            .get_mut(&gang)
            .and_then(|it| it.of(member).pop_front());
        ready.ok_or(TransferError::Cancelled)
    }

    fn gang_ended<C>(&mut self, gang: u64, outcome: Result<(), Fault>, _: &mut Node<Verbs, C>) {
        self.settle(
            gang,
            outcome.err().or(Some(TransferError::Cancelled.into())),
        );
    }
}

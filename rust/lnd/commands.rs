// SPDX-License-Identifier: GPL-2.0

//! The orders of `lndctl`. Each applies to the networks of its caller's namespace.

use kernel::{prelude::*, sync::Arc};
use lnd_proto::{
    control::{
        Client, Cursor, Failure, NewNetwork, Report, Request, Selection, FAMILY, MAX_ATTRIBUTES,
        PEERS_PER_REQUEST,
    },
    wire::Writer,
    Error, Nid,
};
use netdev::{
    genl::{Family, Requester},
    lower::Namespace,
};

use crate::{
    network::{Network, Node},
    registry::Registry,
};

pub(crate) struct Caller(Requester);

impl Client for Caller {
    #[inline(never)]
    fn report(&mut self, report: &Report) -> bool {
        let mut buffer = [0; MAX_ATTRIBUTES];
        let mut attributes = Writer::new(&mut buffer);
        let (command, record) = report.parts();
        record.write(&mut attributes);
        self.0
            .answer(command, attributes.finish().unwrap_or_default())
            != Err(ECONNREFUSED)
    }
}

impl Caller {
    #[inline(never)]
    fn fail(mut self, failure: impl Into<Failure>) {
        self.report(&Report::Failure(failure.into()));
    }

    #[inline(never)]
    fn end(mut self, next: Option<Nid>) {
        self.report(&Report::End(Cursor { next, gang: 0 }));
    }
}

fn is_selected(network: &Network, selection: &Selection) -> bool {
    selection
        .net
        .is_none_or(|it| network.nid.network() == Some(it))
        && selection.interface.is_none_or(|it| network.interface == it)
}

impl Family for Registry {
    const NAME: &'static CStr = FAMILY;
    const COMMANDS: &'static [u8] = Request::COMMANDS;

    #[inline(never)]
    fn is_public(command: u8) -> bool {
        matches!(
            Request::decode(command, &[]),
            Some(Request::ShowNetworks(_) | Request::ShowPeers(_) | Request::ShowGangs(_))
        )
    }

    fn handle(&self, command: u8, attributes: &[u8], requester: Requester) {
        let namespace = &requester.namespace().clone();
        let caller = Caller(requester);
        match &Request::decode(command, attributes) {
            None => caller.fail(Error::Invalid {
                what: "the request is malformed",
            }),
            Some(Request::AddNetwork(new)) => self.create(namespace, new, caller),
            Some(Request::DeleteNetwork(selection)) => self.delete(namespace, selection, caller),
            Some(Request::ShowNetworks(selection)) => {
                self.show_networks(namespace, selection, caller)
            }
            Some(Request::ShowPeers(cursor)) => self.show_peers(namespace, cursor, caller),
            Some(Request::Ping(to)) => {
                self.towards(to.nid, caller, |node, caller| node.ping(to.nid, caller));
            }
            Some(Request::Bench(load)) => {
                self.towards(load.nid, caller, |node, caller| node.bench(*load, caller));
            }
            Some(Request::Stripes(stripes)) => {
                let nid = stripes.nids.first().copied().unwrap_or_default();
                self.towards(nid, caller, |node, caller| node.stripes(stripes, caller));
            }
            Some(Request::ShowGangs(cursor)) => self.show_gangs(namespace, cursor, caller),
        }
    }
}

// Reports are large, so each of these keeps its own off the stack of the others.
impl Registry {
    #[inline(never)]
    fn create(&self, namespace: &Namespace, new: &NewNetwork, caller: Caller) {
        match self.add(namespace, new) {
            Ok(()) => caller.end(None),
            Err(failure) => caller.fail(failure),
        }
    }

    #[inline(never)]
    fn delete(&self, namespace: &Namespace, selection: &Selection, caller: Caller) {
        let is_doomed = |it: &Network| it.namespace == *namespace && is_selected(it, selection);
        match self.remove(|running| is_doomed(&running.network)) {
            0 => caller.fail(Failure::new("no_network", "there is no such network")),
            _ => caller.end(None),
        }
    }

    /// The networks from that of `first` on. The list is not locked between two of them.
    fn networks<'a>(
        &'a self,
        namespace: &'a Namespace,
        first: Nid,
    ) -> impl Iterator<Item = Arc<Network>> + 'a {
        let first = self.find(namespace, |it| it.nid >= first || it.nid.is_beside(first));
        core::iter::successors(first, |last| self.find(namespace, |it| it.nid > last.nid))
    }

    #[inline(never)]
    fn show_networks(&self, namespace: &Namespace, selection: &Selection, mut caller: Caller) {
        let all = self.networks(namespace, Nid::default());
        for status in all
            .filter(|it| is_selected(it, selection))
            .filter_map(|it| it.status())
        {
            caller.report(&Report::Network(status));
        }
        caller.end(None);
    }

    #[inline(never)]
    fn show_peers(&self, namespace: &Namespace, cursor: &Cursor, mut caller: Caller) {
        let (first, mut room) = (cursor.next.unwrap_or_default(), 0..PEERS_PER_REQUEST);
        let next = self.networks(namespace, first).find_map(|network| {
            network.with_node(|node| {
                for status in node?.peers(first) {
                    if room.next().is_none() {
                        return Some(status.nid);
                    }
                    caller.report(&Report::Peer(status));
                }
                None
            })
        });
        caller.end(next);
    }

    #[inline(never)]
    fn show_gangs(&self, namespace: &Namespace, cursor: &Cursor, mut caller: Caller) {
        let (first, mut room) = (cursor.next.unwrap_or_default(), 0..PEERS_PER_REQUEST);
        let next = self.networks(namespace, first).find_map(|network| {
            let next = Some(network.nid);
            let start = if next == cursor.next { cursor.gang } else { 0 };
            network.with_node(|node| {
                for (gang, status) in node?.gangs(start) {
                    if room.next().is_none() {
                        return Some(Cursor { next, gang });
                    }
                    caller.report(&Report::Gang(status));
                }
                None
            })
        });
        caller.report(&Report::End(next.unwrap_or_default()));
    }

    /// Runs `action` on the network that `nid` is on.
    #[inline(never)]
    fn towards(&self, nid: Nid, caller: Caller, action: impl FnOnce(&mut Node, Caller)) {
        let Some(network) = self.find(caller.0.namespace(), |it| it.nid.is_beside(nid)) else {
            let name = nid.network().unwrap_or_default();
            return caller.fail(Failure::new(
                "no_network",
                format_args!(
                    "this node is not on {name}: run 'lndctl net add --if DEV --net {name}'"
                ),
            ));
        };
        network.with_node(|node| match node {
            Some(node) => action(node, caller),
            None => caller.fail(Error::ShutDown),
        });
    }
}

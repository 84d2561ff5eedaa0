// SPDX-License-Identifier: GPL-2.0

//! What a scheduler needs to know of the connections.

use super::Transport;
use crate::{fabric::Fabric, gang::Slots, Error, Nid};

impl<F: Fabric, T> Transport<F, T> {
    /// The concurrent sends of the connections to a peer, or why it has none.
    pub fn slots(&self, nid: Nid) -> Result<Slots, Error> {
        self.loss(nid).map_or(Ok(()), Err)?;
        let peer = self.peers.find(nid).and_then(|key| self.peers.get(key));
        let (peer, mut open) = (peer.ok_or(Error::Disconnected)?, 0);
        let mut coming = u32::from(peer.dials_due);
        for connection in peer
            .connections
            .iter()
            .filter_map(|&key| self.connections.get(key))
        {
            match connection.flow.as_ref().filter(|_| connection.is_open()) {
                Some(flow) => open += u32::from(flow.sends.limit()),
                None => coming += 1,
            }
        }
        let at_most = open + coming * u32::from(self.local.tunables.concurrent_sends);
        Ok(Slots { open, at_most })
    }

    /// The same, after dialling the peer if it has no connection.
    pub fn reach(&mut self, nid: Nid) -> Result<Slots, Error> {
        let peer = self.find_or_add_peer(nid)?;
        self.dial_if_lost(peer);
        self.slots(nid)
    }

    /// Whether a connection has come or gone since this was last asked.
    pub fn take_changed(&mut self) -> bool {
        core::mem::take(&mut self.has_changed)
    }
}

// SPDX-License-Identifier: GPL-2.0

//! A mailbox that keeps the last PUT, and gives it to every GET.
//!
//! ```text
//! cargo run --example mailbox ib0                         # on 192.0.2.2
//! cargo run --example mailbox ib0 192.0.2.2@o2ib hello    # elsewhere
//! ```

use std::{env, error::Error, num::NonZeroU32};

use lnd::{Config, Match, Offer, Peer, Pool, Service, Span, TransferError};

const MAILBOX: Match = Match {
    portal: 40,
    bits: 0,
    offset: 0,
};

struct Mailbox(Vec<u8>);

impl Service for Mailbox {
    fn offer(&mut self, offer: &Offer, pool: &mut Pool) -> Result<Span, TransferError> {
        if offer.at != MAILBOX {
            return Err(TransferError::NoMatch);
        }
        if offer.put_data.is_some() {
            return pool.zeros(0, offer.length);
        }
        let mut span = pool.scratch(0, self.0.len() as u32)?;
        span.bytes_mut().copy_from_slice(&self.0);
        Ok(span)
    }

    fn receive(&mut self, _: &Offer, data: &[u8]) -> usize {
        self.0 = data.into();
        data.len()
    }
}

fn main() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<_> = env::args().skip(1).collect();
    let usage = "usage: mailbox DEV [NID TEXT]";
    let mut config = Config::on(arguments.first().ok_or(usage)?);
    config.settings.service = Some(9870);

    if let [_, nid, text] = &arguments[..] {
        let (mut peer, nid) = (Peer::dial(&config)?, nid.parse()?);
        // This connection alone gets a queue for receives, and acknowledges each event at once.
        config.connection.events.receive_queue = true;
        config.connection.events.max_unacked = NonZeroU32::MIN;
        peer.configure(nid, config.connection)?;

        peer.put(nid, MAILBOX, 0, text.as_bytes())?;
        let copy = peer.get(nid, MAILBOX, 1 << 20)?;
        println!("{nid} has: {}", String::from_utf8(copy)?);
        let lnd::Statistics { events, acks, .. } = peer.statistics();
        println!("{events} events, {acks} acks");
        return Ok(());
    }
    let mut peer = Peer::listen(&config, Mailbox(Vec::new()))?;
    println!("listening as {}", peer.nid());
    loop {
        peer.turn(None)?;
    }
}

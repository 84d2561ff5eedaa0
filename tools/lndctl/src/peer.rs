// SPDX-License-Identifier: GPL-2.0

//! `lndctl peer`.

use anyhow::Result;
use lnd_proto::control::{Cursor, Report, Request};

use crate::{
    backend::Backend,
    output::{self, Format},
};

#[derive(clap::Subcommand)]
pub enum Command {
    /// List peers, with what was negotiated, credits and counters
    Show,
}

pub fn show(format: Format, backend: &mut dyn Backend) -> Result<()> {
    let (mut peers, mut cursor) = (Vec::new(), Cursor::default());
    loop {
        cursor = backend.call(&Request::ShowPeers(cursor), &mut |report| {
            if let Report::Peer(peer) = report {
                peers.push(output::fields(&peer));
            }
        })?;
        if cursor.next.is_none() {
            return Ok(format.print_list("peers", peers)?);
        }
    }
}

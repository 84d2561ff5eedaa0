// SPDX-License-Identifier: GPL-2.0

//! `lndctl peer show` and `lndctl gang show`.

use anyhow::Result;
use lnd_proto::control::{Cursor, Request};

use crate::{
    backend::Backend,
    output::{self, Format},
};

#[derive(clap::Subcommand)]
pub enum Command {
    /// List them
    Show,
}

/// Fetches a list, page by page.
pub fn show(
    name: &str,
    request: fn(Cursor) -> Request,
    format: Format,
    backend: &mut dyn Backend,
) -> Result<()> {
    let (mut records, mut cursor) = (Vec::new(), Cursor::default());
    loop {
        cursor = backend.call(&request(cursor), &mut |report| {
            records.push(output::fields(report.parts().1));
        })?;
        if cursor.next.is_none() {
            return Ok(format.print_list(name, records)?);
        }
    }
}

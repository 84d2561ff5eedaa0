// SPDX-License-Identifier: GPL-2.0

//! `lndctl net`.

use anyhow::Result;
use lnd::address_of;
use lnd_proto::{
    Nid,
    control::{NewNetwork, Report, Request, Selection},
};

use crate::{backend::Backend, cli::Cli, output};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Start a node on --if DEV
    Add,
    /// Stop the networks that --net and --if name, and fail what is under way
    Del,
    /// List networks, with the settings in effect
    Show,
}

pub fn run(command: &Command, cli: &Cli, backend: &mut dyn Backend) -> Result<()> {
    let (net, interface) = (cli.network.net, cli.network.interface);
    let request = match command {
        Command::Add => {
            let interface = interface.unwrap_or_default();
            Request::AddNetwork(NewNetwork {
                nid: Nid::new(net.unwrap_or_default(), address_of(interface.as_str())?),
                interface,
                settings: cli.settings.settings(),
            })
        }
        Command::Del => Request::DeleteNetwork(Selection { net, interface }),
        Command::Show => Request::ShowNetworks(Selection { net, interface }),
    };
    let mut networks = Vec::new();
    backend.call(&request, &mut |report| {
        if let Report::Network(network) = report {
            networks.push(output::fields(&network));
        }
    })?;
    if matches!(command, Command::Show) {
        cli.format().print_list("networks", networks)?;
    }
    Ok(())
}

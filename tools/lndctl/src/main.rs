// SPDX-License-Identifier: GPL-2.0

//! Controls `lnd_rs`, the Lustre network driver, or is such a node by itself.

mod backend;
mod bench;
mod cli;
mod files;
mod kernel;
mod list;
mod net;
mod output;
mod ping;
mod quantity;
mod replay;
mod settings;
mod user;

use std::{io, process::ExitCode};

use anyhow::Result;
use lnd_proto::control::Request;
use nix::sys::resource::{Resource, getrlimit, setrlimit};

use backend::Backend;
use cli::{Cli, Command};
use kernel::Kernel;

fn run(cli: &Cli) -> Result<()> {
    // With --user, each connection has a descriptor.
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, most, most)?;

    let (config, format) = (user::config(cli), cli.format());
    let backend = || -> Result<Box<dyn Backend>> {
        Ok(match cli.user.user {
            true => Box::new(lnd::Peer::dial(&config)?),
            false => Box::new(Kernel::open()?),
        })
    };
    match &cli.command {
        Command::Net(command) => net::run(command, cli, &mut *backend()?),
        Command::Peer(_) => list::show("peers", Request::ShowPeers, format, &mut *backend()?),
        Command::Gang(_) => list::show("gangs", Request::ShowGangs, format, &mut *backend()?),
        Command::Ping(args) => ping::run(args, format, &mut *backend()?),
        Command::Bench(args) => bench::run(args, cli, &mut *backend()?),
        Command::Replay(args) => replay::run(args, format, &mut *backend()?),
        Command::Serve(args) => files::serve(args, &config, format),
        Command::Put(args) => files::put(args, &config, format),
        Command::Get(args) => files::get(args, &config, format),
    }
}

fn main() -> ExitCode {
    let Err(error) = run(&Cli::from_arguments()) else {
        return ExitCode::SUCCESS;
    };
    let cause = error.downcast_ref::<io::Error>().map(io::Error::kind);
    if cause != Some(io::ErrorKind::BrokenPipe) {
        eprintln!("lndctl: {error:#}");
    }
    ExitCode::FAILURE
}

// SPDX-License-Identifier: GPL-2.0

//! Controls `lnd_rs`, the Lustre network driver.

mod backend;
mod bench;
mod cli;
mod kernel;
mod net;
mod output;
mod peer;
mod ping;
mod quantity;
mod replay;
mod settings;

use std::{io, process::ExitCode};

use anyhow::Result;

use cli::{Cli, Command};
use kernel::Kernel;

fn run(cli: &Cli) -> Result<()> {
    let backend = || Kernel::open();
    match &cli.command {
        Command::Net(command) => net::run(command, cli, &mut backend()?),
        Command::Peer(peer::Command::Show) => peer::show(cli.format(), &mut backend()?),
        Command::Ping(args) => ping::run(args, cli.format(), &mut backend()?),
        Command::Replay(args) => replay::run(args, cli.format(), &mut backend()?),
        Command::Bench(args) => {
            let selftest = cli.settings.settings().selftest;
            bench::run(args, selftest, cli.format(), &mut backend()?)
        }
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

// SPDX-License-Identifier: GPL-2.0

//! `lndctl --user`: a node in this process.

use std::{num::NonZeroU32, time::Instant};

use anyhow::Result;
use lnd::{Config, ConnectionConfig, Events, Peer, WindowType, Windows};
use lnd_proto::control::{Report, Request};
use serde_json::{Value, json};

use crate::{backend::Backend, cli::Cli};

#[derive(Clone, Copy, clap::ValueEnum)]
enum Window {
    #[value(name = "1")]
    One,
    #[value(name = "2")]
    Two,
    Off,
}

#[derive(clap::Args)]
#[group(id = "user_options")]
#[command(next_help_heading = "Without lnd_rs")]
pub struct Options {
    /// Be the node on --if DEV, in this process
    #[arg(long, global = true)]
    pub user: bool,

    /// How peers get access to buffers [default: the best that the device has]
    #[arg(long, global = true, value_name = "TYPE", ignore_case = true)]
    memory_window: Option<Window>,

    /// Invalidate the peer's window with a transfer's last message; it must use type 2
    #[arg(long, global = true)]
    remote_invalidate: bool,

    /// Acknowledge completion events this many at a time [default: 64]
    #[arg(long, global = true, value_name = "N")]
    #[arg(value_parser = clap::value_parser!(u32).range(1..))]
    max_unack_cqe: Option<u32>,

    /// Give receives a completion queue of their own
    #[arg(long, global = true)]
    receive_cq: bool,
}

impl Options {
    /// The name of one that means nothing without `--user`, if any is given.
    pub fn given(&self) -> Option<&'static str> {
        let options = [
            ("--memory-window", self.memory_window.is_some()),
            ("--remote-invalidate", self.remote_invalidate),
            ("--max-unack-cqe", self.max_unack_cqe.is_some()),
            ("--receive-cq", self.receive_cq),
        ];
        options.into_iter().find(|it| it.1).map(|it| it.0)
    }

    fn connection(&self) -> ConnectionConfig {
        let max_unacked = self.max_unack_cqe.and_then(NonZeroU32::new);
        ConnectionConfig {
            windows: match self.memory_window {
                None => Windows::Best,
                Some(Window::One) => Windows::Only(WindowType::One),
                Some(Window::Two) => Windows::Only(WindowType::Two),
                Some(Window::Off) => Windows::Off,
            },
            remote_invalidate: self.remote_invalidate,
            events: Events {
                receive_queue: self.receive_cq,
                max_unacked: max_unacked.unwrap_or(Events::default().max_unacked),
            },
        }
    }
}

/// Unless `--net` says otherwise, the node is on the network of the first NID that is named.
pub fn config(cli: &Cli) -> Config {
    let implied = cli.command.nids().first().and_then(|it| it.network());
    Config {
        interface: cli.network.interface.unwrap_or_default().to_string(),
        network: cli.network.net.or(implied).unwrap_or_default(),
        settings: cli.settings.settings(),
        connection: cli.user.connection(),
    }
}

pub fn statistics(statistics: lnd::Statistics) -> Value {
    json!({
        "events": statistics.events,
        "acks": statistics.acks,
        "registrations": statistics.registrations,
        "binds": statistics.binds,
        "local_invalidations": statistics.local_invalidations,
        "remote_invalidations": statistics.remote_invalidations,
    })
}

impl Backend for Peer {
    fn submit(&mut self, request: &Request) -> Result<u32> {
        Ok(Peer::submit(self, request))
    }

    fn next_report(&mut self, deadline: Option<Instant>) -> Result<Option<(u32, Report)>> {
        Ok(Peer::next_report(self, deadline)?)
    }

    fn verbs(&self) -> Option<Value> {
        Some(statistics(self.statistics()))
    }
}

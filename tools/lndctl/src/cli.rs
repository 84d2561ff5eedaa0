// SPDX-License-Identifier: GPL-2.0

//! The command line.

use clap::{error::ErrorKind, CommandFactory, Parser, Subcommand};

use crate::{bench, net, output::Format, peer, ping, replay, settings};

/// Controls lnd_rs, which speaks Lustre's o2iblnd protocol
#[derive(Parser)]
#[command(
    version,
    after_help = "A NID is written like 192.0.2.1@o2ib. See lndctl(8)."
)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,

    /// Report as JSON
    #[arg(long, global = true)]
    json: bool,

    #[command(flatten)]
    pub network: settings::Network,

    #[command(flatten)]
    pub settings: settings::Options,
}

#[derive(Subcommand)]
pub enum Command {
    /// Add, delete or list networks
    #[command(subcommand)]
    Net(net::Command),
    /// List peers
    #[command(subcommand)]
    Peer(peer::Command),
    /// Ask nodes for their interfaces; fails unless all answer
    Ping(ping::Args),
    /// Measure transfers or round trips to a node
    Bench(bench::Args),
    /// Start striped loads at the times that a file gives, and measure how long they take
    Replay(replay::Args),
}

impl Cli {
    /// Exits with status 2 if the arguments are wrong.
    pub fn from_arguments() -> Self {
        let this = Self::parse();
        if let Some(mistake) = this.mistake() {
            Self::command()
                .error(ErrorKind::ArgumentConflict, mistake)
                .exit();
        }
        this
    }

    pub fn format(&self) -> Format {
        match self.json {
            true => Format::Json,
            false => Format::Text,
        }
    }

    /// Options can stand anywhere, so clap does not know which commands they go with.
    fn mistake(&self) -> Option<String> {
        let has_interface = self.network.interface.is_some();
        let has_network = has_interface || self.network.net.is_some();
        let setting = self
            .settings
            .given()
            .into_iter()
            .find(|name| !(name == "--selftest" && matches!(self.command, Command::Bench(_))));
        let mistake = match (&self.command, setting) {
            (Command::Net(net::Command::Add), _) if has_interface => return None,
            (Command::Net(net::Command::Add), _) => "net add needs --if DEV",
            (_, Some(name)) => return Some(format!("{name} is a setting for net add")),
            (Command::Net(net::Command::Del), _) if !has_network => "net del needs --net or --if",
            (Command::Net(_), _) => return None,
            _ if has_network => "--if and --net are for the net commands",
            _ => return None,
        };
        Some(mistake.into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn complaint(line: &str) -> Option<String> {
        match Cli::try_parse_from(["lndctl"].into_iter().chain(line.split(' '))) {
            Ok(cli) => cli.mistake(),
            Err(error) => Some(error.to_string()),
        }
    }

    #[test]
    fn good_lines_pass() {
        for line in [
            "net add --if eth0 --net O2IB3 --peer-credits 255 --map-on-demand 0 --selftest",
            "net del --net o2ib",
            "--json net show",
            "peer show --json",
            "ping 192.0.2.1@o2ib,192.0.2.2@o2ib 192.0.2.3@o2ib1 --deadline 0.5",
            "bench PUT 192.0.2.1@o2ib --size 1M --count 10 --concurrency 4096 --verify",
        ] {
            assert_eq!(complaint(line), None, "{line}");
        }
    }

    #[test]
    fn bad_lines_are_told_why() {
        for (line, why) in [
            ("net add", "needs --if"),
            ("net del", "needs --net or --if"),
            ("net add --if a --peer-credits 3", "4..=255"),
            ("net add --if a --map-on-demand 258", "0..=257"),
            ("net add --if a --map-on-demand -1", "0..=257"),
            ("net add --if a --net tcp", "must be o2ib"),
            ("net show --keepalive 0", "--keepalive is a setting"),
            ("ping 192.0.2.1", "as in 192.0.2.1@o2ib"),
            ("ping 192.0.2@o2ib", "IPv4"),
            ("bench put 192.0.2.1@o2ib --size 1025k", "at most 1048576"),
        ] {
            let said = complaint(line).unwrap_or_default();
            assert!(said.contains(why), "{line}: {said}");
        }
    }

    #[test]
    fn the_manual_has_every_command_and_option() {
        let manual = include_str!("../lndctl.8").replace("\\-", "-");
        let mut commands = vec![Cli::command()];
        while let Some(command) = commands.pop() {
            let options = command.get_arguments().filter_map(|it| it.get_long());
            for word in options
                .map(|it| format!("--{it}"))
                .chain([command.get_name().into()])
            {
                assert!(manual.contains(&word), "{word}");
            }
            commands.extend(command.get_subcommands().cloned());
        }
    }
}

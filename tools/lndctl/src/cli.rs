// SPDX-License-Identifier: GPL-2.0

//! The command line.

use clap::{CommandFactory, Parser, Subcommand, error::ErrorKind};
use lnd::Nid;

use crate::{bench, files, list, net, output::Format, ping, replay, settings, user};

/// Controls lnd_rs, which speaks Lustre's o2iblnd protocol, or with --user speaks it by itself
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

    #[command(flatten)]
    pub user: user::Options,
}

#[derive(Subcommand)]
pub enum Command {
    /// Add, delete or list networks
    #[command(subcommand)]
    Net(net::Command),
    /// Peers, with what was negotiated, credits and counters
    #[command(subcommand)]
    Peer(list::Command),
    /// Striped transfers, and what they wait for
    #[command(subcommand)]
    Gang(list::Command),
    /// Ask nodes for their interfaces; fails unless all answer
    Ping(ping::Args),
    /// Measure transfers or round trips to a node
    Bench(bench::Args),
    /// Start striped loads at the times that a file gives, and measure how long they take
    Replay(replay::Args),
    /// With --user: answer pings and loads, and serve the files of a directory
    Serve(files::Serve),
    /// With --user: store a file on a server
    Put(files::Transfer),
    /// With --user: fetch a file from a server
    Get(files::Transfer),
}

impl Command {
    /// The other nodes that it names.
    pub fn nids(&self) -> &[Nid] {
        match self {
            Self::Ping(args) => &args.nids,
            Self::Bench(args) => &args.nids.0,
            Self::Serve(args) => &args.allow,
            Self::Put(args) | Self::Get(args) => &args.servers.0,
            _ => &[],
        }
    }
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

    pub fn selftest(&self) -> bool {
        self.settings.settings().selftest
    }

    /// Options can stand anywhere, so clap does not know which commands they go with.
    fn mistake(&self) -> Option<String> {
        use {Command::*, net::Command::*};
        let (is_user, has_interface) = (self.user.user, self.network.interface.is_some());
        let has_network = has_interface || self.network.net.is_some();
        if let Some(name) = self.user.given().filter(|_| !is_user) {
            return Some(format!("{name} needs --user"));
        }
        let mut settings = self.settings.given().into_iter();
        let setting = settings.find(|it| !(it == "--selftest" && matches!(self.command, Bench(_))));
        let mistake = match (&self.command, is_user, setting) {
            (Net(_) | Peer(_) | Gang(_), true, _) => {
                "that command is for lnd_rs, and not for --user"
            }
            (Bench(args), ..) if args.is_striped() && (args.is_ping() || self.selftest()) => {
                "several nodes and --priority are for put and get, without --selftest"
            }
            (Net(Add), ..) | (_, true, _) if has_interface => return None,
            (_, true, _) => "--user needs --if DEV",
            (Net(Add), ..) => "net add needs --if DEV",
            (Serve(_) | Put(_) | Get(_), ..) => "that command needs --user",
            (.., Some(name)) => return Some(format!("{name} is a setting for net add or --user")),
            (Net(Del), ..) if !has_network => "net del needs --net or --if",
            (Net(_), ..) => return None,
            _ if has_network => "--if and --net are for the net commands or --user",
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
            "gang show",
            "bench get 192.0.2.1@o2ib,192.0.2.2@o2ib --priority 255",
            "--user --if ib0 serve . --allow 192.0.2.1@o2ib --service 9870 --memory-window OFF",
            "get 192.0.2.1@o2ib,192.0.2.2@o2ib file --user --if ib0 --max-unack-cqe 1",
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
            ("--user ping 192.0.2.1@o2ib", "needs --if"),
            ("--user --if a serve .", "--allow"),
            ("--user --if a peer show", "not for --user"),
            ("--user --if a --max-unack-cqe 0 ping 192.0.2.1@o2ib", "1.."),
            ("put 192.0.2.1@o2ib file", "needs --user"),
            ("ping 192.0.2.1@o2ib --memory-window 2", "needs --user"),
            ("bench ping 192.0.2.1@o2ib --priority 1", "for put and get"),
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

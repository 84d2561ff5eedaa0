// SPDX-License-Identifier: GPL-2.0

//! The options that name a network and set it up.

use std::ops::RangeInclusive;

use anyhow::{Result, bail, ensure};
use clap::builder::RangedI64ValueParser;
use lnd_proto::{
    NetworkName,
    control::{Record, Settings, Text, Value},
    tunables::{MAX_CONNS_PER_PEER, MAX_QUEUE_DEPTH, MIN_QUEUE_DEPTH},
    wire::MAX_FRAGMENTS,
};

#[derive(clap::Args)]
#[command(next_help_heading = "Which network")]
pub struct Network {
    /// The interface that has the node's IPv4 address
    #[arg(long = "if", global = true, value_name = "DEV", value_parser = interface)]
    pub interface: Option<Text<16>>,

    /// The name of the network [default: o2ib]
    #[arg(long, global = true, value_name = "o2ibN")]
    pub net: Option<NetworkName>,
}

fn interface(name: &str) -> Result<Text<16>> {
    match name.trim() {
        "" => bail!("the name is empty"),
        name => {
            ensure!(name.len() < 16, "an interface's name has at most 15 bytes");
            Ok(Text::of(name))
        }
    }
}

fn within(range: RangeInclusive<u16>) -> RangedI64ValueParser<i32> {
    RangedI64ValueParser::new().range(i64::from(*range.start())..=i64::from(*range.end()))
}

/// Declares an option for each of `Settings`' fields.
macro_rules! options {
    (
        $($(#[$doc:meta])* $number:ident $unit:literal $range:expr,)+;
        $($(#[$flag_doc:meta])* $flag:ident,)+
    ) => {
        #[derive(clap::Args)]
        #[command(next_help_heading = "Settings of a network")]
        pub struct Options {
            $(
                $(#[$doc])*
                #[arg(long, global = true, allow_negative_numbers = true)]
                #[arg(value_name = $unit, value_parser = within($range))]
                $number: Option<i32>,
            )+
            $($(#[$flag_doc])* #[arg(long, global = true)] $flag: bool,)+
        }

        impl Options {
            pub fn settings(&self) -> Settings {
                Settings { $($number: self.$number,)+ $($flag: self.$flag,)+ }
            }
        }
    };
}

options! {
    /// The port that the network's nodes listen on [default: 987]
    service "PORT" 1..=u16::MAX,
    /// The cap on --peer-credits [default: 256]
    credits "N" MIN_QUEUE_DEPTH..=u16::MAX,
    /// The greatest queue depth, 4 to 255 [default: 8]
    peer_credits "N" MIN_QUEUE_DEPTH..=MAX_QUEUE_DEPTH,
    /// Credits that may be owed before a message returns them [default: half]
    peer_credits_hiw "N" 0..=MAX_QUEUE_DEPTH,
    /// The most fragments in a transfer, up to 257; 0 insists on 256 [default: 257]
    map_on_demand "N" 0..=MAX_FRAGMENTS,
    /// Messages in flight on a connection, from half to twice the queue depth
    concurrent_sends "N" 0..=u16::MAX,
    /// Connections to dial to each peer [default: 1]
    conns_per_peer "N" 1..=MAX_CONNS_PER_PEER,
    /// The limit on connections, and on peers [default: 16384]
    max_connections "N" 1..=u16::MAX,
    /// The deadline of a message [default: 50]
    timeout "SECONDS" 1..=u16::MAX,
    /// How long a connection may be silent; 0 is for ever [default: 100]
    keepalive "SECONDS" 0..=u16::MAX,
    ;
    /// Send checksums of messages
    cksum,
    /// Refuse peers that dial from a port above 1023
    require_privileged_port,
    /// Serve lnet_selftest; with bench, use the peer's
    selftest,
}

impl Options {
    /// The names of those that are on the command line.
    pub fn given(&self) -> Vec<String> {
        let mut names = Vec::new();
        self.settings().each_field(&mut |name, value| {
            if !matches!(value, Value::Absent | Value::Flag(false)) {
                names.push(format!("--{}", name.replace('_', "-")));
            }
        });
        names
    }
}

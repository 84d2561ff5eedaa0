// SPDX-License-Identifier: GPL-2.0

//! `lndctl bench`.

use std::time::Duration;

use anyhow::{Context, Result};
use clap::value_parser;
use indicatif::BinaryBytes;
use lnd_proto::{
    bench,
    control::{Load, Progress, Report, Request, Stripes},
    transport::MAX_TRANSFERS_PER_PEER,
};

use crate::{
    backend::{Backend, Failed},
    cli::Cli,
    output,
    quantity::{self, NidList},
};

#[derive(Clone, Copy, clap::ValueEnum)]
enum Kind {
    /// Data to the node
    Put,
    /// Data from it
    Get,
    /// Round trips
    Ping,
}

#[derive(clap::Args)]
pub struct Args {
    #[arg(ignore_case = true)]
    kind: Kind,

    /// The node, or several to stripe over as a gang
    #[arg(value_name = "NID,...")]
    pub nids: NidList,

    /// The size of each transfer, such as 100, 4k or 1M
    #[arg(long, value_name = "BYTES", default_value = "1M", value_parser = quantity::size)]
    size: u32,

    /// Where in a page the data begins, on both sides
    #[arg(long, value_name = "BYTES", default_value_t = 0)]
    #[arg(value_parser = value_parser!(u32).range(..=4095))]
    offset: u32,

    /// How many to do, with each node
    #[arg(long, value_name = "N", default_value_t = 1000)]
    #[arg(value_parser = value_parser!(u64).range(1..))]
    count: u64,

    /// How many at once, with each node [default: 8; with --user, up to 4M in all; for a gang, all its slots]
    #[arg(long, value_name = "N")]
    #[arg(value_parser = value_parser!(u32).range(1..=i64::from(MAX_TRANSFERS_PER_PEER)))]
    concurrency: Option<u32>,

    /// Run as a gang of this priority; the higher goes first [default: 0]
    #[arg(long, value_name = "P")]
    priority: Option<u8>,

    /// Check every byte
    #[arg(long)]
    verify: bool,
}

impl Args {
    pub fn is_striped(&self) -> bool {
        self.nids.0.len() > 1 || self.priority.is_some()
    }

    pub fn is_ping(&self) -> bool {
        matches!(self.kind, Kind::Ping)
    }

    fn request(&self, load: Load) -> Request {
        if !self.is_striped() {
            return Request::Bench(load);
        }
        Request::Stripes(Stripes {
            nids: self.nids.0.iter().copied().collect(),
            kind: load.kind,
            size: load.size,
            offset: load.offset,
            count: load.count,
            slots: self.concurrency.map(|it| it as u16),
            verify: load.verify,
            priority: self.priority.unwrap_or(0),
            fifo: false,
        })
    }

    /// What is done with the first node, as with each.
    fn load(&self, cli: &Cli) -> Load {
        let (kind, size) = match self.kind {
            Kind::Put => (bench::Kind::Put, self.size),
            Kind::Get => (bench::Kind::Get, self.size),
            Kind::Ping => (bench::Kind::Ping, 0),
        };
        // The usual limit on locked memory is 8 MiB.
        let usual = match cli.user.user {
            true => ((4 << 20) / size.max(1)).min(8),
            false => 8,
        };
        Load {
            nid: self.nids.0[0],
            kind,
            size,
            offset: self.offset,
            count: self.count,
            concurrency: self.concurrency.unwrap_or(usual),
            verify: self.verify,
            selftest: cli.selftest(),
        }
    }
}

fn per_second(amount: u64, progress: &Progress) -> f64 {
    amount as f64 * 1e9 / progress.nanoseconds.max(1) as f64
}

fn rates(progress: &Progress) -> String {
    let operations = per_second(progress.completed, progress);
    match per_second(progress.bytes, progress) as u64 {
        0 => format!("{operations:.0}/s"),
        bytes => format!("{operations:.0}/s, {}/s", BinaryBytes(bytes)),
    }
}

fn summary(load: &Load, nids: &NidList, totals: &Progress) -> String {
    let what = match load.kind {
        bench::Kind::Ping => "pings to".into(),
        bench::Kind::Put => format!("PUTs of {} bytes to", load.size),
        bench::Kind::Get => format!("GETs of {} bytes from", load.size),
    };
    let time = Duration::from_nanos(totals.nanoseconds);
    let nids: Vec<_> = nids.0.iter().map(ToString::to_string).collect();
    let (count, nids, rates) = (totals.completed, nids.join(","), rates(totals));
    match count {
        0 => String::new(),
        _ => format!("{count} {what} {nids} in {time:.2?}: {rates}\n"),
    }
}

pub fn run(args: &Args, cli: &Cli, backend: &mut dyn Backend) -> Result<()> {
    let (load, mut totals) = (args.load(cli), Progress::default());
    let (request, mut stripes) = (args.request(load), Vec::new());
    let count = load.count.saturating_mul(args.nids.0.len() as u64);
    let bar = output::progress_bar(count, "{pos}/{len}, {msg}");
    let outcome = backend.call(&request, &mut |report| match report {
        Report::Progress(progress) => {
            totals = progress;
            bar.set_position(progress.completed);
            bar.set_message(rates(&progress));
        }
        Report::Stripe(stripe) => stripes.push(output::fields(&stripe)),
        _ => (),
    });
    drop(bar);

    let mut report = output::fields(request.parts().1);
    if args.is_striped() {
        report.insert("stripes".into(), stripes.into());
    }
    report.extend(output::fields(&totals));
    for (name, amount) in [("operations", totals.completed), ("bytes", totals.bytes)] {
        let rate = per_second(amount, &totals);
        report.insert(format!("{name}_per_second"), rate.into());
    }
    report.extend(backend.verbs().map(|it| ("verbs".into(), it)));
    report.insert("ok".into(), outcome.is_ok().into());
    if let Some(Failed(failure)) = outcome.as_ref().err().and_then(|it| it.downcast_ref()) {
        report.extend(output::fields(failure));
    }
    cli.format()
        .print(report, summary(&load, &args.nids, &totals))?;
    match args.is_striped() {
        true => outcome.map(drop),
        false => outcome.map(drop).context(load.nid),
    }
}

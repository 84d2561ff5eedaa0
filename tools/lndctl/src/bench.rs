// SPDX-License-Identifier: GPL-2.0

//! `lndctl bench`.

use std::time::Duration;

use anyhow::{Context, Result};
use clap::value_parser;
use indicatif::BinaryBytes;
use lnd_proto::{
    bench,
    control::{Load, Progress, Report, Request},
    transport::MAX_TRANSFERS_PER_PEER,
    Nid,
};

use crate::{
    backend::{Backend, Failed},
    output::{self, Format},
    quantity,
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

    /// The node
    pub nid: Nid,

    /// The size of each transfer, such as 100, 4k or 1M
    #[arg(long, value_name = "BYTES", default_value = "1M", value_parser = quantity::size)]
    size: u32,

    /// Where in a page the data begins, on both sides
    #[arg(long, value_name = "BYTES", default_value_t = 0)]
    #[arg(value_parser = value_parser!(u32).range(..=4095))]
    offset: u32,

    /// How many to do
    #[arg(long, value_name = "N", default_value_t = 1000)]
    #[arg(value_parser = value_parser!(u64).range(1..))]
    count: u64,

    /// How many at once
    #[arg(long, value_name = "N", default_value_t = 8)]
    #[arg(value_parser = value_parser!(u32).range(1..=i64::from(MAX_TRANSFERS_PER_PEER)))]
    concurrency: u32,

    /// Check every byte
    #[arg(long)]
    verify: bool,
}

impl Args {
    fn load(&self, selftest: bool) -> Load {
        let (kind, size) = match self.kind {
            Kind::Put => (bench::Kind::Put, self.size),
            Kind::Get => (bench::Kind::Get, self.size),
            Kind::Ping => (bench::Kind::Ping, 0),
        };
        Load {
            nid: self.nid,
            kind,
            size,
            offset: self.offset,
            count: self.count,
            concurrency: self.concurrency,
            verify: self.verify,
            selftest,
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

fn summary(load: &Load, totals: &Progress) -> String {
    let what = match load.kind {
        bench::Kind::Ping => "pings to".into(),
        bench::Kind::Put => format!("PUTs of {} bytes to", load.size),
        bench::Kind::Get => format!("GETs of {} bytes from", load.size),
    };
    let time = Duration::from_nanos(totals.nanoseconds);
    let (count, nid, rates) = (totals.completed, load.nid, rates(totals));
    match count {
        0 => String::new(),
        _ => format!("{count} {what} {nid} in {time:.2?}: {rates}\n"),
    }
}

pub fn run(args: &Args, selftest: bool, format: Format, backend: &mut dyn Backend) -> Result<()> {
    let (load, mut totals) = (args.load(selftest), Progress::default());
    let bar = output::progress_bar(load.count, "{pos}/{len}, {msg}");
    let outcome = backend.call(&Request::Bench(load), &mut |report| {
        if let Report::Progress(progress) = report {
            totals = progress;
            bar.set_position(progress.completed);
            bar.set_message(rates(&progress));
        }
    });
    drop(bar);

    let mut report = output::fields(&load);
    report.extend(output::fields(&totals));
    for (name, amount) in [("operations", totals.completed), ("bytes", totals.bytes)] {
        let rate = per_second(amount, &totals);
        report.insert(format!("{name}_per_second"), rate.into());
    }
    report.insert("ok".into(), outcome.is_ok().into());
    if let Some(Failed(failure)) = outcome.as_ref().err().and_then(|it| it.downcast_ref()) {
        report.extend(output::fields(failure));
    }
    format.print(report, summary(&load, &totals))?;
    outcome.map(drop).context(load.nid)
}

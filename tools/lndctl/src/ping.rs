// SPDX-License-Identifier: GPL-2.0

//! `lndctl ping`.

use std::{
    collections::HashMap,
    fmt::Write,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use lnd_proto::{
    Nid,
    control::{Destination, Failure, Pong, Report, Request},
};
use serde_json::json;

use crate::{
    backend::Backend,
    output::{self, Format},
    quantity,
};

#[derive(clap::Args)]
pub struct Args {
    /// The nodes, all of which are asked at once
    #[arg(required = true, value_name = "NID", value_delimiter = ',')]
    pub nids: Vec<Nid>,

    /// Give up after this long [default: the network's own timeouts]
    #[arg(long, value_name = "SECONDS", value_parser = quantity::time)]
    deadline: Option<Duration>,
}

fn gather(args: &Args, backend: &mut dyn Backend) -> Result<Vec<Result<Pong, Failure>>> {
    let deadline = args.deadline.map(|it| Instant::now() + it);
    let late = Failure::new("deadline", "no answer came before the deadline");
    let mut answers = vec![Err(late); args.nids.len()];
    let mut waiting = HashMap::new();
    for (index, &nid) in args.nids.iter().enumerate() {
        waiting.insert(backend.submit(&Request::Ping(Destination { nid }))?, index);
    }
    while !waiting.is_empty() {
        let (number, answer) = match backend.next_report(deadline)? {
            Some((number, Report::Pong(pong))) => (number, Ok(pong)),
            Some((number, Report::Failure(failure))) => (number, Err(failure)),
            Some(_) => continue,
            None => break,
        };
        if let Some(index) = waiting.remove(&number) {
            answers[index] = answer;
        }
    }
    Ok(answers)
}

pub fn run(args: &Args, format: Format, backend: &mut dyn Backend) -> Result<()> {
    let (mut pings, mut text, mut failures) = (Vec::new(), String::new(), 0);
    for (nid, answer) in args.nids.iter().zip(gather(args, backend)?) {
        let mut ping = output::fields(&Destination { nid: *nid });
        ping.insert("ok".into(), answer.is_ok().into());
        match answer {
            Ok(pong) => {
                let time = Duration::from_nanos(pong.nanoseconds);
                let nids: Vec<_> = pong.nids.iter().map(Nid::to_string).collect();
                writeln!(text, "{nid} answered in {time:.1?}: {}", nids.join(" "))?;
                ping.extend(output::fields(&pong));
            }
            Err(failure) => {
                eprintln!("lndctl: {nid}: {}", failure.message);
                ping.extend(output::fields(&failure));
                failures += 1;
            }
        }
        pings.push(ping);
    }
    format.print(json!({ "pings": pings }), text)?;
    ensure!(
        failures == 0,
        "{failures} of {} did not answer",
        pings.len()
    );
    Ok(())
}

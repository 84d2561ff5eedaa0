// SPDX-License-Identifier: GPL-2.0

//! `lndctl replay`: striped loads that begin at given times, however many are still under way.

use std::{
    collections::HashMap,
    fs,
    path::PathBuf,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail, ensure};
use lnd_proto::{
    Nid,
    bench::Kind,
    control::{Nids, Report, Request, Stripes},
};
use serde_json::json;

use crate::{
    backend::{Backend, Failed},
    output::{self, Format},
    quantity,
};

#[derive(clap::Args)]
pub struct Args {
    /// A line for each load: SECONDS put|get NID,NID,... SIZE COUNT [PRIORITY]
    file: PathBuf,

    /// Form no gangs: serve each node first come, first served
    #[arg(long)]
    fifo: bool,
}

struct Arrival {
    line: usize,
    time: Duration,
    stripes: Stripes,
}

fn parse_line(line: &str) -> Result<(Duration, Stripes)> {
    let words: Vec<_> = line.split_whitespace().collect();
    let ([time, kind, nids, size, count], priority) = match words.split_first_chunk() {
        Some((&required, [])) => (required, "0"),
        Some((&required, &[priority])) => (required, priority),
        _ => bail!("a load is SECONDS put|get NID,NID,... SIZE COUNT [PRIORITY]"),
    };
    let kind = match kind.to_ascii_lowercase().as_str() {
        "put" => Kind::Put,
        "get" => Kind::Get,
        _ => bail!("'{kind}' is neither put nor get"),
    };
    let nids: Vec<Nid> = nids.split(',').map(str::parse).collect::<Result<_, _>>()?;
    ensure!(
        nids.len() <= Nids::MAX,
        "a load has at most {} NIDs",
        Nids::MAX
    );
    let stripes = Stripes {
        nids: nids.into_iter().collect(),
        kind,
        size: quantity::size(size)?,
        count: count.parse().context("the count must be a whole number")?,
        priority: priority
            .parse()
            .context("the priority must be from 0 to 255")?,
        ..Stripes::default()
    };
    let time = if time.parse() == Ok(0.0) {
        Duration::ZERO
    } else {
        quantity::time(time)?
    };
    Ok((time, stripes))
}

/// In order of time.
fn parse(text: &str) -> Result<Vec<Arrival>> {
    let mut arrivals = Vec::new();
    for (text, line) in text.lines().zip(1..).filter(|it| !it.0.trim().is_empty()) {
        let (time, stripes) = parse_line(text).with_context(|| format!("line {line}"))?;
        arrivals.push(Arrival {
            line,
            time,
            stripes,
        });
    }
    ensure!(!arrivals.is_empty(), "it has no loads");
    arrivals.sort_by_key(|it| it.time);
    Ok(arrivals)
}

/// Returns how long each load takes, from the moment when it is due.
fn replay(arrivals: &[Arrival], fifo: bool, backend: &mut dyn Backend) -> Result<Vec<Duration>> {
    let bar = output::progress_bar(arrivals.len() as u64, "{pos}/{len}");
    let (mut under_way, mut times) = (HashMap::new(), vec![Duration::ZERO; arrivals.len()]);
    let (start, mut coming) = (Instant::now(), arrivals.iter().enumerate().peekable());
    while coming.peek().is_some() || !under_way.is_empty() {
        let next = coming.peek().map(|it| start + it.1.time);
        let Some((number, report)) = backend.next_report(next)? else {
            if let Some((index, arrival)) = coming.next() {
                let request = Request::Stripes(Stripes {
                    fifo,
                    ..arrival.stripes
                });
                under_way.insert(backend.submit(&request)?, index);
            }
            continue;
        };
        match (report, under_way.get(&number)) {
            (Report::End(_), Some(&index)) => {
                times[index] = start.elapsed().saturating_sub(arrivals[index].time);
                under_way.remove(&number);
                bar.inc(1);
            }
            (Report::Failure(failure), Some(&index)) => {
                return Err(Failed(failure)).context(format!("line {}", arrivals[index].line));
            }
            _ => (),
        }
    }
    Ok(times)
}

pub fn run(args: &Args, format: Format, backend: &mut dyn Backend) -> Result<()> {
    let text = fs::read_to_string(&args.file).map_err(Into::into);
    let arrivals = text
        .and_then(|it| parse(&it))
        .with_context(|| args.file.display().to_string())?;
    let times = replay(&arrivals, args.fifo, backend)?;
    let ends = arrivals
        .iter()
        .zip(&times)
        .map(|(arrival, &time)| arrival.time + time);
    let (count, whole) = (times.len(), ends.max().unwrap_or_default());
    let mean = times.iter().sum::<Duration>() / count as u32;
    let mut sorted = times.clone();
    sorted.sort();
    let slow = sorted[(count * 99).div_ceil(100) - 1];
    let report = json!({
        "loads": count,
        "seconds": whole.as_secs_f64(),
        "mean_seconds": mean.as_secs_f64(),
        "p99_seconds": slow.as_secs_f64(),
        "completion_seconds": Vec::from_iter(times.iter().map(Duration::as_secs_f64)),
    });
    let text =
        format!("{count} loads in {whole:.2?}: mean {mean:.2?}, 99th percentile {slow:.2?}\n");
    Ok(format.print(report, text)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn loads_are_put_in_order() {
        let text = "5ms GET 192.0.2.1@o2ib,192.0.2.2@o2ib 16k 3 7\n\n 0  put 192.0.2.1@o2ib 1 1";
        let arrivals = parse(text).unwrap();
        let read = arrivals.iter().map(
            |Arrival {
                 line,
                 time,
                 stripes,
             }| {
                (
                    *line,
                    time.as_millis(),
                    stripes.nids.len(),
                    stripes.size,
                    stripes.priority,
                )
            },
        );
        assert_eq!(Vec::from_iter(read), [(3, 0, 1, 1, 0), (1, 5, 2, 16384, 7)]);
    }

    #[test]
    fn a_bad_line_is_named() {
        for (text, why) in [
            ("", "no loads"),
            ("\n0 put 192.0.2.1@o2ib 1", "line 2: a load is"),
            ("0 ping 192.0.2.1@o2ib 1 1", "neither put nor get"),
            ("-1 put 192.0.2.1@o2ib 1 1", "a time is"),
            ("0 put 192.0.2.1 1 1", "a NID is"),
            ("0 put 192.0.2.1@o2ib 1 1 256", "from 0 to 255"),
        ] {
            let said = format!("{:#}", parse(text).err().unwrap());
            assert!(said.contains(why), "{said}");
        }
    }
}

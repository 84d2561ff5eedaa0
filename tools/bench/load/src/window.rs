// SPDX-License-Identifier: GPL-2.0

//! The measurement: a warm-up, then the same work again between two readings of the clocks.
//!
//! Nothing is in flight at either reading, so all that is delivered has been paid for.

use crate::idle::IdleClock;
use anyhow::Result;
use clap::Args;
use nix::time::{ClockId, clock_gettime};
use serde_json::{Value, json};
use std::{
    fs, io,
    path::PathBuf,
    process,
    sync::{
        Barrier,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    thread,
    time::Duration,
};

/// One end of a flow. Does its part in moving so many messages, and returns how many it received.
pub type Task = Box<dyn FnMut(u64) -> Result<u64> + Send>;

#[derive(Args)]
pub struct Window {
    /// Messages to send first, for each flow.
    #[arg(long)]
    warm_up: u64,
    /// Messages to measure, for each flow.
    #[arg(long)]
    count: u64,
    /// Measures idle time too. It needs one CPU, whose clock counts instructions.
    #[arg(long)]
    idle: bool,
    /// Files to read before and after.
    #[arg(long, num_args = 1..)]
    watch: Vec<PathBuf>,
}

impl Window {
    pub fn measure(&self, tasks: Vec<Task>) -> Result<Value> {
        let idle = self.idle.then(IdleClock::start).transpose()?;
        let idle_ns = || idle.as_ref().map_or(0, IdleClock::now_ns);
        let watched =
            || -> io::Result<String> { self.watch.iter().map(fs::read_to_string).collect() };
        let barrier = Barrier::new(tasks.len() + 1);
        let received = AtomicU64::new(0);
        let round = || {
            barrier.wait();
            barrier.wait();
            received.swap(0, Relaxed)
        };

        thread::scope(|scope| {
            for mut task in tasks {
                let (barrier, received) = (&barrier, &received);
                scope.spawn(move || {
                    for count in [self.warm_up, self.count] {
                        barrier.wait();
                        received.fetch_add(or_exit(task(count)), Relaxed);
                        barrier.wait();
                    }
                    // Closing sockets and ending threads is no part of the work.
                    barrier.wait();
                });
            }
            round();
            let before = or_exit(watched());
            let (start, idle_at_start) = (now_ns(), idle_ns());
            let delivered = round();
            let (end, idle_at_end) = (now_ns(), idle_ns());
            let after = or_exit(watched());
            barrier.wait();
            Ok(json!({
                "delivered": delivered,
                "start_ns": start,
                "end_ns": end,
                "idle_ns": idle_at_end - idle_at_start,
                "before": before,
                "after": after,
            }))
        })
    }
}

fn now_ns() -> u64 {
    Duration::from(or_exit(clock_gettime(ClockId::CLOCK_MONOTONIC))).as_nanos() as u64
}

/// Returning an error would leave the other threads at the barrier for ever.
fn or_exit<T>(result: Result<T, impl Into<anyhow::Error>>) -> T {
    result.unwrap_or_else(|error| {
        eprintln!("Error: {:#}", error.into());
        process::exit(1)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn counts_what_arrives_after_the_warm_up() {
        let window = Window {
            warm_up: 1000,
            count: 10,
            idle: false,
            watch: Vec::new(),
        };
        let sender: Task = Box::new(|_| Ok(0));
        let lossy_receiver: Task = Box::new(|count| Ok(count - 3));
        let report = window.measure(vec![sender, lossy_receiver]).unwrap();
        assert_eq!(report["delivered"], 7);
    }
}

// SPDX-License-Identifier: GPL-2.0

//! Keeps an `--icount` guest busy while it waits for a file of the host.
//!
//! When such a guest idles, its clock leaps from timer to timer. That makes a sleep free, but it
//! would also let seconds pass while the host answers one 9p request. Run this at idle priority.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use anyhow::Result;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

const TRACING: &str = "/sys/kernel/debug/tracing/instances/steady_clock";
const REQUEST: &str = "9p_client_req";
const RESPONSE: &str = "9p_client_res";
/// A request that a signal interrupts has no response.
const PATIENCE: Duration = Duration::from_millis(100);

fn open_trace() -> Result<BufReader<File>> {
    fs::create_dir(TRACING)?;
    for (setting, value) in [
        ("buffer_percent", "0"),
        ("options/context-info", "0"),
        (&format!("events/9p/{RESPONSE}/enable"), "1"),
        (&format!("events/9p/{REQUEST}/enable"), "1"),
    ] {
        fs::write(format!("{TRACING}/{setting}"), value)?;
    }
    Ok(BufReader::new(File::open(format!("{TRACING}/trace_pipe"))?))
}

/// Says whether an event came in time.
fn spin_until_event(trace: &BufReader<File>) -> Result<bool> {
    let began = Instant::now();
    let mut pipe = [PollFd::new(trace.get_ref().as_fd(), PollFlags::POLLIN)];
    while trace.buffer().is_empty() && poll(&mut pipe, PollTimeout::ZERO)? == 0 {
        if began.elapsed() > PATIENCE {
            return Ok(false);
        }
    }
    Ok(true)
}

fn unanswered_after(event: &str, before: u32) -> u32 {
    match event.split_once(':') {
        Some((REQUEST, _)) => before + 1,
        Some((RESPONSE, _)) => before.saturating_sub(1),
        _ => before,
    }
}

fn main() -> Result<()> {
    let mut trace = open_trace()?;
    let mut unanswered = 0;
    let mut event = String::new();
    loop {
        if unanswered > 0 && !spin_until_event(&trace)? {
            unanswered = 0;
        }
        event.clear();
        trace.read_line(&mut event)?;
        unanswered = unanswered_after(&event, unanswered);
    }
}

#[test]
fn requests_overlap_and_late_responses_are_ignored() {
    let request = "9p_client_req: client 1 request P9_TWALK tag  0";
    let response = "9p_client_res: client 1 response P9_TWALK tag  0 err 0";
    let lost = "CPU:0 [LOST 3 EVENTS]";
    let mut unanswered = 0;
    let counts = [response, request, request, lost, response, response].map(|event| {
        unanswered = unanswered_after(event, unanswered);
        unanswered
    });
    assert_eq!(counts, [0, 1, 2, 2, 1, 0]);
}

// SPDX-License-Identifier: GPL-2.0

//! Idle time, on one CPU whose clock counts instructions.
//!
//! The kernel's own figure will not do: it includes the interrupts and NAPI polls that an idle CPU
//! runs. So a thread of the lowest priority takes up the slack, in a loop of known length.

use anyhow::{Result, ensure};
use nix::unistd::gettid;
use std::{
    hint::black_box,
    process::Command,
    sync::{
        atomic::{AtomicU64, Ordering::Relaxed},
        mpsc,
    },
    thread,
    time::Instant,
};

const CALIBRATION_TURNS: u64 = 200_000;

static TURNS: AtomicU64 = AtomicU64::new(0);

#[inline(never)]
fn spin(turns: u64) {
    for turn in 0..black_box(turns) {
        TURNS.store(turn, Relaxed);
    }
}

fn time_turn() -> f64 {
    let start = Instant::now();
    spin(CALIBRATION_TURNS);
    start.elapsed().as_nanos() as f64 / CALIBRATION_TURNS as f64
}

pub struct IdleClock {
    turn_ns: f64,
}

impl IdleClock {
    pub fn start() -> Result<Self> {
        // The fastest of several attempts is one that no interrupt fell into.
        let turn_ns = (0..5).map(|_| time_turn()).fold(f64::INFINITY, f64::min);
        TURNS.store(0, Relaxed);
        let (tell, told) = mpsc::channel();
        thread::Builder::new().name("idle".into()).spawn(move || {
            let outcome = demote_this_thread();
            if tell.send(outcome).is_ok() {
                spin(u64::MAX);
            }
        })?;
        told.recv()??;
        Ok(Self { turn_ns })
    }

    pub fn now_ns(&self) -> u64 {
        (TURNS.load(Relaxed) as f64 * self.turn_ns) as u64
    }
}

/// No crate at hand has a safe `sched_setscheduler`.
fn demote_this_thread() -> Result<()> {
    let status = Command::new("chrt")
        .args(["--idle", "--pid", "0", &gettid().to_string()])
        .status()?;
    ensure!(status.success(), "chrt failed");
    Ok(())
}

// SPDX-License-Identifier: GPL-2.0

//! Completion events, and their acknowledgement.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use serde_json::{Map, Value, json};
use verbs::{Completion, Events, Fired, QueuePair};

use crate::loopback::{Loopback, PATIENCE, await_completion, complete, is_readable};

fn connect(loopback: &Loopback, receive_queue: bool, max: u32) -> Result<(QueuePair, QueuePair)> {
    let events = Events {
        receive_queue,
        max_unacked: max.try_into()?,
    };
    loopback.connect(&loopback.domain()?, None, events)
}

/// Sends a message from one end, and waits until both have seen it, with no event on `quiet`.
fn fire(pair: &mut QueuePair, quiet: &mut QueuePair, is_sending: bool) -> Result<Fired> {
    pair.arm()?;
    let sender = if is_sending { &mut *pair } else { &mut *quiet };
    sender.send(None, |_| 1)?;
    sender.post(|| true)?;
    let fired = pair.wait(PATIENCE)?.context("no queue has fired")?;
    for end in [pair, quiet] {
        while end.poll(|_| anyhow::Ok(()))? == 0 {
            std::thread::sleep(Duration::from_millis(1));
        }
    }
    Ok(fired)
}

/// For each count of events on either queue: what fired, and the acks before and at the drop.
pub fn teardown(loopback: &Loopback) -> Result<Value> {
    const MAX_UNACKED: u32 = 3;
    let (mut findings, acks) = (Vec::new(), || loopback.device.statistics().acks);
    for receive_queue in [false, true] {
        for (sends, receives) in [
            (0, 0),
            (1, 0),
            (0, 1),
            (1, 2),
            (3, 2),
            (2, 3),
            (4, 7),
            (6, 3),
        ] {
            let (mut pair, mut quiet) = connect(loopback, receive_queue, MAX_UNACKED)?;
            let before = acks();
            let fired = (0..sends + receives).map(|it| fire(&mut pair, &mut quiet, it < sends));
            let fired = fired.collect::<Result<Vec<_>>>()?;
            let running = acks() - before;

            // One more event is left unread.
            pair.arm()?;
            ensure!(!is_readable(&pair, Some(Duration::ZERO))?);
            quiet.send(None, |_| 1)?;
            quiet.post(|| false)?;
            ensure!(is_readable(&pair, PATIENCE)?);
            drop((pair, quiet));
            findings.push(json!({
                "max_unacked": MAX_UNACKED,
                "receive_queue": receive_queue,
                "sends": sends,
                "receives": receives,
                "fired": fired.iter().map(|it| format!("{it:?}")).collect::<Vec<_>>(),
                "acks": running,
                "final_acks": acks() - before - running,
            }));
        }
    }
    Ok(findings.into())
}

/// For each threshold: the nanoseconds and the acks for an event, which an empty write draws.
pub fn cost(loopback: &Loopback) -> Result<Value> {
    const EVENTS: u32 = 4096;
    let mut findings = Map::new();
    for max_unacked in [1, 4, 16, 64] {
        let (mut pair, _far) = connect(loopback, false, max_unacked)?;
        let byte = verbs::Buffer::new(1).context("no memory")?;
        let source = pair.source(byte, 0..1).map_err(|it| it.0)?;
        pair.write(&source, 0..0, Default::default())?;
        complete(&mut pair)?;
        let (before, began) = (loopback.device.statistics(), Instant::now());
        for _ in 0..EVENTS {
            pair.arm()?;
            pair.write(&source, 0..0, Default::default())?;
            pair.post(|| true)?;
            pair.wait(PATIENCE)?.context("no queue has fired")?;
            await_completion(&mut pair, |it| matches!(it, Completion::Sent(_)))?;
        }
        let (time, after) = (began.elapsed(), loopback.device.statistics());
        let events = (after.events - before.events) as f64;
        let cost = json!({
            "nanoseconds": time.as_nanos() as f64 / events,
            "acks": (after.acks - before.acks) as f64 / events,
        });
        findings.insert(max_unacked.to_string(), cost);
    }
    Ok(findings.into())
}

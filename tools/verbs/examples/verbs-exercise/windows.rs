// SPDX-License-Identifier: GPL-2.0

//! What a grant allows, and what it costs.

use std::{ops::Range, time::Instant};

use anyhow::{Context, Result, anyhow};
use serde_json::{Map, Value, json};
use verbs::{Access, Buffer, Completion, Grant, QueuePair, Target, WindowType};

use crate::loopback::{Loopback, await_completion, complete};

const KINDS: [(&str, Option<WindowType>); 3] = [
    ("1", Some(WindowType::One)),
    ("2", Some(WindowType::Two)),
    ("off", None),
];
const SIZE: usize = 3 * 4096;
/// Neither end is on the edge of a page.
const GRANTED: Range<usize> = 100..8300;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Case {
    Whole,
    ByteBefore,
    ByteAfter,
    OneByteLonger,
    ReadOnly,
    Revoked,
    EarlierKey,
    InvalidatedByPeer,
    OtherConnection,
}

fn grant(
    pair: &mut QueuePair,
    buffer: Buffer,
    range: Range<usize>,
    access: Access,
) -> Result<(Grant, Target)> {
    let before = pair.position();
    let granted = pair.grant(buffer, range, access).map_err(|it| it.0)?;
    if pair.position() > before {
        complete(pair)?;
    }
    Ok(granted)
}

fn take_back(pair: &mut QueuePair, grant: Grant) -> Result<Buffer> {
    let claim = pair.revoke(grant);
    pair.reclaim(claim).or_else(|claim| {
        complete(pair)?;
        pair.reclaim(claim).or(Err(anyhow!("the buffer is lost")))
    })
}

fn write_ones(pair: &mut QueuePair, len: usize, to: Target) -> Result<verbs::Result<()>> {
    let mut ones = Buffer::new(len).context("no memory")?;
    ones.fill(1);
    let source = pair.source(ones, 0..len).map_err(|it| it.0)?;
    pair.write(&source, 0..len as u32, to)?;
    Ok(complete(pair))
}

fn attempt(loopback: &Loopback, windows: Option<WindowType>, case: Case) -> Result<Value> {
    let domain = loopback.domain()?;
    let (mut owner, mut writer) = loopback.connect(&domain, windows, Default::default())?;
    let buffer = Buffer::new(SIZE).context("no memory")?;
    let access = match case {
        Case::ReadOnly => Access::Read,
        _ => Access::Write,
    };
    let (mut granted, mut to) = grant(&mut owner, buffer, GRANTED, access)?;
    let (mut len, mut _bystander) = (GRANTED.len(), None);
    match case {
        Case::Whole | Case::ReadOnly => (),
        Case::ByteBefore => (len, to.address) = (1, to.address - 1),
        Case::ByteAfter => (len, to.address) = (1, to.address + len as u64),
        Case::OneByteLonger => len += 1,
        Case::Revoked => {
            let buffer = take_back(&mut owner, granted)?;
            return Ok(verdict(write_ones(&mut writer, len, to)?, &buffer));
        }
        Case::EarlierKey => {
            let buffer = take_back(&mut owner, granted)?;
            (granted, _) = grant(&mut owner, buffer, GRANTED, access)?;
        }
        Case::InvalidatedByPeer => {
            writer.send(Some(to.key), |_| 1)?;
            complete(&mut writer)?;
            await_completion(&mut owner, |it| matches!(it, Completion::Received(_)))?;
            let claim = owner.revoke(granted);
            let buffer = owner.reclaim(claim).ok().context("it was revoked again")?;
            return Ok(verdict(write_ones(&mut writer, len, to)?, &buffer));
        }
        Case::OtherConnection => {
            let domain = match windows {
                Some(WindowType::Two) => domain,
                _ => loopback.domain()?,
            };
            let (near, far) = loopback.connect(&domain, windows, Default::default())?;
            _bystander = Some((near, std::mem::replace(&mut writer, far)));
        }
    }
    let outcome = write_ones(&mut writer, len, to)?;
    owner.close();
    Ok(verdict(outcome, &take_back(&mut owner, granted)?))
}

fn verdict(outcome: verbs::Result<()>, buffer: &Buffer) -> Value {
    let changed = buffer.iter().filter(|&&it| it != 0).count();
    json!({ "error": outcome.err().map(|it| it.to_string()), "changed": changed })
}

pub fn access(loopback: &Loopback) -> Result<Value> {
    use Case::*;
    let mut findings = Map::new();
    for (name, windows) in KINDS {
        let bounds = [Whole, ByteBefore, ByteAfter, OneByteLonger, ReadOnly];
        let keys = [Revoked, EarlierKey, OtherConnection];
        let remote = (windows == Some(WindowType::Two)).then_some(InvalidatedByPeer);
        for case in bounds.into_iter().chain(keys).chain(remote) {
            let name = format!("{name} {case:?}");
            let found = attempt(loopback, windows, case).context(name.clone())?;
            findings.insert(name, found);
        }
    }
    Ok(findings.into())
}

/// Nanoseconds for a grant and its revocation, each of which is waited for.
pub fn cost(loopback: &Loopback) -> Result<Value> {
    const MIB: usize = 1 << 20;
    const ROUNDS: u32 = 256;
    let mut findings = Map::new();
    for (name, windows) in KINDS {
        let (mut pair, _far) =
            loopback.connect(&loopback.domain()?, windows, Default::default())?;
        let mut buffer = Buffer::new(MIB).context("no memory")?;
        let mut began = Instant::now();
        for round in 0..=ROUNDS {
            let (granted, _) = grant(&mut pair, buffer, 0..MIB, Access::Write)?;
            buffer = take_back(&mut pair, granted)?;
            if round == 0 {
                began = Instant::now();
            }
        }
        findings.insert(name.into(), json!((began.elapsed() / ROUNDS).as_nanos()));
    }
    Ok(findings.into())
}

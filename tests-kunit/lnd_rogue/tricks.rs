// SPDX-License-Identifier: GPL-2.0

//! A bulk GET into a sink of many fragments: as it should be, and with each field spoilt in turn.

use channel::{Buffer, Endpoint};
use kernel::prelude::*;
use lnd_proto::{
    bench,
    fabric::{Link, Role},
    pattern,
    wire::{Action, Body, Descriptor, Fragment, Handle, Header, Match},
    Error, Nid,
};

use crate::call::{Call, TERMS};

const FRAGMENT: u32 = 100;
const SEED: u64 = 7;
const INTACT: (usize, u8) = (0, 0);
/// The byte of a GET_REQ to spoil, and the bits to flip in it.
const DAMAGE: [(&str, (usize, u8)); 12] = [
    ("magic", (0, 1)),
    ("version", (4, 3)),
    ("type", (6, 0x80)),
    ("cookie", (6, 1)),
    ("credits", (7, 1)),
    ("length", (9, 8)),
    ("checksum", (12, 1)),
    ("stamp", (24, 2)),
    ("destination", (48, 0x40)),
    ("header", (72, 8)),
    ("fragments", (133, 2)),
    ("key", (128, 1)),
];

/// Returns the status, and how many bytes at the start of the sink are right.
fn get(mut call: Call, fragments: u16, damage: (usize, u8)) -> Result<(i32, u32), Error> {
    let wanted = u32::from(fragments) * FRAGMENT;
    let buffer = Buffer::new(wanted as usize).ok_or(Error::NoMemory)?;
    let lent = call.link.lend(buffer, 0..wanted as usize, Role::Sink);
    let (loan, target) = lent.map_err(|it| it.0)?;
    let mut entries = KVec::new();
    for offset in (0..wanted).step_by(FRAGMENT as usize) {
        let fragment = Fragment {
            address: target.address + u64::from(offset),
            length: FRAGMENT,
        };
        let added = entries.extend_from_slice(&fragment.to_bytes(), GFP_KERNEL);
        added.or(Err(Error::NoMemory))?;
    }
    let from = Match {
        portal: bench::PORTAL,
        bits: SEED,
        offset: 0,
    };
    let request = Body::GetRequest {
        header: Header {
            destination: call.peer.nid.into(),
            source: call.me.nid.into(),
            length: 0,
            handle: Handle::NONE,
            action: Action::Get { from, wanted },
        },
        cookie: 1,
        sink: Descriptor::new(target.key, &entries),
    };
    call.send(request, damage)?;
    let status = call.outcome()?;
    call.link.close();
    let sink = call.link.reclaim(loan).ok_or(Error::NoMemory)?;
    Ok((status, pattern::matching(&sink, SEED)))
}

pub(crate) fn play_all(endpoint: &Endpoint, ends: (Nid, Nid)) -> Result<(), Error> {
    let most = TERMS.max_frags;
    let spoilt = DAMAGE.map(|(name, damage)| (name, 1, damage));
    let intact = [("exactly", most, INTACT), ("one_more", most + 1, INTACT)];
    for (name, fragments, damage) in Iterator::chain(spoilt.into_iter(), intact) {
        match get(Call::new(endpoint, ends)?, fragments, damage) {
            Ok((status, right)) => pr_info!("{name}: status {status}, {right} bytes right\n"),
            Err(Error::Disconnected | Error::LinkFailed { .. }) => pr_info!("{name}: closed\n"),
            Err(error) => return Err(error),
        }
    }
    Ok(())
}

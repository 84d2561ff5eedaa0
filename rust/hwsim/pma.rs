// SPDX-License-Identifier: GPL-2.0

//! The performance management agent, and the counters of a port that it reports.

use crate::{
    mad::{Field, Refusal, Request},
    port::Frame,
};

const CLASS_PORT_INFO: u16 = 0x01;
const PORT_COUNTERS: u16 = 0x12;
const PORT_COUNTERS_EXTENDED: u16 = 0x1d;

const PORT_SELECT: Field = Field(8, 8);
const COUNTER_SELECT: Field = Field(16, 16);

#[derive(Default)]
struct Direction {
    /// In units of four bytes.
    words: u64,
    packets: u64,
    unicast: u64,
    multicast: u64,
}

impl Direction {
    fn count(&mut self, frame: Frame) {
        let packets = frame.packets as u64;
        let kind = if frame.multicast {
            &mut self.multicast
        } else {
            &mut self.unicast
        };
        *kind = kind.saturating_add(packets);
        self.packets = self.packets.saturating_add(packets);
        self.words = self.words.saturating_add(frame.bytes.div_ceil(4) as u64);
    }
}

#[derive(Default)]
pub(crate) struct Traffic {
    sent: Direction,
    received: Direction,
    discards: u64,
    link_downs: u64,
}

impl Traffic {
    pub(crate) fn count_transfer(&mut self, receiver: &mut Self, frame: Frame) {
        self.sent.count(frame);
        receiver.received.count(frame);
    }

    pub(crate) fn count_discard(&mut self) {
        self.discards = self.discards.saturating_add(1);
    }

    pub(crate) fn count_link_down(&mut self) {
        self.link_downs = self.link_downs.saturating_add(1);
    }
}

/// Answers a request. `port` finds the counters of the port with a given number.
pub(crate) fn answer<'a>(
    request: Request<'_>,
    port: impl FnOnce(u8) -> Option<&'a mut Traffic>,
) -> Result<(), Refusal> {
    let reply = request.reply;
    let (number, selected) = (PORT_SELECT.get(reply), COUNTER_SELECT.get(reply));
    reply.fill(0);
    if request.attribute == CLASS_PORT_INFO {
        const EXTENDED_WIDTH: u8 = 1 << 1;
        // The base version, the class version, and the high byte of the capability mask.
        crate::mad::fill(reply, &[1, 1, EXTENDED_WIDTH]);
        return Ok(());
    }

    PORT_SELECT.set(reply, number);
    COUNTER_SELECT.set(reply, selected);
    // A Set clears the counters whose bits it selects.
    let mut report = |bit: u32, field: Field, counter: &mut u64| {
        if request.new.is_some() && selected & (1 << bit) != 0 {
            *counter = 0;
        }
        field.set(reply, field.max().min(*counter));
    };
    let traffic = port(number as u8).ok_or(Refusal::BadValue)?;
    let (sent, received) = (&mut traffic.sent, &mut traffic.received);
    let counters = [
        &mut sent.words,
        &mut received.words,
        &mut sent.packets,
        &mut received.packets,
        &mut sent.unicast,
        &mut received.unicast,
        &mut sent.multicast,
        &mut received.multicast,
    ];
    match request.attribute {
        PORT_COUNTERS => {
            report(2, Field(56, 8), &mut traffic.link_downs);
            report(6, Field(112, 16), &mut traffic.discards);
            for (index, counter) in counters.into_iter().take(4).enumerate() {
                report(12 + index as u32, Field::entry(6 + index, 32), counter);
            }
        }
        PORT_COUNTERS_EXTENDED => {
            for (index, counter) in counters.into_iter().enumerate() {
                report(index as u32, Field::entry(1 + index, 64), counter);
            }
        }
        _ => return Err(Refusal::Unsupported),
    }
    Ok(())
}

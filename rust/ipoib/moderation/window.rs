// SPDX-License-Identifier: GPL-2.0

//! Whether a stretch of received traffic would gain from delayed interrupts, and not mind them.

use kernel::time::Delta;

/// The longest that an interrupt is delayed for a stream.
pub(crate) const STREAM_MICROS: u16 = 100;

/// Delaying begins only after long evidence, and ends on little.
const POLLS_TO_BEGIN: u32 = 64;
const POLLS_TO_END: u32 = 4;
/// A stream has this many packets in each delay, and for each that is sent back.
const BATCH: u32 = 4;

#[derive(Default)]
pub(crate) struct Window {
    polls: u32,
    received: u32,
}

impl Window {
    /// Returns whether it is time to judge.
    #[inline]
    pub(crate) fn add_poll(&mut self, packets: u32, is_delayed: bool) -> bool {
        self.polls = self.polls.wrapping_add(1);
        self.received = self.received.wrapping_add(packets);
        match is_delayed {
            // Packets that waited alone waited for nothing. One may be what a batch left over.
            true => self.polls >= POLLS_TO_END || (self.polls, self.received) == (2, 2),
            false => self.polls >= POLLS_TO_BEGIN,
        }
    }

    pub(crate) fn is_stream(&self, answers: u64, elapsed: Delta, is_delayed: bool) -> bool {
        let batches = self.received / BATCH;
        let time_allowed = Delta::from_micros(i64::from(batches) * i64::from(STREAM_MICROS));
        let is_one_way = answers < batches.into();
        match is_delayed {
            // Half the rate will do, so that a stream near the threshold does not flap.
            true => is_one_way && elapsed < time_allowed + time_allowed,
            false => is_one_way && elapsed < time_allowed && batches < self.polls,
        }
    }
}

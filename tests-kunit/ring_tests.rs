// SPDX-License-Identifier: GPL-2.0

//! The send ring, as the kernel builds it.

use kernel::prelude::*;
use sendring::{Position, Rate, Ring, Signal, Ticket, Urgency};

const SIZE: u32 = 128;
const RATES: [u32; 8] = [1, 2, 4, 8, 16, 32, 64, 128];

struct Fixture(Ring);

impl Fixture {
    fn new(rate: u32, first: Position) -> Result<Self> {
        let ring = Ring::new(SIZE, Rate::new(rate.into(), SIZE), first);
        ring.map(Self).ok_or(EINVAL)
    }

    fn push(&mut self, urgency: Urgency) -> Result<Ticket> {
        self.0.push(urgency).ok_or(EBUSY)
    }

    /// Pushes `count` lazy requests, and returns how many were signaled.
    fn send(&mut self, count: u32) -> Result<u32> {
        (0..count).try_fold(0, |signaled, _| {
            Ok(signaled + u32::from(self.push(Urgency::Lazy)?.signal != Signal::None))
        })
    }

    /// Completes `last`, and returns how many requests came back, if they did in order from `first`.
    fn complete(&mut self, first: Position, last: Position) -> u32 {
        let mut retired = self.0.complete(last);
        let count = retired.len() as u32;
        let in_order = (0..count).all(|offset| retired.next() == Some(first.wrapping_add(offset)));
        if in_order {
            count
        } else {
            u32::MAX
        }
    }
}

#[kunit_tests(ipoib_rs_ring)]
mod tests {
    use super::*;

    #[test]
    fn every_nth_request_is_signaled_at_every_rate() -> Result {
        for rate in RATES {
            let mut ring = Fixture::new(rate, 0)?;
            for batch in 0..3 * SIZE / rate {
                assert_eq!(ring.send(rate - 1)?, 0);
                let ticket = ring.push(Urgency::Lazy)?;
                assert_eq!(ticket.signal, Signal::Scheduled);
                assert_eq!(ring.complete(batch * rate, ticket.position), rate);
            }
            assert_eq!(ring.0.in_flight(), 0);
        }
        Ok(())
    }

    #[test]
    fn positions_wrap() -> Result {
        let first = Position::MAX - 5;
        let mut ring = Fixture::new(16, first)?;
        assert_eq!(ring.send(16)?, 1);
        assert_eq!(ring.0.head(), 10);
        assert_eq!(ring.0.in_flight(), 16);
        assert_eq!(ring.complete(first, 9), 16);
        Ok(())
    }

    #[test]
    fn an_error_in_mid_batch_retires_up_to_itself() -> Result {
        let mut ring = Fixture::new(16, 0)?;
        ring.send(10)?;
        assert_eq!(ring.complete(0, 4), 5);
        assert_eq!(ring.0.gap(), 5);
        for flushed in 5..10 {
            assert_eq!(ring.complete(flushed, flushed), 1);
        }
        assert_eq!((ring.0.in_flight(), ring.0.gap()), (0, 0));
        Ok(())
    }

    #[test]
    fn a_completion_that_is_not_in_flight_retires_nothing() -> Result {
        let mut ring = Fixture::new(4, 0)?;
        ring.send(8)?;
        assert_eq!(ring.complete(0, 3), 4);
        for stray in [3, 8, 4 + SIZE, Position::MAX] {
            assert_eq!(ring.0.complete(stray).len(), 0);
        }
        assert_eq!(ring.0.in_flight(), 4);
        Ok(())
    }

    #[test]
    fn one_marker_closes_each_gap() -> Result {
        for rate in RATES {
            for gap in 0..rate {
                let mut ring = Fixture::new(rate, 0)?;
                ring.send(rate)?;
                assert_eq!(ring.complete(0, rate - 1), rate);
                assert_eq!(ring.send(gap)?, 0);
                assert_eq!(ring.0.gap(), gap);
                if gap > 0 {
                    let marker = ring.push(Urgency::Prompt)?;
                    assert!(marker.signal != Signal::None);
                    assert_eq!(ring.complete(rate, marker.position), gap + 1);
                }
                assert_eq!(ring.0.in_flight(), 0);
            }
        }
        Ok(())
    }

    #[test]
    fn a_reset_retires_each_gap_once() -> Result {
        for gap in 0..16 {
            let mut ring = Fixture::new(16, 0)?;
            ring.send(gap)?;
            assert_eq!(ring.0.abandon().len() as u32, gap);
            assert_eq!(ring.send(16)?, 1);
            assert_eq!(ring.complete(gap, gap + 15), 16);
        }
        Ok(())
    }

    #[test]
    fn the_request_that_fills_the_ring_is_signaled() -> Result {
        let mut ring = Fixture::new(SIZE, 0)?;
        assert_eq!(ring.push(Urgency::Prompt)?.signal, Signal::Forced);
        assert_eq!(ring.send(SIZE - 2)?, 0);
        assert_eq!(ring.push(Urgency::Lazy)?.signal, Signal::Forced);
        assert!(ring.push(Urgency::Lazy).is_err());
        Ok(())
    }

    #[test]
    fn a_stopped_ring_wakes_at_half() -> Result {
        let mut ring = Fixture::new(1, 0)?;
        ring.send(SIZE)?;
        ring.complete(0, SIZE / 2 - 2);
        assert!(ring.0.is_stopped());
        ring.complete(SIZE / 2 - 1, SIZE / 2 - 1);
        assert!(!ring.0.is_stopped());
        Ok(())
    }
}

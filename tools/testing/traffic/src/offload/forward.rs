// SPDX-License-Identifier: GPL-2.0

//! Random trains of segments, which a router must pass on as they came, merged or not.

use super::Tally;
use super::link::{Link, MTU, Peer, Tap, WINDOW, describe};
use super::packet::{ACK, Damage, ECE, Headers, Transport, random_bytes, remote_address};
use crate::namespace::within;
use anyhow::{Context, Result, bail};
use clap::Args;
use rand::{RngExt, SeedableRng, rngs::SmallRng, seq::IndexedRandom};
use std::collections::{BTreeMap, VecDeque};

/// More than the driver can merge at once.
const FLOWS: usize = 12;
/// Leaves room for any headers made here.
const MAX_SEGMENT_LEN: usize = MTU - 120;
const MAX_TRAIN: usize = 24;

#[derive(Args)]
pub struct Forward {
    #[command(flatten)]
    peer: Peer,
    /// The peer's interface, without offloads, to 192.0.2.128/25 and 2001:db8:2::/64.
    exit: String,
    /// The protocol of the segments.
    #[arg(long)]
    transport: Transport,
    /// What decides the packets.
    #[arg(long)]
    seed: u64,
    /// How many bursts of nearly a ring of packets to send.
    #[arg(long)]
    rounds: usize,
    /// Often give a segment the IPv4 identification of the one before.
    #[arg(long)]
    repeat_ids: bool,
}

/// Packets that must stay in order. The kernel's own GRO lets a packet overtake its flow if it is
/// damaged or has other IP options.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Lane {
    flow: usize,
    ip_options: u8,
    is_damaged: bool,
}

struct Passage {
    lane: Lane,
    sent: Vec<u8>,
    forwarded: Option<Vec<u8>>,
}

struct Flow {
    number: usize,
    headers: Headers,
    segment_len: usize,
    repeats_ids: bool,
}

impl Flow {
    fn random(rng: &mut SmallRng, number: usize, options: &Forward) -> Self {
        let destination = remote_address(rng, number % 2 == 1);
        Self {
            number,
            headers: Headers::random(rng, options.transport, destination),
            segment_len: rng.random_range(200..=MAX_SEGMENT_LEN),
            repeats_ids: options.repeat_ids,
        }
    }

    /// Another flow, which differs in nothing but its destination.
    fn twin(&self, rng: &mut SmallRng, number: usize) -> Self {
        let mut headers = self.headers.clone();
        while headers.destination == self.headers.destination {
            headers.destination = remote_address(rng, headers.destination.is_ipv6());
        }
        Self {
            number,
            headers,
            ..*self
        }
    }

    /// Now and then changes something for all the segments to come.
    fn drift(&mut self, rng: &mut SmallRng) {
        let headers = &mut self.headers;
        if self.repeats_ids && rng.random_ratio(1, 3) {
            headers.id = headers.id.wrapping_sub(1);
        }
        match rng.random_range(0..120) {
            0 => headers.sequence = headers.sequence.wrapping_add(self.segment_len as u32),
            1 => headers.id = rng.random(),
            2 => self.segment_len = rng.random_range(200..=MAX_SEGMENT_LEN),
            3 => headers.ttl = rng.random_range(2..=255),
            4 => headers.class ^= 1 << rng.random_range(0..8),
            5 => headers.dont_fragment ^= true,
            6 => headers.acknowledged = rng.random(),
            7 => headers.window = rng.random(),
            8 => headers.flags ^= ECE,
            9 => rng.fill(&mut headers.tcp_options[..]),
            10 => headers.tcp_options = vec![1; 4 * rng.random_range(0..=10)],
            _ => (),
        }
    }

    /// The next segment, which now and then is unlike its neighbours.
    fn segment(&mut self, rng: &mut SmallRng) -> Passage {
        self.drift(rng);
        let (mut headers, mut len, mut damage) = (self.headers.clone(), self.segment_len, None);
        match rng.random_range(0..60) {
            0..=3 => headers.flags = (headers.flags ^ (1 << rng.random_range(0..12))) | ACK,
            4 | 5 => len = rng.random_range(1..len),
            6 => len = 0,
            7 => headers.ip_options = 1,
            8 | 9 => damage = headers.damages().choose(rng).copied(),
            _ => (),
        }
        self.headers.advance(len);

        let payload = random_bytes(rng, len);
        let with_ttl = |ttl| {
            let mut packet = Headers {
                ttl,
                ..headers.clone()
            }
            .finished(&payload);
            if let Some(damage) = damage {
                headers.damage(&mut packet, damage);
            }
            packet
        };
        Passage {
            lane: Lane {
                flow: self.number,
                ip_options: headers.ip_options,
                is_damaged: damage.is_some(),
            },
            sent: with_ttl(headers.ttl),
            forwarded: (damage != Some(Damage::IpChecksum)).then(|| with_ttl(headers.ttl - 1)),
        }
    }
}

/// Two segments of every flow in turn, twice over, and then long trains; a few change places.
fn burst(rng: &mut SmallRng, options: &Forward) -> Vec<Passage> {
    let mut flows: Vec<_> = (0..FLOWS - 2)
        .map(|number| Flow::random(rng, number, options))
        .collect();
    for original in [0, 1] {
        let twin = flows[original].twin(rng, flows.len());
        flows.push(twin);
    }
    let mut passages: Vec<_> = (0..4 * FLOWS)
        .map(|turn| flows[turn / 2 % FLOWS].segment(rng))
        .collect();
    while passages.len() + MAX_TRAIN <= WINDOW {
        let flow = &mut flows[rng.random_range(0..FLOWS)];
        passages.extend((0..rng.random_range(1..=MAX_TRAIN)).map(|_| flow.segment(rng)));
    }
    for _ in 0..4 {
        let at = rng.random_range(1..passages.len());
        passages.swap(at - 1, at);
    }
    passages
}

fn expect_forwarded(exit: &mut Tap, passages: &[Passage]) -> Result<()> {
    let mut lanes = BTreeMap::<_, VecDeque<_>>::new();
    for Passage {
        lane, forwarded, ..
    } in passages
    {
        lanes.entry(lane).or_default().extend(forwarded.as_deref());
    }
    while lanes.values().any(|lane| !lane.is_empty()) {
        let actual = exit.read()?;
        match lanes
            .values_mut()
            .find(|lane| lane.front() == Some(&actual))
        {
            Some(lane) => lane.pop_front(),
            None => {
                let alike = |it: &&[u8]| it.iter().zip(actual).filter(|(a, b)| a == b).count();
                let next = lanes.values().filter_map(|lane| lane.front().copied());
                bail!(
                    "a packet is changed or out of turn\nexpected {}\n     got {}",
                    describe(next.max_by_key(alike).unwrap_or_default()),
                    describe(actual)
                )
            }
        };
    }
    Ok(())
}

impl Forward {
    pub(super) fn run(&self) -> Result<Tally> {
        let link = Link::to(&self.peer)?;
        let mut exit = within(&self.peer.namespace, || Tap::new(&self.exit))?;
        let mut rng = SmallRng::seed_from_u64(self.seed);
        let mut tally = Tally::default();
        for round in 0..self.rounds {
            let passages = burst(&mut rng, self);
            passages.iter().try_for_each(|it| link.send(&it.sent))?;
            expect_forwarded(&mut exit, &passages).with_context(|| format!("in round {round}"))?;
            *tally.of("segments") += passages.len();
        }
        Ok(tally)
    }
}

// SPDX-License-Identifier: GPL-2.0

//! Trains for the peer's own stack, with each kind of damage at the start, middle and end of one.
//!
//! UDP goes to a socket, which must get the intact datagrams and no others. TCP goes to a closed
//! port, where it is checked and counted all the same.

use super::Tally;
use super::link::{Link, Peer, prepare_to_receive};
use super::packet::{Damage, Headers, Transport, random_bytes};
use crate::namespace::within;
use anyhow::{Context, Result, ensure};
use clap::Args;
use nix::sys::socket::{setsockopt, sockopt::UdpGroSegment};
use rand::{SeedableRng, rngs::SmallRng};
use std::net::{IpAddr, UdpSocket};

const TRAIN: usize = 5;
const SEGMENT_LEN: usize = 1001;

#[derive(Args)]
pub struct Deliver {
    #[command(flatten)]
    peer: Peer,
    /// The other end's addresses, to be tried one after the other.
    #[arg(required = true)]
    addresses: Vec<IpAddr>,
    /// The protocol of the segments.
    #[arg(long)]
    transport: Transport,
    /// Have the UDP socket ask for merged datagrams.
    #[arg(long)]
    udp_gro: bool,
    /// Send UDP with neither checksums nor damage.
    #[arg(long)]
    no_checksums: bool,
    /// What decides the packets.
    #[arg(long)]
    seed: u64,
}

/// The damage of each segment of each train. The last train is intact, and so marks the end.
fn trains(damages: &[Damage]) -> Vec<[Option<Damage>; TRAIN]> {
    let mut trains = Vec::new();
    for &damage in damages {
        for place in [0, TRAIN / 2, TRAIN - 1] {
            trains.push(std::array::from_fn(|at| (at == place).then_some(damage)));
        }
    }
    trains.extend([[None; TRAIN]; 4]);
    trains
}

fn expect_stream(socket: &UdpSocket, mut expected: &[u8], tally: &mut Tally) -> Result<()> {
    let mut buffer = vec![0; u16::MAX.into()];
    while !expected.is_empty() {
        let len = socket.recv(&mut buffer).context("a datagram was lost")?;
        ensure!(
            len % SEGMENT_LEN == 0,
            "{len} bytes are not whole datagrams"
        );
        expected = (expected.strip_prefix(&buffer[..len]))
            .context("a datagram arrived damaged, or out of turn")?;
        *tally.of("merged_reads") += usize::from(len > SEGMENT_LEN);
    }
    Ok(())
}

impl Deliver {
    pub(super) fn run(&self) -> Result<Tally> {
        let link = Link::to(&self.peer)?;
        let mut rng = SmallRng::seed_from_u64(self.seed);
        let mut tally = Tally::default();
        for &address in &self.addresses {
            let socket = within(&self.peer.namespace, || Ok(UdpSocket::bind((address, 0))?))?;
            prepare_to_receive(&socket)?;
            setsockopt(&socket, UdpGroSegment, &self.udp_gro)?;
            let mut headers = Headers::random(&mut rng, self.transport, address);
            headers.ports[1] = socket.local_addr()?.port();
            let intact = self.send(&link, &mut rng, headers, &mut tally)?;
            if self.transport == Transport::Udp {
                expect_stream(&socket, &intact, &mut tally)?;
            }
        }
        Ok(tally)
    }

    /// Returns the payload of the intact segments.
    fn send(
        &self,
        link: &Link,
        rng: &mut SmallRng,
        mut headers: Headers,
        tally: &mut Tally,
    ) -> Result<Vec<u8>> {
        let (mut packets, mut intact) = (Vec::new(), Vec::new());
        for train in trains(if self.no_checksums {
            &[]
        } else {
            headers.damages()
        }) {
            // So that no train continues the one before.
            headers.ttl ^= 1;
            for damage in train {
                let payload = random_bytes(rng, SEGMENT_LEN);
                let mut packet = headers.finished(&payload);
                if self.no_checksums {
                    headers.set_checksum(&mut packet, 0);
                }
                match damage {
                    Some(damage) => {
                        headers.damage(&mut packet, damage);
                        *tally.of("damaged") += 1;
                    }
                    None => intact.extend(payload),
                }
                packets.push(packet);
                headers.advance(SEGMENT_LEN);
            }
        }
        *tally.of("segments") += packets.len();
        packets.iter().try_for_each(|packet| link.send(packet))?;
        Ok(intact)
    }
}

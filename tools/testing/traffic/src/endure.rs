// SPDX-License-Identifier: GPL-2.0

//! Traffic that may be lost, but never changed.

use crate::checked::{Changed, Stream, group_socket, join, payload, udp_socket_for};
use crate::namespace::within;
use anyhow::{Context, Result, ensure};
use clap::Args;
use nix::time::ClockId;
use rand::{RngExt, SeedableRng, rngs::SmallRng};
use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::{fs, path::PathBuf, thread, time::Duration};

const STREAM_PATIENCE: Duration = Duration::from_secs(10);
const DATAGRAM_PATIENCE: Duration = Duration::from_millis(300);
const LARGEST_DATAGRAM: usize = 65_000;
const LABEL_SIZE: usize = size_of::<u32>() + size_of::<u16>();

#[derive(Args)]
pub struct Endure {
    /// The other end's namespace.
    peer: String,
    /// The other end's addresses, and groups that it is to join on ib0.
    #[arg(required = true)]
    addresses: Vec<IpAddr>,
    /// A file in which to keep, as JSON, how many bytes of each flow have been checked.
    #[arg(long)]
    progress: PathBuf,
    #[arg(long)]
    seed: u64,
}

impl Endure {
    pub fn run(&self) -> Result<()> {
        let mut random = SmallRng::seed_from_u64(self.seed);
        let mut progress = BTreeMap::new();
        for &address in self.addresses.iter().cycle() {
            let began = cpu_time()?;
            let mut results = vec![("udp", self.burst(address, &mut random))];
            if !address.is_multicast() {
                results.push(("tcp", self.stream(address, &mut random)));
            }
            for (transport, result) in results {
                let flow = format!("{transport} {address}");
                let bytes = match result {
                    Err(error) if error.is::<Changed>() => return Err(error.context(flow)),
                    delivered => delivered.unwrap_or(0),
                };
                *progress.entry(flow).or_insert(0) += bytes;
            }
            let draft = self.progress.with_extension("new");
            fs::write(&draft, serde_json::to_vec(&progress)?)?;
            fs::rename(draft, &self.progress)?;
            // However slow the guest is, most of its time must be left for the rest.
            thread::sleep((cpu_time()? - began) * random.random_range(0..8));
        }
        Ok(())
    }

    fn stream(&self, address: IpAddr, random: &mut SmallRng) -> Result<usize> {
        let stream = Stream {
            seed: random.random::<u32>() as usize,
            kib: 1 << random.random_range(0..8),
            block_kib: 1 << random.random_range(2..8),
            patience: STREAM_PATIENCE,
        };
        stream.exchange(&self.peer, address)?;
        Ok(2 * stream.kib * 1024)
    }

    fn burst(&self, address: IpAddr, random: &mut SmallRng) -> Result<usize> {
        let local = SocketAddr::new(address, 0);
        let (near, far) = if address.is_multicast() {
            let far = within(&self.peer, || join(local, "ib0"))?;
            // The subnet manager has to hear of the member first.
            thread::sleep(DATAGRAM_PATIENCE);
            (group_socket(address, "ib0")?, far)
        } else {
            let far = within(&self.peer, || Ok(UdpSocket::bind(local)?))?;
            (udp_socket_for(address)?, far)
        };
        near.set_write_timeout(Some(DATAGRAM_PATIENCE))?;
        far.set_read_timeout(Some(DATAGRAM_PATIENCE))?;

        let count = random.random_range(1..24);
        for _ in 0..count {
            let limit = if random.random_ratio(1, 30) {
                LARGEST_DATAGRAM
            } else {
                2500
            };
            let datagram = labeled(random.random(), random.random_range(0..limit) as u16);
            near.send_to(&datagram, far.local_addr()?)?;
        }
        let mut buffer = vec![0; 2 * LARGEST_DATAGRAM];
        let mut bytes = 0;
        for _ in 0..count {
            let Ok(size) = far.recv(&mut buffer) else {
                break;
            };
            check(&buffer[..size])?;
            bytes += size;
        }
        Ok(bytes)
    }
}

fn cpu_time() -> Result<Duration> {
    Ok(ClockId::CLOCK_PROCESS_CPUTIME_ID.now()?.into())
}

/// A datagram that says what it should hold, so that it can be checked whenever it arrives.
fn labeled(seed: u32, size: u16) -> Vec<u8> {
    let body = payload(seed as usize, size.into());
    [&seed.to_be_bytes()[..], &size.to_be_bytes(), &body].concat()
}

fn check(datagram: &[u8]) -> Result<()> {
    let &[a, b, c, d, high, low] = datagram.first_chunk::<LABEL_SIZE>().context(Changed)?;
    let seed = u32::from_be_bytes([a, b, c, d]);
    let size = u16::from_be_bytes([high, low]);
    ensure!(datagram == labeled(seed, size), Changed);
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_damage_is_told_from_a_loss() {
        let datagram = labeled(7, 100);
        assert!(check(&datagram).is_ok());
        for at in 0..datagram.len() {
            let mut flipped = datagram.clone();
            flipped[at] ^= 1;
            assert!(check(&flipped).unwrap_err().is::<Changed>());
            assert!(check(&datagram[..at]).unwrap_err().is::<Changed>());
        }
    }
}

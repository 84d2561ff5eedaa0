// SPDX-License-Identifier: GPL-2.0

//! UDP_SEGMENT packets in page fragments that a packet socket cannot make.
//!
//! A datagram with a wrong checksum is lost, so the peer should leave checksums to its stack.

use super::Tally;
use super::link::prepare_to_receive;
use super::packet::random_bytes;
use crate::{checked::udp_socket_for, namespace::within};
use anyhow::{Context, Result, ensure};
use clap::Args;
use nix::libc::{MSG_MORE, O_TMPFILE};
use nix::sys::sendfile::sendfile;
use nix::sys::socket::{setsockopt, sockopt::UdpGsoSegment};
use rand::{RngExt, SeedableRng, rngs::SmallRng};
use socket2::SockRef;
use std::net::{IpAddr, UdpSocket};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::{env, fs::File};

/// Nearly `MAX_SKB_FRAGS`: a piece may straddle two pages.
const PIECES: usize = 15;
const FILE_LEN: usize = 8192;

#[derive(Args)]
pub struct Scatter {
    /// The other end's namespace.
    peer: String,
    /// The other end's address.
    address: IpAddr,
    /// Send from a file and rewrite it at once, instead of sending many small pieces.
    #[arg(long)]
    changing: bool,
    /// What decides the packets.
    #[arg(long)]
    seed: u64,
    /// How many packets to send.
    #[arg(long)]
    count: usize,
}

struct Flow {
    near: UdpSocket,
    far: UdpSocket,
    rng: SmallRng,
    tally: Tally,
}

fn connect(far: &UdpSocket) -> Result<UdpSocket> {
    let address = far.local_addr()?;
    let socket = udp_socket_for(address.ip())?;
    socket.connect(address)?;
    Ok(socket)
}

impl Flow {
    fn choose_segment_len(&mut self) -> Result<usize> {
        let len = self.rng.random_range(600..1900);
        setsockopt(&self.near, UdpGsoSegment, &len)?;
        Ok(len as usize)
    }

    fn receive(&mut self, len: usize, segment_len: usize) -> Result<Vec<u8>> {
        let mut bytes = vec![0; len];
        for datagram in bytes.chunks_mut(segment_len) {
            let received = self.far.recv(datagram).context("a datagram was lost")?;
            ensure!(received == datagram.len(), "a datagram was lost or cut");
            *self.tally.of("segments") += 1;
        }
        Ok(bytes)
    }

    fn send_pieces(&mut self) -> Result<()> {
        // A thread's writes fill one page, whatever their socket. Those to this one are never
        // sent: they keep the pieces from joining up.
        let spacer = connect(&self.far)?;
        let segment_len = self.choose_segment_len()?;
        let longest = if self.rng.random() { 300 } else { 1500 };
        let mut sent = Vec::new();
        for _ in 0..PIECES {
            let len = self.rng.random_range(1..longest);
            let piece = random_bytes(&mut self.rng, len);
            SockRef::from(&self.near).send_with_flags(&piece, MSG_MORE)?;
            SockRef::from(&spacer).send_with_flags(&[0], MSG_MORE)?;
            sent.extend(piece);
        }
        self.near.send(&[])?;
        let received = self.receive(sent.len(), segment_len)?;
        ensure!(received == sent, "a datagram arrived changed");
        Ok(())
    }

    fn rewrite(&mut self, file: &File) -> Result<()> {
        Ok(file.write_all_at(&random_bytes(&mut self.rng, FILE_LEN), 0)?)
    }

    /// Sends one small datagram, one large, or several, by turns.
    fn send_changing_file(&mut self, count: usize) -> Result<()> {
        let mut options = File::options();
        options.read(true).write(true).custom_flags(O_TMPFILE);
        let file = options.open(env::temp_dir())?;
        self.rewrite(&file)?;
        for number in 0..count {
            let segment_len = self.choose_segment_len()?;
            let longest = [200, segment_len, FILE_LEN][number % 3];
            let len = self.rng.random_range(1..longest);
            let mut offset = self.rng.random_range(0..=FILE_LEN - len) as i64;
            let sent = sendfile(&self.near, &file, Some(&mut offset), len)?;
            self.rewrite(&file)?;
            self.receive(sent, segment_len)?;
        }
        Ok(())
    }
}

impl Scatter {
    pub(super) fn run(&self) -> Result<Tally> {
        let far = within(&self.peer, || Ok(UdpSocket::bind((self.address, 0))?))?;
        prepare_to_receive(&far)?;
        let mut flow = Flow {
            near: connect(&far)?,
            far,
            rng: SmallRng::seed_from_u64(self.seed),
            tally: Tally::default(),
        };
        match self.changing {
            true => flow.send_changing_file(self.count)?,
            false => (0..self.count).try_for_each(|_| flow.send_pieces())?,
        }
        Ok(flow.tally)
    }
}

// SPDX-License-Identifier: GPL-2.0

//! Sends whose pages the kernel borrows, and must give back.
//!
//! No safe call sets `SO_ZEROCOPY`, so the caller supplies a connected IPv4 socket that has it.

use crate::checked::PATIENCE;
use anyhow::{Context, Result, bail, ensure};
use clap::Args;
use nix::libc::{MSG_ZEROCOPY, sock_extended_err, sockaddr_in};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::socket::{ControlMessageOwned, MsgFlags, recvmsg};
use socket2::SockRef;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};

const SO_EE_ORIGIN_ZEROCOPY: u8 = 5;

#[derive(Args)]
pub struct Zerocopy {
    /// How many datagrams to send.
    count: u32,
}

impl Zerocopy {
    pub fn run(&self) -> Result<()> {
        let socket = io::stdin();
        let datagram = [0x5a; 900];
        for _ in 0..self.count {
            SockRef::from(&socket).send_with_flags(&datagram, MSG_ZEROCOPY)?;
        }
        let mut released = 0;
        while released < self.count {
            released += next_notification(socket.as_fd())
                .with_context(|| format!("{released} of {} sends completed", self.count))?;
        }
        eprintln!("{released} sends completed");
        Ok(())
    }
}

/// Returns the number of sends that the notification covers.
fn next_notification(socket: BorrowedFd<'_>) -> Result<u32> {
    let mut errors_only = [PollFd::new(socket, PollFlags::empty())];
    let ready = poll(&mut errors_only, PollTimeout::try_from(PATIENCE)?)?;
    ensure!(ready > 0, "no notification came");
    let mut control = nix::cmsg_space!(sock_extended_err, sockaddr_in);
    let flags = MsgFlags::MSG_ERRQUEUE;
    let message = recvmsg::<()>(socket.as_raw_fd(), &mut [], Some(&mut control), flags)?;
    match message.cmsgs()?.next() {
        Some(ControlMessageOwned::Ipv4RecvErr(range, _))
            if range.ee_origin == SO_EE_ORIGIN_ZEROCOPY =>
        {
            Ok(range.ee_data - range.ee_info + 1)
        }
        other => bail!("expected a notification, not {other:?}"),
    }
}

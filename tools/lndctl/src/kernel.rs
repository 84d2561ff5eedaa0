// SPDX-License-Identifier: GPL-2.0

//! Generic netlink to `lnd_rs`.

use std::{
    os::fd::{AsFd, AsRawFd, OwnedFd},
    time::Instant,
};

use anyhow::{Context, Result, anyhow};
use lnd_proto::{
    control::{self, Field, Report, Request, Text},
    wire::Writer,
};
use nix::{
    errno::Errno,
    libc::{
        CTRL_ATTR_FAMILY_ID, CTRL_ATTR_FAMILY_NAME, CTRL_CMD_GETFAMILY, GENL_ID_CTRL,
        NLM_F_REQUEST, NLMSG_ERROR,
    },
    poll::{PollFd, PollFlags, ppoll},
    sys::socket::{self, AddressFamily, MsgFlags, SockFlag, SockProtocol, SockType, sockopt},
};

use crate::backend::Backend;

const VERSION: u8 = 1;
/// `nlmsghdr` and `genlmsghdr`.
const HEADERS: usize = 20;
/// Holds the answers to as many pings as a network runs at once.
const RECEIVE_BUFFER: usize = 16 << 20;
const MALFORMED: &str = "the kernel's answer is malformed: are lndctl and lnd_rs of one version?";

pub struct Kernel {
    socket: OwnedFd,
    family: u16,
    sequence: u32,
}

#[derive(Debug, PartialEq)]
struct Message<'a> {
    sequence: u32,
    command: u8,
    attributes: &'a [u8],
}

impl<'a> Message<'a> {
    fn encode(&self, family: u16) -> Vec<u8> {
        let len = (HEADERS + self.attributes.len()) as u32;
        [
            &len.to_ne_bytes()[..],
            &family.to_ne_bytes(),
            &(NLM_F_REQUEST as u16).to_ne_bytes(),
            &self.sequence.to_ne_bytes(),
            &[0; 4],
            &[self.command, VERSION, 0, 0],
            self.attributes,
        ]
        .concat()
    }

    fn decode(datagram: &'a [u8]) -> Result<Self, Errno> {
        let word = |at: usize| datagram.get(at..at + 4).ok_or(Errno::EBADMSG);
        let number = |at| u32::get(word(at)?).ok_or(Errno::EBADMSG);
        if word(4)?.starts_with(&(NLMSG_ERROR as u16).to_ne_bytes()) {
            return Err(Errno::from_raw((number(16)? as i32).wrapping_neg()));
        }
        let attributes = datagram.get(HEADERS..number(0)? as usize);
        Ok(Self {
            sequence: number(8)?,
            command: word(16)?[0],
            attributes: attributes.ok_or(Errno::EBADMSG)?,
        })
    }
}

fn explain(errno: Errno) -> anyhow::Error {
    anyhow!(match errno {
        Errno::ENOENT => "lnd_rs is not loaded: run modprobe lnd_rs, or use --user",
        Errno::EPERM => "this takes CAP_NET_ADMIN: run it as root, or use --user",
        Errno::EOPNOTSUPP => "the lnd_rs that is loaded does not have this command",
        Errno::ENOBUFS => "answers from lnd_rs came faster than they were read, and some are lost",
        Errno::EBADMSG => MALFORMED,
        _ => return anyhow!("netlink: {}", errno.desc()),
    })
}

impl Kernel {
    pub fn open() -> Result<Self> {
        let socket = socket::socket(
            AddressFamily::Netlink,
            SockType::Raw,
            SockFlag::SOCK_CLOEXEC,
            SockProtocol::NetlinkGeneric,
        )
        .map_err(explain)?;
        // Whoever may not do this may only list, which needs no more than the default.
        let _ = socket::setsockopt(&socket, sockopt::RcvBufForce, &RECEIVE_BUFFER);
        let mut this = Self {
            socket,
            family: GENL_ID_CTRL as u16,
            sequence: 0,
        };
        this.family = this.find_family()?;
        Ok(this)
    }

    fn find_family(&mut self) -> Result<u16> {
        let name = Text::<16>::of(control::FAMILY.to_str()?.to_owned() + "\0");
        self.send(CTRL_CMD_GETFAMILY as u8, |out| {
            name.put(CTRL_ATTR_FAMILY_NAME as u16, out)
        })?;
        self.receive(|message| {
            let first = control::split_attribute(message.attributes);
            std::iter::successors(first, |it| control::split_attribute(it.2))
                .find(|it| it.0 == CTRL_ATTR_FAMILY_ID as u16)
                .and_then(|it| u16::get(it.1))
        })
    }

    fn send(&mut self, command: u8, write: impl FnOnce(&mut Writer<'_>)) -> Result<u32> {
        let mut buffer = [0; control::MAX_ATTRIBUTES];
        let mut out = Writer::new(&mut buffer);
        write(&mut out);
        self.sequence += 1;
        let message = Message {
            sequence: self.sequence,
            command,
            attributes: out.finish().context("the request is too long")?,
        };
        let datagram = message.encode(self.family);
        socket::send(self.socket.as_raw_fd(), &datagram, MsgFlags::empty()).map_err(explain)?;
        Ok(self.sequence)
    }

    fn receive<T>(&self, read: impl FnOnce(Message<'_>) -> Option<T>) -> Result<T> {
        let mut buffer = [0; 8192];
        let message = socket::recv(self.socket.as_raw_fd(), &mut buffer, MsgFlags::empty())
            .and_then(|len| Message::decode(&buffer[..len]));
        read(message.map_err(explain)?).context(MALFORMED)
    }
}

impl Backend for Kernel {
    fn submit(&mut self, request: &Request) -> Result<u32> {
        let (command, record) = request.parts();
        self.send(command, |out| record.write(out))
    }

    fn next_report(&mut self, deadline: Option<Instant>) -> Result<Option<(u32, Report)>> {
        let left = deadline.map(|it| it.saturating_duration_since(Instant::now()).into());
        let socket = PollFd::new(self.socket.as_fd(), PollFlags::POLLIN);
        if ppoll(&mut [socket], left, None)? == 0 {
            return Ok(None);
        }
        self.receive(|it| Some((it.sequence, Report::decode(it.command, it.attributes)?)))
            .map(Some)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_message_survives_and_a_cut_one_is_refused() {
        let message = Message {
            sequence: 7,
            command: 5,
            attributes: &[4, 0, 1, 0],
        };
        let datagram = message.encode(33);
        assert_eq!(Message::decode(&datagram), Ok(message));
        for len in 0..datagram.len() {
            assert_eq!(Message::decode(&datagram[..len]), Err(Errno::EBADMSG));
        }
    }
}

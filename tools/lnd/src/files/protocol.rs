// SPDX-License-Identifier: GPL-2.0

//! What a client and a server say. Only the client starts operations, since an answer finds its way
//! to the process that asked, whereas a request might reach any with that NID.
//!
//! The client names a transfer by a random ticket, which is the offset of every operation.
//!
//! | portal | match bits | PUT | GET |
//! |---|---|---|---|
//! | 59 | a command | a path, and a size as the data | the status |
//! | 60 | a place in the file | bytes to store | bytes of the file |
//!
//! A command is followed by a GET of the status, and so is a transfer that comes out short.

use crate::Match;

pub(super) const CONTROL: u32 = 59;
pub(super) const DATA: u32 = 60;
pub(super) const MAX_PATH: u32 = 4096;
pub(super) const MAX_STATUS: usize = 512;

pub(super) type Ticket = u32;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Command {
    Read = 1,
    Write = 2,
    /// Gives what has been written its name.
    Commit = 3,
    Close = 4,
}

impl Command {
    pub(super) fn from_bits(bits: u64) -> Option<Self> {
        let all = [Self::Read, Self::Write, Self::Commit, Self::Close];
        all.into_iter().find(|&it| it as u64 == bits)
    }
}

pub(super) fn at(portal: u32, ticket: Ticket, bits: u64) -> Match {
    Match {
        portal,
        bits,
        offset: ticket,
    }
}

/// The size of the file, or why the transfer has failed.
pub(super) type Status = Result<u64, String>;

pub(super) fn encode(status: &Status) -> Vec<u8> {
    match status {
        Ok(size) => [&[0][..], &size.to_le_bytes()].concat(),
        Err(why) => [&[1], why.as_bytes()].concat(),
    }
}

/// The text ends up on a terminal, so it loses its control characters.
pub(super) fn decode(bytes: &[u8]) -> Status {
    let malformed = || "its answer is malformed".to_string();
    match bytes {
        [0, size @ ..] => size.try_into().map(u64::from_le_bytes).or(Err(malformed())),
        [1, why @ ..] => Err(String::from_utf8_lossy(why).replace(char::is_control, "?")),
        _ => Err(malformed()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_status_survives_but_for_control_characters() {
        for status in [Ok(0), Ok(u64::MAX), Err("no such file".into())] {
            assert_eq!(decode(&encode(&status)), status);
        }
        assert_eq!(decode(b"\x01a\x1b[2J\n"), Err("a?[2J?".into()));
        assert!(decode(b"").is_err() && decode(&[0; 8]).is_err());
    }
}

// SPDX-License-Identifier: GPL-2.0

//! A client's side of one transfer.

use std::{
    collections::{HashMap, HashSet},
    os::unix::ffi::OsStrExt,
    time::{Duration, Instant},
};

use super::{
    Remote,
    protocol::{self, CONTROL, Command, DATA, MAX_STATUS, Ticket},
    stripes::{HEADER, Header, Layout, PIECE, Piece},
};
use crate::{
    Confirmation, Error, Gang, Match, Nid, Operation, Peer, Plan, Result, Service, Span,
    TransferError, peer::outcome, span,
};

/// How many pieces to have under way, unless that is less than two rows.
const PIECES: usize = 8;
/// A server that does not hear the end of a transfer finds it out by itself.
const FAREWELL: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Direction {
    Put,
    Get,
}

/// Dropping it ends the transfer on each server.
pub(super) struct Session<'a, S: Service> {
    peer: &'a mut Peer<S>,
    remote: &'a Remote,
    ticket: Ticket,
    opened: HashSet<Nid>,
    /// By the number of the operation.
    under_way: HashMap<u64, Piece>,
}

fn put(to: Match, confirmation: Confirmation) -> Operation {
    Operation::Put {
        to,
        data: 0,
        confirmation,
    }
}

impl<'a, S: Service> Session<'a, S> {
    pub(super) fn new(peer: &'a mut Peer<S>, remote: &'a Remote) -> Self {
        Self {
            peer,
            remote,
            ticket: super::random() as Ticket,
            opened: HashSet::new(),
            under_way: HashMap::new(),
        }
    }

    fn at(&self, portal: u32, bits: u64) -> Match {
        protocol::at(portal, self.ticket, bits)
    }

    pub(super) fn refusal(&self, nid: Nid, why: &str) -> Error {
        Error::Refused(nid, format!("{}: {why}", self.remote.path.display()))
    }

    fn status(&mut self, nid: Nid) -> Result<u64> {
        let answer = self.peer.get(nid, self.at(CONTROL, 0), MAX_STATUS)?;
        protocol::decode(&answer).map_err(|why| self.refusal(nid, &why))
    }

    /// Returns the size of the server's file.
    pub(super) fn command(&mut self, nid: Nid, command: Command, size: u64) -> Result<u64> {
        let path = self.remote.path.as_os_str().as_bytes();
        let to = self.at(CONTROL, command as u64);
        self.peer.put(nid, to, size, path).map_err(|it| match it {
            Error::Transfer(_, TransferError::NoAnswer) => {
                Error::Refused(nid, "no answer: does it run lndctl serve?".into())
            }
            other => other,
        })?;
        self.opened.insert(nid);
        self.status(nid)
    }

    fn check_whole(&mut self, nid: Nid, len: usize, wanted: usize) -> Result<()> {
        if len == wanted {
            return Ok(());
        }
        let bytes = len as u32;
        self.status(nid)?;
        Err(Error::Transfer(nid, TransferError::Short { bytes }))
    }

    pub(super) fn put_header(&mut self, nid: Nid, header: &Header) -> Result<()> {
        let len = self.peer.put(nid, self.at(DATA, 0), 0, &header.encode())?;
        self.check_whole(nid, len, HEADER)
    }

    pub(super) fn get_header(&mut self, nid: Nid) -> Result<Option<Header>> {
        let bytes = self.peer.get(nid, self.at(DATA, 0), Header::FIELDS)?;
        Ok(Header::decode(&bytes))
    }

    /// Moves all the pieces. `copy` fills one from its place in the local file, or writes it there.
    pub(super) fn stream(
        &mut self,
        servers: &[Nid],
        layout: Layout,
        direction: Direction,
        copy: impl FnMut(&mut [u8], u64) -> Result<()>,
        progress: impl FnMut(u64, u64),
    ) -> Result<()> {
        let plan = Plan {
            priority: self.remote.priority,
            slots: None,
            transfer_size: PIECE as u32,
        };
        let members = servers.iter().enumerate();
        let members: Vec<_> = members
            .map(|(stripe, &nid)| (nid, layout.pieces_of(stripe)))
            .collect();
        let gang = self.peer.open_gang(plan, &members)?;
        let outcome = self.feed(&gang, layout, direction, copy, progress);
        self.peer.close_gang(gang);
        outcome
    }

    fn feed(
        &mut self,
        gang: &Gang,
        layout: Layout,
        direction: Direction,
        mut copy: impl FnMut(&mut [u8], u64) -> Result<()>,
        mut progress: impl FnMut(u64, u64),
    ) -> Result<()> {
        let count = layout.count as usize;
        // Each server keeps its own, so that they stay registered in its domain.
        let mut spares: Vec<Vec<Span>> = (0..count).map(|_| Vec::new()).collect();
        let mut busy = vec![0; count];
        let depth = (PIECES / count).max(2);
        let pieces = (0..layout.rows()).flat_map(|row| layout.row(row));
        let (mut pieces, mut bytes_done) = (pieces.peekable(), 0);
        while bytes_done < layout.size {
            progress(bytes_done, layout.size);
            while let Some(piece) = pieces.next_if(|it| busy[it.stripe] < depth) {
                let spare = spares[piece.stripe].pop();
                let span = spare.map_or_else(|| span(piece.len), Ok);
                let mut span = span.map_err(|it| Error::Gang(it.into()))?;
                span.truncate(piece.len as u32);
                let at = self.at(DATA, piece.in_stripe);
                let operation = match direction {
                    Direction::Get => Operation::Get { from: at },
                    Direction::Put => {
                        copy(span.bytes_mut(), piece.in_file)?;
                        put(at, Confirmation::Acknowledged)
                    }
                };
                let number = self.peer.start_in(gang, piece.stripe, operation, span);
                self.under_way.insert(number, piece);
                busy[piece.stripe] += 1;
            }

            let (piece, mut span) = self.next_piece()?;
            if direction == Direction::Get {
                copy(span.bytes_mut(), piece.in_file)?;
            }
            bytes_done += piece.len as u64;
            busy[piece.stripe] -= 1;
            spares[piece.stripe].push(span);
        }
        Ok(())
    }

    fn next_piece(&mut self) -> Result<(Piece, Span)> {
        let done = self
            .peer
            .next_done(None, |it| self.under_way.contains_key(&it))?;
        let found = done.and_then(|done| Some((self.under_way.remove(&done.tag)?, done)));
        let (piece, done) = found.ok_or(Error::Interrupted)?;
        let nid = done.peer;
        let (span, len) = outcome(done)?;
        self.check_whole(nid, len, piece.len)?;
        Ok((piece, span))
    }
}

impl<S: Service> Drop for Session<'_, S> {
    fn drop(&mut self) {
        self.under_way.keys().for_each(|&it| self.peer.forget(it));
        let close = put(
            self.at(CONTROL, Command::Close as u64),
            Confirmation::Delivered,
        );
        let start = |&nid| Some(self.peer.start(nid, close, span(0).ok()?));
        let numbers: Vec<_> = self.opened.iter().filter_map(start).collect();
        let deadline = Some(Instant::now() + FAREWELL);
        for number in numbers {
            if !matches!(
                self.peer.next_done(deadline, |it| it == number),
                Ok(Some(_))
            ) {
                self.peer.forget(number);
            }
        }
    }
}

// SPDX-License-Identifier: GPL-2.0

//! Serving a directory.

use std::{
    collections::{HashMap, HashSet},
    ffi::OsStr,
    fs::File,
    io, mem,
    os::unix::{ffi::OsStrExt, fs::FileExt},
    path::Path,
    time::{Duration, Instant},
};

use super::{
    directory::Directory,
    partial::Partial,
    protocol::{self, CONTROL, Command, DATA, MAX_PATH, Status, Ticket},
};
use crate::{Error, Nid, Offer, Peer, Pool, Result, Service, Span, TransferError};

const MAX_TRANSFERS: usize = 256;
const MAX_TRANSFERS_PER_PEER: usize = 32;
/// A transfer ends when its client has been silent for this long, or its node has disconnected.
const MAX_SILENCE: Duration = Duration::from_secs(120);
const SWEEP_INTERVAL: Duration = Duration::from_secs(1);

enum State {
    Reading(File, u64),
    Writing(Partial, u64),
    Ended(Status),
}

impl From<io::Error> for State {
    fn from(error: io::Error) -> Self {
        Self::Ended(Err(error.to_string()))
    }
}

struct Transfer {
    state: State,
    last_heard: Instant,
}

/// The [`Service`] that [`serve`] runs. It reads and writes in the peer's own thread.
pub struct Server {
    directory: Directory,
    allowed: HashSet<Nid>,
    transfers: HashMap<(Nid, Ticket), Transfer>,
    /// Whether clients may store files, and so replace them. At first they may not.
    pub is_writable: bool,
    /// What to do with [complaints](Service::complain).
    pub log: fn(Nid, TransferError),
}

impl Server {
    /// Serves the regular files under `directory` to those nodes. That is a filter and not
    /// authentication: it admits any user of their addresses, and whoever can forge one.
    pub fn new(directory: &Path, allowed: impl IntoIterator<Item = Nid>) -> Result<Self> {
        Ok(Self {
            directory: Directory::open(directory)
                .map_err(|it| Error::File(directory.into(), it))?,
            allowed: allowed.into_iter().collect(),
            transfers: HashMap::new(),
            is_writable: false,
            log: |_, _| (),
        })
    }

    fn is_full_for(&self, peer: Nid) -> bool {
        let of_peer = self.transfers.keys().filter(|it| it.0 == peer).count();
        of_peer >= MAX_TRANSFERS_PER_PEER || self.transfers.len() >= MAX_TRANSFERS
    }

    fn state(&mut self, offer: &Offer) -> Option<&mut State> {
        let transfer = self.transfers.get_mut(&(offer.peer, offer.at.offset))?;
        transfer.last_heard = Instant::now();
        Some(&mut transfer.state)
    }

    fn status(&mut self, offer: &Offer) -> Status {
        let is_full = self.is_full_for(offer.peer);
        match self.state(offer) {
            Some(State::Reading(_, size) | State::Writing(_, size)) => Ok(*size),
            Some(State::Ended(status)) => status.clone(),
            None if is_full => Err("the server has too many transfers under way".into()),
            None => Err("the server has given up on this transfer, or has restarted".into()),
        }
    }

    fn open(&self, command: Command, path: &Path, size: u64) -> io::Result<State> {
        if command == Command::Read {
            let (file, size) = self.directory.read(path)?;
            Ok(State::Reading(file, size))
        } else if self.is_writable {
            Ok(State::Writing(self.directory.create(path)?, size))
        } else {
            Err(io::Error::other("the server is read-only"))
        }
    }

    fn obey(&mut self, put: &Offer, path: &Path) -> Option<()> {
        let key = (put.peer, put.at.offset);
        match Command::from_bits(put.at.bits)? {
            Command::Read | Command::Write if self.is_full_for(put.peer) => (),
            command @ (Command::Read | Command::Write) => {
                let transfer = Transfer {
                    state: self
                        .open(command, path, put.put_data?)
                        .unwrap_or_else(State::from),
                    last_heard: Instant::now(),
                };
                self.transfers.insert(key, transfer);
            }
            Command::Commit => {
                let state = self.state(put)?;
                *state = match mem::replace(state, State::Ended(Ok(0))) {
                    State::Writing(partial, size) => {
                        let stored = partial.commit(size).map(|()| State::Ended(Ok(size)));
                        stored.unwrap_or_else(State::from)
                    }
                    other => other,
                };
            }
            Command::Close => drop(self.transfers.remove(&key)),
        }
        Some(())
    }

    /// An empty answer sends the client to the status.
    fn read(&mut self, get: &Offer, pool: &mut Pool) -> Result<Span, TransferError> {
        let Some(state) = self.state(get) else {
            return pool.scratch(0, 0);
        };
        let State::Reading(file, size) = state else {
            return pool.scratch(0, 0);
        };
        let len = size.saturating_sub(get.at.bits).min(get.length.into());
        let mut span = pool.scratch(0, len as u32)?;
        if let Err(error) = file.read_exact_at(span.bytes_mut(), get.at.bits) {
            *state = explain_end(error).into();
            span.truncate(0);
        }
        Ok(span)
    }

    /// The file that has room for a PUT.
    fn destination(&mut self, put: &Offer) -> Option<&mut Partial> {
        let end = put.at.bits.checked_add(put.length.into())?;
        match self.state(put)? {
            State::Writing(partial, size) if end <= *size => Some(partial),
            _ => None,
        }
    }

    fn write(&mut self, put: &Offer, data: &[u8]) -> Option<()> {
        if let Err(error) = self.destination(put)?.write(data, put.at.bits) {
            *self.state(put)? = error.into();
            return None;
        }
        Some(())
    }
}

pub(super) fn explain_end(error: io::Error) -> io::Error {
    match error.kind() {
        io::ErrorKind::UnexpectedEof => io::Error::other("the file shrank while it was read"),
        _ => error,
    }
}

impl Service for Server {
    fn admits(&mut self, peer: Nid) -> bool {
        self.allowed.contains(&peer)
    }

    fn offer(&mut self, offer: &Offer, pool: &mut Pool) -> Result<Span, TransferError> {
        match (offer.at.portal, offer.put_data) {
            _ if !self.admits(offer.peer) => Err(TransferError::NoMatch),
            (CONTROL, Some(_)) => pool.zeros(0, offer.length.min(MAX_PATH)),
            (CONTROL, None) => {
                let status = protocol::encode(&self.status(offer));
                let mut span = pool.scratch(0, status.len() as u32)?;
                span.bytes_mut().copy_from_slice(&status);
                Ok(span)
            }
            (DATA, Some(_)) => pool.zeros(0, self.destination(offer).map_or(0, |_| offer.length)),
            (DATA, None) => self.read(offer, pool),
            _ => Err(TransferError::NoMatch),
        }
    }

    fn receive(&mut self, put: &Offer, data: &[u8]) -> usize {
        let taken = match put.at.portal {
            CONTROL => self.obey(put, Path::new(OsStr::from_bytes(data))),
            _ => self.write(put, data),
        };
        taken.map_or(0, |()| data.len())
    }

    fn complain(&mut self, peer: Nid, error: TransferError) {
        (self.log)(peer, error);
    }
}

/// Runs a server until something stops it, and returns what did.
pub fn serve(peer: &mut Peer<Server>) -> Error {
    let mut swept = Instant::now();
    loop {
        let is_busy = !peer.service().transfers.is_empty();
        if let Err(error) = peer.turn(is_busy.then_some(SWEEP_INTERVAL)) {
            return error;
        }
        if swept.elapsed() >= SWEEP_INTERVAL {
            let mut transfers = mem::take(&mut peer.service().transfers);
            transfers.retain(|&(nid, _), transfer| {
                let is_connected = peer.status_of(nid).is_some_and(|it| it.connections > 0);
                is_connected && transfer.last_heard.elapsed() < MAX_SILENCE
            });
            (peer.service().transfers, swept) = (transfers, Instant::now());
        }
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    const PEER: Nid = Nid(1);

    struct Site {
        server: Server,
        pool: Pool,
        top: tempfile::TempDir,
    }

    impl Site {
        fn new() -> Self {
            let top = tempfile::tempdir().unwrap();
            let mut server = Server::new(top.path(), (1..20).map(Nid)).unwrap();
            server.is_writable = true;
            let pool = Pool::new(1 << 20);
            Self { server, pool, top }
        }

        fn offer(peer: Nid, at: crate::Match, put_data: Option<u64>, len: usize) -> Offer {
            let length = len as u32;
            Offer {
                peer,
                put_data,
                at,
                length,
            }
        }

        fn command(&mut self, peer: Nid, ticket: Ticket, command: Command, size: u64) -> Status {
            let at = protocol::at(CONTROL, ticket, command as u64);
            let put = Self::offer(peer, at, Some(size), 4);
            self.server.receive(&put, b"file");
            self.server.status(&put)
        }

        /// Claims to have filled the sink, and returns how much is accepted.
        fn pretend(&mut self, peer: Nid, offset: u64, len: usize) -> usize {
            let put = Self::offer(peer, protocol::at(DATA, 1, offset), Some(0), len);
            let sink = self.server.offer(&put, &mut self.pool).unwrap();
            self.server.receive(&put, sink.bytes())
        }
    }

    #[test]
    fn only_a_whole_file_is_stored_and_it_holds_nothing_of_anothers() {
        let mut site = Site::new();
        let mut used = site.pool.scratch(0, 10).unwrap();
        used.bytes_mut().fill(7);
        site.pool.give(used);
        for len in [9, 10] {
            assert_eq!(site.command(PEER, 1, Command::Write, 10), Ok(10));
            assert_eq!(site.pretend(PEER, 0, len), len);
            for (peer, offset) in [(PEER, 1), (PEER, u64::MAX), (Nid(2), 0)] {
                assert_eq!(site.pretend(peer, offset, 10), 0);
            }
            assert_eq!(site.command(PEER, 1, Command::Commit, 0).is_ok(), len == 10);
            assert_eq!(fs::read_dir(&site.top).unwrap().count(), len / 10);
        }
        assert_eq!(fs::read(site.top.path().join("file")).unwrap(), [0; 10]);
    }

    #[test]
    fn a_piece_that_comes_twice_does_not_stand_for_another() {
        let mut site = Site::new();
        site.command(PEER, 1, Command::Write, 10).unwrap();
        assert_eq!([site.pretend(PEER, 0, 5), site.pretend(PEER, 0, 5)], [5, 0]);
        let refusal = site.command(PEER, 1, Command::Commit, 0);
        assert!(refusal.unwrap_err().contains("overlap"));
        assert_eq!(fs::read_dir(&site.top).unwrap().count(), 0);
    }

    #[test]
    fn transfers_are_limited_for_each_peer_and_in_all() {
        let mut site = Site::new();
        let mut opened = |peer| {
            let tries = (0..40).map(|ticket| site.command(Nid(peer), ticket, Command::Write, 1));
            tries.filter(Result::is_ok).count()
        };
        assert_eq!(opened(1), MAX_TRANSFERS_PER_PEER);
        let others: usize = (2..20).map(opened).sum();
        assert_eq!(others + MAX_TRANSFERS_PER_PEER, MAX_TRANSFERS);
        let refusal = site.command(PEER, 99, Command::Write, 1);
        assert!(refusal.unwrap_err().contains("too many"));
        site.command(PEER, 0, Command::Close, 0).unwrap_err();
        assert_eq!(site.command(PEER, 99, Command::Write, 1), Ok(1));
    }
}

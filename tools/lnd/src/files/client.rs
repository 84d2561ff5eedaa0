// SPDX-License-Identifier: GPL-2.0

//! Storing a file on servers, and fetching it.

use std::{
    collections::HashSet,
    io,
    os::unix::{ffi::OsStrExt, fs::FileExt},
    path::{Path, PathBuf},
};

use super::{
    directory::{create_anywhere, read_anywhere},
    protocol::{Command, MAX_PATH},
    server::explain_end,
    session::{Direction, Session},
    stripes::{Header, Layout},
};
use crate::{Error, Nid, Peer, Result, Service, control::Nids};

/// A file on one server, or striped over several.
#[derive(Clone, Debug)]
pub struct Remote {
    /// Up to 32. The order need not be the same for [`get`] as it was for [`put`].
    pub servers: Vec<Nid>,
    /// Within the directory that each serves.
    pub path: PathBuf,
    /// The pieces move as a gang, and this ranks it among the peer's others.
    pub priority: u8,
}

impl Remote {
    fn check(&self) -> Result<()> {
        let distinct: HashSet<_> = self.servers.iter().collect();
        Err(Error::Invalid(match distinct.len() {
            count if !(1..=Nids::MAX).contains(&count) => "a file has from 1 to 32 servers",
            count if count < self.servers.len() => "a server is named twice",
            _ if self.path.as_os_str().as_bytes().len() > MAX_PATH as usize => {
                "the path is too long"
            }
            _ => return Ok(()),
        }))
    }
}

/// Stores `file`, and returns its size. `progress` hears how many bytes of how many are done.
///
/// Each server gives its stripe its name only when all stripes have arrived.
pub fn put<S: Service>(
    peer: &mut Peer<S>,
    file: &Path,
    remote: &Remote,
    progress: impl FnMut(u64, u64),
) -> Result<u64> {
    remote.check()?;
    let local = |error: io::Error| Error::File(file.into(), explain_end(error));
    let (source, size) = read_anywhere(file).map_err(local)?;
    let (count, generation) = (remote.servers.len() as u64, super::random());
    let layout = Layout { size, count };

    let mut session = Session::new(peer, remote);
    for (stripe, &nid) in remote.servers.iter().enumerate() {
        session.command(nid, Command::Write, layout.stripe_size(stripe))?;
        if count > 1 {
            let stripe = stripe as u64;
            let header = Header {
                generation,
                layout,
                stripe,
            };
            session.put_header(nid, &header)?;
        }
    }
    let read = |bytes: &mut [u8], at| source.read_exact_at(bytes, at).map_err(local);
    session.stream(&remote.servers, layout, Direction::Put, read, progress)?;
    for &nid in &remote.servers {
        session.command(nid, Command::Commit, 0)?;
    }
    Ok(size)
}

/// Fetches a file into `file`, which appears only when it is whole. Otherwise like [`put`].
pub fn get<S: Service>(
    peer: &mut Peer<S>,
    remote: &Remote,
    file: &Path,
    progress: impl FnMut(u64, u64),
) -> Result<u64> {
    remote.check()?;
    let local = |error: io::Error| Error::File(file.into(), error);
    let mut sink = create_anywhere(file).map_err(local)?;

    let mut session = Session::new(peer, remote);
    let (servers, layout) = open_stripes(&mut session, &remote.servers)?;
    let write = |bytes: &mut [u8], at| sink.write(bytes, at).map_err(local);
    session.stream(&servers, layout, Direction::Get, write, progress)?;
    sink.commit(layout.size).map_err(local)?;
    Ok(layout.size)
}

/// Checks that the servers have all the stripes of one file, and puts them in order. A lone
/// server must have a plain file.
fn open_stripes<S: Service>(
    session: &mut Session<'_, S>,
    servers: &[Nid],
) -> Result<(Vec<Nid>, Layout)> {
    let mut ordered = vec![None; servers.len()];
    let mut first = None;
    for &nid in servers {
        let size = session.command(nid, Command::Read, 0)?;
        let header = session.get_header(nid)?;
        if header.is_none() && servers.len() == 1 {
            return Ok((vec![nid], Layout { size, count: 1 }));
        }
        let refuse = |why: &str| session.refusal(nid, why);
        let header = header.ok_or_else(|| refuse("it is not a stripe"))?;
        let (layout, stripe) = (header.layout, header.stripe as usize);
        if layout.count != servers.len() as u64 {
            return Err(refuse(&format!("it is one of {} stripes", layout.count)));
        }
        if *first.get_or_insert((header.generation, layout)) != (header.generation, layout) {
            return Err(refuse("it was not stored together with the other stripes"));
        }
        if size != layout.stripe_size(stripe) || ordered[stripe].replace(nid).is_some() {
            return Err(refuse("it has the wrong size, or repeats another stripe"));
        }
    }
    let (_, layout) = first.ok_or(Error::Invalid("there are no servers"))?;
    Ok((ordered.into_iter().flatten().collect(), layout))
}

// SPDX-License-Identifier: GPL-2.0

//! `lndctl --user serve`, `put` and `get`.

use std::{
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
    time::Instant,
};

use anyhow::Result;
use indicatif::BinaryBytes;
use lnd::{
    Config, Nid, Peer, Service,
    files::{self, Remote, Server},
};
use nix::sys::{
    signal::{SigSet, Signal},
    signalfd::SignalFd,
};
use serde_json::json;

use crate::{
    output::{self, Format},
    quantity::NidList,
    user,
};

#[derive(clap::Args)]
pub struct Serve {
    /// Nothing outside it can be reached
    #[arg(value_name = "DIR")]
    directory: PathBuf,

    /// The nodes that may connect. It is a filter on addresses, not authentication
    #[arg(long, required = true, value_name = "NID,...", value_delimiter = ',')]
    pub allow: Vec<Nid>,

    /// Let them store files, and replace those that are there
    #[arg(long)]
    writable: bool,
}

#[derive(clap::Args)]
pub struct Transfer {
    /// The server, or several to stripe the file over
    #[arg(value_name = "NID,...")]
    pub servers: NidList,

    /// The file
    source: PathBuf,

    /// Its new path, or a directory for it [default: its name]
    destination: Option<PathBuf>,
}

impl Transfer {
    fn destination(&self, is_directory: impl Fn(&Path) -> bool) -> PathBuf {
        let name = self.source.file_name().unwrap_or_default();
        match &self.destination {
            Some(path) if is_directory(path) => path.join(name),
            Some(path) => path.clone(),
            None => name.into(),
        }
    }

    fn remote(&self, path: PathBuf) -> Remote {
        let servers = self.servers.0.clone();
        Remote {
            servers,
            path,
            priority: 0,
        }
    }
}

/// Turns signals into an error, so that partial files get removed. It lasts as long as the result.
fn catch_signals<S: Service>(peer: &mut Peer<S>) -> Result<SignalFd> {
    let signals = SigSet::from_iter([Signal::SIGINT, Signal::SIGTERM]);
    signals.thread_block()?;
    let fd = SignalFd::new(&signals)?;
    peer.interrupt_by(&fd)?;
    Ok(fd)
}

pub fn serve(args: &Serve, config: &Config, format: Format) -> Result<()> {
    let mut server = Server::new(&args.directory, args.allow.iter().copied())?;
    server.is_writable = args.writable;
    server.log = |nid, error| eprintln!("lndctl: {nid}: {error}");
    let mut peer = Peer::listen(config, server)?;
    let _signals = catch_signals(&mut peer)?;
    let (directory, nid) = (args.directory.display(), peer.nid());
    let how = if args.writable {
        "writable"
    } else {
        "read-only"
    };
    eprintln!("lndctl: serving {directory} as {nid}, {how}");
    match files::serve(&mut peer) {
        lnd::Error::Interrupted => {
            Ok(format.print(json!({ "verbs": user::statistics(peer.statistics()) }), "")?)
        }
        error => Err(error.into()),
    }
}

fn transfer(
    config: &Config,
    format: Format,
    run: impl FnOnce(&mut Peer, &mut dyn FnMut(u64, u64)) -> lnd::Result<u64>,
) -> Result<()> {
    let mut peer = Peer::dial(config)?;
    let _signals = catch_signals(&mut peer)?;
    let counts = "{binary_bytes} of {binary_total_bytes}, {binary_bytes_per_sec}";
    let (bar, began) = (output::progress_bar(0, counts), Instant::now());
    let bytes = run(&mut peer, &mut |done, size| {
        bar.set_length(size);
        bar.set_position(done);
    })?;
    drop(bar);
    let time = began.elapsed();
    let rate = BinaryBytes((bytes as f64 / time.as_secs_f64()) as u64);
    let report = json!({
        "bytes": bytes,
        "nanoseconds": time.as_nanos(),
        "verbs": user::statistics(peer.statistics()),
    });
    let text = format!("{} in {time:.2?}: {rate}/s\n", BinaryBytes(bytes));
    Ok(format.print(report, text)?)
}

pub fn put(args: &Transfer, config: &Config, format: Format) -> Result<()> {
    let is_directory =
        |path: &Path| path.file_name().is_none() || path.as_os_str().as_bytes().ends_with(b"/");
    let remote = args.remote(args.destination(is_directory));
    transfer(config, format, |peer, progress| {
        files::put(peer, &args.source, &remote, progress)
    })
}

pub fn get(args: &Transfer, config: &Config, format: Format) -> Result<()> {
    let (remote, file) = (
        args.remote(args.source.clone()),
        args.destination(Path::is_dir),
    );
    transfer(config, format, |peer, progress| {
        files::get(peer, &remote, &file, progress)
    })
}

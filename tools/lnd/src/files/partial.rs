// SPDX-License-Identifier: GPL-2.0

//! A file that gets its name only when it is whole.

use std::{
    ffi::{OsStr, OsString},
    fs::File,
    io,
    os::{fd::OwnedFd, unix::fs::FileExt},
};

use rustix::{
    fs::{self, AtFlags, FileType, Mode, OFlags},
    io::Errno,
};

use super::coverage::Coverage;

/// Syncing this often keeps the last sync well within the deadline of a message.
const SYNC_INTERVAL: u64 = 64 << 20;

pub(super) fn not_regular() -> io::Error {
    io::Error::other("not a regular file")
}

/// It has a hidden name meanwhile, since network file systems have no nameless files.
pub(super) struct Partial {
    file: File,
    directory: OwnedFd,
    hidden_name: String,
    name: OsString,
    written: u64,
    coverage: Coverage,
}

impl Partial {
    /// It will replace a regular file of that name, whose permissions it takes.
    pub(super) fn create(directory: OwnedFd, name: &OsStr) -> io::Result<Self> {
        let old_mode = match fs::statat(&directory, name, AtFlags::SYMLINK_NOFOLLOW) {
            Ok(old) if FileType::from_raw_mode(old.st_mode) == FileType::RegularFile => {
                Some(old.st_mode)
            }
            Ok(_) => return Err(not_regular()),
            Err(Errno::NOENT) => None,
            Err(errno) => return Err(errno.into()),
        };
        let hidden_name = format!(".lndctl-{:016x}", super::random());
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        let mode = Mode::from_raw_mode(old_mode.unwrap_or(0o666) & 0o777);
        let this = Self {
            file: fs::openat(&directory, &hidden_name, flags, mode)?.into(),
            directory,
            hidden_name,
            name: name.into(),
            written: 0,
            coverage: Coverage::default(),
        };
        if old_mode.is_some() {
            // The umask may have taken some.
            fs::fchmod(&this.file, mode)?;
        }
        Ok(this)
    }

    pub(super) fn write(&mut self, bytes: &[u8], offset: u64) -> io::Result<()> {
        self.coverage
            .add(offset..offset.saturating_add(bytes.len() as u64))?;
        self.file.write_all_at(bytes, offset)?;
        let syncs = self.written / SYNC_INTERVAL;
        self.written += bytes.len() as u64;
        match self.written / SYNC_INTERVAL > syncs {
            true => self.file.sync_data(),
            false => Ok(()),
        }
    }

    pub(super) fn commit(self, size: u64) -> io::Result<()> {
        if !self.coverage.is_whole(size) {
            return Err(io::Error::other("the file has not arrived whole"));
        }
        self.file.sync_all()?;
        let directory = &self.directory;
        fs::renameat(directory, &self.hidden_name, directory, &self.name)?;
        Ok(fs::fsync(directory)?)
    }
}

impl Drop for Partial {
    fn drop(&mut self) {
        // After a commit there is no such name.
        let _ = fs::unlinkat(&self.directory, &self.hidden_name, AtFlags::empty());
    }
}

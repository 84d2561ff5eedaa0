// SPDX-License-Identifier: GPL-2.0

//! Opening what a peer names, without leaving a directory.

use std::{
    fs::File,
    io,
    os::{fd::OwnedFd, unix::ffi::OsStrExt},
    path::Path,
};

use rustix::{
    fs::{self, Mode, OFlags, ResolveFlags},
    io::Errno,
};

use super::partial::{Partial, not_regular};

const PLACE: OFlags = OFlags::DIRECTORY.union(OFlags::CLOEXEC);
/// Opening a FIFO must not wait for a writer.
const READING: OFlags = OFlags::NONBLOCK
    .union(OFlags::NOCTTY)
    .union(OFlags::CLOEXEC);

fn open_place(path: &Path) -> io::Result<OwnedFd> {
    Ok(fs::open(path, PLACE, Mode::empty())?)
}

fn sized(file: OwnedFd) -> io::Result<(File, u64)> {
    let file = File::from(file);
    let about = file.metadata()?;
    let size = about.is_file().then_some(about.len());
    Ok((file, size.ok_or_else(not_regular)?))
}

fn create(path: &Path, open: impl FnOnce(&Path) -> io::Result<OwnedFd>) -> io::Result<Partial> {
    // `Path` ignores a final slash or dot.
    let is_last = |name: &&std::ffi::OsStr| path.as_os_str().as_bytes().ends_with(name.as_bytes());
    let name = path.file_name().filter(is_last).ok_or_else(not_regular)?;
    let parent = path.parent().filter(|it| !it.as_os_str().is_empty());
    Partial::create(open(parent.unwrap_or(Path::new(".")))?, name)
}

/// Opens a regular file of the user's own choosing, and gives its size.
pub(super) fn read_anywhere(path: &Path) -> io::Result<(File, u64)> {
    sized(fs::open(path, READING, Mode::empty())?)
}

pub(super) fn create_anywhere(path: &Path) -> io::Result<Partial> {
    create(path, open_place)
}

/// The kernel refuses a path that leads out of it, by a link or otherwise.
pub(super) struct Directory(OwnedFd);

impl Directory {
    pub(super) fn open(path: &Path) -> io::Result<Self> {
        open_place(path).map(Self)
    }

    fn beneath(&self, path: &Path, flags: OFlags) -> io::Result<OwnedFd> {
        let resolve = ResolveFlags::BENEATH | ResolveFlags::NO_MAGICLINKS;
        fs::openat2(&self.0, path, flags, Mode::empty(), resolve).map_err(|errno| match errno {
            Errno::XDEV => io::Error::other("that is outside the served directory"),
            errno => errno.into(),
        })
    }

    pub(super) fn read(&self, path: &Path) -> io::Result<(File, u64)> {
        sized(self.beneath(path, READING)?)
    }

    pub(super) fn create(&self, path: &Path) -> io::Result<Partial> {
        create(path, |parent| self.beneath(parent, PLACE))
    }
}

#[cfg(test)]
mod tests {
    use std::{
        fs::{self, Permissions},
        os::unix::fs::{PermissionsExt, symlink},
    };

    use super::*;

    /// `secret` lies beside the directory, which has `sub/file` and links both ways.
    fn site() -> (tempfile::TempDir, Directory) {
        let top = tempfile::tempdir().unwrap();
        let at = |path| top.path().join(path);
        fs::create_dir_all(at("served/sub")).unwrap();
        fs::write(at("secret"), "secret").unwrap();
        fs::write(at("served/sub/file"), "old").unwrap();
        symlink("..", at("served/up")).unwrap();
        symlink(at("secret"), at("served/out")).unwrap();
        symlink("sub", at("served/in")).unwrap();
        let directory = Directory::open(&at("served")).unwrap();
        (top, directory)
    }

    #[test]
    fn nothing_outside_and_nothing_odd_is_opened() {
        let (top, directory) = site();
        let absolute = top.path().join("secret");
        let outside = ["../secret", "sub/../../secret", "up/secret", "out"];
        let odd = ["", ".", "..", "sub", "sub/", "sub/.", "new/", "a\0b"];
        let paths = outside.into_iter().chain(odd).map(Path::new);
        for path in paths.chain([&*absolute]) {
            assert!(directory.read(path).is_err(), "{path:?}");
            assert!(directory.create(path).is_err(), "{path:?}");
        }
        assert_eq!(directory.read(Path::new("in/../in/file")).unwrap().1, 3);
    }

    #[test]
    fn a_file_is_replaced_whole_or_not_at_all() {
        let (top, directory) = site();
        let path = top.path().join("served/sub/file");
        fs::set_permissions(&path, Permissions::from_mode(0o662)).unwrap();
        for (commits, contents) in [(false, "old"), (true, "newer")] {
            let mut partial = directory.create(Path::new("sub/file")).unwrap();
            partial.write(b"newer", 0).unwrap();
            commits.then(move || partial.commit(5).unwrap());
            assert_eq!(fs::read_to_string(&path).unwrap(), contents);
            assert_eq!(fs::read_dir(path.parent().unwrap()).unwrap().count(), 1);
            assert_eq!(path.metadata().unwrap().permissions().mode() & 0o777, 0o662);
        }
    }
}

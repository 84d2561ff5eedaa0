// SPDX-License-Identifier: GPL-2.0

//! Sockets in other network namespaces.

use anyhow::{Context, Result};
use nix::sched::{CloneFlags, setns};
use std::fs::File;

/// Calls `open` in the namespace that `ip netns` knows as `name`. Its sockets stay there.
pub fn within<T>(name: &str, open: impl FnOnce() -> Result<T>) -> Result<T> {
    let home = File::open("/proc/thread-self/ns/net")?;
    let away = File::open(format!("/run/netns/{name}"))
        .with_context(|| format!("no network namespace named {name}"))?;
    setns(away, CloneFlags::CLONE_NEWNET)?;
    let opened = open().with_context(|| format!("in namespace {name}"));
    setns(home, CloneFlags::CLONE_NEWNET)?;
    opened
}

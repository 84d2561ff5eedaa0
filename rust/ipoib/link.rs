// SPDX-License-Identifier: GPL-2.0

//! All that depends on the kind of port: addresses, groups and paths.

use kernel::{fmt, prelude::*, sync::Arc};
use netdev::{lower::Name, Rtnl};
use rdma::{AddressHandle, Gid, Path, PortAttributes};

pub(crate) mod roce;

/// What the data path needs to know of a working link. It is restarted when any of this changes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Parameters {
    pub(crate) gid: Gid,
    /// Where broadcasts go, on the wire.
    pub(crate) broadcast: Gid,
    /// The longest datagram.
    pub(crate) mtu: u32,
    pub(crate) qkey: u32,
    pub(crate) pkey_index: u16,
    /// The way to our own port.
    pub(crate) loopback: Path,
    /// Moves when address handles made before have become useless.
    pub(crate) epoch: u32,
}

/// What the interface shows of a link, working or not.
pub(crate) struct Identity {
    pub(crate) gid: Gid,
    /// The longest datagram.
    pub(crate) mtu: u32,
}

/// Something that an administrator can mend.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Problem {
    NoUnderlay,
    UnderlayDown(Name),
    NoUnderlayAddress(Name),
    /// A step that failed, and will be tried again.
    Failed(&'static str, Error),
    /// The only one that leaves carrier on.
    MtuTooSmall(u32, Name),
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NoUnderlay => f.write_str("no carrier: the port has no Ethernet device"),
            Self::UnderlayDown(name) => f.write_fmt(fmt!("no carrier: {name} is down")),
            Self::NoUnderlayAddress(name) => {
                f.write_fmt(fmt!("no carrier: {name} has no IPv4 address"))
            }
            Self::Failed(step, error) => f.write_fmt(fmt!("no carrier: cannot {step}: {error:?}")),
            Self::MtuTooSmall(mtu, name) => f.write_fmt(fmt!(
                "MTU {mtu} is too small for IPv6: raise the MTU of {name} to 2200"
            )),
        }
    }
}

pub(crate) trait Link: Send {
    /// Takes in the state of the port.
    fn update(&mut self, rtnl: &Rtnl, port: &PortAttributes) -> Identity;

    /// Joins the link, unless that is done. It is called after each update while the interface
    /// is up.
    fn connect(&mut self, rtnl: &Rtnl) -> Result<Parameters, Problem>;

    /// Leaves the link.
    fn disconnect(&mut self, rtnl: &Rtnl);

    /// What is wrong with a link that works.
    fn complaint(&self) -> Option<Problem>;

    /// Begins to look for the way to the GID of a hardware address, or says at once where it is.
    fn resolve(&mut self, destination: Gid) -> Result<Option<Path>>;

    /// Takes the outcome of a look-up that has ended. The worker is woken when there is one.
    fn next_resolved(&mut self) -> Option<(Gid, Result<Path>)>;

    /// Cancels every look-up.
    fn cancel_resolving(&mut self);

    /// Makes the handle for a path.
    fn handle(&self, path: Path) -> Result<Arc<AddressHandle>>;
}

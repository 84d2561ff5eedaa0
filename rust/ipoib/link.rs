// SPDX-License-Identifier: GPL-2.0

//! All that depends on the kind of port: addresses, groups and paths.

use kernel::{fmt, prelude::*, sync::Arc, time::Delta};
use netdev::{Refusal, Rtnl};
use rdma::{ud::QueuePair, Gid, Path, Port, PortAttributes, SourceGid};

use crate::{events::Events, problem::Problem, wire};

mod infiniband;
mod roce;

pub(crate) use infiniband::Ledger;

/// What the data path needs to know of a working link. It is restarted when any of this changes.
#[derive(Clone, PartialEq)]
pub(crate) struct Parameters {
    pub(crate) source: SourceGid,
    /// What identifies our datagrams when they have no routing header.
    pub(crate) lid: u16,
    /// Where broadcasts go, on the wire.
    pub(crate) broadcast: Gid,
    /// The longest datagram.
    pub(crate) mtu: u32,
    pub(crate) qkey: u32,
    pub(crate) pkey: u16,
    pub(crate) pkey_index: u16,
    /// The way to our own port.
    pub(crate) loopback: Path,
}

/// What the interface shows of a link, working or not.
#[derive(Clone, Copy, Default)]
pub(crate) struct Identity {
    pub(crate) gid: Gid,
    pub(crate) pkey: u16,
    /// The longest datagram.
    pub(crate) mtu: u32,
}

/// Who an administrator wants the interface to be.
#[derive(Clone, Copy)]
pub(crate) struct Wishes {
    /// Without one, the partition is the first in the port's table.
    pub(crate) pkey: Option<u16>,
    /// Without one, the GUID is the port's own.
    pub(crate) guid: Option<u64>,
}

/// What is known of the way to a destination.
#[derive(Clone, Copy)]
pub(crate) enum Answer {
    Found(Path),
    /// There is none.
    Unreachable,
    /// Nobody could be asked, so a path found before is still the best guess.
    Unknown,
}

/// Takes the answers of a [`Link`].
pub(crate) type Answers<'a> = dyn FnMut(Gid, Answer) + 'a;

pub(crate) trait Link: Send {
    /// Takes in the state of the port.
    fn update(&mut self, rtnl: &Rtnl, port: &PortAttributes, wishes: Wishes) -> Identity;

    /// Joins the link, or goes on doing so. It is called after each update while the interface
    /// is up.
    fn connect(&mut self, rtnl: &Rtnl) -> Result<Parameters, Problem>;

    /// Leaves the link.
    fn disconnect(&mut self, rtnl: &Rtnl);

    /// What is wrong with a link that works.
    fn complaint(&self) -> Option<Problem>;

    /// Looks for the way to the GID of a hardware address. Unless it is known at once, the answer
    /// comes from [`Self::poll`].
    fn resolve(&mut self, destination: Gid) -> Option<Answer>;

    /// Cancels every look-up.
    fn cancel_resolving(&mut self);

    /// Does what is due, and returns when more is. It may give answers that were not asked for.
    fn poll(&mut self, answers: &mut Answers<'_>) -> Option<Delta>;

    /// Receives from these groups, and from no others. With `umcast`, one that another user of the
    /// port has joined is left to them. Returns whether there is none such.
    fn subscribe(&mut self, _groups: &mut dyn Iterator<Item = Gid>, _umcast: bool) -> Result<bool> {
        Ok(true)
    }

    /// Lists its groups, one on each line.
    fn write_groups(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result;

    /// Lets go of what was kept only for sending to destinations that are no longer in use.
    fn prune(&mut self, _is_in_use: &mut dyn FnMut(&Gid) -> bool) {}

    /// Tries at once whatever has failed, since an event on the port may have mended it.
    fn retry_now(&mut self) {}
}

pub(crate) fn is_supported(port: &Port) -> bool {
    port.is_infiniband() || port.is_roce_v2()
}

/// The partition of a child that is asked to have `pkey`.
pub(crate) fn partition(port: &Port, pkey: u16) -> Result<u16, Refusal> {
    match wire::full_pkey(pkey) {
        None => Err(Refusal(
            EINVAL,
            c"P_Keys 0x0000 and 0x8000 are no partition",
        )),
        Some(pkey) if port.is_infiniband() || pkey == wire::DEFAULT_PKEY => Ok(pkey),
        Some(_) => Err(Refusal(
            EOPNOTSUPP,
            c"RoCE has no partitions: its only P_Key is 0xffff",
        )),
    }
}

/// The wish of an interface that is asked to have `guid` in its address.
pub(crate) fn alias(port: &Port, guid: u64) -> Result<Option<u64>, Refusal> {
    if !port.is_infiniband() {
        return Err(Refusal(
            EOPNOTSUPP,
            c"on RoCE the address comes from the Ethernet device's IPv4 address",
        ));
    }
    if guid == 0 {
        return Err(Refusal(
            EINVAL,
            c"the last 8 bytes of the address cannot be zero",
        ));
    }
    let is_own = SourceGid::at(port, 0).is_ok_and(|own| own.gid().guid() == guid);
    Ok((!is_own).then_some(guid))
}

pub(crate) fn new(
    port: Port,
    pair: Arc<QueuePair>,
    events: Arc<Events>,
    ledger: Arc<Ledger>,
) -> Result<KBox<dyn Link>> {
    Ok(if port.is_infiniband() {
        KBox::new(
            infiniband::Infiniband::new(port, pair, events, ledger),
            GFP_KERNEL,
        )?
    } else {
        KBox::new(roce::Roce::new(port, pair, events), GFP_KERNEL)?
    })
}

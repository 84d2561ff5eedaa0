// SPDX-License-Identifier: GPL-2.0

//! Why an interface does not work, in an administrator's terms.

use kernel::{fmt, prelude::*};
use netdev::lower::Name;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Problem {
    NoUnderlay,
    UnderlayDown(Name),
    NoUnderlayAddress(Name),
    PortDown,
    PortUnconfigured,
    NoPkey,
    NotInPartition(u16),
    NoGuid(u64),
    /// The first request to join is on its way. Not worth a line in the log.
    Joining,
    NoAdministrator,
    JoinRefused {
        pkey: u16,
        port_mtu: u32,
    },
    /// A step that failed, and will be tried again.
    Failed(&'static str, Error),
    /// The only one that leaves carrier on.
    MtuTooSmall(u32, Name),
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut no_carrier = |why: fmt::Arguments<'_>| write!(f, "no carrier: {why}");
        match self {
            Self::NoUnderlay => no_carrier(fmt!("the port has no Ethernet device")),
            Self::UnderlayDown(name) => no_carrier(fmt!("{name} is down")),
            Self::NoUnderlayAddress(name) => no_carrier(fmt!("{name} has no IPv4 address")),
            Self::PortDown => no_carrier(fmt!("the port is down")),
            Self::PortUnconfigured => no_carrier(fmt!("no subnet manager has configured the port")),
            Self::NoPkey => no_carrier(fmt!("the port has no P_Key at index 0")),
            Self::NotInPartition(pkey) => {
                no_carrier(fmt!("the port is not in partition {pkey:#06x}"))
            }
            Self::NoGuid(guid) => no_carrier(fmt!("the port has no GUID {guid:#018x}")),
            Self::Joining => no_carrier(fmt!("joining the broadcast group")),
            Self::NoAdministrator => no_carrier(fmt!("the subnet manager does not answer")),
            Self::JoinRefused { pkey, port_mtu } => no_carrier(fmt!(
                "the subnet manager refused the broadcast join: partition {pkey:#06x} needs an \
                 IPoIB group within the port's MTU ({port_mtu}) and rate"
            )),
            Self::Failed(step, error) => no_carrier(fmt!("cannot {step}: {error:?}")),
            Self::MtuTooSmall(mtu, name) => f.write_fmt(fmt!(
                "MTU {mtu} is too small for IPv6: raise the MTU of {name} to 2200"
            )),
        }
    }
}

// SPDX-License-Identifier: GPL-2.0

//! Global identifiers.

use core::net::{Ipv4Addr, Ipv6Addr};
use kernel::{fmt, prelude::*};
use zerocopy_derive::Immutable;

/// The address of a port or of a multicast group. On RoCE v2 it is an IP address.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, FromBytes, IntoBytes, Immutable,
)]
#[repr(transparent)]
pub struct Gid(pub [u8; 16]);

impl Gid {
    /// The GID that stands for an IPv4 address.
    pub const fn from_ipv4(address: Ipv4Addr) -> Self {
        Self(address.to_ipv6_mapped().octets())
    }

    /// The IPv4 address that it stands for, if any.
    #[inline]
    pub fn to_ipv4(self) -> Option<Ipv4Addr> {
        Ipv6Addr::from(self.0).to_ipv4_mapped()
    }

    /// Its second half, which on InfiniBand names a port.
    pub fn guid(self) -> u64 {
        u128::from_be_bytes(self.0) as u64
    }

    /// The GID of another port on the same subnet.
    pub fn with_guid(mut self, guid: u64) -> Self {
        self.0[8..].copy_from_slice(&guid.to_be_bytes());
        self
    }

    /// Whether it names a group, in either form.
    #[inline]
    pub fn is_multicast(self) -> bool {
        self.0[0] == 0xff || self.to_ipv4().is_some_and(|address| address.is_multicast())
    }

    pub(crate) fn to_raw(self) -> sys::ib_gid {
        sys::ib_gid { raw: self.0 }
    }

    pub(crate) fn from_raw(raw: sys::ib_gid) -> Self {
        // SAFETY: Any bytes are valid for this member, which covers the union.
        Self(unsafe { raw.raw })
    }
}

impl fmt::Display for Gid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        core::fmt::Display::fmt(&Ipv6Addr::from(self.0), f)
    }
}

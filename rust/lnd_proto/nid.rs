// SPDX-License-Identifier: GPL-2.0

//! The names of networks and nodes.

use core::{fmt, net::Ipv4Addr, str::FromStr};

const O2IB: u64 = 5;

/// The address of a node on a network, such as `192.0.2.1@o2ib1`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Nid(pub u64);

impl Nid {
    /// `0@lo`, which every node has.
    pub const LOOPBACK: Self = Self(9 << 48);

    /// The node at `address`.
    pub fn new(network: NetworkName, address: Ipv4Addr) -> Self {
        Self((O2IB << 48) | (u64::from(network.0) << 32) | u64::from(address.to_bits()))
    }

    /// Its network, if that is of the o2ib kind.
    pub fn network(self) -> Option<NetworkName> {
        (self.0 >> 48 == O2IB).then_some(NetworkName((self.0 >> 32) as u16))
    }

    /// Its address.
    pub fn address(self) -> Ipv4Addr {
        Ipv4Addr::from_bits(self.0 as u32)
    }

    /// Whether the two are on one network.
    pub fn is_beside(self, other: Self) -> bool {
        self.0 >> 32 == other.0 >> 32
    }
}

impl fmt::Display for Nid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.network() {
            Some(network) => write!(f, "{}@{network}", self.address()),
            None if *self == Self::LOOPBACK => f.write_str("0@lo"),
            None => write!(f, "{:#018x}", self.0),
        }
    }
}

impl FromStr for Nid {
    type Err = NidError;

    fn from_str(text: &str) -> Result<Self, NidError> {
        let (address, network) = text.split_once('@').ok_or(NidError::NoNetwork)?;
        let address = address.trim().parse().map_err(|_| NidError::Address)?;
        Ok(Self::new(network.parse()?, address))
    }
}

/// `o2ibN`. Number 0 is plain `o2ib`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct NetworkName(pub u16);

impl fmt::Display for NetworkName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            0 => f.write_str("o2ib"),
            number => write!(f, "o2ib{number}"),
        }
    }
}

impl FromStr for NetworkName {
    type Err = NidError;

    fn from_str(text: &str) -> Result<Self, NidError> {
        match text.trim().split_at_checked(4) {
            Some((kind, "")) if kind.eq_ignore_ascii_case("o2ib") => Ok(Self(0)),
            Some((kind, number)) if kind.eq_ignore_ascii_case("o2ib") => {
                number.parse().map(Self).map_err(|_| NidError::Network)
            }
            _ => Err(NidError::Network),
        }
    }
}

/// What is wrong with the text of a NID.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NidError {
    /// It has no `@`.
    NoNetwork,
    /// The part before it.
    Address,
    /// The part after it.
    Network,
}

impl fmt::Display for NidError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::NoNetwork => "a NID is an address and a network, as in 192.0.2.1@o2ib",
            Self::Address => "the part before @ must be an IPv4 address",
            Self::Network => "the network must be o2ib, or o2ib0 to o2ib65535",
        })
    }
}

impl core::error::Error for NidError {}

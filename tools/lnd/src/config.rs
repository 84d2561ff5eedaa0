// SPDX-License-Identifier: GPL-2.0

//! How a peer is set up.

use std::net::Ipv4Addr;

use verbs::{Device, Events, WindowType};

use crate::{Error, NetworkName, Result, control::Settings};

/// Where a peer is, and how it behaves.
#[derive(Clone, Debug, Default)]
pub struct Config {
    /// The interface whose IPv4 address it has.
    pub interface: String,
    /// The network that it is on.
    pub network: NetworkName,
    /// As for a network of `lnd_rs`.
    pub settings: Settings,
    /// For each connection, unless [`Peer::configure`](crate::Peer::configure) says otherwise.
    pub connection: ConnectionConfig,
}

impl Config {
    /// The defaults, on that interface.
    pub fn on(interface: &str) -> Self {
        Self {
            interface: interface.into(),
            ..Self::default()
        }
    }
}

/// What each side of a connection chooses for itself, whether it dials or accepts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ConnectionConfig {
    /// How the other side gets access to the buffer of a transfer.
    pub windows: Windows,
    /// Whether the message that ends a transfer invalidates the other side's key. That side must use
    /// windows of type 2, or the connection fails.
    pub remote_invalidate: bool,
    /// Its completion queues, and how often their events are acknowledged.
    pub events: Events,
}

/// A choice of memory windows.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Windows {
    /// Type 2 if the device has it, else type 1, else none. On soft-RoCE, whose type 2 is safe only
    /// with trusted peers, that takes [`ConnectionConfig::remote_invalidate`].
    #[default]
    Best,
    /// That type, which the device must have.
    Only(WindowType),
    /// None: each transfer registers its buffer.
    Off,
}

impl ConnectionConfig {
    pub(crate) fn window_on(self, device: &Device) -> Result<Option<WindowType>> {
        let avoids_two = device.has_unsafe_type_two() && !self.remote_invalidate;
        let best_first = [WindowType::Two, WindowType::One].into_iter();
        match self.windows {
            Windows::Best => Ok(best_first
                .skip(avoids_two.into())
                .find(|&it| device.has(it))),
            Windows::Only(kind) if device.has(kind) => Ok(Some(kind)),
            Windows::Only(kind) => Err(Error::NoWindows(kind)),
            Windows::Off => Ok(None),
        }
    }
}

/// The first IPv4 address of an interface.
pub fn address_of(interface: &str) -> Result<Ipv4Addr> {
    let entries = nix::ifaddrs::getifaddrs()?.filter(|it| it.interface_name == interface);
    let mut entries = entries.peekable();
    if entries.peek().is_none() {
        return Err(Error::NoInterface(interface.into()));
    }
    let address = entries.find_map(|it| Some(it.address?.as_sockaddr_in()?.ip()));
    address.ok_or_else(|| Error::NoAddress(interface.into()))
}

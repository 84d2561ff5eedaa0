// SPDX-License-Identifier: GPL-2.0

//! What can go wrong.

use std::{io, net::Ipv4Addr, path::PathBuf};

use nix::errno::Errno;
use verbs::WindowType;

use crate::{Fault, Nid, TransferError};

/// Why a call failed. The message names the cause.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs)]
pub enum Error {
    #[error("there is no interface {0}")]
    NoInterface(String),
    #[error("{0} has no IPv4 address")]
    NoAddress(String),
    #[error(
        "no RDMA device has the address {1} of {0}: see 'rdma link'; on RoCE, name the Ethernet device"
    )]
    NoDevice(String, Ipv4Addr),
    #[error("cannot open /dev/infiniband/rdma_cm ({}): it takes an RDMA device and the module rdma_ucm", .0.desc())]
    NoConnectionManager(Errno),
    #[error("the RDMA device has no memory windows of type {}", *.0 as u8)]
    NoWindows(WindowType),
    #[error("listening on port {0} takes CAP_NET_BIND_SERVICE: choose a service port above 1023")]
    PrivilegedPort(u16),
    #[error("port {0} is in use, perhaps by lnd_rs or Lustre: choose another service port")]
    PortInUse(u16),
    #[error("the RDMA device has been removed")]
    DeviceRemoved,
    /// See [`Peer::interrupt_by`](crate::Peer::interrupt_by).
    #[error("interrupted")]
    Interrupted,
    #[error("{0}: {1}")]
    Transfer(Nid, TransferError),
    #[error("{0}")]
    Gang(Fault),
    /// What a node has said, or what is wrong with that.
    #[error("{0}: {1}")]
    Refused(Nid, String),
    #[error("{}: {}", .0.display(), .1)]
    File(PathBuf, io::Error),
    #[error("{0}")]
    Invalid(&'static str),
    #[error(transparent)]
    Verbs(#[from] verbs::Error),
    #[error(transparent)]
    System(#[from] Errno),
}

/// The result of a call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// How the protocol names a failed verb.
pub(crate) fn for_protocol(error: verbs::Error) -> TransferError {
    match error {
        verbs::Error::Call(_, Errno::ENOMEM) => TransferError::NoMemory,
        verbs::Error::Call(_, Errno::EMFILE | Errno::ENFILE) => TransferError::LinkFailed {
            why: "too many files are open: raise ulimit -n",
        },
        verbs::Error::Call(_, errno) => TransferError::Device {
            errno: errno as i32,
        },
        verbs::Error::LockedMemory(bytes) => TransferError::LockedMemory {
            kib: (bytes / 1024).try_into().unwrap_or(u32::MAX),
        },
        verbs::Error::Completion(why) | verbs::Error::Invalid(why) => {
            TransferError::LinkFailed { why }
        }
    }
}

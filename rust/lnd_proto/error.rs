// SPDX-License-Identifier: GPL-2.0

//! Why an operation or a connection failed.

use core::fmt;

use crate::wire::MAX_PAYLOAD;

/// Makes an enum whose variants each have a stable name and a message, which is also their doc.
macro_rules! errors {
    ($(#[$meta:meta])* $name:ident {
        $($variant:ident $({ $($field:ident: $type:ty),+ })? = $id:literal, $text:literal;)+
    }) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum $name {
            $(#[doc = $text] #[allow(missing_docs)] $variant $({ $($field: $type),+ })?,)+
        }

        impl $name {
            /// One word, for programs.
            pub fn name(&self) -> &'static str {
                match self {
                    $(Self::$variant { .. } => $id,)+
                }
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                match self {
                    $(Self::$variant $({ $($field),+ })? => write!(f, $text),)+
                }
            }
        }

        impl core::error::Error for $name {}
    };
}

errors! {
    /// Why an operation or a connection failed.
    Error {
        NoMemory = "no_memory", "out of memory";
        LockedMemory { kib: u32 } = "locked_memory",
            "the limit of {kib} KiB of locked memory has been reached: raise it with ulimit -l";
        TooLong { limit: u32 } = "too_long", "a transfer carries at most {limit} bytes";
        Invalid { what: &'static str } = "invalid", "{what}";
        OtherNetwork = "other_network", "that NID is on another network";
        TooManyPeers = "too_many_peers", "this node has as many peers as max_connections allows";
        TooManyConnections = "too_many_connections", "the limit on connections has been reached";
        QueueFull = "queue_full", "too many messages are queued";
        NoRoute = "no_route", "the address cannot be resolved to an RDMA port on this network";
        NoListener = "no_listener", "nothing listens on the peer's service port";
        Unreachable = "unreachable", "the peer does not answer a request to connect";
        Refused { why: &'static str } = "refused", "the connection was refused: {why}";
        WeInsistOnFragments { ours: u16, theirs: u16 } = "fragments",
            "this node has map_on_demand=0 and so insists on {ours} fragments, but the peer allows \
             {theirs}: unset map_on_demand here, or set it to {theirs}";
        PeerInsistsOnFragments { ours: u16, theirs: u16 } = "fragments",
            "the peer has map_on_demand=0 and so insists on {theirs} fragments, but this node allows \
             {ours}: unset map_on_demand on either, or set it to {theirs} here";
        QueueDepth { ours: u16, theirs: u16 } = "queue_depth",
            "this node's queue depth is {ours} and the peer's is {theirs}: give both the same \
             peer_credits, of at least 4";
        TimedOut = "timed_out", "a message outlived its deadline, so the connection was closed";
        NoAnswer = "no_answer", "the peer did not answer in time";
        Disconnected = "disconnected", "the peer closed the connection";
        Restarted = "restarted", "the peer has restarted";
        LinkFailed { why: &'static str } = "link_failed", "the connection failed: {why}";
        Device { errno: i32 } = "device", "the RDMA device failed a request, with errno {errno}";
        Protocol { violation: Violation } = "protocol", "the peer broke the protocol: {violation}";
        NoMatch = "no_match", "the peer serves nothing at that portal";
        Busy = "busy", "the limit on buffers for peers has been reached";
        Remote { errno: u32 } = "remote", "the peer failed the transfer, with errno {errno}";
        TooManyFragments = "too_many_fragments", "the sink has more fragments than were negotiated";
        Short { bytes: u32 } = "short", "only {bytes} bytes were transferred";
        Corrupt { offset: u32 } = "corrupt", "the data is wrong at byte {offset}";
        CorruptThere = "corrupt", "the peer found the data wrong";
        NoSelftest = "no_selftest",
            "the peer does not serve lnet_selftest: load that module there, or add its network with \
             --selftest";
        InSession = "in_session", "the peer is in a session of lst: end that, or wait until it expires";
        NeverFits { wanted: u16, limit: u32 } = "never_fits",
            "the gang wants {wanted} slots on a peer that has at most {limit}: ask for fewer, or raise \
             peer_credits on both sides";
        Cancelled = "cancelled", "the operation was cancelled";
        ShutDown = "shut_down", "the network has been removed";
    }
}

errors! {
    /// What a peer must never send.
    Violation {
        Magic = "magic", "not an o2iblnd message";
        Version = "version", "a version other than 0x12";
        Kind = "type", "an unknown or unexpected type of message";
        Length = "length", "a length that does not fit the message";
        Checksum = "checksum", "a wrong checksum";
        Descriptor = "descriptor", "a descriptor that does not fit the transfer";
        Identity = "identity", "a NID or stamp other than those of the connection";
        Credits = "credits", "more credits or requests than the queue depth allows";
        Cookie = "cookie", "a cookie that nothing awaits";
        Header = "header", "a bad LNet header";
        Terms = "terms", "an acceptance beyond what was offered";
        Record = "record", "a malformed answer";
    }
}

impl From<Violation> for Error {
    fn from(violation: Violation) -> Self {
        Self::Protocol { violation }
    }
}

// The wire carries the numbers of Linux on x86, whatever this machine's are.
const ENOMEM: u32 = 12;
const ENODATA: u32 = 61;
const EMSGSIZE: u32 = 90;
const ENOBUFS: u32 = 105;

impl Error {
    /// A transfer longer than LNet allows.
    pub const TOO_LONG: Self = Self::TooLong { limit: MAX_PAYLOAD };

    /// The status that tells a peer how a transfer ended.
    pub(crate) fn status(outcome: Result<u32, Self>) -> i32 {
        let errno = match outcome {
            Ok(bytes) => return bytes as i32,
            Err(Self::NoMatch) => ENODATA,
            Err(Self::TooManyFragments) => EMSGSIZE,
            Err(Self::Busy) => ENOBUFS,
            Err(Self::Remote { errno }) => errno,
            Err(_) => ENOMEM,
        };
        (errno as i32).wrapping_neg()
    }

    /// The reverse of [`Self::status`].
    pub(crate) fn outcome(status: i32) -> Result<u32, Self> {
        u32::try_from(status).map_err(|_| match status.unsigned_abs() {
            ENODATA => Self::NoMatch,
            EMSGSIZE => Self::TooManyFragments,
            ENOBUFS => Self::Busy,
            errno => Self::Remote { errno },
        })
    }
}

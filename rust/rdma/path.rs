// SPDX-License-Identifier: GPL-2.0

//! The ways to ports and groups.

use kernel::{fmt, prelude::*};

use crate::{Gid, SourceGid};

/// The way to a port or a group, on RoCE.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct RocePath {
    /// Its GID.
    pub destination: Gid,
    /// The MAC address of the next hop. The core fills this in only for userspace.
    pub mac: [u8; 6],
    /// The time to live.
    pub hop_limit: u8,
}

/// The way to a port or a group, on InfiniBand.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct InfinibandPath {
    /// Its GID.
    pub destination: Gid,
    /// Its LID, or that of the router to it.
    pub lid: u16,
    /// Which of our LIDs to send from. Only the bits in which those differ matter.
    pub source_lid: u16,
    /// The service level.
    pub service_level: u8,
    /// The highest rate, as an `enum ib_rate`.
    pub rate: u8,
    /// Whether packets need a global routing header, which holds the remaining fields.
    pub is_global: bool,
    /// How many routers they may cross.
    pub hop_limit: u8,
    /// The traffic class.
    pub traffic_class: u8,
    /// The flow label.
    pub flow_label: u32,
    /// The longest packet, as an `enum ib_mtu`.
    pub mtu: u8,
    /// How long a packet may be on its way: 4 us times two to this power.
    pub packet_lifetime: u8,
}

/// The way to a port or a group.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Path {
    /// From a RoCE port.
    Roce(RocePath),
    /// From an InfiniBand port.
    Infiniband(InfinibandPath),
}

impl Path {
    /// The path as verbs take it. That borrows the entry of `source`.
    pub(crate) fn attributes(&self, source: &SourceGid) -> Result<sys::rdma_ah_attr> {
        let port = &source.port;
        let mut raw = sys::rdma_ah_attr {
            port_num: port.number,
            ..Default::default()
        };
        let is_global = match self {
            Self::Roce(path) if port.is_roce_v2() => {
                raw.type_ = sys::RDMA_AH_ATTR_TYPE_ROCE;
                raw.__bindgen_anon_1.roce = sys::roce_ah_attr { dmac: path.mac };
                raw.grh.dgid = path.destination.to_raw();
                raw.grh.hop_limit = path.hop_limit;
                true
            }
            Self::Infiniband(path) if port.is_infiniband() => {
                raw.type_ = sys::RDMA_AH_ATTR_TYPE_IB;
                raw.__bindgen_anon_1.ib = sys::ib_ah_attr {
                    dlid: path.lid,
                    src_path_bits: path.source_lid as u8 & port.path_bits_mask()?,
                };
                raw.sl = path.service_level;
                raw.static_rate = path.rate;
                raw.grh.dgid = path.destination.to_raw();
                raw.grh.hop_limit = path.hop_limit;
                raw.grh.traffic_class = path.traffic_class;
                raw.grh.flow_label = path.flow_label;
                path.is_global || port.requires_routing_header()
            }
            _ => return Err(EAFNOSUPPORT),
        };
        if is_global {
            raw.ah_flags = sys::IB_AH_GRH as u8;
            raw.grh.sgid_attr = source.as_raw();
            raw.grh.sgid_index = source.index().try_into()?;
        }
        Ok(raw)
    }

    /// The path as the connection manager takes it. On RoCE, `mtu` is that of the link.
    pub(crate) fn record(
        &self,
        source: &SourceGid,
        pkey: u16,
        mtu: u32,
    ) -> Result<sys::sa_path_rec> {
        /// That of `rdma_cm`, which makes a sender wait half a second for an acknowledgement.
        const ROCE_PACKET_LIFETIME: u8 = 16;

        let mut raw = sys::sa_path_rec {
            sgid: source.gid().to_raw(),
            pkey: pkey.to_be(),
            reversible: 1,
            ..Default::default()
        };
        match self {
            Self::Roce(path) if source.port.is_roce_v2() => {
                raw.rec_type = sys::SA_PATH_REC_TYPE_ROCE_V2;
                raw.__bindgen_anon_1.roce = sys::sa_path_rec_roce {
                    route_resolved: true,
                    dmac: path.mac,
                };
                raw.dgid = path.destination.to_raw();
                raw.hop_limit = path.hop_limit;
                // SAFETY: There are no preconditions.
                raw.mtu = unsafe { sys::ib_mtu_int_to_enum(mtu.try_into()?) } as u8;
                raw.packet_life_time = ROCE_PACKET_LIFETIME;
            }
            Self::Infiniband(path) if source.port.is_infiniband() => {
                raw.rec_type = sys::SA_PATH_REC_TYPE_IB;
                raw.__bindgen_anon_1.ib = sys::sa_path_rec_ib {
                    dlid: path.lid.to_be(),
                    slid: path.source_lid.to_be(),
                    raw_traffic: 0,
                };
                raw.dgid = path.destination.to_raw();
                raw.sl = path.service_level;
                raw.rate = path.rate;
                raw.hop_limit = path.hop_limit;
                raw.traffic_class = path.traffic_class;
                raw.flow_label = path.flow_label.to_be();
                raw.mtu = path.mtu;
                raw.packet_life_time = path.packet_lifetime;
            }
            _ => return Err(EAFNOSUPPORT),
        }
        Ok(raw)
    }
}

impl fmt::Display for Path {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Roce(path) => {
                let [a, b, c, d, e, g] = path.mac;
                write!(f, "dmac {a:02x}:{b:02x}:{c:02x}:{d:02x}:{e:02x}:{g:02x}")
            }
            Self::Infiniband(path) => write!(f, "dlid {:#06x} sl {}", path.lid, path.service_level),
        }
    }
}

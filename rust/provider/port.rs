// SPDX-License-Identifier: GPL-2.0

//! The port: its attributes, tables, events and management agents.

use crate::{device::Device, errno, interrupt::Line, Provider};
use kernel::{prelude::*, sync::Arc};

/// The number of the only port.
pub(crate) const NUMBER: u32 = 1;

/// A management datagram.
pub type Mad = [u8; size_of::<sys::ib_mad>()];

/// A port, as consumers see it. Values are encoded as in the PortInfo attribute.
#[expect(missing_docs)]
pub struct PortAttributes {
    pub state: u8,
    pub physical_state: u8,
    pub capabilities: u32,
    pub subnet_prefix: u64,
    pub lid: u16,
    pub lmc: u8,
    pub sm_lid: u16,
    pub sm_sl: u8,
    pub subnet_timeout: u8,
    pub max_mtu: u8,
    pub active_mtu: u8,
    pub active_width: u8,
    pub active_speed: u8,
    pub virtual_lanes: u8,
    pub pkey_violations: u16,
    pub qkey_violations: u16,
    /// In bytes.
    pub max_message: u32,
}

/// A change that consumers must hear of.
#[derive(Clone, Copy)]
#[repr(u32)]
pub enum PortEvent {
    /// The port has become active.
    Active = sys::IB_EVENT_PORT_ACTIVE,
    /// The port is no longer active.
    Error = sys::IB_EVENT_PORT_ERR,
    /// The LID or LMC has changed.
    LidChange = sys::IB_EVENT_LID_CHANGE,
    /// The P_Key table has changed.
    PkeyChange = sys::IB_EVENT_PKEY_CHANGE,
    /// The subnet manager has a new address.
    SmChange = sys::IB_EVENT_SM_CHANGE,
    /// The subnet manager has forgotten all joins and subscriptions.
    ClientReregister = sys::IB_EVENT_CLIENT_REREGISTER,
    /// The GID table has changed.
    GidChange = sys::IB_EVENT_GID_CHANGE,
}

/// Tells consumers about the port, for as long as the adapter is registered.
pub struct PortEvents(pub(crate) Arc<Line>);

impl PortEvents {
    /// Sends an event. Any context may call this.
    pub fn raise(&self, event: PortEvent) {
        self.0.raise(event as u32);
    }
}

pub(crate) fn install<P: Provider>(operations: &mut sys::ib_device_ops) {
    operations.get_port_immutable = Some(immutable::<P>);
    operations.query_port = Some(query::<P>);
    operations.modify_port = Some(modify::<P>);
    operations.query_gid = Some(query_gid::<P>);
    operations.query_pkey = Some(query_pkey::<P>);
    operations.process_mad = Some(process_mad::<P>);
}

/// # Safety
///
/// Only for the RDMA core to call.
unsafe extern "C" fn immutable<P: Provider>(
    device: *mut sys::ib_device,
    _port: u32,
    out: *mut sys::ib_port_immutable,
) -> c_int {
    // SAFETY: The core passes our device, and a structure for us to fill.
    let (device, out) = unsafe { (Device::<P>::from_raw(device), &mut *out) };
    out.pkey_tbl_len = device.description.pkeys.into();
    out.gid_tbl_len = device.description.gids.into();
    out.core_cap_flags = sys::RS_RDMA_CORE_PORT_IBA_IB;
    out.max_mad_size = size_of::<Mad>() as u32;
    0
}

/// # Safety
///
/// Only for the RDMA core to call.
unsafe extern "C" fn query<P: Provider>(
    device: *mut sys::ib_device,
    _port: u32,
    out: *mut sys::ib_port_attr,
) -> c_int {
    // SAFETY: The core passes our device, and a zeroed structure for us to fill.
    let (device, out) = unsafe { (Device::<P>::from_raw(device), &mut *out) };
    errno(device.provider.port().map(|port| {
        out.state = port.state.into();
        out.phys_state = port.physical_state;
        out.port_cap_flags = port.capabilities;
        out.subnet_prefix = port.subnet_prefix;
        out.lid = port.lid.into();
        out.lmc = port.lmc;
        out.sm_lid = port.sm_lid.into();
        out.sm_sl = port.sm_sl;
        out.subnet_timeout = port.subnet_timeout;
        out.max_mtu = port.max_mtu.into();
        out.active_mtu = port.active_mtu.into();
        out.active_width = port.active_width;
        out.active_speed = port.active_speed.into();
        out.max_vl_num = port.virtual_lanes;
        out.bad_pkey_cntr = port.pkey_violations.into();
        out.qkey_viol_cntr = port.qkey_violations.into();
        out.max_msg_sz = port.max_message;
        out.gid_tbl_len = device.description.gids.into();
        out.pkey_tbl_len = device.description.pkeys;
    }))
}

/// # Safety
///
/// Only for the RDMA core to call.
unsafe extern "C" fn modify<P: Provider>(
    device: *mut sys::ib_device,
    _port: u32,
    mask: c_int,
    change: *mut sys::ib_port_modify,
) -> c_int {
    if mask != 0 {
        return EOPNOTSUPP.to_errno();
    }
    // SAFETY: The core passes our device, and a change for us to read.
    let (device, change) = unsafe { (Device::<P>::from_raw(device), &*change) };
    let (set, clear) = (change.set_port_cap_mask, change.clr_port_cap_mask);
    errno(device.provider.change_capabilities(set, clear))
}

/// # Safety
///
/// Only for the RDMA core to call.
unsafe extern "C" fn query_gid<P: Provider>(
    device: *mut sys::ib_device,
    _port: u32,
    index: c_int,
    out: *mut sys::ib_gid,
) -> c_int {
    // SAFETY: The core passes our device, and a GID for us to fill.
    let (device, out) = unsafe { (Device::<P>::from_raw(device), &mut *out) };
    let gid = device.provider.gid(index as usize);
    errno(gid.map(|gid| out.raw = gid.to_be_bytes()))
}

/// # Safety
///
/// Only for the RDMA core to call.
unsafe extern "C" fn query_pkey<P: Provider>(
    device: *mut sys::ib_device,
    _port: u32,
    index: u16,
    out: *mut u16,
) -> c_int {
    // SAFETY: The core passes our device, and a P_Key for us to fill.
    let (device, out) = unsafe { (Device::<P>::from_raw(device), &mut *out) };
    errno(device.provider.pkey(index.into()).map(|pkey| *out = pkey))
}

/// # Safety
///
/// Only for the RDMA core to call.
unsafe extern "C" fn process_mad<P: Provider>(
    device: *mut sys::ib_device,
    _flags: c_int,
    _port: u32,
    _completion: *const sys::ib_wc,
    _route: *const sys::ib_grh,
    request: *const sys::ib_mad,
    response: *mut sys::ib_mad,
    _response_size: *mut usize,
    _response_pkey_index: *mut u16,
) -> c_int {
    // SAFETY: The core passes our device, and a whole datagram.
    let (device, mut mad) = unsafe { (Device::<P>::from_raw(device), *request.cast::<Mad>()) };
    if !device.provider.answer(&mut mad) {
        return sys::IB_MAD_RESULT_SUCCESS as c_int;
    }
    // SAFETY: The core passes room for a whole datagram.
    unsafe { response.cast::<Mad>().write(mad) };
    (sys::IB_MAD_RESULT_SUCCESS | sys::IB_MAD_RESULT_REPLY) as c_int
}

// SPDX-License-Identifier: GPL-2.0

//! The files that `ib_ipoib` has in `/sys/class/net/NAME`.

use kernel::{
    prelude::*,
    str::{parse_int::ParseInt, BStr, CString},
    sync::Arc,
};
use netdev::{
    sysfs::{is_network_administrator, File},
    Blank, Refusal, Rtnl,
};

use super::{children::Origin, Interface};
use crate::wire;

static PKEY: File<Interface> = File::new(c"pkey", Some(show_pkey), None);
static MODE: File<Interface> = File::new(c"mode", Some(show_mode), Some(store_mode));
static UMCAST: File<Interface> = File::new(c"umcast", Some(show_umcast), Some(store_umcast));
static PARENT: File<Interface> = File::new(c"parent", Some(show_parent), None);
static CREATE_CHILD: File<Interface> = File::new(c"create_child", None, Some(create_child));
static DELETE_CHILD: File<Interface> = File::new(c"delete_child", None, Some(delete_child));

static OF_PORT: [&File<Interface>; 5] = [&PKEY, &MODE, &UMCAST, &CREATE_CHILD, &DELETE_CHILD];
static OF_CHILD: [&File<Interface>; 4] = [&PKEY, &MODE, &UMCAST, &PARENT];

pub(super) fn files(origin: Origin) -> &'static [&'static File<Interface>] {
    match origin {
        Origin::Port => &OF_PORT,
        Origin::Netlink | Origin::Sysfs => &OF_CHILD,
    }
}

fn show_pkey(interface: &Interface) -> Result<CString> {
    CString::try_from_fmt(fmt!("{:#06x}", interface.pkey()))
}

fn mode_name(is_connected: bool) -> &'static str {
    if is_connected {
        "connected"
    } else {
        "datagram"
    }
}

fn show_mode(interface: &Interface) -> Result<CString> {
    CString::try_from_fmt(fmt!("{}", mode_name(interface.is_connected())))
}

fn store_mode(interface: &Arc<Interface>, text: &str) -> Result<(), Refusal> {
    let mode = [false, true]
        .into_iter()
        .find(|&mode| text.eq_ignore_ascii_case(mode_name(mode)))
        .ok_or(Refusal(EINVAL, c"mode takes 'datagram' or 'connected'"))?;
    let netdev = &interface.netdev;
    netdev.with_rtnl_in_sysfs(|rtnl| Some(interface.set_connected(rtnl, mode)))?
}

fn show_umcast(interface: &Interface) -> Result<CString> {
    CString::try_from_fmt(fmt!("{}", u8::from(interface.umcast())))
}

fn store_umcast(interface: &Arc<Interface>, text: &str) -> Result<(), Refusal> {
    let value = <u32 as ParseInt>::from_str(BStr::from_bytes(text.as_bytes()));
    interface.set_umcast(value.map_err(|_| Refusal(EINVAL, c"umcast takes 0 or 1"))? != 0);
    Ok(())
}

fn show_parent(interface: &Interface) -> Result<CString> {
    let parent = interface.netdev.parent().ok_or(ENODEV)?;
    CString::try_from_fmt(fmt!("{}", parent.netdev.name()))
}

/// The P_Key of a request to make or delete a child, which only an administrator may do.
fn requested_pkey(text: &str) -> Result<u16, Refusal> {
    if !is_network_administrator() {
        return Err(EPERM.into());
    }
    <u16 as ParseInt>::from_str(BStr::from_bytes(text.as_bytes()))
        .map_err(|_| Refusal(EINVAL, c"a P_Key is a number up to 0xffff, such as 0x8001"))
}

/// The child that `create_child` has made in a partition.
fn child_in(parent: &Interface, rtnl: &Rtnl, pkey: u16) -> Option<Arc<Interface>> {
    let mut children = parent.netdev.children(rtnl);
    children.find(|child| child.origin == Origin::Sysfs && child.pkey() == pkey)
}

/// As much of the parent's name as leaves room for the P_Key, as that was written.
fn blank_child(parent: &Interface, pkey: u16) -> Result<Blank<Interface>> {
    let mut name = KVec::new();
    for &byte in parent.netdev.name().as_bytes().iter().take(10) {
        name.push(byte, GFP_KERNEL)?;
    }
    let suffix = CString::try_from_fmt(fmt!(".{pkey:04x}"))?;
    name.extend_from_slice(suffix.to_bytes_with_nul(), GFP_KERNEL)?;
    Blank::new(CStr::from_bytes_with_nul(&name).map_err(|_| EINVAL)?)
}

fn create_child(parent: &Arc<Interface>, text: &str) -> Result<(), Refusal> {
    let pkey = requested_pkey(text)?;
    let create = |rtnl: &Rtnl| {
        // As in `ib_ipoib`, a P_Key without the full member's bit is never a duplicate.
        if pkey == parent.pkey() || child_in(parent, rtnl, pkey).is_some() {
            return Err(Refusal(
                ENOTUNIQ,
                c"create_child: that partition has an interface",
            ));
        }
        parent.create_child(rtnl, blank_child(parent, pkey)?, Origin::Sysfs, pkey)?;
        Ok(())
    };
    parent
        .netdev
        .with_rtnl_in_sysfs(|rtnl| Some(create(rtnl)))?
}

/// Another thread removes the child. That ends with waiting for its worker, which may be waiting
/// for the RTNL, whose holder may be waiting for this write in order to remove the parent.
fn delete_child(parent: &Arc<Interface>, text: &str) -> Result<(), Refusal> {
    let (netdev, pkey) = (&parent.netdev, wire::full_pkey(requested_pkey(text)?));
    let child = netdev
        .with_rtnl_in_sysfs(|rtnl| Some(pkey.and_then(|pkey| child_in(parent, rtnl, pkey))))?
        .ok_or(Refusal(
            ENODEV,
            c"delete_child: create_child has made no child with that P_Key",
        ))?;
    let doomed = child.clone();
    parent.common.deletions.try_spawn(GFP_KERNEL, move || {
        Rtnl::with(|rtnl| doomed.netdev.unregister_child(rtnl));
    })?;
    // The child goes even if the wait is cut short, so the write must not be restarted.
    let _ = netdev.with_rtnl_in_sysfs(|rtnl| (!child.netdev.is_staying(rtnl)).then_some(()));
    Ok(())
}

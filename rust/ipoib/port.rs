// SPDX-License-Identifier: GPL-2.0

//! Giving a port its interface.

use kernel::{prelude::*, sync::Arc};
use netdev::{kind::LinkKind, Blank, Placement, Registration, Rtnl};
use rdma::Port;

use crate::{
    interface::{Interface, Lineage, Services},
    Common,
};

/// Dropping the result removes the interface, and its children.
pub(crate) fn attach(
    port: &Port,
    common: &Arc<Common>,
    kind: Option<Arc<LinkKind<Interface>>>,
) -> Result<Registration<Interface>> {
    let (attributes, blank) = (port.query()?, Blank::new(c"ib%d")?);
    let (services, interface) =
        Services::with_interface(common, port, attributes, blank, Lineage::PORT)?;
    Rtnl::with(|rtnl| interface.follow(rtnl));

    let namespace = match port.netdev() {
        Some(underlay) => Rtnl::with(|rtnl| underlay.namespace(rtnl)),
        None => port.device().namespace(),
    };
    let placement = Placement {
        namespace: namespace.ok_or(ENODEV)?,
        parent: port.device().parent(),
        port: port.number().saturating_sub(1).try_into()?,
    };
    let registration = Registration::new(interface.clone(), placement, kind)?;
    services.start(&interface)?;
    Ok(registration)
}

// SPDX-License-Identifier: GPL-2.0

//! The `ipoib` kind of link. Its attributes are `IFLA_IPOIB_PKEY`, `_MODE` and `_UMCAST`.

use kernel::{prelude::*, sync::Arc};
use netdev::{
    kind::{Kind, Request, ATTRIBUTES},
    Blank, Refusal, Rtnl,
};

use super::{children::Origin, Interface};
use crate::wire;

fn is_connected(mode: u16) -> Result<bool, Refusal> {
    match mode {
        0 | 1 => Ok(mode == 1),
        _ => Err(Refusal(
            EINVAL,
            c"the mode is 0 for datagram or 1 for connected",
        )),
    }
}

impl Kind for Interface {
    const KIND: &'static CStr = c"ipoib";

    fn add_child(
        self: &Arc<Self>,
        rtnl: &Rtnl,
        blank: Blank<Self>,
        [pkey, mode, umcast]: Request,
    ) -> Result<(), Refusal> {
        mode.map(is_connected).transpose()?;
        let mtu = blank.requested_mtu();
        let child = self.create_child(rtnl, blank, Origin::Netlink, pkey.unwrap_or(self.pkey()))?;
        child.change(rtnl, [None, mode, umcast])?;
        // `ib_ipoib` ignores an MTU here, so one that does not fit must not fail the request.
        if let Some(mtu) = mtu {
            let _ = child.netdev.set_mtu(rtnl, mtu);
        }
        Ok(())
    }

    fn change(self: &Arc<Self>, rtnl: &Rtnl, [pkey, mode, umcast]: Request) -> Result<(), Refusal> {
        // Network managers send back every attribute, changed or not.
        if pkey.is_some_and(|pkey| wire::full_pkey(pkey) != Some(self.pkey())) {
            return Err(Refusal(
                EOPNOTSUPP,
                c"the P_Key cannot be changed: make another child",
            ));
        }
        if let Some(mode) = mode {
            self.set_connected(rtnl, is_connected(mode)?)?;
        }
        if let Some(umcast) = umcast {
            self.set_umcast(umcast != 0);
        }
        Ok(())
    }

    fn attributes(&self) -> [u16; ATTRIBUTES] {
        [
            self.pkey(),
            self.is_connected().into(),
            self.umcast().into(),
        ]
    }
}

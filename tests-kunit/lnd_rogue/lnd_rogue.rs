// SPDX-License-Identifier: GPL-2.0

//! An o2iblnd peer that misbehaves, for tests. As it loads it plays each trick on a connection of
//! its own, and logs how the other side took it.

#![forbid(unsafe_code)]

use channel::{Endpoint, Options};
use core::net::SocketAddrV4;
use kernel::{
    new_mutex,
    prelude::*,
    sync::{Arc, Mutex},
};
use lnd_proto::Nid;
use netdev::lower::{LowerDevice, Namespace};
use rdma::{
    client::{Client, ConnectRequest, Registration},
    Device,
};
use support::{flags::Flags, work::Worker};

mod call;
mod tricks;

module! {
    type: Rogue,
    name: "lnd_rogue",
    description: "Misbehaving peer for testing lnd_rs",
    license: "GPL",
}

support::parameters! {
    namespace_fd = -1, "The network namespace to dial from";
    me: Text = c"", "The NID to dial from";
    peer: Text = c"", "The NID to dial";
}

struct Adapters(Arc<Mutex<KVec<Arc<Device>>>>);

impl Client for Adapters {
    const NAME: &'static CStr = c"lnd_rogue";
    type Attachment = ();

    fn attach(&self, device: &Arc<Device>) -> Result {
        Ok(self.0.lock().push(device.clone(), GFP_KERNEL)?)
    }

    fn find_netdev((): &(), _: &ConnectRequest) -> Option<LowerDevice> {
        None
    }
}

fn nid(text: &CStr) -> Result<Nid> {
    text.to_str()
        .ok()
        .and_then(|it| it.parse().ok())
        .ok_or(EINVAL)
}

fn play(adapters: &[Arc<Device>]) -> Result {
    let ends = (nid(me.get())?, nid(peer.get())?);
    let options = Options {
        retry_count: 7,
        rnr_retry_count: 6,
        tos: None,
        use_privileged_port: false,
    };
    let waker = Worker::new(kernel::static_lock_class!())?.waker();
    let endpoint = Endpoint::new(
        (
            Namespace::from_fd(namespace_fd.get())?,
            SocketAddrV4::new(ends.0.address(), 987),
        ),
        adapters,
        options,
        (Flags::new(1, waker.clone())?, waker),
    )?;
    tricks::play_all(&endpoint, ends).map_err(|error| {
        pr_err!("{}\n", format_args!("{error}"));
        EIO
    })
}

struct Rogue;

impl kernel::Module for Rogue {
    fn init(_: &'static ThisModule) -> Result<Self> {
        let adapters = Arc::pin_init(new_mutex!(KVec::new()), GFP_KERNEL)?;
        let _client = Registration::new(Adapters(adapters.clone()))?;
        let adapters = core::mem::take(&mut *adapters.lock());
        play(&adapters).map(|()| Self)
    }
}

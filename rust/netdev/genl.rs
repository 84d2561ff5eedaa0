// SPDX-License-Identifier: GPL-2.0

//! A generic netlink family that reads its own attributes, and may answer long after the request.

use kernel::{
    bindings, container_of, error::to_result, prelude::*, sync::Arc, types::Opaque, ThisModule,
};

use crate::lower::Namespace;

const VERSION: u8 = 1;

/// What serves requests, in every network namespace.
pub trait Family: Send + Sync + 'static {
    /// Its name, of up to 15 bytes.
    const NAME: &'static CStr;
    /// What it can be asked.
    const COMMANDS: &'static [u8];

    /// Whether a command can be given without `CAP_NET_ADMIN`.
    fn is_public(command: u8) -> bool;

    /// Takes a request, in its sender's task. Several can run at once.
    fn handle(&self, command: u8, attributes: &[u8], requester: Requester);
}

/// The socket that a request came from.
pub struct Requester {
    namespace: Namespace,
    family: c_int,
    port: u32,
    sequence: u32,
}

impl Requester {
    /// Where it is.
    pub fn namespace(&self) -> &Namespace {
        &self.namespace
    }

    /// Sends it a message, without waiting. The error is `ECONNREFUSED` if it has been closed.
    pub fn answer(&self, command: u8, attributes: &[u8]) -> Result {
        let header = [command, VERSION, 0, 0];
        let len = header.len() + attributes.len();
        let payload = len.try_into()?;
        // SAFETY: The packet is ours until it is freed or sent, and `nlmsg_put` has made room for
        // `len` bytes if it succeeds. We hold the namespace.
        unsafe {
            let packet = sys::nlmsg_new(len, bindings::GFP_KERNEL);
            if packet.is_null() {
                return Err(ENOMEM);
            }
            let message = sys::nlmsg_put(packet, self.port, self.sequence, self.family, payload, 0);
            if message.is_null() {
                sys::nlmsg_free(packet);
                return Err(EMSGSIZE);
            }
            let data = sys::nlmsg_data(message).cast::<u8>();
            data.copy_from_nonoverlapping(header.as_ptr(), header.len());
            let data = data.add(header.len());
            data.copy_from_nonoverlapping(attributes.as_ptr(), attributes.len());
            to_result(sys::genlmsg_unicast(
                self.namespace.as_raw(),
                packet,
                self.port,
            ))
        }
    }
}

#[pin_data]
struct Registered<T> {
    #[pin]
    raw: Opaque<sys::genl_family>,
    operations: KVec<sys::genl_small_ops>,
    family: Arc<T>,
}

/// A registered family. Dropping it waits for the requests that are being handled.
pub struct Registration<T: Family>(Pin<KBox<Registered<T>>>);

// SAFETY: A family can be unregistered from any thread, and `T` is `Send + Sync`.
unsafe impl<T: Family> Send for Registration<T> {}
// SAFETY: The type has no methods that take `&self`.
unsafe impl<T: Family> Sync for Registration<T> {}

impl<T: Family> Registration<T> {
    /// Starts serving requests.
    pub fn new(module: &'static ThisModule, family: Arc<T>) -> Result<Self> {
        let mut operations = KVec::with_capacity(T::COMMANDS.len(), GFP_KERNEL)?;
        for &cmd in T::COMMANDS {
            operations.push_within_capacity(sys::genl_small_ops {
                doit: Some(Self::handle),
                cmd,
                flags: u8::from(!T::is_public(cmd)) * sys::GENL_ADMIN_PERM as u8,
                ..Default::default()
            })?;
        }
        let mut raw = sys::genl_family {
            version: VERSION.into(),
            small_ops: operations.as_ptr(),
            n_small_ops: operations.len().try_into()?,
            // The core would refuse every attribute of a later command, as we give it no policy.
            resv_start_op: u8::MAX,
            module: module.as_ptr().cast(),
            ..Default::default()
        };
        let name = T::NAME.to_bytes_with_nul();
        let place = raw.name.get_mut(..name.len()).ok_or(EINVAL)?;
        place.copy_from_slice(name);
        raw.set_netnsok(1);
        raw.set_parallel_ops(1);

        let registered = Registered {
            raw: Opaque::new(raw),
            operations,
            family,
        };
        let registered = KBox::pin(registered, GFP_KERNEL)?;
        // SAFETY: The structure is pinned and owns its operations, and `drop` unregisters it.
        to_result(unsafe { sys::genl_register_family(registered.raw.get()) })?;
        Ok(Self(registered))
    }

    /// # Safety
    ///
    /// Only for the core to call, as the `doit` of a family that `new` has registered.
    unsafe extern "C" fn handle(_: *mut sys::sk_buff, info: *mut sys::genl_info) -> c_int {
        // SAFETY: The core lends all of these, has checked the message's length, and holds off
        // unregistration.
        let (info, registered, attributes, namespace) = unsafe {
            let (header, raw) = ((*info).genlhdr, Opaque::cast_from((*info).family));
            let len = usize::try_from(sys::genlmsg_len(header)).unwrap_or(0);
            (
                &*info,
                &*container_of!(raw, Registered<T>, raw),
                core::slice::from_raw_parts(sys::genlmsg_data(header).cast(), len),
                Namespace::from_raw(sys::genl_info_net(info)),
            )
        };
        let Some(namespace) = namespace else {
            return ENODEV.to_errno();
        };
        // SAFETY: As above. The id is fixed at registration.
        let (family, command) = unsafe { ((*info.family).id, (*info.genlhdr).cmd) };
        let requester = Requester {
            namespace,
            family,
            port: info.snd_portid,
            sequence: info.snd_seq,
        };
        registered.family.handle(command, attributes, requester);
        0
    }
}

impl<T: Family> Drop for Registration<T> {
    fn drop(&mut self) {
        // SAFETY: `new` registered it.
        unsafe { sys::genl_unregister_family(self.0.raw.get()) };
    }
}

// SPDX-License-Identifier: GPL-2.0

//! Tracepoints on a transmit queue. A module that calls these links `sys/trace.c`.

use crate::TxQueue;

/// As `kernel::declare_trace!`, which finds only the kernel's own tracepoints.
macro_rules! tracepoints {
    ($($(#[$doc:meta])* $function:ident = $name:ident($($argument:ident: $type:ty),*);)*) => {$(
        $(#[$doc])*
        #[inline(always)]
        #[cfg_attr(not(CONFIG_TRACEPOINTS), expect(unused_variables))]
        pub fn $function(queue: &TxQueue, $($argument: $type),*) {
            #[cfg(CONFIG_TRACEPOINTS)]
            kernel::macros::paste! {{
                #[allow(improper_ctypes)]
                extern "C" {
                    static [<__tracepoint_ $name>]: kernel::bindings::tracepoint;
                    fn [<rust_do_trace_ $name>](device: *const sys::net_device, $($argument: $type),*);
                }
                // SAFETY: C defines the key, and the function with these arguments. The device
                // outlives the lock on its queue.
                unsafe {
                    if kernel::jump_label::static_branch_unlikely!(
                        [<__tracepoint_ $name>],
                        kernel::bindings::tracepoint,
                        key
                    ) {
                        [<rust_do_trace_ $name>](queue.device(), $($argument),*);
                    }
                }
            }}
        }
    )*};
}

tracepoints! {
    /// A chain of requests has been posted.
    post = ipoib_rs_post(qpn: u32, first: u32, count: u32, signaled: bool);
    /// A completion has retired requests.
    completion = ipoib_rs_completion(qpn: u32, last: u32, retired: u32, succeeded: bool);
    /// The queue has stopped.
    stop = ipoib_rs_stop();
    /// It has woken.
    wake = ipoib_rs_wake();
}

// SPDX-License-Identifier: GPL-2.0

//! Module parameters that show in sysfs, which those of `module!` do not.

use kernel::{
    bindings,
    module_param::KernelParam,
    prelude::*,
    str::as_char_ptr_in_const_context,
    sync::atomic::{Atomic, Relaxed},
};

/// An integer parameter, declared by [`parameters!`](crate::parameters).
pub struct Parameter(Atomic<i32>);

impl Parameter {
    #[doc(hidden)]
    pub const fn new(default: i32) -> Self {
        Self(Atomic::new(default))
    }

    /// The value given at load, unless [`Self::set`] has replaced it.
    pub fn get(&self) -> i32 {
        self.0.load(Relaxed)
    }

    /// Replaces the value, so that sysfs shows the one in effect.
    pub fn set(&self, value: i32) {
        self.0.store(value, Relaxed);
    }

    #[doc(hidden)]
    pub const fn entry(&'static self, name: &'static CStr) -> KernelParam {
        KernelParam::new(bindings::kernel_param {
            name: as_char_ptr_in_const_context(name),
            mod_: &raw mut bindings::__this_module,
            ops: &raw const bindings::param_ops_int,
            perm: 0o444,
            level: -1,
            flags: 0,
            __bindgen_anon_1: bindings::kernel_param__bindgen_ty_1 {
                arg: self.0.as_ptr().cast(),
            },
        })
    }
}

#[doc(hidden)]
pub const fn to_array<const N: usize>(text: &str) -> [u8; N] {
    let mut array = [0; N];
    let mut index = 0;
    while index < text.len() {
        array[index] = text.as_bytes()[index];
        index += 1;
    }
    array
}

/// Declares a static [`Parameter`] for each `name = default, "description";`.
#[macro_export]
macro_rules! parameters {
    ($($name:ident = $default:expr, $description:literal;)+) => {$(
        #[doc = $description]
        #[allow(non_upper_case_globals)]
        pub(crate) static $name: $crate::param::Parameter = $crate::param::Parameter::new($default);

        const _: () = {
            #[link_section = "__param"]
            #[used(compiler)]
            static ENTRY: ::kernel::module_param::KernelParam =
                $name.entry(::kernel::c_str!(stringify!($name)));

            const TEXT: &str = concat!(
                "parmtype=", stringify!($name), ":int\0",
                "parm=", stringify!($name), ":", $description, "\0",
            );
            #[link_section = ".modinfo"]
            #[used(compiler)]
            static INFO: [u8; TEXT.len()] = $crate::param::to_array(TEXT);
        };
    )+};
}

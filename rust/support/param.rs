// SPDX-License-Identifier: GPL-2.0

//! Module parameters that show in sysfs, which those of `module!` do not.
//!
//! They are read-only there, so C writes one only while the module loads, before any Rust runs.

use kernel::{
    bindings,
    module_param::KernelParam,
    prelude::*,
    str::as_char_ptr_in_const_context,
    sync::atomic::{Atomic, Relaxed},
};

/// The kind of a parameter: how C parses it, and where it puts it.
const fn entry(
    name: &'static CStr,
    ops: *const bindings::kernel_param_ops,
    arg: *mut c_void,
) -> KernelParam {
    KernelParam::new(bindings::kernel_param {
        name: as_char_ptr_in_const_context(name),
        mod_: &raw mut bindings::__this_module,
        ops,
        perm: 0o444,
        level: -1,
        flags: 0,
        __bindgen_anon_1: bindings::kernel_param__bindgen_ty_1 { arg },
    })
}

/// An integer parameter.
pub struct Parameter(Atomic<i32>);

impl Parameter {
    #[doc(hidden)]
    pub const fn new(default: i32) -> Self {
        Self(Atomic::new(default))
    }

    #[doc(hidden)]
    pub const fn entry(&'static self, name: &'static CStr) -> KernelParam {
        entry(
            name,
            &raw const bindings::param_ops_int,
            self.0.as_ptr().cast(),
        )
    }

    /// The value given at load, unless [`Self::set`] has replaced it.
    pub fn get(&self) -> i32 {
        self.0.load(Relaxed)
    }

    /// Replaces the value, so that sysfs shows the one in effect.
    pub fn set(&self, value: i32) {
        self.0.store(value, Relaxed);
    }
}

/// A parameter that is on or off.
pub struct Switch(Atomic<bool>);

impl Switch {
    #[doc(hidden)]
    pub const fn new(default: bool) -> Self {
        Self(Atomic::new(default))
    }

    #[doc(hidden)]
    pub const fn entry(&'static self, name: &'static CStr) -> KernelParam {
        entry(
            name,
            &raw const bindings::param_ops_bool,
            self.0.as_ptr().cast(),
        )
    }

    /// The value.
    pub fn get(&self) -> bool {
        self.0.load(Relaxed)
    }
}

/// A string parameter.
pub struct Text(Atomic<*mut c_char>);

impl Text {
    #[doc(hidden)]
    pub const fn new(default: &'static CStr) -> Self {
        Self(Atomic::new(
            as_char_ptr_in_const_context(default).cast_mut(),
        ))
    }

    #[doc(hidden)]
    pub const fn entry(&'static self, name: &'static CStr) -> KernelParam {
        entry(
            name,
            &raw const bindings::param_ops_charp,
            self.0.as_ptr().cast(),
        )
    }

    /// The value.
    pub fn get(&self) -> &CStr {
        // SAFETY: It is the default, or a copy that C keeps until the module has exited.
        unsafe { CStr::from_char_ptr(self.0.load(Relaxed)) }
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

/// Declares a static [`Parameter`] for each `name = default, "description";`. After the name,
/// `: Switch` or `: Text` makes it one of those.
#[macro_export]
macro_rules! parameters {
    (@kind [] $($rest:tt)+) => { $crate::parameters!(@declare Parameter "int" $($rest)+); };
    (@kind [Switch] $($rest:tt)+) => { $crate::parameters!(@declare Switch "bool" $($rest)+); };
    (@kind [Text] $($rest:tt)+) => { $crate::parameters!(@declare Text "charp" $($rest)+); };
    (@declare $kind:ident $c_type:literal $name:ident $default:expr, $description:literal) => {
        #[doc = $description]
        #[allow(non_upper_case_globals)]
        pub(crate) static $name: $crate::param::$kind = $crate::param::$kind::new($default);

        const _: () = {
            #[link_section = "__param"]
            #[used(compiler)]
            static ENTRY: ::kernel::module_param::KernelParam =
                $name.entry(::kernel::c_str!(stringify!($name)));

            const TEXT: &str = concat!(
                "parmtype=", stringify!($name), ":", $c_type, "\0",
                "parm=", stringify!($name), ":", $description, "\0",
            );
            #[link_section = ".modinfo"]
            #[used(compiler)]
            static INFO: [u8; TEXT.len()] = $crate::param::to_array(TEXT);
        };
    };
    ($($name:ident $(: $kind:ident)? = $default:expr, $description:literal;)+) => {
        $($crate::parameters!(@kind [$($kind)?] $name $default, $description);)+
    };
}

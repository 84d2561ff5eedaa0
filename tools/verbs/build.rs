// SPDX-License-Identifier: GPL-2.0

//! Generates the bindings, and C functions that stand in for the inline ones.

use std::{env, error::Error, path::PathBuf};

const FUNCTIONS: &str = "\
    ibv_(query_device|(de)?alloc_(pd|mw)|(de)?reg_mr|bind_mw|(create|destroy)_(cq|comp_channel)\
    |req_notify_cq|get_cq_event|ack_cq_events|poll_cq|wc_status_str|post_(send|recv))\
    |rdma_((create|destroy)_(event_channel|id|qp)|(get|ack)_cm_event|bind_addr|listen\
    |resolve_(addr|route)|connect|accept|reject|notify|disconnect)";
const TYPES: &str = "ibv_(access|device_cap|send|wc)_flags";

fn main() -> Result<(), Box<dyn Error>> {
    let out = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"));
    bindgen::builder()
        .header("bindings.h")
        .allowlist_function(FUNCTIONS)
        .allowlist_type(TYPES)
        .prepend_enum_name(false)
        .generate_comments(false)
        .layout_tests(false)
        .derive_default(true)
        .wrap_unsafe_ops(true)
        .wrap_static_fns(true)
        .wrap_static_fns_path(out.join("inline"))
        .generate()?
        .write_to_file(out.join("bindings.rs"))?;
    cc::Build::new()
        .file(out.join("inline.c"))
        .include(".")
        .compile("inline");
    println!("cargo::rerun-if-changed=bindings.h");
    println!("cargo::rustc-link-lib=ibverbs");
    println!("cargo::rustc-link-lib=rdmacm");
    Ok(())
}

// SPDX-License-Identifier: GPL-2.0

//! Generates the bindings, and C functions that stand in for the inline ones.

use std::{env, path::PathBuf, process::Command};

const FUNCTIONS: &str = "\
    ibv_(query_device|(de)?alloc_(pd|mw)|(de)?reg_mr|bind_mw|(create|destroy)_(cq|comp_channel)\
    |req_notify_cq|get_cq_event|ack_cq_events|poll_cq|wc_status_str|post_(send|recv))\
    |rdma_((create|destroy)_(event_channel|id|qp)|(get|ack)_cm_event|bind_addr|listen\
    |resolve_(addr|route)|connect|accept|reject|notify|disconnect)";
const TYPES: &str = "ibv_(access|device_cap|send|wc)_flags";

fn main() {
    let out = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"));
    let status = Command::new("bindgen")
        .args(["bindings.h", "--no-prepend-enum-name", "--no-doc-comments"])
        .args(["--no-layout-tests", "--with-derive-default"])
        .args(["--allowlist-function", FUNCTIONS, "--allowlist-type", TYPES])
        .args(["--wrap-static-fns", "--wrap-static-fns-path"])
        .arg(out.join("inline"))
        .arg("--output")
        .arg(out.join("bindings.rs"))
        .status();
    assert!(status.expect("bindgen must be installed").success());
    cc::Build::new()
        .file(out.join("inline.c"))
        .include(".")
        .compile("inline");
    println!("cargo::rerun-if-changed=bindings.h");
    println!("cargo::rustc-link-lib=ibverbs");
    println!("cargo::rustc-link-lib=rdmacm");
}

// SPDX-License-Identifier: GPL-2.0

//! Raw bindings to the networking and RDMA subsystems.
//!
//! `kernel::bindings` has only placeholders for `net_device` and its relatives, so these
//! bindings are self-contained. Where the two meet, pointers are cast.

#![allow(
    clippy::all,
    clippy::cast_lossless,
    clippy::ptr_as_ptr,
    clippy::ref_as_ptr,
    clippy::undocumented_unsafe_blocks,
    improper_ctypes,
    missing_docs,
    non_camel_case_types,
    non_snake_case,
    non_upper_case_globals,
    unreachable_pub,
    unsafe_op_in_unsafe_fn
)]

include!(env!("SYS_BINDINGS"));

type __kernel_size_t = usize;
type __kernel_ssize_t = isize;

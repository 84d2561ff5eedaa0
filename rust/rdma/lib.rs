// SPDX-License-Identifier: GPL-2.0

//! Safe abstractions for consumers of RDMA verbs.

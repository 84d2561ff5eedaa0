// SPDX-License-Identifier: GPL-2.0

//! The protocol on a fabric in memory. Every test is seeded, and none reads the real clock.

mod codec;
mod connections;
mod control;
mod foreign;
mod fuzz;
mod gangs;
mod limits;
mod malformed;
mod rig;
mod scheduler;
mod schedules;
mod selftest;

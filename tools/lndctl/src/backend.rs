// SPDX-License-Identifier: GPL-2.0

//! Where requests go.

use std::{fmt, time::Instant};

use anyhow::Result;
use lnd_proto::control::{Cursor, Failure, Report, Request};

/// A node, or the kernel with all of its nodes.
pub trait Backend {
    /// Starts a request, and returns the number that its reports will carry.
    fn submit(&mut self, request: &Request) -> Result<u32>;

    /// Waits for the next report, unless the deadline comes first.
    fn next_report(&mut self, deadline: Option<Instant>) -> Result<Option<(u32, Report)>>;

    /// What the node has asked of its device, if it counts that.
    fn verbs(&self) -> Option<serde_json::Value> {
        None
    }

    /// Runs one request to its end, giving `each` the reports before that.
    fn call(&mut self, request: &Request, each: &mut dyn FnMut(Report)) -> Result<Cursor> {
        let ours = self.submit(request)?;
        loop {
            match self.next_report(None)?.filter(|it| it.0 == ours) {
                Some((_, Report::End(cursor))) => return Ok(cursor),
                Some((_, Report::Failure(failure))) => return Err(Failed(failure).into()),
                Some((_, report)) => each(report),
                None => (),
            }
        }
    }
}

/// A node's reason for failing a request.
#[derive(Debug)]
pub struct Failed(pub Failure);

impl fmt::Display for Failed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.message.fmt(f)
    }
}

impl std::error::Error for Failed {}

// SPDX-License-Identifier: GPL-2.0

//! Bulk TCP, with the calls that iperf3 makes: a thread at each end, and 128 KiB at a time.

use crate::{
    namespace::within,
    window::{Task, Window},
};
use anyhow::Result;
use clap::Args;
use serde_json::Value;
use std::{
    io::{Read, Write},
    net::{IpAddr, TcpListener, TcpStream},
};

const MESSAGE_SIZE: usize = 128 << 10;

#[derive(Args)]
pub struct Streams {
    /// The receiver's namespace.
    namespace: String,
    /// The receiver's address.
    address: IpAddr,
    /// How many connections to make.
    #[arg(long, default_value_t = 1)]
    streams: usize,
    #[command(flatten)]
    window: Window,
}

impl Streams {
    pub fn run(&self) -> Result<Value> {
        let mut tasks = Vec::new();
        for _ in 0..self.streams {
            tasks.extend(stream(&self.namespace, self.address)?);
        }
        self.window.measure(tasks)
    }
}

/// Connects, and returns the sender and the receiver.
pub fn stream(namespace: &str, address: IpAddr) -> Result<[Task; 2]> {
    let listener = within(namespace, || Ok(TcpListener::bind((address, 0))?))?;
    let mut sender = TcpStream::connect(listener.local_addr()?)?;
    let (mut receiver, _) = listener.accept()?;
    let message = vec![1; MESSAGE_SIZE];
    let mut buffer = message.clone();
    Ok([
        Box::new(move |count| {
            (0..count).try_for_each(|_| sender.write_all(&message))?;
            Ok(0)
        }),
        Box::new(move |count| {
            (0..count).try_for_each(|_| receiver.read_exact(&mut buffer))?;
            Ok(count)
        }),
    ])
}

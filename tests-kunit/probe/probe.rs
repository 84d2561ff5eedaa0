// SPDX-License-Identifier: GPL-2.0

//! A verbs consumer for tests, which does what it is told, however unwise.
//!
//! Write `VERB ENDPOINT KEY=NUMBER...` to `/sys/kernel/debug/ib_probe/command`. Reading that then
//! gives a line of JSON. `tools/testing/harness/probe.py` is the other half.

#![deny(unsafe_code)]

#[expect(unsafe_code)]
mod client;
#[expect(unsafe_code)]
mod regions;
mod request;
#[expect(unsafe_code)]
mod verbs;

use client::{Bench, Client};
use core::fmt::Write;
use kernel::{
    fmt, new_mutex,
    prelude::*,
    sync::Mutex,
    time::{delay::fsleep, Delta},
    uaccess::UserSliceReader,
};
use support::debugfs::{Directory, File};
use verbs::Endpoint;

module! {
    type: Probe,
    name: "ib_probe",
    description: "Verbs consumer for testing ib_hwsim",
    license: "GPL",
}

/// The `KEY=VALUE` words of a command.
#[derive(Clone, Copy)]
struct Arguments<'a>(&'a str);

impl<'a> Arguments<'a> {
    /// Those of each request in a chain, between which are semicolons.
    fn parts(self) -> impl Iterator<Item = Self> {
        self.0.split(';').map(Self)
    }

    fn text(self, key: &str) -> Option<&'a str> {
        let mut words = self.0.split_ascii_whitespace();
        words.find_map(|word| word.strip_prefix(key)?.strip_prefix('='))
    }

    fn get<T: core::str::FromStr>(self, key: &str) -> Option<T> {
        self.text(key)?.parse().ok()
    }

    fn or_zero<T: core::str::FromStr + Default>(self, key: &str) -> T {
        self.get(key).unwrap_or_default()
    }

    fn flag(self, key: &str) -> bool {
        self.or_zero::<u8>(key) != 0
    }
}

struct Reply(KVVec<u8>);

impl Write for Reply {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        self.0
            .extend_from_slice(text.as_bytes(), GFP_KERNEL)
            .or(Err(fmt::Error))
    }
}

/// Waits for `want` completions, and for long enough to see any that should not have come.
fn poll(endpoint: &Endpoint, arguments: Arguments<'_>, reply: &mut Reply) -> Result {
    let (want, most) = (
        arguments.or_zero("want"),
        arguments.get("most").unwrap_or(usize::MAX),
    );
    let mut found = 0;
    write!(reply, "[")?;
    for _ in 0..2000 {
        let done = found >= want;
        fsleep(Delta::from_millis(10));
        while let Some((id, qp, key, wc)) = (found < most).then(|| endpoint.poll()).flatten() {
            let comma = if found > 0 { "," } else { "" };
            let (status, opcode, size, flags) = (wc.status, wc.opcode, wc.byte_len, wc.wc_flags);
            let (source, lid, index) = (wc.src_qp, wc.slid, wc.pkey_index);
            write!(
                reply,
                "{comma}[{id},{status},{opcode},{size},{flags},{qp},{source},{lid},{index},{key}]"
            )?;
            found += 1;
        }
        if done {
            break;
        }
    }
    Ok(write!(reply, "]")?)
}

fn store(endpoint: &mut Endpoint, arguments: Arguments<'_>) -> Result {
    let digits = arguments.text("hex").unwrap_or_default();
    let mut data = KVVec::new();
    for _ in 0..arguments.get("repeat").unwrap_or(1) {
        for at in (0..digits.len()).step_by(2) {
            let pair = digits.get(at..at + 2).ok_or(EINVAL)?;
            data.push(u8::from_str_radix(pair, 16).or(Err(EINVAL))?, GFP_KERNEL)?;
        }
    }
    endpoint.store(
        arguments.or_zero("offset"),
        &data,
        !arguments.flag("unsynced"),
    )
}

fn load(endpoint: &Endpoint, arguments: Arguments<'_>, reply: &mut Reply) -> Result {
    let mut data = KVVec::from_elem(0, arguments.or_zero("size"), GFP_KERNEL)?;
    endpoint.load(
        arguments.or_zero("offset"),
        &mut data,
        !arguments.flag("unsynced"),
    )?;
    write!(reply, "\"")?;
    data.iter()
        .try_for_each(|byte| write!(reply, "{byte:02x}"))?;
    Ok(write!(reply, "\"")?)
}

/// Leaves `reply` empty if there is nothing to say.
fn execute(line: &str, reply: &mut Reply) -> Result {
    let mut words = line.split_ascii_whitespace();
    let (verb, name) = (words.next().ok_or(EINVAL)?, words.next().ok_or(EINVAL)?);
    let (index, arguments) = (name.parse::<usize>().or(Err(EINVAL))?, Arguments(line));
    let mut bench = Client::bench();
    if verb == "open" {
        bench.open(index, arguments)?;
    }
    if verb == "close" {
        return bench.close(index).map(drop);
    }
    let Bench {
        endpoints, regions, ..
    } = &mut *bench;
    let slot = endpoints.get_mut(index).ok_or(EINVAL)?;
    let endpoint = slot.as_mut().ok_or(ENOENT)?;
    match verb {
        "open" | "query" => endpoint.describe(reply),
        "modify" => endpoint.modify(arguments),
        "ah" => {
            (0..arguments.get("count").unwrap_or(1)).try_for_each(|_| endpoint.add_ah(arguments))
        }
        "destroy_ah" => endpoint.destroy_ah(),
        "attach" => endpoint.attach(arguments),
        "send" | "recv" => {
            let (posted, result) = endpoint.post(verb == "send", arguments, regions)?;
            Ok(write!(reply, "[{posted},{result}]")?)
        }
        "arm" => Ok(write!(
            reply,
            "{}",
            endpoint.arm(arguments.flag("solicited"))
        )?),
        "moderate" => endpoint.moderate(arguments.or_zero("count"), arguments.or_zero("period")),
        "region" => regions.allocate(endpoint, arguments, reply),
        "map" => regions.get(arguments)?.map(arguments, reply),
        "digest" => regions.get(arguments)?.digest(arguments, reply),
        "deregister" => regions.get(arguments).map(|region| region.deregister()),
        "poll" => poll(endpoint, arguments, reply),
        "store" => store(endpoint, arguments),
        "load" => load(endpoint, arguments, reply),
        _ => Err(EINVAL),
    }
}

/// Holds the reply to the last command.
struct Command(Pin<KBox<Mutex<Reply>>>);

impl File for Command {
    const WRITABLE: bool = true;

    fn store(&self, input: &mut UserSliceReader) -> Result {
        let mut line = KVVec::from_elem(0, input.len(), GFP_KERNEL)?;
        input.read_slice(&mut line)?;
        let mut reply = self.0.lock();
        reply.0.clear();
        let result = execute(core::str::from_utf8(&line).or(Err(EINVAL))?, &mut reply);
        if result.is_err() || reply.0.is_empty() {
            reply.0.clear();
            write!(reply, "{}", result.map_or_else(Error::to_errno, |()| 0))?;
        }
        Ok(())
    }

    fn show(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let reply = self.0.lock();
        writeln!(
            out,
            "{}",
            core::str::from_utf8(&reply.0).or(Err(fmt::Error))?
        )
    }
}

struct Probe {
    _directory: Directory,
    _client: Client,
}

impl kernel::Module for Probe {
    fn init(_module: &'static ThisModule) -> Result<Self> {
        let client = Client::register()?;
        let reply = KBox::pin_init(new_mutex!(Reply(KVVec::new())), GFP_KERNEL)?;
        let mut directory = Directory::new(c"ib_probe");
        directory.files().add(c"command", Command(reply))?;
        Ok(Self {
            _directory: directory,
            _client: client,
        })
    }
}

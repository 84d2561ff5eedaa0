// SPDX-License-Identifier: GPL-2.0

//! The files under `/sys/kernel/debug/ib_hwsim`.

use crate::{
    counters::Counters,
    engine::Fabric,
    faults::{Faults, Trigger},
    node::Node,
    slot::Slot,
};
use kernel::{
    fmt,
    list::List,
    prelude::*,
    sync::{atomic::Relaxed, Arc},
    time::Delta,
    uaccess::UserSliceReader,
};
use support::debugfs::{Directory, File};

#[derive(Clone, Copy)]
enum Kind {
    Cable,
    Plugged,
    Target,
    Stall,
    Wedge,
    Trigger(fn(&Faults) -> &Trigger),
}

const KNOBS: [(&CStr, Kind); 12] = [
    (c"cable", Kind::Cable),
    (c"plugged", Kind::Plugged),
    (c"target_qp", Kind::Target),
    (c"stall_ms", Kind::Stall),
    (c"wedge", Kind::Wedge),
    (c"fail_create_qp", Kind::Trigger(|faults| &faults.create_qp)),
    (c"fail_reset_qp", Kind::Trigger(|faults| &faults.reset_qp)),
    (c"fail_post_send", Kind::Trigger(|faults| &faults.post_send)),
    (
        c"fail_post_recv",
        Kind::Trigger(|faults| &faults.post_receive),
    ),
    (c"fail_send", Kind::Trigger(|faults| &faults.send)),
    (c"fail_recv", Kind::Trigger(|faults| &faults.receive)),
    (c"corrupt_send", Kind::Trigger(|faults| &faults.corrupt)),
];

fn parse_number(word: &str) -> Option<u32> {
    match word.strip_prefix("0x") {
        Some(digits) => u32::from_str_radix(digits, 16).ok(),
        None if word == "off" => Some(0),
        None => word.parse().ok(),
    }
}

fn parse_switch(word: &str) -> Option<bool> {
    match word {
        "1" | "on" | "y" | "yes" => Some(true),
        "0" | "off" | "n" | "no" => Some(false),
        _ => None,
    }
}

/// Returns how many operations are to fail, and after how many.
fn parse_trigger(text: &str) -> Option<(u32, u32)> {
    let (failures, after) = text.split_once("after").unwrap_or((text, "0"));
    let failures = match failures.trim_ascii() {
        "always" => Trigger::ALWAYS,
        number => parse_number(number)?,
    };
    Some((failures, parse_number(after.trim_ascii())?))
}

/// A file that sets a fault, and shows what is left of it.
struct Knob {
    slot: Arc<Slot>,
    name: &'static CStr,
    kind: Kind,
}

impl Knob {
    /// Changes what holds queue pairs back, and has the engine look at them all.
    fn hold(&self, change: impl FnOnce(&mut Node)) -> Result {
        let (adapter, mut qps) = (&self.slot.adapter, List::new());
        adapter.with_node(|node| {
            change(node);
            node.qps
                .values()
                .for_each(|context| context.qp.enlist(&mut qps));
        })?;
        adapter.fabric.review(qps);
        Ok(())
    }

    /// Returns nothing if `text` makes no sense here.
    fn set(&self, text: &str) -> Option<Result> {
        let adapter = &self.slot.adapter;
        let faults = &adapter.panel.faults;
        match self.kind {
            Kind::Cable => self.slot.set_cable(parse_switch(text)?),
            Kind::Plugged if parse_switch(text)? => return Some(self.slot.plug()),
            Kind::Plugged => self.slot.unplug(),
            Kind::Target => {
                let target = match text {
                    "all" => Faults::ALL,
                    "off" => return None,
                    _ => parse_number(text).filter(|&number| number < 1 << 24)?,
                };
                return Some(self.hold(|_| faults.target.store(target, Relaxed)));
            }
            Kind::Stall => {
                let until = adapter.fabric.now() + Delta::from_millis(parse_number(text)?.into());
                return Some(self.hold(|node| node.stalled_until = until));
            }
            Kind::Wedge => {
                let wedged = parse_switch(text)?;
                return Some(self.hold(|node| node.wedged = wedged));
            }
            Kind::Trigger(trigger) => {
                let (failures, after) = parse_trigger(text)?;
                trigger(faults).set(failures, after);
            }
        }
        Some(Ok(()))
    }

    fn syntax(&self) -> &'static str {
        match self.kind {
            Kind::Cable | Kind::Plugged | Kind::Wedge => "1 or 0",
            Kind::Target => "a QP number or 'all'",
            Kind::Stall => "a number of milliseconds",
            Kind::Trigger(_) => "a count or 'always', optionally followed by 'after' and a count",
        }
    }
}

impl File for Knob {
    const WRITABLE: bool = true;

    fn store(&self, input: &mut UserSliceReader) -> Result {
        let mut buffer = [0; 64];
        let mut result = None;
        if let Some(text) = buffer.get_mut(..input.len()) {
            input.read_slice(text)?;
            text.make_ascii_lowercase();
            result = core::str::from_utf8(text)
                .ok()
                .and_then(|text| self.set(text.trim_ascii()));
        }
        result.unwrap_or_else(|| {
            pr_err!(
                "{}/{} takes {}\n",
                &*self.slot.name,
                self.name,
                self.syntax()
            );
            Err(EINVAL)
        })
    }

    fn show(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let adapter = &self.slot.adapter;
        let (faults, now) = (&adapter.panel.faults, adapter.fabric.now());
        let shown = adapter.with_node(|node| match self.kind {
            Kind::Cable => writeln!(out, "{}", u8::from(node.cabled)),
            Kind::Plugged => writeln!(out, "{}", u8::from(node.events.is_some())),
            Kind::Target => match faults.target.load(Relaxed) {
                Faults::ALL => writeln!(out, "all"),
                number => writeln!(out, "{number:#x}"),
            },
            Kind::Stall => writeln!(
                out,
                "{}",
                (node.stalled_until - now).as_millis_ceil().max(0)
            ),
            Kind::Wedge => writeln!(out, "{}", u8::from(node.wedged)),
            Kind::Trigger(trigger) => trigger(faults).show(out),
        });
        shown.unwrap_or(Err(fmt::Error))
    }
}

fn show_counters(slot: &Arc<Slot>, out: &mut fmt::Formatter<'_>) -> fmt::Result {
    Counters::show([&slot.adapter.panel.counters].into_iter(), out)
}

fn show_qps(slot: &Arc<Slot>, out: &mut fmt::Formatter<'_>) -> fmt::Result {
    writeln!(out, "qp type state pkey qkey sends recvs groups")?;
    let shown = slot.adapter.with_node(|node| {
        node.qps.iter().try_for_each(|(&number, context)| {
            let (service, state) = (context.qp.queues.service(), context.qp.state());
            let pkey = node.identity.pkey(context.attributes.pkey_index);
            let qkey = context.attributes.qkey;
            let (sends, receives) = context.qp.queues.taken_slots();
            let groups = node
                .attachments
                .keys()
                .filter(|key| key.2 == number)
                .count();
            write!(
                out,
                "{number:#x} {service:?} {state:?} {pkey:#x} {qkey:#x} "
            )?;
            writeln!(out, "{sends} {receives} {groups}")
        })
    });
    shown.unwrap_or(Err(fmt::Error))
}

/// A read-only file: something to show, and the function that does.
struct View<T>(T, fn(&T, &mut fmt::Formatter<'_>) -> fmt::Result);

impl<T: Send + Sync + 'static> File for View<T> {
    fn show(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.1(&self.0, out)
    }
}

pub(crate) fn create(fabric: &Arc<Fabric>, slots: &[Arc<Slot>]) -> Result<Directory> {
    let (mut root, mut panels) = (Directory::new(c"ib_hwsim"), KVec::new());
    for slot in slots {
        panels.push(slot.adapter.panel.clone(), GFP_KERNEL)?;
        root.add_directory(&slot.name, |mut files| {
            files.add(c"counters", View(slot.clone(), show_counters))?;
            files.add(c"qps", View(slot.clone(), show_qps))?;
            KNOBS.into_iter().try_for_each(|(name, kind)| {
                let slot = slot.clone();
                files.add(name, Knob { slot, name, kind })
            })
        })?;
    }
    let totals = View(panels, |panels, out| {
        Counters::show(panels.iter().map(|panel| &panel.counters), out)
    });
    root.files().add(c"counters", totals)?;
    root.files().add(
        c"time",
        View(fabric.clone(), |fabric, out| fabric.show_time(out)),
    )?;
    Ok(root)
}

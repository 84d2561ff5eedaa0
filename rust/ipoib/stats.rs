// SPDX-License-Identifier: GPL-2.0

//! An interface's counters, and how `ip` and `ethtool` show them.

use kernel::sync::atomic::{Atomic, Relaxed};
use netdev::{
    ethtool::Statistic,
    received::PacketType,
    skb::{DropReason, SkBuff},
    Statistics,
};
use support::Counter;

use crate::interface::Interface;

/// Written under the transmit queue's lock.
#[derive(Default)]
#[repr(align(64))]
pub(crate) struct TxStats {
    pub(crate) packets: Counter,
    bytes: Counter,
    pub(crate) queue_stops: Counter,
    pub(crate) queue_wakes: Counter,
    unresolved: Counter,
    oversized: Counter,
    unknown_type: Counter,
    no_memory: Counter,
    link_down: Counter,
    stalled: Counter,
}

impl TxStats {
    #[inline]
    pub(crate) fn count_sent(&self, packets: usize, bytes: usize) {
        self.packets.add(packets);
        self.bytes.add(bytes);
    }

    pub(crate) fn count_drop(&self, reason: DropReason) {
        let counter = match reason {
            DropReason::Unreachable | DropReason::PathQueueFull => &self.unresolved,
            DropReason::TooBig => &self.oversized,
            DropReason::Truncated | DropReason::Protocol => &self.unknown_type,
            DropReason::NoMemory => &self.no_memory,
            DropReason::NotReady => &self.link_down,
            DropReason::RingFull => &self.stalled,
        };
        counter.add(1);
    }

    #[cold]
    pub(crate) fn discard(&self, packet: SkBuff, reason: DropReason) {
        self.count_drop(reason);
        packet.discard(reason);
    }

    fn dropped(&self) -> u64 {
        sum([
            &self.unresolved,
            &self.oversized,
            &self.unknown_type,
            &self.no_memory,
            &self.link_down,
            &self.stalled,
        ])
    }
}

/// Written by the NAPI poll.
#[derive(Default)]
#[repr(align(64))]
pub(crate) struct RxStats {
    packets: Counter,
    bytes: Counter,
    multicast: Counter,
    pub(crate) merged: Counter,
    pub(crate) merged_segments: Counter,
    /// By [`RxDrop`]. The polls of connections write these too.
    drops: [Shared; 4],
}

/// Why a packet that arrived was dropped.
#[derive(Clone, Copy)]
pub(crate) enum RxDrop {
    Runt,
    Oversized,
    UnknownType,
    NoMemory,
}

/// A count that has several writers.
pub(crate) struct Shared(Atomic<u64>);

impl Default for Shared {
    fn default() -> Self {
        Self(Atomic::new(0))
    }
}

impl Shared {
    #[inline]
    pub(crate) fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }

    #[inline]
    pub(crate) fn add(&self, amount: u64) {
        self.0.add(amount, Relaxed);
    }
}

/// The counters of connected mode, which the worker writes unless they are shared.
#[derive(Default)]
pub(crate) struct ConnectedStats {
    pub(crate) rx_packets: Shared,
    pub(crate) rx_bytes: Shared,
    pub(crate) outbound: Counter,
    pub(crate) inbound: Counter,
    pub(crate) opened: Counter,
    pub(crate) failures: Counter,
    pub(crate) errors: Counter,
    pub(crate) refused: Counter,
}

impl RxStats {
    #[inline]
    pub(crate) fn count_received(&self, bytes: usize, kind: PacketType) {
        self.packets.add(1);
        self.bytes.add(bytes);
        if kind == PacketType::Multicast {
            self.multicast.add(1);
        }
    }

    #[cold]
    pub(crate) fn count_drop(&self, cause: RxDrop) {
        self.drops[cause as usize].add(1);
    }

    fn dropped_as(&self, cause: RxDrop) -> u64 {
        self.drops[cause as usize].get()
    }

    fn dropped(&self) -> u64 {
        self.drops
            .iter()
            .map(Shared::get)
            .fold(0, u64::wrapping_add)
    }
}

fn sum<const N: usize>(counters: [&Counter; N]) -> u64 {
    counters
        .map(Counter::get)
        .into_iter()
        .fold(0, u64::wrapping_add)
}

#[derive(Default)]
pub(crate) struct Stats {
    pub(crate) tx: TxStats,
    pub(crate) rx: RxStats,
    pub(crate) connected: ConnectedStats,
    pub(crate) recoveries: Counter,
    pub(crate) path_lookups: Counter,
    pub(crate) path_failures: Counter,
}

impl Stats {
    fn rx_packets(&self) -> u64 {
        (self.rx.packets.get()).wrapping_add(self.connected.rx_packets.get())
    }

    fn rx_bytes(&self) -> u64 {
        (self.rx.bytes.get()).wrapping_add(self.connected.rx_bytes.get())
    }
}

pub(crate) fn fill(interface: &Interface, standard: &mut Statistics) {
    let Stats { tx, rx, .. } = &interface.stats;
    standard.rx_packets = interface.stats.rx_packets();
    standard.rx_bytes = interface.stats.rx_bytes();
    standard.rx_dropped = rx.dropped();
    standard.multicast = rx.multicast.get();
    standard.tx_packets = tx.packets.get();
    standard.tx_bytes = tx.bytes.get();
    standard.tx_dropped = tx.dropped();
    standard.tx_errors = interface.pair.send_counters().errors.get();
}

/// The first eight are those of `ib_ipoib`, in its order.
pub(crate) const ETHTOOL: &[Statistic<Interface>] = &[
    ("rx_packets", |i| i.stats.rx_packets()),
    ("tx_packets", |i| i.stats.tx.packets.get()),
    ("rx_bytes", |i| i.stats.rx_bytes()),
    ("tx_bytes", |i| i.stats.tx.bytes.get()),
    ("tx_errors", |i| i.pair.send_counters().errors.get()),
    ("rx_dropped", |i| i.stats.rx.dropped()),
    ("tx_dropped", |i| i.stats.tx.dropped()),
    ("multicast", |i| i.stats.rx.multicast.get()),
    ("tx_posted", |i| i.pair.send_counters().posted.get()),
    ("tx_signaled", |i| i.pair.send_counters().signaled.get()),
    ("tx_forced_signals", |i| {
        i.pair.send_counters().forced_signals.get()
    }),
    ("tx_gap_markers", |i| i.pair.send_counters().markers.get()),
    ("tx_completions", |i| {
        i.pair.send_counters().completions.get()
    }),
    ("tx_doorbells", |i| i.pair.send_counters().doorbells.get()),
    ("tx_queue_stops", |i| i.stats.tx.queue_stops.get()),
    ("tx_queue_wakes", |i| i.stats.tx.queue_wakes.get()),
    ("tx_interrupts", |i| i.interrupts.sends.get()),
    ("tx_in_flight", |i| i.pair.send_counters().in_flight.get()),
    ("tx_held_bytes", |i| i.pair.send_counters().held_bytes.get()),
    ("rx_doorbells", |i| i.pair.receive_doorbells()),
    ("rx_interrupts", |i| i.interrupts.receives.get()),
    ("rx_hw_gro_packets", |i| i.stats.rx.merged.get()),
    ("rx_hw_gro_wire_packets", |i| {
        i.stats.rx.merged_segments.get()
    }),
    ("qp_recoveries", |i| i.stats.recoveries.get()),
    ("port_events", |i| i.events.port_events.get()),
    ("path_lookups", |i| i.stats.path_lookups.get()),
    ("path_failures", |i| i.stats.path_failures.get()),
    ("join_failures", |i| i.events.join_failures.get()),
    ("tx_unresolved", |i| i.stats.tx.unresolved.get()),
    ("tx_oversized", |i| i.stats.tx.oversized.get()),
    ("tx_unknown_type", |i| i.stats.tx.unknown_type.get()),
    ("tx_no_memory", |i| i.stats.tx.no_memory.get()),
    ("tx_link_down", |i| i.stats.tx.link_down.get()),
    ("tx_stalled", |i| i.stats.tx.stalled.get()),
    ("rx_runts", |i| i.stats.rx.dropped_as(RxDrop::Runt)),
    ("rx_oversized", |i| i.stats.rx.dropped_as(RxDrop::Oversized)),
    ("rx_unknown_type", |i| {
        i.stats.rx.dropped_as(RxDrop::UnknownType)
    }),
    ("rx_no_memory", |i| i.stats.rx.dropped_as(RxDrop::NoMemory)),
    ("cm_outbound", |i| i.stats.connected.outbound.get()),
    ("cm_inbound", |i| i.stats.connected.inbound.get()),
    ("cm_opened", |i| i.stats.connected.opened.get()),
    ("cm_failures", |i| i.stats.connected.failures.get()),
    ("cm_errors", |i| i.stats.connected.errors.get()),
    ("cm_refused", |i| i.stats.connected.refused.get()),
    ("cm_rx_packets", |i| i.stats.connected.rx_packets.get()),
];

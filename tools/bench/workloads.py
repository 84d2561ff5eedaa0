"""Traffic between two nodes, and what it costs."""

import json
import re
import statistics
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Literal, Self

from testing.harness.hwsim import DEBUGFS

from .link import GROUP, PEERS, Link
from .results import BenchError, Reading

# Seconds on the guest's clock. A lost request or a stalled queue would otherwise hang the run.
ICOUNT_TIMEOUT, WALL_CLOCK_TIMEOUT = 20, 120

GENERATOR = "192.0.2.2"
# pktgen takes only Ethernet devices, so the sender routes what comes out of a veth.
START_FORWARDING = f"""
modprobe pktgen
ip -batch - <<<'link add generator up type veth peer ingress address 02:00:00:00:00:01
    address add 192.0.2.1/24 dev ingress
    link set ingress up'
echo 1 >/proc/sys/net/ipv4/ip_forward
cd /proc/net/pktgen
echo add_device generator >kpktgend_0
for setting in 'dst_mac 02:00:00:00:00:01' 'src_min {GENERATOR}' 'src_max {GENERATOR}' \
    'flag NO_TIMESTAMP'; do echo $setting >generator; done
"""
STOP_FORWARDING = "ip link del generator; echo 0 >/proc/sys/net/ipv4/ip_forward"


def _counters(text: str) -> Counter[str]:
    return Counter({name: int(value) for name, value in re.findall(r"(\w+) (\d+)", text)})


@dataclass(frozen=True)
class Window:
    """One measurement by `load`."""

    units: float
    """Delivered."""
    lost: float
    """The share of the messages that were not."""
    start_ns: int
    end_ns: int
    idle_ns: int
    fabric: Counter[str]
    """The change in the simulator's counters, over all adapters."""

    @property
    def busy_ns(self) -> int:
        return self.end_ns - self.start_ns - self.idle_ns

    @property
    def cost(self) -> float:
        """Instructions for each unit, less the fabric's."""
        return (self.busy_ns - self.fabric["time_ns"]) / self.units

    def events(self) -> dict[str, float]:
        counts = {
            "send completions": self.fabric["send_completions"],
            "doorbells": self.fabric["doorbells"],
            "receive posts": self.fabric["recv_posts"],
            "polls": self.fabric["polls"],
            "interrupts": self.fabric["interrupts"],
            "fabric drops": sum(n for name, n in self.fabric.items() if name.startswith("drop_")),
        }
        packets = self.fabric["tx_messages"]
        events = {name: count / packets for name, count in counts.items()} if packets else {}
        return events | ({"lost": self.lost} if self.lost else {})


@dataclass(frozen=True)
class Traffic:
    """A fixed amount of work for `load`."""

    command: str
    count: int
    """Messages for each flow. Half as many go first, to warm up."""
    options: str = ""
    kib_each: float | None = None
    """The size of a message, if the unit is a KiB and not a packet."""
    to: Literal["ipv4", "ipv6", "group", "peers"] = "ipv4"
    forwarded: bool = False
    rate: int | None = None
    """Our tx_signal_rate, if not the default."""

    @property
    def unit(self) -> str:
        return "KiB" if self.kib_each else "packet"

    def scaled(self, factor: float) -> Self:
        return replace(self, count=round(self.count * factor))

    @contextmanager
    def prepared(self, link: Link) -> Iterator[None]:
        with ExitStack() as undo:
            if self.rate:
                for node in link.near, link.far:
                    undo.callback(node.set_rate, node.rate())
                    node.set_rate(self.rate)
            if self.forwarded:
                link.script(START_FORWARDING)
                undo.callback(link.script, STOP_FORWARDING)
            yield

    def _source(self, link: Link) -> str:
        if self.forwarded:
            return f"--pktgen generator --source {GENERATOR}"
        return f"--source {link.near.ipv4}" if (self.command, self.to) == ("udp", "ipv4") else ""

    def send(self, link: Link, wrapper: str = "") -> Window:
        """Needs `prepared`. `wrapper` is a command that runs its arguments."""
        far = link.far
        addresses = {"ipv4": far.ipv4, "ipv6": far.ipv6, "group": GROUP, "peers": " ".join(PEERS)}
        timeout = WALL_CLOCK_TIMEOUT if link.setup.wall_clock else ICOUNT_TIMEOUT
        words = [
            *(wrapper, f"timeout {timeout} load", self.command, far.name, addresses[self.to]),
            *(self.options, self._source(link)),
            *(
                f"--warm-up {self.count // 2} --count {self.count}",
                f"--watch {DEBUGFS}/{{counters,time}}" if link.simulator else "",
            ),
            "" if link.setup.wall_clock else "--idle",
        ]
        report = json.loads(link.near.run(" ".join(words)))
        if not report["delivered"]:
            raise BenchError(f"{link.driver} delivered nothing")
        fabric = _counters(report["after"]) - _counters(report["before"])
        if link.simulator and not (fabric["time_ns"] and fabric["tx_messages"]):
            raise BenchError(f"{DEBUGFS} shows no time or no messages for this traffic")
        return Window(
            report["delivered"] * (self.kib_each or 1),
            max(0, 1 - report["delivered"] / self.count),
            report["start_ns"],
            report["end_ns"],
            report["idle_ns"],
            fabric,
        )

    def instructions(self, link: Link) -> Reading:
        """Several rows draw on one measurement, which the link keeps."""
        if self not in link.readings:
            with self.prepared(link):
                window = self.send(link)
            link.readings[self] = Reading(window.cost, window.events())
        return link.readings[self]

    def event(self, name: str, link: Link) -> Reading:
        return Reading(self.instructions(link).events[name])

    def microseconds(self, link: Link) -> Reading:
        """On the wall clock, with the fabric's work."""
        with self.prepared(link):
            window = self.send(link)
        return Reading(window.busy_ns / window.units / 1000)


def round_trip(options: str, link: Link) -> Reading:
    """The mean, in microseconds."""
    report = json.loads(link.near.run(f"load ping {link.far.name} {link.far.ipv4} {options}"))
    return Reading(statistics.mean(report["round_trips_ns"]) / 1000)

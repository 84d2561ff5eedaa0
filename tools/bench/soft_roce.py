"""Measurements on soft-RoCE, where the driver does the counting and ib_ipoib does not run."""

import re
import statistics

from . import perftest
from .link import Link
from .results import PERFTEST, Reading
from .workloads import Traffic

HEADERS = 4 + 20 + 8
"""IPoIB, IPv4 and UDP."""
PACKETS = 4096
PERFTEST_PACKETS = 8 * PACKETS
"""It has no warm-up, and its receiver's clock starts a time slice late."""
SAMPLES = 24


def _datagrams(size: int, rate: int) -> Traffic:
    return Traffic("udp", PACKETS, f"--size {size - HEADERS}", rate=rate)


def packet_rate(size: int, rate: int, link: Link) -> Reading:
    """Datagrams of `size` bytes for each second of the guest's clock."""
    if link.driver == PERFTEST:
        return _ib_send_bw(size, rate, link)
    traffic, nodes = _datagrams(size, rate), (link.near, link.far)
    with traffic.prepared(link):
        before = [node.settled_counters() for node in nodes]
        window = traffic.send(link)
        sender, receiver = (n.settled_counters() - b for n, b in zip(nodes, before, strict=True))
    counts = {
        "send completions": sender["tx_completions"],
        "send interrupts": sender["tx_interrupts"],
        "receive interrupts": receiver["rx_interrupts"],
    }
    events = {name: count / sender["tx_packets"] for name, count in counts.items()}
    return Reading(window.units / window.busy_ns * 1e9, events)


def _ib_send_bw(size: int, rate: int, link: Link) -> Reading:
    """Both ends sleep on events, since polling would take the only CPU from the other."""
    command = (
        f"ib_send_bw --connection UD --size {size} --cq-mod {rate} --iters {PERFTEST_PACKETS} "
        f"--rx-depth {PACKETS} --events"
    )
    millions = perftest.run(command, link.near, link.far, witness=link.far, figure="MsgRate")
    return Reading(millions * 1e6)


def held_kib(size: int, rate: int, link: Link) -> Reading:
    """The mean of the buffer memory that unretired sends hold, under load."""
    with _datagrams(size, rate).prepared(link):
        shown = link.script(f"""
            traffic flood {link.far.ipv4} --size {size - HEADERS} &
            for _ in {{0..{SAMPLES}}}; do ethtool -S ib0; done
            kill $!
        """)
    # The flood may not have begun at the first.
    _, *samples = re.findall(r"tx_held_bytes: (\d+)", shown)
    return Reading(statistics.mean(map(int, samples)) / 1024)

"""Runs of `traffic offload`, each of which fails unless every packet arrives as it should.

They return the tool's counts, and the change in the driver's, to show which path was taken.
"""

import json
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from .node import Counters, Node
from .polling import eventually

SEED = 1
PACKET_VNET_HDR = "263:15:1"
"""Level, name and value, as socat takes them."""
CHECKSUM_ERRORS = "IpExtInCsumErrors TcpInCsumErrors UdpInCsumErrors Udp6InCsumErrors"
BATCH_NS = 50_000_000

TCP = "--transport tcp"
UDP = "--transport udp"
UDP_GRO = f"{UDP} --udp-gro"


@contextmanager
def _between(node: Node, setup: str, cleanup: str) -> Iterator[None]:
    """Runs scripts with the node's own /sys. A failed test may have lost its guest."""
    node.guest.run(node.with_sysfs(setup))
    try:
        yield
    finally:
        if node.guest.alive:
            node.guest.run(node.with_sysfs(cleanup))


def without(node: Node, *features: str) -> AbstractContextManager[None]:
    """Turns these features of `ethtool -K` off for a while."""
    script = "ethtool -K ib0 " + " ".join(f"{name} {{0}}" for name in features)
    return _between(node, script.format("off"), script.format("on"))


def batching(node: Node) -> AbstractContextManager[None]:
    """Polls by timer, so that one poll finds many packets however slowly they are sent."""
    script = "cd /sys/class/net/ib0; echo {} >napi_defer_hard_irqs; echo {} >gro_flush_timeout"
    return _between(node, script.format(2, BATCH_NS), script.format(0, 0))


def routing(node: Node) -> AbstractContextManager[None]:
    """Forwards to an interface named exit, for which the kernel segments in software."""
    forwarding = "cd /proc/sys/net; echo {0} >ipv4/ip_forward; echo {0} >ipv6/conf/all/forwarding"
    setup = f"""
        ip -batch - <<<'link add exit up mtu 9000 type dummy
            route add 192.0.2.128/25 dev exit
            route add 2001:db8:2::/64 dev exit'
        ethtool -K exit tx off sg off tso off tx-udp-segmentation off
        {forwarding.format(1)}
    """
    return _between(node, setup, f"ip link del exit; {forwarding.format(0)}")


def _run(near: Node, command: str, watched: Node) -> Counters:
    before = watched.counters()
    report = near.run(f"{command} 2>&1")
    counts = {name: int(count) for name, count in (row.split(": ") for row in report.splitlines())}
    packets = "tx_packets" if watched is near else "rx_packets"
    return Counters(counts | watched.await_count(packets, before, counts["segments"]))


def _peer(far: Node) -> str:
    return f"{far.name} {far.hardware_address().hex(':')} --seed {SEED}"


def segment(near: Node, far: Node, count: int) -> Counters:
    """With the sender's counters. `far` must be without gro."""
    tool = f"traffic offload segment {_peer(far)} --count {count}".replace(":", r"\:")
    socket = f"INTERFACE:ib0,setsockopt-int={PACKET_VNET_HDR}"
    return _run(near, f"socat {socket} EXEC:'{tool}',nofork", near)


def scatter(near: Node, far: Node, options: str = "", family: str = "ipv4") -> Counters:
    """With the sender's counters. `far` should be without rx."""
    peer = f"{far.name} {getattr(far, family)} --seed {SEED}"
    return _run(near, f"traffic offload scatter {peer} {options}", near)


def forward(near: Node, far: Node, options: str, rounds: int = 1) -> Counters:
    """With the receiver's counters. `far` must be `routing`."""
    return _run(near, f"traffic offload forward {_peer(far)} exit {options} --rounds {rounds}", far)


def checksum_errors(node: Node) -> int:
    return sum(json.loads(node.run(f"nstat -ajsz {CHECKSUM_ERRORS}"))["kernel"].values())


def deliver(near: Node, far: Node, options: str, ipv6: bool = True) -> Counters:
    """With the receiver's counters. Its stack must find every damaged segment for itself."""
    errors = checksum_errors(far)
    addresses = f"{far.ipv4} {far.ipv6 if ipv6 else ''}"
    counts = _run(near, f"traffic offload deliver {_peer(far)} {addresses} {options}", far)
    eventually(lambda: checksum_errors(far) - errors, lambda n: n == counts.get("damaged", 0))
    return counts

"""The rows of the ipoib suite."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from testing.harness.fabric import MTU

from . import soft_roce
from .link import PEERS, Setup
from .memory import interface_kib
from .results import IN_TREE, OURS, PERFTEST, VETH, Target
from .rows import Row
from .workloads import Traffic, round_trip

WORKLOADS = "Workloads"
RESOURCES = "Events, latency and memory"
SWEEP = "By signal rate"
CONNECTED = "Connected mode"
UNTUNED = "Other conditions"
SOFT_ROCE = "Soft-RoCE"

BULK, SMALL, NO_WORSE = Target(ratio=2.5), Target(ratio=1.25), Target(ratio=1)
CONNECTED_BULK = Target(ratio=1.5)
DEFAULTS, ON_ROCE = Setup(), Setup(roce=True)
ON_CONNECTIONS = Setup(connected=True, mtu=65520)
RATES = (1, 2, 4, 8, 16, 32, 64, 128)
UDP_HEADERS = 20 + 8
LARGEST_DATAGRAM = 65535 - UDP_HEADERS


def tcp(streams: int = 1) -> Traffic:
    return Traffic("tcp", max(256 // streams, 32), f"--streams {streams}", kib_each=128)


def udp(size: int) -> Traffic:
    return Traffic("udp", 4096, f"--size {size}")


def udp_bulk(mtu: int = MTU) -> Traffic:
    size = mtu - UDP_HEADERS
    segments = LARGEST_DATAGRAM // size
    options = f"--size {size} --segments {segments}"
    return Traffic("udp", 256, options, kib_each=size * segments / 1024)


EXCHANGE = Traffic("exchange", 1000)
TYPICAL = {"tcp4": tcp(), "udp-bulk": udp_bulk(), "udp-64": udp(64), "exchange": EXCHANGE}


def _cost(
    name: str,
    section: str,
    traffic: Traffic,
    target: Target,
    setup: Setup = DEFAULTS,
    drivers: Sequence[str] = (IN_TREE, OURS),
) -> Row:
    unit = f"instructions/{traffic.unit}"
    return Row(name, section, unit, traffic.instructions, target, setup, drivers, traffic)


def _workloads() -> Iterator[Row]:
    for name, traffic, target in (
        ("tcp4", tcp(), BULK),
        ("tcp6", replace(tcp(), to="ipv6"), BULK),
        ("tcp4-16-streams", tcp(16), BULK),
        ("tcp6-16-streams", replace(tcp(16), to="ipv6"), BULK),
        ("udp-bulk", udp_bulk(), BULK),
        ("udp-64", udp(64), SMALL),
        ("forward-64", replace(udp(64), forwarded=True), SMALL),
        ("exchange", EXCHANGE, SMALL),
    ):
        yield _cost(name, WORKLOADS, traffic, target, drivers=(IN_TREE, OURS, VETH))


def _resources() -> Iterator[Row]:
    for event, limit, workloads in (
        ("send completions", 0.07, ("tcp4", "udp-bulk", "udp-64")),
        ("doorbells", 0.1, ("tcp4", "udp-bulk")),
        ("receive posts", 0.1, ("tcp4", "udp-bulk", "udp-64")),
    ):
        for workload in workloads:
            name = f"{event.replace(' ', '-')}-{workload}"
            measure = partial(TYPICAL[workload].event, event)
            yield Row(name, RESOURCES, "per wire packet", measure, Target(limit=limit))
    for name, options in (
        # The pause is long enough for every timer of the drivers to run out.
        ("rtt-idle", "--count 64 --pause 20011"),
        ("rtt-beside-bulk", "--count 400 --pause 251 --beside-bulk"),
    ):
        yield Row(name, RESOURCES, "microseconds", partial(round_trip, options), NO_WORSE)
    memory = partial(interface_kib, list(TYPICAL.values()))
    yield Row("memory", RESOURCES, "KiB/interface", memory, NO_WORSE, Setup(srq=False))


def _sweep() -> Iterator[Row]:
    for name in "tcp4", "udp-64":
        for rate in RATES:
            traffic = replace(TYPICAL[name], rate=rate)
            yield _cost(f"sweep-{name}-rate-{rate}", SWEEP, traffic, Target(), drivers=[OURS])


def _untuned() -> Iterator[Row]:
    # Our driver copies packets of up to 256 bytes, so the sizes straddle that.
    for size in 1, 200, 256, 512, 1024, MTU - UDP_HEADERS:
        yield _cost(f"payload-{size}", UNTUNED, udp(size), NO_WORSE)
    for size in 64, MTU - UDP_HEADERS:
        yield _cost(f"multicast-{size}", UNTUNED, replace(udp(size), to="group"), NO_WORSE)
    # A switch has too few ports for an adapter for each peer, and 32 SRQs would take 512 MiB.
    to_peers = replace(udp(64), to="peers")
    yield _cost(
        f"peers-{len(PEERS)}", UNTUNED, to_peers, NO_WORSE, Setup(far_adapters=32, srq=False)
    )
    for condition, setup, workloads in (
        ("mtu-4092", Setup(mtu=4092), {"tcp4": tcp(), "udp-bulk": udp_bulk(4092)}),
        ("to-in-tree", Setup(far_driver=IN_TREE), TYPICAL),
        ("from-in-tree", Setup(near_driver=IN_TREE), TYPICAL),
        ("sges-2", Setup(sges=2), TYPICAL),
        ("delay-50us", Setup(delay_us=50), TYPICAL),
    ):
        for name, traffic in workloads.items():
            yield _cost(f"{condition}-{name}", UNTUNED, traffic, NO_WORSE, setup)
    for name, traffic in TYPICAL.items():
        unit, setup = f"microseconds/{traffic.unit}", Setup(wall_clock=True)
        yield Row(
            f"wall-clock-{name}", UNTUNED, unit, traffic.scaled(1 / 8).microseconds, NO_WORSE, setup
        )


def _connected() -> Iterator[Row]:
    for name, traffic, target in (
        ("tcp4", tcp(), CONNECTED_BULK),
        ("tcp6", replace(tcp(), to="ipv6"), CONNECTED_BULK),
        ("tcp4-16-streams", tcp(16), CONNECTED_BULK),
        ("udp-64", udp(64), NO_WORSE),
        ("udp-4000", udp(4000), NO_WORSE),
        ("udp-60000", udp(60000).scaled(1 / 8), NO_WORSE),
        ("exchange", EXCHANGE, NO_WORSE),
    ):
        drivers = (IN_TREE, OURS, VETH) if name == "tcp4" else (IN_TREE, OURS)
        yield _cost(f"connected-{name}", CONNECTED, traffic, target, ON_CONNECTIONS, drivers)
    for condition, setup in (
        ("mtu-9000", replace(ON_CONNECTIONS, mtu=9000)),
        ("no-srq", replace(ON_CONNECTIONS, srq=False)),
        ("to-in-tree", replace(ON_CONNECTIONS, far_driver=IN_TREE)),
        ("from-in-tree", replace(ON_CONNECTIONS, near_driver=IN_TREE)),
    ):
        yield _cost(f"connected-{condition}-tcp4", CONNECTED, tcp(), NO_WORSE, setup)
    # ib_ipoib fills its shared receive queue in either mode.
    memory = partial(interface_kib, [tcp()])
    yield Row(
        "datagram-memory", CONNECTED, "KiB/interface", memory, Target(limit=2048), Setup(srq=True)
    )


def _soft_roce() -> Iterator[Row]:
    for kind, unit, measure, drivers in (
        ("send", "packets/s", soft_roce.packet_rate, [OURS, PERFTEST]),
        ("held", "KiB", soft_roce.held_kib, [OURS]),
    ):
        for size in 96, 2048:
            for rate in 1, 16:
                name, bound = f"roce-{kind}-{size}-rate-{rate}", partial(measure, size, rate)
                yield Row(name, SOFT_ROCE, unit, bound, Target(), ON_ROCE, drivers)
    for name, traffic in TYPICAL.items():
        yield _cost(f"roce-{name}", SOFT_ROCE, traffic.scaled(1 / 4), Target(), ON_ROCE, [OURS])


ROWS = [*_workloads(), *_resources(), *_sweep(), *_connected(), *_untuned(), *_soft_roce()]

"""The rows of the lnd suite that need a built Lustre: lnet_selftest's ping, by either LND.

Each gets a guest of its own with both ends in it, joined by a veth pair. Both are timed from
outside: by how fast the client's bytes leave, and how many of them a call takes.
"""

import os
from functools import partial

from testing.harness.lnd import Lnd, options
from testing.harness.lustre import (
    AWAITING_BATCH,
    VARIABLE,
    adding,
    is_clean,
    lustre_build,
    preparing,
    starting,
)
from testing.harness.node import Node
from vm import Guest, Image, Machine, prebuilt_image

from .results import BenchError, Reading, Target
from .stage import ETHERNET_MTU, Comparison, Stage

PEER = "ko2iblnd"
CALLS = 16384
REQUEST_BYTES = 48 + 72 + 160
"""The transport's header, LNet's, and the record."""
CLIENT, SERVER = "192.0.2.1", "192.0.2.2"
CABLING = f"""
    modprobe rdma_rxe
    ip link add eth1 mtu {ETHERNET_MTU} type veth peer eth2 mtu {ETHERNET_MTU}
"""


def _plugging(number: int) -> str:
    return f"""
        ip link set eth{number} up
        ip address add 192.0.2.{number}/24 dev eth{number}
        rdma link add rxe{number} type rxe netdev eth{number}
    """


def _sampling(load: str) -> str:
    """Runs the load, and prints the time and the bytes sent until it is over. Only builtins run
    beside it, which take a thousandth of the time."""
    return f"""
        exec {{never}}<> <(:)
        counter=/sys/class/net/eth1/statistics/tx_bytes
        read -r first <$counter
        {load} >/tmp/load &
        for ((last = -1, sent = 0; sent != last || sent < {CALLS * REQUEST_BYTES}; )); do
            read -r -t 0.1 -u $never || true
            read -r total <$counter
            last=$sent sent=$((total - first))
            echo "sample ${{EPOCHREALTIME/./}} $sent"
        done
        wait $!
    """


def _per_call(output: str) -> Reading:
    """Instructions, leaving out the first and the last tenth of the run."""
    lines = (line.split() for line in output.splitlines() if line.startswith("sample "))
    samples = [(int(microseconds) * 1000, int(sent)) for _, microseconds, sent in lines]
    total = samples[-1][1]
    (began, first), *_, (ended, last) = (it for it in samples if 0.1 < it[1] / total < 0.9)
    return Reading((ended - began) / (last - first) * total / CALLS)


def _ko2iblnd(image: Image, depth: int) -> Reading:
    """A kernel has one LNet, so that is both nodes. The policy keeps each to its own interface."""
    with Guest(image, Machine(icount=True)) as guest:
        output = guest.run(f"""
            {CABLING}
            sysctl -qw net.ipv4.conf.all.accept_local=1 net.ipv4.conf.all.arp_ignore=1
            {_plugging(1)}
            {_plugging(2)}
            modprobe lnet lnet_peer_discovery_disabled=1
            {starting(peer_credits=depth)}
            {adding("eth1")}
            {adding("eth2")}
            lnetctl udsp add --src {CLIENT}@o2ib --dst {SERVER}@o2ib
            {preparing(f"{CLIENT}@o2ib", f"{SERVER}@o2ib", ["ping"], depth, CALLS // depth)}
            {_sampling("lst run tests")}
            {AWAITING_BATCH}
            lst show_error clients servers
        """)
        guest.check_log()
    if not is_clean(output):
        raise BenchError(f"lst reports errors:\n{output}")
    return _per_call(output)


def _lnd_rs(image: Image, depth: int) -> Reading:
    with Guest(image, Machine(icount=True)) as guest:
        server = Lnd(Node(guest, 2), "eth2", SERVER)
        load = options(selftest=True, count=CALLS, concurrency=depth)
        output = guest.run(f"""
            {CABLING}
            ip netns add {server.node.name}
            ip link set eth2 netns {server.node.name}
            {_plugging(1)}
            {server.node.with_sysfs(_plugging(2))}
            modprobe lnd_rs peer_credits={depth}
            {server.adding(selftest=True)}
            lndctl net add --if eth1
            lndctl ping {server.nid}
            {_sampling(f"lndctl bench ping {server.nid} {load}")}
        """)
        guest.check_log()
    return _per_call(output)


def _ping(depth: int, stage: Stage) -> dict[str, Reading]:
    """`depth` is both the credits and the concurrency."""
    with prebuilt_image(lustre_build()) as theirs:
        return {"lnd_rs": _lnd_rs(stage.image, depth), PEER: _ko2iblnd(theirs, depth)}


def rows() -> list[Comparison]:
    """None, unless the environment names a built Lustre."""
    if not os.environ.get(VARIABLE):
        return []
    (modules,) = (lustre_build() / "lib/modules").iterdir()
    section = f"lnet_selftest, against ko2iblnd on Linux {modules.name}"
    return [
        Comparison(
            f"rpc-ping-{depth}",
            section,
            "instructions",
            partial(_ping, depth),
            Target(2),
            peer=PEER,
        )
        for depth in (8, 32)
    ]

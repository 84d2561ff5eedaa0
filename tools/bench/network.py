"""Two nodes, joined by one driver after another."""

import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from testing.harness.fabric import MTU, QUIET_STACK, bring_up
from testing.harness.node import Node
from testing.harness.roce import SoftRoce
from vm import Guest

from .results import IN_TREE, OURS, VETH, BenchError, Reading

GROUP = "233.252.0.1"
PEERS = 256
PEER_ADAPTERS = 32
"""A switch has too few ports for an adapter for each peer."""


@dataclass(frozen=True)
class Setup:
    """Where a row runs. None leaves a setting of ib_hwsim at its default."""

    roce: bool = False
    wall_clock: bool = False
    mtu: int = MTU
    sges: int | None = None
    delay_us: int | None = None
    srq: bool | None = None
    many_peers: bool = False
    near_driver: str | None = None
    """Drives the sender, whichever driver is being measured."""
    far_driver: str | None = None


@dataclass(frozen=True)
class Link:
    """`near` sends to `far`, each through its ib0."""

    network: "Network"
    driver: str
    near: Node
    far: Node
    readings: dict[object, Reading] = field(default_factory=dict)

    @property
    def setup(self) -> Setup:
        return self.network.setup

    @property
    def peers(self) -> str:
        return " ".join(map(_peer_address, range(PEERS)))

    @property
    def counter_files(self) -> str:
        is_simulated = not self.setup.roce and self.driver != VETH
        return "/sys/kernel/debug/ib_hwsim/{time,*/counters}" if is_simulated else ""

    def script(self, script: str) -> str:
        """Runs a script in the sender's namespace."""
        return self.near.run(f"bash -ec {shlex.quote(script)}")


def _peer_address(peer: int) -> str:
    return f"2001:db8::1:{peer:x}"


class Network:
    def __init__(self, guest: Guest, setup: Setup) -> None:
        self.guest, self.setup = guest, setup
        self.near, self.far = self.nodes = [Node(guest, 1), Node(guest, 2)]
        self.adapters = 1 + (PEER_ADAPTERS if setup.many_peers else 1)
        self._start()

    def _start(self) -> None:
        guest, setup = self.guest, self.setup
        if setup.roce:
            self._roce = SoftRoce(guest)
            del self._roce.nodes[2:]
            self._roce.restore()
            return
        settings = {"hcas": self.adapters, "send_sges": setup.sges, "recv_sges": setup.sges}
        settings |= {"delay_us": setup.delay_us, "srq": setup.srq}
        given = " ".join(f"{k}={v:d}" for k, v in settings.items() if v is not None)
        code = 4 if setup.mtu == MTU else 5
        guest.run(QUIET_STACK)
        guest.run(f"""
            modprobe ib_umad; modprobe ib_hwsim {given}
            ip netns add node1; ip netns add node2
            echo 'Default=0x7fff,ipoib,mtu={code}:ALL=full;' >/tmp/partitions.conf
        """)
        self._opensm = guest.start("OSM_CACHE_DIR=/tmp exec opensm -P /tmp/partitions.conf -s 0")

    def connect(self, driver: str) -> Link:
        if self.setup.roce:
            self.guest.run(f"modprobe {OURS}")
        elif driver == VETH:
            self._add_veth()
        else:
            self._load(self.setup.near_driver or driver, self.setup.far_driver or driver)
        bring_up(self.nodes)
        for node in self.nodes:
            node.ip(f"route add {GROUP} dev ib0")
            if (mtu := node.link()["mtu"]) != self.setup.mtu:
                raise BenchError(f"{driver} has an MTU of {mtu}, not {self.setup.mtu}")
        self.far.ip("route add default dev ib0")
        link = Link(self, driver, self.near, self.far)
        if self.setup.many_peers:
            self._add_peers(link)
        return link

    def disconnect(self) -> None:
        self.guest.run(f"""
            for module in {OURS} {IN_TREE}; do [[ ! -e /sys/module/$module ]] || rmmod $module; done
            ip -n {self.near.name} link del ib0 2>/dev/null || true
        """)

    def dismantle(self) -> None:
        if self.setup.roce:
            self._roce.dismantle()
            return
        self._opensm.signal("KILL")
        self._opensm.wait()
        self.guest.run("rmmod ib_hwsim; ip -all netns del")

    @contextmanager
    def unplugged(self) -> Iterator[None]:
        """The subnet manager keeps its port open, so it is stopped meanwhile."""
        self.dismantle()
        yield
        self._start()

    def _add_veth(self) -> None:
        """With the features that ib_ipoib has on this adapter: it gathers, and no more."""
        ends = [f"ib0 mtu {self.setup.mtu} netns {node.name}" for node in self.nodes]
        self.guest.run(f"ip link add {' type veth peer '.join(ends)}")
        for node in self.nodes:
            node.run("ethtool -K ib0 tx off tso off tx-udp-segmentation off")

    def _load(self, near: str, far: str) -> None:
        drivers = [near] + [far] * (self.adapters - 1)
        for driver in OURS, IN_TREE:
            if adapters := [index for index, wanted in enumerate(drivers) if wanted == driver]:
                options = ""
                if driver == OURS and near != far:
                    options = f"coexist=1 ports=hwsim{adapters[0]}"
                if driver == IN_TREE and self.setup.srq is False:
                    options = "max_nonsrq_conn_qp=0"
                moves = "\n".join(
                    f"link set $(cd /sys/class/infiniband/hwsim{index}/device/net; echo *) "
                    f"netns node{min(index + 1, 2)} name ib{max(index - 1, 0)}"
                    for index in adapters
                )
                self.guest.run(f'modprobe {driver} {options}; ip -batch - <<<"{moves}"')

    def _add_peers(self, link: Link) -> None:
        self.far.ip(
            *(f"link set ib{index} up" for index in range(PEER_ADAPTERS)),
            *(
                f"address add {_peer_address(peer)}/64 dev ib{peer % PEER_ADAPTERS}"
                for peer in range(PEERS)
            ),
        )

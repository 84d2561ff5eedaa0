"""Two nodes on a fabric, joined by one driver after another."""

from abc import ABC, abstractmethod

from testing.harness.connected import set_mode
from testing.harness.fabric import MTU, QUIET_STACK, bring_up
from testing.harness.hwsim import Simulator
from testing.harness.node import Node
from testing.harness.polling import eventually
from testing.harness.roce import SoftRoce
from vm import Guest

from .link import PEERS, Link, Setup
from .results import IN_TREE, OURS, VETH, BenchError

PARTITIONS = "Default=0x7fff, ipoib, mtu={}: ALL=full;"
MTU_CODES = {MTU: 4, 4092: 5}


class Network(ABC):
    def __init__(self, guest: Guest, setup: Setup) -> None:
        self.guest, self.setup = guest, setup
        self.near, self.far = self.nodes = [Node(guest, 1), Node(guest, 2)]

    @abstractmethod
    def _attach(self, driver: str) -> Simulator | None:
        """Gives each node an ib0, and returns the simulator if that joins them."""

    @abstractmethod
    def dismantle(self) -> None:
        """Leaves the guest as it was found."""

    def connect(self, driver: str) -> Link:
        simulator = self._attach(driver)
        if self.setup.connected and driver != VETH:
            set_mode(self.nodes, "connected")
            for node in self.nodes:
                node.ip(f"link set ib0 mtu {self.setup.mtu}")
        bring_up(self.nodes)
        for node in self.nodes:
            if (mtu := node.link()["mtu"]) != self.setup.mtu:
                raise BenchError(f"{driver} has an MTU of {mtu}, not {self.setup.mtu}")
            # For the group, and for the way back to a forwarded packet's source.
            node.ip("route add default dev ib0")
        return Link(self.setup, driver, self.near, self.far, simulator)

    def disconnect(self) -> None:
        self.guest.run(f"""
            for module in {OURS} {IN_TREE}; do [[ ! -e /sys/module/$module ]] || rmmod $module; done
        """)


class RoceNetwork(Network):
    def __init__(self, guest: Guest, setup: Setup) -> None:
        super().__init__(guest, setup)
        self._fabric = SoftRoce(guest)
        self._fabric.nodes = self.nodes
        self._fabric.restore()

    def _attach(self, driver: str) -> None:
        self._fabric.load_driver()

    def dismantle(self) -> None:
        self._fabric.dismantle()


class SimulatedNetwork(Network):
    """The first adapter is the sender's, and the others are the receiver's."""

    def __init__(self, guest: Guest, setup: Setup) -> None:
        super().__init__(guest, setup)
        guest.run("\n".join([QUIET_STACK, *(f"ip netns add {node.name}" for node in self.nodes)]))
        settings = {"send_sges": setup.sges, "recv_sges": setup.sges}
        settings |= {"delay_us": setup.delay_us, "srq": setup.srq}
        given = {name: int(value) for name, value in settings.items() if value is not None}
        self._simulator = Simulator(guest, 1 + setup.far_adapters, **given)
        # A sweep would be charged to whichever driver was being measured.
        partitions = PARTITIONS.format(MTU_CODES[MTU if setup.connected else setup.mtu])
        self._simulator.manager.start(partitions, sweep_interval=0)
        self._simulator.await_active()

    def _attach(self, driver: str) -> Simulator | None:
        if driver == VETH:
            self._add_veth()
            return None
        near, far = self.setup.near_driver or driver, self.setup.far_driver or driver
        drivers = [near] + [far] * self.setup.far_adapters
        # ib_ipoib comes last, since it puts an interface on every adapter.
        for module in OURS, IN_TREE:
            if adapters := [index for index, wanted in enumerate(drivers) if wanted == module]:
                self._load(module, adapters)
        if self.setup.far_adapters > 1:
            self._spread_peers()
        return self._simulator

    def disconnect(self) -> None:
        super().disconnect()
        if "ib0" in self.near.links():
            self.near.ip("link del ib0")

    def dismantle(self) -> None:
        self._simulator.unload()
        self.guest.run("ip -all netns del")

    def _add_veth(self) -> None:
        """With the features that ib_ipoib has on this adapter: it gathers, and no more."""
        ends = [f"ib0 mtu {self.setup.mtu} netns {node.name}" for node in self.nodes]
        self.guest.run(f"ip link add {' type veth peer '.join(ends)}")
        for node in self.nodes:
            node.run("ethtool -K ib0 tx off tso off tx-udp-segmentation off")

    def _load(self, module: str, adapters: list[int]) -> None:
        hcas, parameters = self._simulator.hcas, ""
        if module == OURS and len(adapters) < len(hcas):
            parameters = f"coexist=1 ports={','.join(hcas[index].name for index in adapters)}"
        if module == IN_TREE and self.setup.srq is False and not self.setup.connected:
            # With no SRQ it would size its completion queue for 128 connections.
            parameters = "max_nonsrq_conn_qp=0"
        self.guest.run(f"modprobe {module} {parameters}")
        moves = []
        for index in adapters:
            (name,) = hcas[index].interfaces()
            node, number = (self.far, index - 1) if index else (self.near, 0)
            moves.append(f"link set {name} netns {node.name} name ib{number}")
        self.guest.run("ip -batch - <<<'" + "\n".join(moves) + "'")

    def _spread_peers(self) -> None:
        count = self.setup.far_adapters
        self.far.ip(
            *(f"link set ib{number} up" for number in range(1, count)),
            *(f"address add {peer}/64 dev ib{index % count}" for index, peer in enumerate(PEERS)),
        )
        eventually(lambda: "NO-CARRIER" not in self.far.run("ip -brief link"))

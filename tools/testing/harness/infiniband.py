"""InfiniBand, on ib_hwsim under OpenSM.

node1        node2        node3
ib0          ib0          ib0          OpenSM
hwsim0       hwsim1       hwsim2       hwsim3
  '------------'--- switch --'-----------'
"""

from collections.abc import Sequence

from vm import Guest

from .fabric import Fabric, loading
from .hwsim import DEFAULT_PARTITION, Hca, Simulator
from .node import Node
from .polling import eventually
from .probe import Endpoint, Pair, Status

QKEY = 0xB1B
INJECTOR_SLOT = 7


def _adding_namespace(node: Node) -> str:
    return f"""
        if [[ ! -e /run/netns/{node.name} ]]; then
            ip netns add {node.name}
            {node.inside("ip link set lo up")}
        fi
    """


class SimulatedFabric(Fabric):
    """`settings` are those of ib_hwsim. For others than the default, make a subclass."""

    def __init__(self, guest: Guest, partitions: str = DEFAULT_PARTITION, **settings: int) -> None:
        super().__init__(guest)
        self.partitions = partitions
        self.simulator = Simulator(guest, **{"hcas": len(self.nodes) + 1, **settings})
        self.hcas = self.simulator.hcas
        self.manager = self.simulator.manager

    def hca(self, node: Node) -> Hca:
        return self.hcas[node.number - 1]

    def restore(self) -> None:
        self.simulator.clear_faults()
        self.guest.run("".join(map(_adding_namespace, self.nodes)))
        others = [it for it in self.simulator.managers[:-1] if it.configuration]
        for manager in others:
            manager.stop()
        if others or self.manager.configuration != (self.partitions, {}):
            self.simulator.bring_up(self.partitions)
        self.simulator.await_active()

    def adopt(self, nodes: Sequence[Node]) -> None:
        """Waits for an interface on each node's adapter, and makes it that node's ib0."""
        names = [eventually(self.hca(node).interfaces)[0] for node in nodes]
        moves = (
            f"link set {name} netns {node.name} name ib0"
            for name, node in zip(names, nodes, strict=True)
        )
        self.guest.run("ip -batch - <<<'" + "\n".join(moves) + "'")

    def load_driver(self, **parameters: int) -> None:
        super().load_driver(**parameters)
        self.adopt([node for node in self.nodes if self.hca(node).get("plugged") == "1"])

    def load_in_tree_driver(self, nodes: Sequence[Node], **parameters: int) -> None:
        """Loads ib_ipoib, and gives these nodes its interfaces. Call this before loading ours."""
        self.guest.run(loading("ib_ipoib", **parameters))
        self.adopt(nodes)

    def unload_driver(self) -> None:
        super().unload_driver()
        self.guest.run("[[ ! -e /sys/module/ib_ipoib ]] || rmmod ib_ipoib")

    def add_port(self, node: Node) -> None:
        self.hca(node).set(plugged=1)
        self.hca(node).await_state()
        if not self.guest.attempt(
            "[[ -e /sys/module/ipoib_rs || -e /sys/module/ib_ipoib ]]"
        ).status:
            self.adopt([node])

    def remove_port(self, node: Node) -> None:
        self.hca(node).set(plugged=0)

    def endpoint(self, hca: Hca, slot: int, **options: int) -> Endpoint:
        """Raw verbs on an adapter, on the debug kernel."""
        self.guest.run("[[ -e /sys/module/ib_probe ]] || modprobe ib_probe")
        return Endpoint(hca, slot, **options)

    def datagram_pair(self, **options: int) -> Pair:
        """Ready endpoints on the first two adapters. `options` are for the first, the sender."""
        near = self.endpoint(self.hcas[0], 0, **options)
        far = self.endpoint(self.hcas[1], 1, recv_sges=3)
        near.activate()
        far.activate()
        near.do("ah", lid=far.hca.lid())
        return near, far

    def reliable_pair(self, **options: int) -> Pair:
        """Unconnected endpoints on the first two adapters. `options` are for the second."""
        near = self.endpoint(self.hcas[0], 0, reliable=1, sges=3)
        return near, self.endpoint(self.hcas[1], 1, reliable=1, sges=3, **options)

    def inject(self, sender: Node, receiver: Node, *payloads: bytes) -> None:
        qp = int.from_bytes(receiver.hardware_address()[1:4])
        injector = self.endpoint(self.hca(sender), INJECTOR_SLOT)
        injector.activate()
        injector.do("ah", lid=self.hca(receiver).lid())
        for payload in payloads:
            injector.store(payload)
            injector.send(qp=qp, qkey=QKEY, size=len(payload))
            assert injector.outcomes(1) == [(0, Status.SUCCESS)]
        injector.do("close")

    def dismantle(self) -> None:
        self.simulator.unload()
        self.guest.run("[[ ! -e /sys/module/ib_probe ]] || rmmod ib_probe; ip -all netns del")


class InfiniBand(SimulatedFabric):
    """With the simulator's defaults."""

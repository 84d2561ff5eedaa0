"""What a scenario may ask of any fabric."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from vm import Guest

from .node import Node

MTU = 2044
"""Of ib0, on every fabric, unless a test changes it."""

# New namespaces inherit these, so that an interface falls silent as soon as it is up.
QUIET_STACK = """
cd /proc/sys/net
echo 1 >core/devconf_inherit_init_net
echo 1 >ipv4/conf/default/igmpv3_unsolicited_report_interval
echo 1 >ipv6/conf/default/mldv2_unsolicited_report_interval
echo 0 >ipv6/conf/default/accept_dad
echo 0 >ipv6/conf/default/router_solicitations
echo 1 >ipv6/conf/default/keep_addr_on_down
"""


class Fabric(ABC):
    """A switch and its nodes, in a guest that has neither yet, nor the driver."""

    def __init__(self, guest: Guest) -> None:
        self.guest = guest
        self.nodes: list[Node] = []
        guest.run(QUIET_STACK)

    @abstractmethod
    def add_node(self) -> Node:
        """A namespace, and all that it needs short of an RDMA port."""

    @abstractmethod
    def add_port(self, node: Node) -> None:
        """Plugs in the node's adapter."""

    @abstractmethod
    def remove_port(self, node: Node) -> None:
        """Unplugs the node's adapter."""

    @abstractmethod
    def inject(self, sender: Node, receiver: Node, *payloads: bytes) -> None:
        """Sends datagrams to the receiver's queue pair, bypassing the sender's driver."""

    @abstractmethod
    def dismantle(self) -> None:
        """Unloads the driver, and leaves the guest as it was found."""

    def load_driver(self, **parameters: int) -> None:
        settings = " ".join(f"{name}={value}" for name, value in parameters.items())
        self.guest.run(f"modprobe ipoib_rs {settings}")

    def unload_driver(self) -> None:
        self.guest.run("[[ ! -e /sys/module/ipoib_rs ]] || rmmod ipoib_rs")

    def add_nodes(self, count: int) -> list[Node]:
        """Nodes that have their ports."""
        nodes = [self.add_node() for _ in range(count)]
        for node in nodes:
            self.add_port(node)
        return nodes

    def connect(self, count: int = 2, **parameters: int) -> list[Node]:
        """Nodes with the driver loaded and ib0 up, the first having reached the others."""
        nodes = self.add_nodes(count)
        self.load_driver(**parameters)
        bring_up(nodes)
        return nodes


def bring_up(nodes: Sequence[Node]) -> None:
    for node in nodes:
        node.bring_up()
    for node in nodes:
        node.await_carrier()
    for peer in nodes[1:]:
        nodes[0].reach(peer)

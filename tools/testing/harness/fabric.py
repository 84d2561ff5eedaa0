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


def loading(module: str = "ipoib_rs", /, **parameters: int) -> str:
    return " ".join(["modprobe", module, *(f"{name}={it}" for name, it in parameters.items())])


class Fabric(ABC):
    """Three nodes on a switch. A port takes seconds to make, so they last from test to test."""

    def __init__(self, guest: Guest) -> None:
        self.guest = guest
        self.nodes = [Node(guest, number) for number in (1, 2, 3)]
        guest.run(QUIET_STACK)

    @abstractmethod
    def restore(self) -> None:
        """Makes any missing namespace or port, and resets the ports. The driver is not loaded."""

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
        """Leaves the guest as it was found. The driver is not loaded."""

    def load_driver(self, **parameters: int) -> None:
        self.guest.run(loading(**parameters))

    def unload_driver(self) -> None:
        self.guest.run("[[ ! -e /sys/module/ipoib_rs ]] || rmmod ipoib_rs")

    def add_bystander(self) -> Node:
        """A namespace with no port, which the test must delete."""
        node = Node(self.guest, len(self.nodes) + 1)
        self.guest.run(f"ip netns add {node.name}")
        return node

    def connect(self, count: int = 2, **parameters: int) -> list[Node]:
        """Loads the driver, and returns that many nodes with ib0 up."""
        nodes = self.nodes[:count]
        self.load_driver(**parameters)
        bring_up(nodes)
        return nodes


def bring_up(nodes: Sequence[Node]) -> None:
    """Returns once the first has reached the others."""
    for node in nodes:
        node.bring_up()
    for node in nodes:
        node.await_carrier()
    for peer in nodes[1:]:
        nodes[0].reach(peer)

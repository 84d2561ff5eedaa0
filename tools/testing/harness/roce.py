"""Soft-RoCE over a bridge.

node1                        node2
ib0  198.51.100.1            ib0  198.51.100.2
rxe1                         rxe2
eth0 192.0.2.1               eth0 192.0.2.2
 |                            |
port1 -------- bridge ------ port2              (in the initial namespace)
"""

from vm import Guest

from .fabric import Fabric
from .node import Node

QKEY = 0x80000B1B
UNDERLAY_MTU = 2200
SWITCH_MTU = 9000
SWITCH_GROUP = 1


def underlay_address(node: Node) -> str:
    return f"192.0.2.{node.number}"


def underlay_mac(node: Node) -> str:
    return f"02:00:00:00:00:{node.number:02x}"


def switch_port(node: Node) -> str:
    return f"port{node.number}"


def rdma_device(node: Node) -> str:
    return f"rxe{node.number}"


def adding_port(node: Node) -> str:
    return node.inside(f"rdma link add {rdma_device(node)} type rxe netdev eth0")


def dropping_arrivals(node: Node, which: str = "") -> str:
    """A command that has the node lose RoCE packets, or those that match the nft expression.
    Soft-RoCE would take a drop on the way out for a failure."""
    return node.inside(f"""nft 'add table netdev lossy
        add chain netdev lossy in {{ type filter hook ingress device eth0 priority 0; }}
        add rule netdev lossy in udp dport 4791 {which} counter drop'""")


def ending_drops(node: Node) -> str:
    return node.inside("nft delete table netdev lossy")


def _restoring(node: Node, mtu: int) -> str:
    return f"""
        [[ -e /run/netns/{node.name} ]] || ip -batch - <<<'netns add {node.name}
            link add {switch_port(node)} up group {SWITCH_GROUP} mtu {SWITCH_MTU} master switch \\
                type veth peer eth0 netns {node.name} address {underlay_mac(node)}'
        {node.inside("ip -batch -")} <<<'link set lo up
            link set eth0 addrgenmode none mtu {mtu}
            link set eth0 up
            address flush dev eth0
            address add {underlay_address(node)}/24 dev eth0'
        [[ -e /sys/class/infiniband/{rdma_device(node)} ]] || {adding_port(node)}
    """


class SoftRoce(Fabric):
    def __init__(self, guest: Guest, mtu: int = UNDERLAY_MTU) -> None:
        super().__init__(guest)
        self._mtu = mtu
        guest.run(f"""
            modprobe rdma_rxe
            ip link add name switch up group {SWITCH_GROUP} type bridge mcast_snooping 0
        """)

    def restore(self) -> None:
        for job in [self.guest.start(_restoring(node, self._mtu)) for node in self.nodes]:
            job.output()

    def add_port(self, node: Node) -> None:
        self.guest.run(adding_port(node))

    def remove_port(self, node: Node) -> None:
        node.run(f"rdma link del {rdma_device(node)}")

    def inject(self, sender: Node, receiver: Node, *payloads: bytes) -> None:
        qpn = int.from_bytes(receiver.hardware_address()[1:4])
        route = f"{underlay_address(sender)} {underlay_address(receiver)}"
        sender.run(f"traffic inject {route} {qpn} {QKEY} {' '.join(p.hex() for p in payloads)}")

    def dismantle(self) -> None:
        # A namespace goes in the background, so first delete whatever has a name outside it.
        self.guest.run(f"""
            shopt -s nullglob
            cd /sys/class/infiniband
            for device in *; do rdma link del $device; done
            ip link del group {SWITCH_GROUP}
            ip -all netns del
        """)

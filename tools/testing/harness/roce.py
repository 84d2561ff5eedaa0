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


def underlay_address(node: Node) -> str:
    return f"192.0.2.{node.number}"


def underlay_mac(node: Node) -> str:
    return f"02:00:00:00:00:{node.number:02x}"


def switch_port(node: Node) -> str:
    return f"port{node.number}"


def rdma_device(node: Node) -> str:
    return f"rxe{node.number}"


class SoftRoce(Fabric):
    def __init__(self, guest: Guest) -> None:
        super().__init__(guest)
        guest.run("""
            [[ -e /sys/module/rdma_rxe ]] || modprobe rdma_rxe
            ip link add name switch up type bridge mcast_snooping 0
        """)

    def add_node(self) -> Node:
        node = Node(self.guest, len(self.nodes) + 1)
        self.nodes.append(node)
        self.guest.run(
            f"ip -batch - <<<'netns add {node.name}\n"
            f"link add {switch_port(node)} up mtu {SWITCH_MTU} master switch type veth "
            f"peer eth0 netns {node.name} mtu {UNDERLAY_MTU} address {underlay_mac(node)}'"
        )
        node.ip(
            "link set lo up",
            "link set eth0 addrgenmode none",
            f"address add {underlay_address(node)}/24 dev eth0",
            "link set eth0 up",
        )
        return node

    def add_port(self, node: Node) -> None:
        node.run(f"rdma link add {rdma_device(node)} type rxe netdev eth0")

    def remove_port(self, node: Node) -> None:
        node.run(f"rdma link del {rdma_device(node)}")

    def inject(self, sender: Node, receiver: Node, *payloads: bytes) -> None:
        qpn = int.from_bytes(receiver.hardware_address()[1:4])
        route = f"{underlay_address(sender)} {underlay_address(receiver)}"
        sender.run(f"traffic inject {route} {qpn} {QKEY} {' '.join(p.hex() for p in payloads)}")

    def dismantle(self) -> None:
        self.unload_driver()
        # A namespace goes in the background, so first delete whatever has a name outside it.
        self.guest.run("""
            shopt -s nullglob
            cd /sys/class/infiniband
            for device in *; do echo "link del $device"; done | rdma -batch -
            {
                cd /sys/class/net
                for link in port* switch; do echo "link set $link group 1"; done
                echo "link del group 1"
                cd /run/netns
                for namespace in *; do echo "netns del $namespace"; done
            } | ip -batch -
        """)

"""Nodes in connected mode."""

import re
from collections.abc import Sequence

from .node import Node

MAX_MTU = 65520


def setting_mode(node: Node, mode: str) -> str:
    """A script that sets it."""
    return node.with_sysfs(f"echo {mode} >/sys/class/net/ib0/mode") + "\n"


def set_mode(nodes: Sequence[Node], mode: str) -> None:
    nodes[0].guest.run("".join(setting_mode(node, mode) for node in nodes))


def forget_peers(nodes: Sequence[Node]) -> None:
    """Their hardware addresses, and the path MTUs to them."""
    batch = "-batch - <<<$'neighbour flush dev ib0\\nroute flush cache'\n"
    nodes[0].guest.run("".join(it.inside(f"ip -{v} {batch}") for it in nodes for v in (4, 6)))


def use_connected_mode(nodes: Sequence[Node]) -> None:
    """At the largest MTU, and at once."""
    set_mode(nodes, "connected")
    nodes[0].guest.run("\n".join(it.inside(f"ip link set ib0 mtu {MAX_MTU}") for it in nodes))
    forget_peers(nodes)


def path_mtu(node: Node, address: str) -> int | None:
    """What the node has learnt, if anything."""
    found = re.search(r" mtu (\d+)", node.run(f"ip route get {address}"))
    return int(found[1]) if found else None


def pinging(node: Node, address: str, size: int, seconds: int = 20) -> str:
    """A command that succeeds once a ping of that size is answered."""
    return node.inside(f"ping -q -c 1 -i 0.3 -w {seconds} -s {size} {address} >/dev/null")

"""Partitions for OpenSM to set up, and what it then knows of multicast groups."""

import re
from ipaddress import IPv6Address, ip_address

from .infiniband import SimulatedFabric
from .node import Node
from .polling import eventually

FULL_MEMBER = 1
SEND_ONLY_MEMBER = 8


def default_partition(flags: str) -> str:
    """`flags` describe its broadcast group, as in partitions.conf."""
    return f"Default=0x7fff, ipoib, {flags}: ALL=full;"


def group_gid(group: str) -> IPv6Address:
    """Of an IP multicast address in the default partition (RFC 4391, section 4)."""
    address = ip_address(group)
    signature, bits = (0x401B, 28) if address.version == 4 else (0x601B, 80)
    return IPv6Address(0xFF12 << 112 | signature << 96 | 0xFFFF << 80 | int(address) % (1 << bits))


def querying_members(fabric: SimulatedFabric, selection: str = "") -> str:
    """A command that lists memberships. Only a query with the manager's key shows them all."""
    return f"saquery --Ca {fabric.manager.hca.name} --smkey 1 MCMR {selection}"


def join_states(fabric: SimulatedFabric, node: Node) -> dict[IPv6Address, int]:
    """How the node is a member of each group that it is in."""
    port = IPv6Address(0xFE80 << 112 | fabric.hca(node).port_guid)
    records = fabric.guest.run(querying_members(fabric, f"--gid {port}"))
    found = re.findall(r"MGID\.+(\S+).*?JoinState\.+(\w+)", records, re.DOTALL)
    return {IPv6Address(gid): int(state, 16) for gid, state in found}


def await_join_state(fabric: SimulatedFabric, node: Node, group: str, state: int) -> None:
    """Zero stands for no member of that IP multicast group."""
    gid = group_gid(group)
    eventually(lambda: join_states(fabric, node), lambda found: found.get(gid, 0) == state)


def paths_file(fabric: SimulatedFabric, node: Node) -> str:
    return f"/sys/kernel/debug/ipoib_rs/{fabric.hca(node).name}-1/paths"

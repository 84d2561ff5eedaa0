"""Nodes that run lnd_rs, and lndctl on them."""

import json
from dataclasses import dataclass
from typing import Any

from vm import Guest

from .fabric import Fabric
from .node import Node
from .roce import SoftRoce, underlay_address

type Json = dict[str, Any]
type Option = int | str | bool

LOST = {"disconnected", "link_failed", "timed_out"}
"""The errors of a load whose peer goes."""


def options(**given: Option) -> str:
    """`peer_credits=8, verify=True` as `--peer-credits 8 --verify`."""
    flags = {"--" + name.replace("_", "-"): value for name, value in given.items()}
    words = (
        flag if it is True else f"{flag} {it}" for flag, it in flags.items() if it is not False
    )
    return " ".join(words)


def reports(guest: Guest, *commands: str) -> list[Json]:
    """Runs commands that each print a line of JSON, whether or not they succeed, as one script."""
    result = guest.attempt("\n".join(f"{command} || true" for command in commands))
    lines = result.stdout.splitlines()
    assert len(lines) == len(commands), result
    return [json.loads(line) for line in lines]


@dataclass(frozen=True)
class Lnd:
    """The methods that end in -ing return a command, for a script that does more."""

    node: Node
    interface: str
    address: str

    @property
    def guest(self) -> Guest:
        return self.node.guest

    @property
    def nid(self) -> str:
        return f"{self.address}@o2ib"

    def ctl(self, arguments: str, **given: Option) -> str:
        return self.node.inside(f"lndctl {arguments} {options(**given)}")

    def adding(self, **given: Option) -> str:
        return self.ctl(f"net add --if {self.interface}", **given) + " >/dev/null"

    def deleting(self) -> str:
        return self.ctl(f"net del --if {self.interface}") + " >/dev/null"

    def pinging(self, peer: "Lnd") -> str:
        return self.ctl(f"ping {peer.nid} --json")

    def benching(self, kind: str, peer: "Lnd", **given: Option) -> str:
        return self.ctl(f"bench {kind} {peer.nid} --json", **given)

    def showing(self, what: str = "peer") -> str:
        return self.ctl(f"{what} show --json")

    def add(self, **given: Option) -> None:
        self.guest.run(self.adding(**given))

    def ping(self, peer: "Lnd") -> Json:
        (report,) = reports(self.guest, self.pinging(peer))
        return dict(report["pings"][0])

    def bench(self, kind: str, peer: "Lnd", **given: Option) -> Json:
        return reports(self.guest, self.benching(kind, peer, **given))[0]

    def network(self) -> Json:
        (network,) = reports(self.guest, self.showing("net"))[0]["networks"]
        return dict(network)

    def peer(self, other: "Lnd") -> Json:
        """Empty if it is not known."""
        peers = reports(self.guest, self.showing())[0]["peers"]
        return next((peer for peer in peers if peer["nid"] == other.nid), {})


def lnds_of(fabric: Fabric) -> list[Lnd]:
    """On RoCE the LND has the Ethernet device's address, and on InfiniBand that of ib0."""
    if isinstance(fabric, SoftRoce):
        return [Lnd(node, "eth0", underlay_address(node)) for node in fabric.nodes]
    return [Lnd(node, "ib0", node.ipv4) for node in fabric.nodes]

"""A host on the link: a network namespace whose IPoIB interface is ib0."""

import json
import re
import shlex
import shutil
from dataclasses import dataclass
from typing import Any

from vm import Guest, Job

from .polling import eventually

HOUR_MS = 3_600_000


class Counters(dict[str, int]):
    """What `ethtool -S` shows. Subtracting an earlier reading gives the change."""

    def __sub__(self, earlier: "Counters") -> "Counters":
        return Counters({name: value - earlier[name] for name, value in self.items()})

    def nonzero(self, *prefixes: str) -> dict[str, int]:
        return {name: value for name, value in self.items() if value and name.startswith(prefixes)}


@dataclass(frozen=True)
class Node:
    guest: Guest
    number: int

    @property
    def name(self) -> str:
        """Of the namespace."""
        return f"node{self.number}"

    @property
    def ipv4(self) -> str:
        return f"198.51.100.{self.number}"

    @property
    def ipv6(self) -> str:
        return f"2001:db8::{self.number}"

    def inside(self, command: str) -> str:
        """Makes one command of a script run in the namespace."""
        # Being static, BusyBox starts in a third of the time. A path keeps it from its own applets.
        program = command.split()[0]
        command = command.replace(program, shutil.which(program) or program, 1)
        return f"busybox nsenter --net=/run/netns/{self.name} {command}"

    def with_sysfs(self, script: str) -> str:
        """Makes a script run in the namespace, with the node's own /sys."""
        return f"ip netns exec {self.name} bash -ec {shlex.quote(script)}"

    def run(self, command: str) -> str:
        return self.guest.run(self.inside(command))

    def start(self, command: str) -> Job:
        return self.guest.start(self.inside(command))

    def ip_batch(self, *commands: str) -> str:
        """A script that runs commands of `ip`, in a single process."""
        return self.inside("ip -batch - <<<" + shlex.quote("\n".join(commands)))

    def ip(self, *commands: str) -> None:
        self.guest.run(self.ip_batch(*commands))

    def links(self) -> dict[str, dict[str, Any]]:
        """What `ip link` shows, by name."""
        return {link["ifname"]: link for link in json.loads(self.run("ip -json -stats link"))}

    def link(self) -> dict[str, Any]:
        return self.links()["ib0"]

    def hardware_address(self) -> bytes:
        return bytes.fromhex(self.link()["address"].replace(":", ""))

    def bring_up(self) -> None:
        """Gives ib0 its addresses. Neighbours are never probed, as that would disturb counts."""
        unprobed = f"dev ib0 base_reachable {HOUR_MS} delay_probe {HOUR_MS}"
        self.ip(
            f"ntable change name arp_cache {unprobed}",
            f"ntable change name ndisc_cache {unprobed}",
            f"address add {self.ipv4}/24 dev ib0",
            f"address add {self.ipv6}/64 dev ib0",
            "link set ib0 up",
        )

    def await_carrier(self, present: bool = True) -> None:
        eventually(self.link, lambda link: link["operstate"] == ("UP" if present else "DOWN"))

    def reach(self, peer: "Node", options: str = "") -> None:
        """Waits until a ping is answered."""
        ping = self.inside(f"ping -c 1 -W 1 {options} {peer.ipv4}")
        eventually(lambda: self.guest.attempt(ping), lambda result: result.status == 0)

    def await_connection(self, peer: "Node") -> None:
        """Waits until a packet arrives that is too long for any datagram."""
        self.reach(peer, "-M probe -s 9000")

    def exchange(self, peer: "Node") -> None:
        """Waits until the peer answers, after which no datagram may be lost or changed."""
        self.reach(peer)
        self.run(f"traffic udp {peer.name} {peer.ipv4} --sizes 1,900,3000 --rounds 6")

    def log(self) -> list[str]:
        """What the driver of any ib0 has logged during this test."""
        return re.findall(r"\] ib0: (.*)", "\n".join(self.guest.log()))

    def delete_namespace(self) -> None:
        """Returns once the kernel has freed the namespace, which it does in the background.

        It frees one batch at a time, so the start of the next proves the end of this one. A veth
        shows each start, by vanishing.
        """
        self.guest.run(f"""
            ip netns add next
            for namespace in {self.name} next; do
                ip link add witness type veth peer witness netns $namespace
                ip netns del $namespace
                while [[ -e /sys/class/net/witness ]]; do sleep 0.3; done
            done
        """)

    def set_rate(self, rate: int) -> None:
        self.run(f"ethtool -C ib0 tx-frames {rate}")

    def rate(self) -> int:
        (rate,) = re.findall(r"^tx-frames:\s+(\d+)$", self.run("ethtool -c ib0"), re.MULTILINE)
        return int(rate)

    def counters(self, after: str = "") -> Counters:
        """`after` is a script to run first, with no delay on the host between the two."""
        output = self.guest.run(f"{after}\n{self.inside('ethtool -S ib0')}")
        rows = re.findall(r"(\w+): (\d+)", output)
        return Counters({name: int(value) for name, value in rows})

    def settled_counters(self) -> Counters:
        """The counters, once every send has been retired."""
        return eventually(self.counters, lambda counters: counters["tx_in_flight"] == 0)

    def await_count(self, name: str, since: Counters, amount: int = 1) -> Counters:
        """The change in the counters, once the named one has grown by `amount`."""
        return eventually(lambda: self.counters() - since, lambda change: change[name] >= amount)

"""The changes that the soak makes. They depend on the seed alone, never on what the guest did."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from enum import Enum, auto
from random import Random

from testing.harness.fabric import Fabric, loading
from testing.harness.hwsim import DEFAULT_PARTITION, NO_FAULTS
from testing.harness.infiniband import SimulatedFabric
from testing.harness.node import Node
from testing.harness.roce import adding_port, rdma_device, switch_port

PKEY = 0x8012
PARTITIONS = f"{DEFAULT_PARTITION} Blue={PKEY:#x}, ipoib: ALL=full;"
CHILD = "child"
PODS = "pods"
"""A namespace that outlasts the churn. If one ends just as an adapter is removed, Linux 7.3's RDMA
core sends a uevent through its freed socket (`remove_one_compat_dev`), whatever the driver."""
RINGS = {"send_queue_size": 512, "recv_queue_size": 128}
"""The largest that a change asks for."""
MODES = "datagram", "connected"
FEATURES = "tso", "tx-udp-segmentation", "tx", "sg", "rx", "gro", "rx-gro-hw"
FAILURES = "fail_post_send", "fail_post_recv", "fail_send", "fail_recv", "fail_create_qp"


class Effect(Enum):
    """What a change may do to those that run beside it."""

    NONE = auto()
    FAILS_THEM = auto()
    REMOVES_INTERFACE = auto()


@dataclass(frozen=True)
class Change:
    name: str
    script: str
    """It runs in the node's network namespace."""
    effect: Effect = Effect.NONE


@dataclass(frozen=True)
class Step:
    """Changes that start on one node at the same moment."""

    node: Node
    changes: list[Change]
    checked: bool
    """Whether every flow must resume before the next step, which could hide that one is stuck."""


def child_address(node: Node) -> str:
    return f"2001:db8:12::{node.number}"


class Churn:
    """The changes that any fabric allows. Each method gives one, for `self.node`."""

    child_pkey = 0xFFFF

    def __init__(self, fabric: Fabric, seed: int) -> None:
        self.nodes = fabric.nodes
        self.node = self.nodes[0]
        self.random = Random(seed)
        self._serials = itertools.count()

    def gentle(self) -> list[Callable[[], Change]]:
        return [
            *(self.link, self.mode, self.mtu, self.rate, self.rings, self.features),
            *(self.child, self.pod, self.groups, self.readers),
        ]

    def rough(self) -> list[Callable[[], Change]]:
        return [self.reload, self.borrow]

    def steps(self) -> Iterator[Step]:
        while True:
            yield from self._round()

    def _round(self) -> Iterator[Step]:
        """Every kind of change, with at most one rough kind in a step."""
        rough, gentle = self.rough(), self.gentle()
        self.random.shuffle(gentle)
        # A rough change excuses the failure of the others, so each also runs once without.
        groups = [list(kinds) for kinds in itertools.batched(gentle, 4, strict=False)]
        groups += [[kind, *self.random.sample(gentle, 2)] for kind in rough]
        self.random.shuffle(groups)
        for kinds in groups:
            self.node = self.random.choice(self.nodes)
            yield Step(self.node, [kind() for kind in kinds], checked=self.random.random() < 0.5)

    def pause(self) -> str:
        return f"sleep {self.random.choice([0, 0.01, 0.1, 0.5, 1.5])}"

    def link(self) -> Change:
        return Change("link", f"ip link set ib0 down; {self.pause()}; ip link set ib0 up")

    def mode(self) -> Change:
        modes = [*self.random.choices(MODES, k=2), self.random.choices(MODES, (1, 2))[0]]
        writes = [f"echo {mode} >/sys/class/net/ib0/mode" for mode in modes]
        return Change(f"mode {modes[-1]}", self.node.with_sysfs(f"; {self.pause()}; ".join(writes)))

    def mtu(self) -> Change:
        """Datagram mode refuses the large ones, and the mode may be changing."""
        small, large = self.random.randint(1280, 2044), self.random.choice([2044, 9000, 65520])
        script = f"ip link set ib0 mtu {small}; {self.pause()}; ip link set ib0 mtu {large} || :"
        return Change(f"mtu {large}", script)

    def rate(self) -> Change:
        rate, adaptive = 1 << self.random.randint(0, 9), self.random.choice(["on", "off"])
        script = f"ethtool -C ib0 tx-frames {rate} adaptive-rx {adaptive}"
        return Change(f"rate {rate}", script)

    def rings(self) -> Change:
        tx, rx = self.random.choice([128, 256, 512]), self.random.choice([16, 64, 128])
        return Change(f"rings {tx}/{rx}", f"ethtool -G ib0 tx {tx} rx {rx}")

    def features(self) -> Change:
        off = self.random.choice(FEATURES)
        script = f"ethtool -K ib0 {off} off; {self.pause()}; ethtool -K ib0 {off} on"
        return Change(f"feature {off}", script)

    def child(self) -> Change:
        """Replaces the one that carries traffic."""
        mode = self.random.choice(MODES)
        return Change(f"child {mode}", f"ip link del {CHILD}; {self.adding_child(mode)}")

    def adding_child(self, mode: str) -> str:
        return f"ip link add {CHILD} link ib0 type ipoib pkey {self.child_pkey:#x} mode {mode}"

    def pod(self) -> Change:
        """A child on the parent's P_Key, in another namespace."""
        peer = self.random.choice(self.nodes)
        script = f"""
            ip link add pod link ib0 type ipoib mode {self.random.choice(MODES)}
            trap 'ip link del pod || :' ERR
            nsenter --net=/run/netns/{PODS} bash -ec '
                nsenter --net=/run/netns/{self.node.name} ip link set pod netns $$
                trap "ip link del pod" EXIT
                ip -batch - <<<"address add 198.51.100.{100 + next(self._serials) % 100}/24 dev pod
                    link set pod up"
                ping -q -c 3 -i 0.2 -w 2 -s 3000 {peer.ipv4} || :'
        """
        return Change("pod", script)

    def groups(self) -> Change:
        count = self.random.randint(1, 16)
        groups = [f"ff05::2:{self.random.randrange(1 << 12):x}" for _ in range(count)]
        members = ",".join(f"ipv6-join-group=[{group}]:ib0" for group in dict.fromkeys(groups))
        script = f"""
            socat -u -T 1 UDP6-RECV:7,{members} /dev/null &
            traffic spread {groups[0]} --addresses {count} --count 40 --pause-us 1000 || :
            wait $!
        """
        return Change(f"groups {count}", script)

    def readers(self) -> Change:
        script = f"""
            ethtool -S ib0; ethtool ib0; ip -details -stats link
            {self.node.with_sysfs("cat /sys/class/net/ib0/{mode,pkey,umcast}")}
            cat /sys/kernel/debug/ipoib_rs/*/* || :
        """
        return Change("readers", script)

    def reload(self) -> Change:
        load = loading(**RINGS, tx_signal_rate=1 << self.random.randint(0, 9))
        return Change("reload", f"{self.pause()}; rmmod ipoib_rs; {load}", Effect.REMOVES_INTERFACE)

    def borrow(self) -> Change:
        """The interface moves to a namespace that then ends, which sends it to the initial one."""
        script = f"""
            unshare --net bash -ec '
                nsenter --net=/run/netns/{self.node.name} ip link set ib0 netns $$ name lent
                ip link set lent up
                {self.pause()}'
            until nsenter --net=/proc/1/ns/net ip link set lent netns {self.node.name} name ib0
            do sleep 0.5; done
        """
        return Change("namespace", script, Effect.REMOVES_INTERFACE)


class InfiniBandChurn(Churn):
    child_pkey = PKEY

    def __init__(self, fabric: SimulatedFabric, seed: int) -> None:
        super().__init__(fabric, seed)
        self.fabric = fabric

    def gentle(self) -> list[Callable[[], Change]]:
        return [*super().gentle(), self.sysfs_child]

    def rough(self) -> list[Callable[[], Change]]:
        return [*super().rough(), self.replug, self.cable, self.failure, self.stall, self.manager]

    def sysfs_child(self) -> Change:
        """One that was made while its parent was away is left over, in another namespace."""
        child = f"ib0.{PKEY:x}"
        script = f"""
            cd /sys/class/net
            echo {PKEY:#x} >ib0/delete_child || :
            echo {PKEY:#x} >ib0/create_child
            ip link set {child} up
            {self.pause()}
            echo {PKEY:#x} >ib0/delete_child
            [[ ! -e {child} ]]
        """
        return Change("create_child", self.node.with_sysfs(script))

    def _for_a_while(self, name: str, value: int | str, effect: Effect = Effect.NONE) -> Change:
        hca = self.fabric.hca(self.node)
        begin, end = hca.setting(**{name: value}), hca.setting(**{name: NO_FAULTS[name]})
        return Change(f"{name} {value}", f"{self.pause()}\n{begin}sleep 0.5\n{end}", effect)

    def replug(self) -> Change:
        return self._for_a_while("plugged", 0, Effect.REMOVES_INTERFACE)

    def cable(self) -> Change:
        return self._for_a_while("cable", 0)

    def failure(self) -> Change:
        count = f"{self.random.randint(1, 3)} after {self.random.randint(0, 3)}"
        return self._for_a_while(self.random.choice(FAILURES), count, Effect.FAILS_THEM)

    def stall(self) -> Change:
        return self._for_a_while(*self.random.choice([("wedge", 1), ("stall_ms", 2000)]))

    def manager(self) -> Change:
        """It takes the child's partition away, and grants it again."""
        revoke, grant = map(self.fabric.manager.applying, (DEFAULT_PARTITION, PARTITIONS))
        return Change("partition", f"{revoke}; sleep 1; {self.pause()}; {grant}")


class RoceChurn(Churn):
    def rough(self) -> list[Callable[[], Change]]:
        return [*super().rough(), self.replug, self.drops, self.underlay_mtu]

    def replug(self) -> Change:
        """Soft-RoCE's own QP1 does not survive the loss of carrier, so the port goes too."""
        switch = f"nsenter --net=/proc/1/ns/net ip link set {switch_port(self.node)}"
        script = f"""
            {switch} down; {self.pause()}; {switch} up
            rdma link del {rdma_device(self.node)}
            {adding_port(self.node)}
        """
        return Change("replug", script, Effect.REMOVES_INTERFACE)

    def drops(self) -> Change:
        """A local drop puts the queue pair in error. The small packets of QP1 are spared."""
        script = """
            nft 'add table inet lossy
                add chain inet lossy out { type filter hook output priority 0; }
                add rule inet lossy out udp dport 4791 udp length > 1000 drop'
            sleep 1
            nft flush ruleset
        """
        return Change("drops", script)

    def underlay_mtu(self) -> Change:
        script = f"ip link set eth0 mtu 4200; {self.pause()}; ip link set eth0 mtu 2200"
        return Change("underlay mtu", script)

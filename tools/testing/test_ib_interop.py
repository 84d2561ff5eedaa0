"""ipoib_rs and the in-tree ib_ipoib: on one fabric, and in one kernel."""

import pytest

from .harness.fabric import bring_up
from .harness.subnet import default_partition

GROUPS = "239.1.2.3", "ff05::1234", "198.51.100.255"
HEADERS = {"ipv4": 28, "ipv6": 48}


def drivers(guest):
    """Of the interfaces in the initial namespace, by name."""
    script = "cd /sys/class/net; for it in ib*; do echo $it $(ethtool -i $it); done"
    return {row.split()[0]: row.split()[2] for row in guest.run(script).splitlines()}


@pytest.mark.parametrize(("flags", "mtu"), [("mtu=4", 2044), ("mtu=5, Q_Key=0x5eed", 4092)])
def test_traffic_with_the_in_tree_driver(infiniband, flags, mtu):
    ours, theirs, _ = infiniband.nodes
    infiniband.simulator.bring_up(default_partition(flags))
    infiniband.load_in_tree_driver([theirs], recv_queue_size=64)
    # ib_ipoib has every port, and its interface on ours would be taken for ours.
    infiniband.guest.run(f"""
        ip link set {infiniband.hca(ours).interfaces()[0]} netns {infiniband.nodes[2].name}
        modprobe ipoib_rs coexist=1 ports={infiniband.hca(ours).name}
    """)
    infiniband.adopt([ours])
    bring_up([ours, theirs])
    assert "driver: ipoib_rs" in ours.run("ethtool -i ib0")
    assert "driver: ib_ipoib" in theirs.run("ethtool -i ib0")
    assert ours.link()["mtu"] == theirs.link()["mtu"] == mtu

    for sender, receiver in (ours, theirs), (theirs, ours):
        for family, headers in HEADERS.items():
            peer, full = f"{receiver.name} {getattr(receiver, family)}", mtu - headers
            sender.run(f"traffic udp {peer} --sizes 0,1,{full},{full + 1},60000")
            sender.run(f"traffic tcp {peer} --kib 200")
        for group in GROUPS:
            sender.run(f"traffic group {group} {receiver.name} --sizes 1,{mtu - 48},9000")
    assert not ours.counters().nonzero("tx_errors", "tx_dropped", "rx_dropped", "qp_recoveries")


def test_beside_ib_ipoib_loading_needs_coexist(infiniband):
    guest = infiniband.guest
    infiniband.load_in_tree_driver([infiniband.nodes[0]], recv_queue_size=2)
    theirs = {hca.interfaces()[0]: "ib_ipoib" for hca in infiniband.hcas[1:]}
    free = {f"ib{number}" for number in range(5)} - set(theirs)
    assert "busy" in guest.attempt("modprobe ipoib_rs").stderr
    assert sum("ib_ipoib is loaded: run 'rmmod ib_ipoib'" in line for line in guest.log()) == 1
    assert drivers(guest) == theirs

    guest.run("modprobe ipoib_rs coexist=1 ports=hwsim0,hwsim1")
    assert drivers(guest) == theirs | dict.fromkeys(free, "ipoib_rs")


def test_ib_ipoib_cannot_follow_or_take_our_interface(ib_fabric):
    near, far, _ = ib_fabric.nodes
    guest = ib_fabric.guest
    assert "ib_ipoib" in guest.attempt("modprobe --first-time ib_ipoib").stderr
    near.ip("link add link ib0 name child type ipoib pkey 0x8001")
    assert "driver: ipoib_rs" in near.run("ethtool -i child")
    assert "ib_ipoib" not in guest.run("ls /sys/module")
    near.ip("link del child")
    near.exchange(far)

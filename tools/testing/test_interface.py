"""An interface appears for each port, and the usual tools drive it."""

import pytest

from .harness.fabric import MTU, bring_up
from .harness.wire import BROADCAST


@pytest.mark.timed
def test_interface_is_infiniband(nodes):
    link = nodes[0].link()
    assert (link["link_type"], link["mtu"]) == ("infiniband", MTU)
    assert link["broadcast"] == BROADCAST.hex(":")
    assert {"BROADCAST", "MULTICAST", "UP", "LOWER_UP"} <= set(link["flags"])
    assert len(nodes[0].hardware_address()) == 20
    assert "generic-receive-offload: on" in nodes[0].run("ethtool -k ib0")


@pytest.mark.timed
def test_link_local_addresses_differ_and_answer(nodes):
    addresses = [node.run("ip -6 -brief address show ib0 scope link").split()[2] for node in nodes]
    assert len(set(addresses)) == len(nodes)
    assert " 1 received" in nodes[0].run(f"ping -c 1 -W 30 {addresses[1].split('/')[0]}%ib0")


def test_ports_before_and_after_loading(fabric):
    early, late, _ = fabric.nodes
    fabric.remove_port(late)
    fabric.load_driver()
    assert "UP" not in early.link()["flags"]
    assert "ib0" not in late.links()
    fabric.add_port(late)
    assert "UP" not in late.link()["flags"]
    assert "ib0" not in fabric.guest.run("ls /sys/class/net")
    bring_up([early, late])
    early.exchange(late)


@pytest.mark.timed
def test_next_free_name_in_the_underlays_namespace_is_taken(roce):
    node = roce.nodes[0]
    node.ip("link add ib0 type veth peer ib2")
    roce.load_driver()
    assert node.links()["ib1"]["link_type"] == "infiniband"
    node.ip("link del ib0")


def test_ifconfig(timed_testbed, fabric_kind):
    fabric = timed_testbed.fabric(fabric_kind)
    near, far, _ = fabric.nodes
    fabric.load_driver()
    bring_up([far])
    near.run(f"ifconfig ib0 {near.ipv4} netmask 255.255.255.0 mtu 1500 up")
    near.await_carrier()
    near.exchange(far)
    assert "<UP,BROADCAST,RUNNING,MULTICAST>  mtu 1500" in near.run("ifconfig ib0")
    before = near.counters()
    near.run("ifconfig ib0 down")
    assert near.link()["operstate"] == "DOWN"
    assert near.counters()["tx_packets"] >= before["tx_packets"] > 0


def test_interface_returns_from_a_deleted_namespace(fabric):
    owner, far, _ = fabric.nodes
    borrower = fabric.add_bystander()
    fabric.load_driver()
    owner.ip(f"link set ib0 netns {borrower.name}")
    bring_up([borrower, far])
    borrower.exchange(far)
    borrower.delete_namespace()
    assert "link/infiniband" in fabric.guest.run("ip link show ib0")

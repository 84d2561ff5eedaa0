"""Payloads arrive intact, at every signal rate."""

import pytest

from .harness.fabric import MTU, bring_up

HEADERS = {"ipv4": 28, "ipv6": 48}


@pytest.fixture
def signaling_nodes(nodes, rate):
    nodes[0].guest.run("\n".join(node.inside(f"ethtool -C ib0 tx-frames {rate}") for node in nodes))
    return nodes


@pytest.mark.parametrize("family", HEADERS)
def test_tcp(signaling_nodes, family):
    near, far, _ = signaling_nodes
    before = near.counters()
    near.run(f"traffic tcp {far.name} {getattr(far, family)} --kib 600")
    change = near.counters() - before
    assert min(change["tx_bytes"], change["rx_bytes"]) > 600 * 1024
    assert not change.nonzero("tx_errors", "tx_dropped", "rx_dropped", "qp_recoveries")


@pytest.mark.parametrize("family", HEADERS)
def test_udp(signaling_nodes, family):
    near, far, _ = signaling_nodes
    full = MTU - HEADERS[family]
    sizes = f"0,1,200,{full - 1},{full},{full + 1},60000"
    before = near.counters()
    near.run(f"traffic udp {far.name} {getattr(far, family)} --sizes {sizes} --rounds 4")
    change = near.counters() - before
    assert min(change["tx_packets"], change["rx_packets"]) > 128


@pytest.mark.parametrize("group", ["239.1.2.3", "ff05::1234", "198.51.100.255"])
def test_group_reaches_every_member(signaling_nodes, group):
    sender, *members = signaling_nodes
    before = members[0].counters()
    names = " ".join(member.name for member in members)
    sender.run(f"traffic group {group} {names} --sizes 1,1900,5000 --rounds 7")
    change = members[0].counters() - before
    assert change["rx_packets"] >= 35
    if not group.startswith("198."):
        assert change["multicast"] >= 35


def test_own_broadcast_does_not_come_back(nodes):
    sender, member, _ = nodes
    before = sender.counters()
    sender.run(f"traffic group 198.51.100.255 {member.name} --sizes 100 --rounds 20")
    change = sender.settled_counters() - before
    assert change["tx_packets"] == 20
    assert not change.nonzero("rx_packets", "rx_dropped")


def test_every_pair_talks_at_once(nodes):
    streams = [
        near.start(f"traffic tcp {far.name} {far.ipv4} --kib 200")
        for near, far in zip(nodes, nodes[1:] + nodes[:1], strict=True)
    ]
    assert [(done.status, done.stderr) for done in (s.wait() for s in streams)] == [(0, "")] * 3


def test_first_packet_to_a_neighbour_is_not_lost(fabric):
    near, far, _ = fabric.nodes
    fabric.load_driver()
    bring_up([near])
    bring_up([far])
    near.run(f"traffic udp {far.name} {far.ipv4} --sizes 100")
    assert near.counters()["tx_dropped"] == far.counters()["tx_dropped"] == 0

"""Payloads arrive intact, at every signal rate."""

import pytest

from .harness.fabric import MTU, bring_up

HEADERS = {"ipv4": 28, "ipv6": 48}
BROADCAST = "198.51.100.255"
GROUPS = "239.1.2.3", "ff05::1234", BROADCAST


def changes(node, commands):
    """Runs each script, and yields it with what it did to the node's counters."""
    before = node.counters()
    for command in commands:
        after = node.counters(after=command)
        yield command, after - before
        before = after


def check_tcp(near, far):
    streams = (f"traffic tcp {far.name} {it} --kib 600" for it in (far.ipv4, far.ipv6))
    for command, change in changes(near, map(near.inside, streams)):
        assert min(change["tx_bytes"], change["rx_bytes"]) > 600 * 1024, command
        assert not change.nonzero("tx_errors", "tx_dropped", "rx_dropped", "qp_recoveries"), command


def check_udp(near, far):
    def datagrams(family):
        full = MTU - HEADERS[family]
        sizes = f"0,1,200,{full - 1},{full},{full + 1},60000"
        peer = f"{far.name} {getattr(far, family)}"
        return near.inside(f"traffic udp {peer} --sizes {sizes} --rounds 4")

    for command, change in changes(near, map(datagrams, HEADERS)):
        assert min(change["tx_packets"], change["rx_packets"]) > 128, command


def check_groups(sender, *members):
    """Each reaches every member."""
    options = f"{' '.join(member.name for member in members)} --sizes 1,1900,5000 --rounds 7"
    sends = (sender.inside(f"traffic group {group} {options}") for group in GROUPS)
    for command, change in changes(members[0], sends):
        assert change["rx_packets"] >= 35, command
        assert change["multicast"] >= 35 or BROADCAST in command, command


def test_tcp_udp_and_groups(nodes, rate):
    near, far, _ = nodes
    near.guest.run("\n".join(node.inside(f"ethtool -C ib0 tx-frames {rate}") for node in nodes))
    check_tcp(near, far)
    check_udp(near, far)
    check_groups(*nodes)


def test_own_broadcast_does_not_come_back(nodes):
    sender, member, _ = nodes
    before = sender.counters()
    sender.run(f"traffic group {BROADCAST} {member.name} --sizes 100 --rounds 20")
    change = sender.settled_counters() - before
    assert change["tx_packets"] == 20
    assert not change.nonzero("rx_packets", "rx_dropped")


def test_every_pair_talks_at_once(nodes):
    streams = [
        near.start(f"traffic tcp {far.name} {far.ipv4} --kib 200")
        for near, far in zip(nodes, nodes[1:] + nodes[:1], strict=True)
    ]
    assert [(done.status, done.stderr) for done in (s.wait() for s in streams)] == [(0, "")] * 3


@pytest.mark.timed
def test_first_packet_to_a_neighbour_is_not_lost(fabric):
    near, far, _ = fabric.nodes
    fabric.load_driver()
    bring_up([near])
    bring_up([far])
    near.run(f"traffic udp {far.name} {far.ipv4} --sizes 100")
    assert near.counters()["tx_dropped"] == far.counters()["tx_dropped"] == 0

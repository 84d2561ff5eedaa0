"""How the link maps to RoCE, and follows the Ethernet device under it."""

from ipaddress import IPv4Address

import pytest

from .harness.fabric import bring_up
from .harness.polling import eventually
from .harness.roce import QKEY, rdma_device, switch_port, underlay_address, underlay_mac
from .harness.wire import IPV4, capture, header

BROADCAST_GROUP, MULTICAST_GROUP = "239.192.27.1", "239.192.27.2"
MULTICAST_QPN = b"\xff\xff\xff"
IS_DOWN = "no carrier: eth0 is down"
NO_ADDRESS = "no carrier: eth0 has no IPv4 address"
TOO_SMALL = "MTU 1020 is too small for IPv6: raise the MTU of eth0 to 2200"


def gid(address):
    return bytes(10) + b"\xff\xff" + IPv4Address(address).packed


def joined_groups(node):
    return {
        word for word in node.run("ip -4 maddress show eth0").split() if word.startswith("239.")
    }


def paths(node):
    listing = node.guest.run(f"cat /sys/kernel/debug/ipoib_rs/{rdma_device(node)}-1/paths")
    return dict(line.split(" dmac ") for line in listing.splitlines())


def await_mtu(node, mtu):
    eventually(node.link, lambda link: link["mtu"] == mtu)


@pytest.mark.timed
def test_address_is_the_qpn_and_the_gid(roce_nodes):
    node = roce_nodes[0]
    address = node.hardware_address()
    assert (address[0], address[4:]) == (0, gid(underlay_address(node)))
    queue_pairs = node.run(f"rdma resource show qp link {rdma_device(node)}/1 type UD")
    assert f"lqpn {int.from_bytes(address[1:4])} " in queue_pairs


@pytest.mark.timed
def test_destination_macs_are_resolved(roce_nodes):
    near, *peers = roce_nodes
    expected = {f"::ffff:{underlay_address(peer)}": underlay_mac(peer) for peer in peers}
    for peer in peers:
        near.reach(peer)
    assert expected.items() <= paths(near).items()


@pytest.mark.parametrize("kind", ["unicast", "broadcast", "multicast"])
@pytest.mark.timed
def test_wire_format(roce_nodes, kind):
    near, far, _ = roce_nodes
    send, destination, qpn = {
        "unicast": (
            f"udp {far.name} {far.ipv4} --one-way",
            underlay_address(far),
            far.hardware_address()[1:4],
        ),
        "broadcast": (f"group 198.51.100.255 {far.name}", BROADCAST_GROUP, MULTICAST_QPN),
        "multicast": (f"group 239.1.2.3 {far.name}", MULTICAST_GROUP, MULTICAST_QPN),
    }[kind]
    frames = capture(far, "eth0", lambda: near.run(f"traffic {send} --sizes 1000"))
    (frame,) = (frame for frame in frames if len(frame) > 1000)
    ip, udp, bth, deth, payload = frame[14:34], frame[34:42], frame[42:54], frame[54:62], frame[62:]
    assert ip[16:] == IPv4Address(destination).packed
    assert int.from_bytes(udp[2:4]) == 4791
    assert (bth[2:4], bth[5:8]) == (b"\xff\xff", qpn)
    assert (int.from_bytes(deth[:4]), deth[5:]) == (QKEY, near.hardware_address()[1:4])
    assert payload[:5] == header(IPV4) + b"\x45"


def test_silent_until_up(roce):
    node = roce.nodes[0]
    sent = node.links()["eth0"]["stats64"]["tx"]
    roce.load_driver()
    node.ip(f"address add {node.ipv4}/24 dev ib0")
    assert joined_groups(node) == set()
    assert node.links()["eth0"]["stats64"]["tx"] == sent

    node.ip("link set ib0 up")
    node.await_carrier()
    assert joined_groups(node) == {BROADCAST_GROUP, MULTICAST_GROUP}

    node.ip("link set ib0 down")
    assert joined_groups(node) == set()
    assert node.log() == []


def test_carrier_follows_the_underlay(roce):
    near, far = roce.connect()
    address = near.hardware_address()
    for set_link in f"ip link set {switch_port(near)}", near.inside("ip link set eth0"):
        roce.guest.run(f"{set_link} down")
        near.await_carrier(present=False)
        roce.guest.run(f"{set_link} up")
        near.await_carrier()
        near.exchange(far)
    assert near.hardware_address() == address
    assert [line for line in near.log() if "no carrier" in line] == [IS_DOWN] * 2
    # Soft-RoCE's own QP1 does not survive this, so the next test needs a new port.
    roce.remove_port(near)


def test_address_follows_the_underlay(roce):
    near, far = roce.connect()
    near.ip("address flush dev eth0")
    near.await_carrier(present=False)
    near.ip("address add 192.0.2.77/24 dev eth0")
    near.await_carrier()
    assert near.hardware_address()[4:] == gid("192.0.2.77")
    near.exchange(far)
    assert paths(far)["::ffff:192.0.2.77"] == underlay_mac(near)
    assert [line for line in near.log() if "no carrier" in line] == [NO_ADDRESS]


@pytest.mark.timed
def test_reason_for_no_carrier_is_logged_once_up(roce):
    node = roce.nodes[0]
    node.ip("address flush dev eth0")
    roce.load_driver()
    assert node.log() == []
    node.ip("link set ib0 up")
    eventually(node.log)
    assert "NO-CARRIER" in node.link()["flags"]
    node.ip("link set eth0 mtu 4200")
    await_mtu(node, 4092)
    assert node.log() == [NO_ADDRESS]


@pytest.mark.timed
def test_mtu_follows_the_underlay(roce):
    near, far = roce.connect()
    for underlay, mtu in (4200, 4092), (1500, 1020), (2200, 2044):
        for node in near, far:
            node.ip(f"link set eth0 mtu {underlay}")
            await_mtu(node, mtu)
        near.reach(far)
        near.run(f"traffic udp {far.name} {far.ipv4} --sizes {mtu - 28},9000")
    assert near.log() == [TOO_SMALL] * 2


@pytest.mark.timed
def test_mtu_follows_while_down_and_respects_the_administrator(roce):
    node = roce.nodes[0]
    roce.load_driver()
    node.ip("link set ib0 mtu 1800", "link set eth0 mtu 1500")
    await_mtu(node, 1020)
    node.ip("link set eth0 mtu 4200")
    await_mtu(node, 1800)
    assert node.log() == []


def test_vlan_underlay(roce):
    near, far, _ = roce.nodes
    for node in near, far:
        node.ip(
            "address flush dev eth0",
            "link add vlan7 link eth0 up type vlan id 7",
            f"address add {underlay_address(node)}/24 dev vlan7",
        )
    roce.load_driver()
    bring_up([near, far])
    assert near.hardware_address()[4:] == gid(underlay_address(near))
    near.exchange(far)
    for node in near, far:
        node.ip("link del vlan7")
        node.await_carrier(present=False)


def test_each_port_of_a_namespace_gets_an_interface(roce):
    node = roce.nodes[0]
    roce.load_driver()
    node.ip("link add eth1 type veth peer eth2")
    node.run("rdma link add second type rxe netdev eth1")
    assert {name for name in node.links() if name.startswith("ib")} == {"ib0", "ib1"}
    node.ip("link del eth1")
    eventually(node.links, lambda links: "ib1" not in links)
    assert "ib0" in node.links()


def test_queue_pair_recovers_from_a_local_drop(roce):
    near, far = roce.connect()
    address, before = near.hardware_address(), near.settled_counters()
    near.run("""nft 'add table inet lossy
        add chain inet lossy out { type filter hook output priority 0; }
        add rule inet lossy out udp dport 4791 udp length > 1000 drop'""")
    near.run(f"traffic flood {far.ipv4} --count 1 --size 1500")
    near.await_count("qp_recoveries", since=before)
    near.run("nft flush ruleset")
    near.exchange(far)
    counters = near.settled_counters()
    assert (counters["qp_recoveries"], counters["tx_held_bytes"]) == (1, 0)
    assert counters["tx_errors"] > 0
    assert near.hardware_address() == address
    assert near.log() == ["recovering from a queue pair error"]

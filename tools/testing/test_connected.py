"""Connected mode carries traffic on either fabric, under the debug kernel's checkers."""

import pytest

from .harness.connected import MAX_MTU, forget_peers, path_mtu, set_mode, setting_mode
from .harness.fabric import MTU
from .harness.offloads import scatter, without
from .harness.polling import eventually

DROPS = "tx_dropped", "rx_dropped", "cm_refused", "qp_recoveries"
# Each side of: what is copied, a datagram, one receive buffer, two, and the MTU.
EDGES = [n + step for n in (224, 228, 2016, 8160, 16352, MAX_MTU - 28) for step in (0, 1)]


@pytest.fixture
def mixed(nodes):
    """The first two are in connected mode, and the third is not."""
    set_mode(nodes[:2], "connected")
    forget_peers(nodes)
    yield nodes
    if nodes[0].guest.alive:
        set_mode(nodes[:2], "datagram")
        nodes[0].guest.run("\n".join(it.inside(f"ip link set ib0 mtu {MTU}") for it in nodes[:2]))
        forget_peers(nodes)
        for peer in nodes[1:]:
            nodes[0].reach(peer)


def check_payloads(near, far):
    before = near.counters(), far.counters()
    sizes = ",".join(map(str, [MAX_MTU - 48, 0, 1, *EDGES]))
    for address in far.ipv4, far.ipv6:
        near.run(f"traffic udp {far.name} {address} --sizes {sizes}")
        near.run(f"traffic tcp {far.name} {address} --kib 400")
    for node, earlier in zip((near, far), before, strict=True):
        now = node.settled_counters()
        change = now - earlier
        assert (now["cm_outbound"], now["cm_inbound"]) == (1, 1)
        # A datagram would carry a thirtieth of what some of these have.
        assert change["rx_bytes"] / change["cm_rx_packets"] > 2 * MTU
        assert not change.nonzero(*DROPS, "tx_errors", "cm_errors", "cm_failures")


def check_segments(near, far):
    """Also from pages that can change, which have to be copied."""
    with without(far, "gro", "rx"):
        before = far.counters()
        segments = scatter(near, far, "--count 3")["segments"]
        scatter(near, far, "--changing --count 5")
        assert (far.counters() - before)["cm_rx_packets"] > segments
    near.ip("link set ib0 mtu 20000")
    near.run(f"traffic tcp {far.name} {far.ipv4} --kib 400")
    near.guest.run(f"""
        head -c 300000 /dev/urandom >/tmp/sent
        {far.inside("busybox nc -l -p 5000")} </dev/null >/tmp/received &
        until {far.inside("ss -Hlt")} | grep -q 5000; do :; done
        {near.inside(f"busybox nc {far.ipv4} 5000 -e busybox cat /tmp/sent")}
        wait $!
        cmp /tmp/sent /tmp/received
    """)


def check_damage_is_found(near, far):
    """The stack is given the sum of what arrived, and not a verdict."""
    errors = "nstat -asz UdpInCsumErrors | awk '/Udp/ { print $2 }'"
    before = int(far.run(errors))
    header = r"\x00\x09\x00\x09\x23\x30\x12\x34"
    near.guest.run(f"""
        {{ printf '{header}'; head -c 9000 /dev/zero; }} >/tmp/damaged
        {near.inside(f"socat -b 10000 -u /tmp/damaged IP4-SENDTO:{far.ipv4}:17")}
    """)
    eventually(lambda: int(far.run(errors)) == before + 1)


def check_datagram_peer(near, other):
    """What is too long for it lowers the path MTU, and the sender is told."""
    near.run(f"traffic tcp {other.name} {other.ipv4} --kib 100")
    for address in other.ipv4, other.ipv6:
        answer = near.guest.attempt(near.inside(f"ping -c 1 -W 20 -s 9000 {address}")).stdout
        assert f"mtu{' = ' if address == other.ipv4 else '='}{MTU}" in answer
        assert path_mtu(near, address) == MTU
        near.run(f"traffic udp {other.name} {address} --sizes 1,9000,60000")
    assert other.counters()["cm_rx_packets"] == 0


def test_connected_mode(mixed):
    near, far, other = mixed
    assert [it.link()["mtu"] for it in mixed] == [MAX_MTU, MAX_MTU, MTU]
    assert [it.hardware_address()[0] for it in mixed] == [0x80, 0x80, 0]
    check_payloads(near, far)
    check_damage_is_found(near, far)
    check_datagram_peer(near, other)

    before = far.counters()
    near.run(f"traffic group 239.1.2.3 {far.name} {other.name} --sizes 1,2000")
    assert (far.counters() - before)["multicast"] >= 2
    check_segments(near, far)


@pytest.mark.long
def test_modes_change_under_traffic(mixed):
    """Nobody flushes anything: the new address is announced."""
    near, far, _ = mixed
    near.start(f"traffic flood {far.ipv4} --size 1500 --burst 8")
    for node, mode in (
        (far, "datagram"),
        (far, "connected"),
        (near, "datagram"),
        (near, "connected"),
    ):
        near.guest.run(setting_mode(node, mode))
        counter = "cm_rx_packets" if mode == "connected" else "rx_packets"
        far.await_count(counter, since=far.counters(), amount=20)
    near.guest.kill_jobs()

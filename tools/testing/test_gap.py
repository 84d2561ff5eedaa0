"""The sends after the last signaled one, which no completion reports, must hold nothing up."""

from pathlib import Path

import pytest

from .harness.polling import eventually

# Level, name and value, as socat takes them.
SO_NO_CHECK, SO_ZEROCOPY = "setsockopt-int=1:11:1", "setsockopt-int=1:60:1"
TRACK_CONNECTIONS = """nft 'add table inet tracked
    add chain inet tracked out { type filter hook output priority 0; }
    add rule inet tracked out ct state new counter'"""
UNREGISTER_TIMEOUT = "/proc/sys/net/core/netdev_unregister_timeout_secs"
UNCOPIED = "300,700,1400"
"""Sizes of packets that the driver keeps until they complete."""


def three_packets(receiver, sizes="100,200,300"):
    return f"traffic udp {receiver.name} {receiver.ipv4} --one-way --sizes {sizes}"


def cycle(node, peer, rounds):
    """Returns the longest time that going down took, in seconds."""
    script = Path(__file__).with_name("cycle.sh")
    command = f"ip netns exec {node.name} bash {script} {peer.ipv4} {rounds}"
    return int(node.guest.run(command, timeout=600)) / 1e6


def test_ping_with_a_tiny_socket_buffer(nodes):
    near, far, _ = nodes
    near.set_rate(128)
    output = near.run(f"ping -q -A -S 1 -s 1400 -c 150 -W 30 {far.ipv4} 2>&1")
    assert " 150 received, 0% packet loss" in output
    assert "No buffer space" not in output


def test_tiny_socket_buffer_does_not_wait_for_the_gap(timed_nodes):
    near, far, _ = timed_nodes
    near.set_rate(128)
    before = near.settled_counters()
    assert " 500 received, 0% " in near.run(f"ping -q -f -S 1 -s 1400 -c 500 {far.ipv4}")
    assert (near.settled_counters() - before)["tx_completions"] < 20


def test_counters_are_exact_after_three_packets(nodes, rate):
    sender, receiver, _ = nodes
    sender.set_rate(rate)
    sent, received = sender.settled_counters(), receiver.counters()
    sender.run(three_packets(receiver))
    after = sender.settled_counters()
    sent, received = after - sent, receiver.counters() - received
    ip_bytes = 600 + 3 * 28
    assert (sent["tx_packets"], sent["tx_bytes"]) == (3, ip_bytes + 3 * 4)
    assert (received["rx_packets"], received["rx_bytes"]) == (3, ip_bytes)
    assert after["tx_held_bytes"] == 0
    assert not sent.nonzero("rx_packets", "rx_dropped", "tx_dropped", "tx_errors")
    statistics = sender.link()["stats64"]["tx"]
    assert (statistics["packets"], statistics["bytes"]) == (after["tx_packets"], after["tx_bytes"])


def test_gap_closes_within_milliseconds(timed_nodes):
    sender, receiver, _ = timed_nodes
    sender.set_rate(16)
    before = sender.settled_counters()
    change = sender.counters(after=f"{sender.inside(three_packets(receiver))}; sleep 0.01") - before
    assert change["tx_in_flight"] == 0
    assert (change["tx_packets"], change["tx_gap_markers"], change["tx_completions"]) == (3, 1, 1)


def test_zerocopy_forces_signals_and_completes(nodes):
    sender, receiver, _ = nodes
    sender.set_rate(128)
    # Without a listener, an ICMP error would fail the next send.
    receiver.start("socat -u UDP-RECV:9 /dev/null")
    eventually(lambda: receiver.run("ss -Hlun sport 9"))

    def send(*options):
        socket = ",".join((f"UDP:{receiver.ipv4}:9", SO_ZEROCOPY, *options))
        return sender.run(f"socat {socket} EXEC:'traffic zerocopy 3',nofork 2>&1")

    assert send() == "3 sends completed"
    # A checksum in software copies the pages. Without one, the adapter borrows them.
    before = sender.settled_counters()
    assert send(SO_NO_CHECK) == "3 sends completed"
    change = sender.settled_counters() - before
    assert (change["tx_forced_signals"], change["tx_gap_markers"]) == (3, 0)


@pytest.mark.parametrize(
    "patience",
    [pytest.param(10, marks=pytest.mark.timed, id="timed"), pytest.param(120, id="debug")],
)
def test_namespace_is_deleted_after_three_packets(fabric, patience):
    """On the debug kernel and a busy host, soft-RoCE alone can hold eth0 for the usual 10 s."""
    sender, receiver = fabric.connect(tx_signal_rate=128)
    sender.run(TRACK_CONNECTIONS)
    fabric.guest.run(f"echo {patience} >{UNREGISTER_TIMEOUT}")
    sender.run(three_packets(receiver, UNCOPIED))
    sender.delete_namespace()
    fabric.guest.run(f"echo 10 >{UNREGISTER_TIMEOUT}")
    assert "ib0" in receiver.links()


def test_forwarded_packets_do_not_pin_their_origin(fabric):
    router, receiver = fabric.connect(tx_signal_rate=128)
    origin = fabric.add_bystander()
    router.ip(
        f"link add lan up type veth peer lan netns {origin.name}",
        "address add 2001:db8:1::1/64 dev lan",
    )
    origin.ip(
        "link set lan up",
        "address add 2001:db8:1::2/64 dev lan",
        "route add default via 2001:db8:1::1",
    )
    router.run("sysctl net.ipv6.conf.all.forwarding=1")
    origin.run(TRACK_CONNECTIONS)
    origin.run(f"traffic udp {receiver.name} {receiver.ipv6} --one-way --sizes {UNCOPIED}")
    origin.delete_namespace()
    router.run("sysctl net.ipv6.conf.all.forwarding=0")
    assert "lan" not in router.links()
    assert router.settled_counters()["tx_held_bytes"] == 0


def test_down_with_a_gap_is_silent_and_immediate(timed_nodes):
    near, far, _ = timed_nodes
    near.set_rate(16)
    near.guest.check_log()
    assert cycle(near, far, rounds=16) < 0.2
    assert near.log() == []
    near.exchange(far)


@pytest.mark.long_on("ib")
def test_hundred_rounds_of_send_down_up(fabric):
    near, far = fabric.connect(recv_queue_size=16)
    address = near.hardware_address()
    cycle(near, far, rounds=100)
    near.exchange(far)
    counters = near.settled_counters()
    assert counters["tx_packets"] > 300
    assert counters["tx_held_bytes"] == counters["qp_recoveries"] == 0
    assert near.hardware_address() == address
    assert near.log() == []

"""Raw sockets see the in-tree driver's layout, on which DHCP clients and servers rely."""

from ipaddress import IPv4Address

import pytest

from .harness.wire import ARP, BROADCAST, IPV4, capture, header, send_raw


def arp(operation, sender, target, target_address):
    fixed = bytes.fromhex("0020 0800 14 04") + operation.to_bytes(2)
    sender_part = sender.hardware_address() + IPv4Address(sender.ipv4).packed
    return header(ARP) + fixed + sender_part + target_address + IPv4Address(target.ipv4).packed


@pytest.mark.timed
def test_raw_arp_request_is_answered(nodes):
    near, far, _ = nodes

    def ask():
        before = near.counters()
        send_raw(near, BROADCAST + arp(1, near, far, bytes(20)))
        near.await_count("rx_packets", since=before)

    assert bytes(20) + arp(2, far, near, near.hardware_address()) in capture(near, "ib0", ask)


def test_received_frame_has_twenty_zeros_and_the_header(nodes):
    near, far, _ = nodes
    send = f"traffic udp {far.name} {far.ipv4} --one-way --sizes 100"
    (frame,) = capture(far, "ib0", lambda: near.run(send))
    assert frame[:25] == bytes(20) + header(IPV4) + b"\x45"
    assert len(frame) == 24 + 28 + 100


@pytest.mark.timed
def test_arping(nodes):
    near, far, _ = nodes
    output = near.run(f"arping -I ib0 -f -w 30 {far.ipv4}")
    assert f"reply from {far.ipv4}" in output

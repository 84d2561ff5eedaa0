"""Kernel listeners, such as NFS/RDMA's, accept connections to our interface's addresses."""

import pytest


def connect(client, server, address):
    """Returns the complaint, if there is one. See tests-kunit/cm_probe."""
    namespaces = f"3</run/netns/{client.name} 4</run/netns/{server.name}"
    load = f"modprobe cm_probe client_fd=3 server_fd=4 address={address} {namespaces}"
    return client.guest.attempt(f"{load}; rmmod cm_probe").stderr


@pytest.mark.parametrize("family", ["ipv4", "ipv6"])
def test_connection_is_accepted_through_our_interface(ib_fabric, family):
    client, server, _ = ib_fabric.nodes
    assert "ib_ipoib" not in client.guest.run("ls /sys/module")
    # The core misses a neighbour that answers at once, and looks again only at its timeout.
    client.run(f"ping -c 1 -W 30 {getattr(server, family)}")
    assert connect(client, server, getattr(server, family)) == ""
    accepted = f"cm_probe: accepted through interface {server.link()['ifindex']}"
    assert any(line.endswith(accepted) for line in client.guest.log())


def test_listener_behind_another_interface_is_not_asked(ib_fabric):
    client, server, other = ib_fabric.nodes
    assert "Connection refused" in connect(client, other, server.ipv4)

"""Merged packets segment back into the originals, and hide no damage."""

import pytest

from .harness.offloads import TCP, UDP, UDP_GRO, batching, deliver, forward, routing, without


@pytest.fixture
def pair(timed_nodes):
    """A sender, and a receiver that has every chance to merge."""
    near, far, _ = timed_nodes
    with batching(far):
        yield near, far


def test_forwarded_segments_are_unchanged(pair):
    near, far = pair
    with routing(far):
        with without(far, "rx-gro-hw"):
            kernel = forward(near, far, TCP, rounds=4)
        driver = forward(near, far, TCP, rounds=4)
        udp = forward(near, far, UDP)
    assert driver["rx_hw_gro_wire_packets"] > driver["segments"] / 4
    assert kernel["rx_hw_gro_packets"] == udp["rx_hw_gro_packets"] == 0


def test_repeated_identifications_are_forwarded_unchanged(pair):
    """GRO takes two equal ones for a fixed one, and does not look inside a merged packet."""
    near, far = pair
    options = f"{TCP} --repeat-ids"
    with routing(far):
        with without(far, "rx-gro-hw"):
            forward(near, far, options, rounds=4)
        assert forward(near, far, options, rounds=4)["rx_hw_gro_packets"] > 0


@pytest.mark.parametrize("options", [TCP, UDP_GRO], ids=["tcp", "udp"])
def test_damaged_segments_are_not_passed_as_verified(pair, options):
    counts = deliver(*pair, options)
    assert counts["damaged"] > 0
    assert counts["rx_hw_gro_packets"] > 0


def test_udp_is_not_merged_for_a_plain_socket(pair):
    counts = deliver(*pair, UDP)
    assert counts["rx_hw_gro_packets"] == counts["merged_reads"] == 0


def test_udp_is_not_merged_without_checksums(pair):
    counts = deliver(*pair, f"{UDP_GRO} --no-checksums", ipv6=False)
    assert counts["rx_hw_gro_packets"] == counts["merged_reads"] == 0


@pytest.mark.parametrize("feature", ["rx-gro-hw", "rx", "gro"])
def test_merging_stops_without(pair, feature):
    near, far = pair
    with without(far, feature):
        counts = deliver(near, far, UDP_GRO)
    assert counts["rx_hw_gro_packets"] == 0
    assert (counts["merged_reads"] == 0) == (feature == "gro")

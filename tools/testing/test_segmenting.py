"""The driver's segments equal those of the kernel's software GSO, byte for byte.

`segment` compares with segments that it makes itself, and the same packets are sent with the
offloads on and off. So the tool is checked against the kernel, and the driver against both.
"""

import json

import pytest

from .harness.offloads import scatter, segment, without

PACKETS = 64
FEW_PACKETS = 8


def gso_max_segs(node):
    return json.loads(node.run("ip -json -details link show ib0"))[0]["gso_max_segs"]


@pytest.fixture
def pair(timed_nodes):
    """A sender, and a receiver that neither merges nor verifies."""
    near, far, _ = timed_nodes
    near.set_rate(16)
    with without(far, "gro", "rx"):
        yield near, far


def test_segments_equal_those_of_software_gso(pair):
    near, far = pair
    with without(near, "tso", "tx-udp-segmentation", "tx"):
        software = segment(near, far, PACKETS)
    assert software["unfinished"] == 0

    driver = segment(near, far, PACKETS)
    assert driver["segments"] == software["segments"]
    assert driver["tx_doorbells"] < driver["segments"] / 4
    # The stack is left with overlong headers, and more segments than the ring holds.
    assert driver["tcp_in_driver"] > driver["tcp_in_stack"] > 0
    assert driver["udp_in_driver"] > driver.get("udp_in_stack", 0)
    assert driver["most_segments"] == gso_max_segs(near)
    assert driver["tx_queue_stops"] > 0


@pytest.mark.parametrize(
    ("feature", "left_to_driver"),
    [("tso", {"udp"}), ("tx-udp-segmentation", {"tcp"}), ("sg", {"udp"}), ("tx", set())],
    ids=lambda value: value if isinstance(value, str) else "off",
)
def test_transmit_feature(pair, feature, left_to_driver):
    near, far = pair
    with without(near, feature):
        counts = segment(near, far, FEW_PACKETS)
    assert {it for it in ("tcp", "udp") if counts.get(f"{it}_in_driver")} == left_to_driver
    assert (counts["unfinished"] == 0) == (feature == "tx")


def test_many_odd_fragments(pair):
    counts = scatter(*pair, "--count 20")
    assert counts["segments"] > counts["tx_doorbells"]


def test_gso_max_segs_is_bounded_by_the_ring(timed_infiniband):
    (node,) = timed_infiniband.connect(1, send_queue_size=256)
    assert gso_max_segs(node) == 256
    assert node.guest.attempt(node.inside("ip link set ib0 gso_max_segs 257")).status != 0

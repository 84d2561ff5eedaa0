"""Segmenting and merging stay exact whatever an InfiniBand adapter can and cannot do."""

import pytest

from .harness.infiniband import SimulatedFabric
from .harness.offloads import (
    TCP,
    UDP_GRO,
    batching,
    deliver,
    forward,
    routing,
    scatter,
    segment,
    without,
)


class OneSge(SimulatedFabric):
    def __init__(self, guest):
        super().__init__(guest, send_sges=1, recv_sges=1)


class SlowWithTwoSges(SimulatedFabric):
    """So slow that changing pages are sure to change between a post and its send."""

    def __init__(self, guest):
        super().__init__(guest, send_sges=2, recv_sges=2, delay_us=1000)


class Offloading(SimulatedFabric):
    def __init__(self, guest):
        super().__init__(guest, checksum=1, inline_size=256)


def check_segmenting(near, far):
    with without(far, "gro", "rx"):
        counts = segment(near, far, 32)
        scatter(near, far, "--count 6")
        scatter(near, far, "--changing --count 15")
    assert min(counts["tcp_in_driver"], counts["udp_in_driver"]) > 0


def check_merging(near, far):
    with batching(far), routing(far):
        assert forward(near, far, TCP)["rx_hw_gro_packets"] > 0
        assert deliver(near, far, UDP_GRO)["rx_hw_gro_packets"] > 0


def test_bounce_buffers(ib_fabric):
    near, far, _ = ib_fabric.nodes
    check_merging(near, far)
    check_segmenting(near, far)


@pytest.mark.parametrize("adapter", [OneSge, SlowWithTwoSges, Offloading])
def test_adapter(timed_testbed, adapter):
    near, far, _ = timed_testbed.connected_fabric(adapter).nodes
    check_merging(near, far)
    check_segmenting(near, far)


def test_adapter_computes_checksums_for_ipv4_alone(timed_testbed):
    fabric = timed_testbed.connected_fabric(Offloading)
    near, far, _ = fabric.nodes

    def share_of_adapter(family):
        before = fabric.hca(near).counters()
        segments = scatter(near, far, "--count 6", family)["segments"]
        return (fabric.hca(near).counters() - before)["send_checksummed"] / segments

    with without(far, "rx"):
        assert (share_of_adapter("ipv4"), share_of_adapter("ipv6")) == (1, 0)


def test_small_packets_are_sent_inline(timed_testbed):
    fabric = timed_testbed.connected_fabric(Offloading)
    near, far, _ = fabric.nodes
    before = fabric.hca(near).counters()
    near.run(f"traffic udp {far.name} {far.ipv4} --sizes 0,1,100,1000 --rounds 50")
    assert 150 <= (fabric.hca(near).counters() - before)["send_inline"] < 200


def test_smallest_receive_ring(timed_infiniband):
    """It loses most of every burst, which only TCP makes up for."""
    near, far = timed_infiniband.connect(recv_queue_size=2)
    near.exchange(far)
    near.run(f"traffic tcp {far.name} {far.ipv4} --kib 32")
    assert far.counters()["rx_hw_gro_packets"] > 0

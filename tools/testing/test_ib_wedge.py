"""Stopping an interface whose adapter has not finished, or never will."""

import re

import pytest

from vm import Guest, Machine, build_image

from .harness.bounced import Bounced, mappings
from .harness.polling import eventually
from .harness.testbed import DEBUG_MACHINE

TIMEOUT = 5.0


def stop_after_three_packets(fabric, **fault):
    """Returns how many seconds going down took, and how many of the packets arrived by then."""
    near, far = fabric.connect(tx_signal_rate=128)
    before = far.counters()
    began, ended = fabric.guest.run(f"""
        {fabric.hca(near).setting(**fault)}
        {near.inside(f"traffic flood {far.ipv4} --count 3 --size 1234")}
        echo $EPOCHREALTIME
        {near.inside("ip link set ib0 down")}
        echo $EPOCHREALTIME
    """).split()
    return float(ended) - float(began), (far.counters() - before)["rx_bytes"] // 1234


def test_stop_waits_for_a_slow_adapter(timed_infiniband):
    seconds, arrived = stop_after_three_packets(timed_infiniband, stall_ms=3000)
    assert 2 < seconds < TIMEOUT
    assert arrived == 3
    assert timed_infiniband.nodes[0].log() == []


def test_stop_gives_up_on_a_wedged_adapter(timed_infiniband):
    near, far, _ = timed_infiniband.nodes
    seconds, arrived = stop_after_three_packets(timed_infiniband, wedge=1)
    assert TIMEOUT < seconds < TIMEOUT + 1
    assert arrived == 0
    assert near.log() == ["adapter did not complete 4 sends"], "three packets and the marker"
    assert near.counters()["tx_held_bytes"] == 0

    timed_infiniband.hca(near).set(wedge=0)
    near.ip("link set ib0 up")
    near.exchange(far)


@pytest.fixture
def leaky_fabric():
    """In a guest of its own, whose leak nobody looks for. KASAN watches the adapter."""
    machine = Machine(kernel_arguments=[*DEBUG_MACHINE.kernel_arguments, "kmemleak=off"])
    with build_image("debug") as image, Guest(image, machine) as guest:
        fabric = Bounced(guest)
        fabric.restore()
        yield fabric
        guest.check_log()


@pytest.mark.long
def test_buffers_are_leaked_if_the_reset_fails(leaky_fabric):
    near, far = leaky_fabric.connect(recv_queue_size=16)
    guest, hca = near.guest, leaky_fabric.hca(near)
    near.settled_counters()
    hca.set(wedge=1, fail_reset_qp=1)
    near.run(f"traffic flood {far.ipv4} --count 3 --size 1234")
    # The management datagrams, which come and go, are smaller.
    lent = mappings(guest, least_bytes=1000)
    assert len(lent) >= 16 + 3
    near.ip("link set ib0 down")
    log = "\n".join(guest.log())
    assert re.search(r"did not complete 4 sends.*cannot be reset", log, re.DOTALL)
    assert "leaking 4 sends that the adapter may still read" in log
    assert re.search(r"leaking \d+ receive buffers that the adapter may still write", log)
    assert lent <= mappings(guest)
    leaked = near.counters()["tx_held_bytes"]
    assert leaked >= 3 * 1234

    # The adapter comes back to life, with the old requests.
    before = hca.counters()
    hca.set(wedge=0)
    far.run(f"traffic flood {near.ipv4} --count 3")
    hca.await_count("recv_completions", since=before, amount=3)
    eventually(lambda: (hca.counters() - before).nonzero("send_completions", "error_completions"))

    near.ip("link set ib0 up")
    near.exchange(far)
    counters = near.settled_counters()
    assert (counters["tx_held_bytes"], counters["qp_recoveries"]) == (leaked, 0)
    leaky_fabric.unload_driver()

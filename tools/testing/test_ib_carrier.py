"""One line in the log says why there is no carrier, and it returns once that is put right.

These are in the timed guest, where retries take no time.
"""

from pathlib import Path

import pytest

from .harness.infiniband import SimulatedFabric
from .harness.subnet import default_partition

REFUSED = (
    "the subnet manager refused the broadcast join: partition 0xffff needs an IPoIB group "
    "within the port's MTU (2048) and rate"
)


class SmallMtu(SimulatedFabric):
    def __init__(self, guest):
        super().__init__(guest, mtu=2048)


@pytest.fixture
def subnet(timed_testbed):
    fabric = timed_testbed.fabric(SmallMtu)
    fabric.load_driver()
    return fabric


def expect_only_reason(subnet, reason):
    """Brings the first node up, and leaves it for long enough to repeat itself."""
    node = subnet.nodes[0]
    node.bring_up()
    node.guest.run("sleep 60")
    assert node.link()["operstate"] == "DOWN"
    assert node.log() == [f"no carrier: {reason}"]


def expect_recovery(subnet):
    near, far, _ = subnet.nodes
    far.bring_up()
    near.exchange(far)


def test_cable_is_out(subnet):
    subnet.hcas[0].set(cable=0)
    expect_only_reason(subnet, "the port is down")
    subnet.hcas[0].set(cable=1)
    expect_recovery(subnet)


def test_no_manager_has_run(subnet):
    subnet.manager.stop()
    subnet.hcas[0].set(cable=0)
    subnet.hcas[0].set(cable=1)
    expect_only_reason(subnet, "no subnet manager has configured the port")
    subnet.simulator.bring_up()
    expect_recovery(subnet)


def test_manager_is_cut_off(subnet):
    subnet.manager.hca.set(cable=0)
    expect_only_reason(subnet, "the subnet manager does not answer")
    subnet.manager.hca.set(cable=1)
    expect_recovery(subnet)


def test_manager_has_died(subnet):
    """Its host is still there, to say that nothing handles the request."""
    subnet.manager.stop()
    expect_only_reason(subnet, "the subnet manager does not answer")
    subnet.simulator.bring_up()
    expect_recovery(subnet)


@pytest.mark.parametrize(
    "partitions",
    [default_partition("mtu=5"), default_partition("rate=12"), "Default=0x7fff: ALL=full;"],
    ids=["mtu_4096", "rate_56", "no_group"],
)
def test_join_is_refused(subnet, partitions):
    subnet.simulator.bring_up(partitions)
    expect_only_reason(subnet, REFUSED)
    subnet.simulator.bring_up()
    expect_recovery(subnet)


def test_joins_back_off_to_16_seconds(subnet):
    node = subnet.nodes[0]
    subnet.simulator.bring_up(default_partition("mtu=5"))
    failures = node.inside("ethtool -S ib0 | sed -n 's/.*join_failures: //p'")
    script = f"for pause in 1 19 160; do sleep $pause; {failures}; done"
    counts = node.guest.run(f"{node.inside('ip link set ib0 up')}; {script}")
    early, capped, late = map(int, counts.split())
    assert 2 <= early <= 4
    assert capped - early == 4
    assert late - capped == 160 // 16


def test_first_pkey_is_missing(subnet):
    script = Path(__file__).with_name("clear_pkeys.py")
    subnet.guest.run(f"python3 {script} {subnet.hcas[0].name}")
    expect_only_reason(subnet, "the port has no P_Key at index 0")
    subnet.simulator.bring_up()
    expect_recovery(subnet)


def test_queue_pair_does_not_start(subnet):
    subnet.hcas[0].set(fail_reset_qp="always")
    expect_only_reason(subnet, "cannot start the queue pair: EIO")
    subnet.hcas[0].set(fail_reset_qp=0)
    expect_recovery(subnet)

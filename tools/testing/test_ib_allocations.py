"""Any allocation may fail. The scan at the end of the run shows that none of this leaks."""

from errno import ENOMEM
from pathlib import Path

import pytest

from .harness.fabric import bring_up

HERE = Path(__file__).parent


@pytest.mark.long
def test_loading(bounced):
    near, far, _ = bounced.nodes
    hca = bounced.hca(near)
    parameters = f"'ports={hca.name} recv_queue_size=2'"
    outcomes = near.guest.run(
        f"python3 {HERE}/fail_allocations.py $(modinfo -n ipoib_rs) ipoib_rs {parameters}",
        timeout=900,
    ).split()
    # A failure before the ports are reached fails the load, and a later one only that port.
    assert set(outcomes) == {"ENOMEM", "loaded"}
    assert sum(f"{hca.name} port 1: Error({ENOMEM})" in line for line in near.guest.log()) >= 15
    assert hca.qps() == {}
    bounced.connect()
    near.exchange(far)


@pytest.mark.parametrize(("injector", "least"), [("failslab", 20), ("fail_page_alloc", 2)])
@pytest.mark.long
def test_opening_and_joining(bounced, injector, least, record_property):
    near, far, _ = bounced.nodes
    hca = bounced.hca(near)
    bounced.load_driver(recv_queue_size=4)
    bring_up([far])
    far.run("sysctl net.ipv4.icmp_echo_ignore_broadcasts=0")
    near.run("sysctl net.ipv6.conf.ib0.disable_ipv6=1 net.ipv4.neigh.ib0.retrans_time_ms=100")
    near.ip(f"address add {near.ipv4}/24 dev ib0")
    script = f"env PYTHONPATH={HERE.parent} python3 -m testing.fail_opening {injector} {far.ipv4}"
    failed = int(near.guest.run(near.inside(script), timeout=900))
    far.run("sysctl net.ipv4.icmp_echo_ignore_broadcasts=1")
    record_property("figures", f"{failed} allocations")
    assert failed >= least
    assert near.counters()["tx_held_bytes"] == 0
    assert [qp["groups"] for qp in hca.qps().values()] == ["0"]
    near.ip("link set ib0 up")
    near.exchange(far)

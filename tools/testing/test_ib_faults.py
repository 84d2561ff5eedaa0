"""Traffic resumes unaided after each fault of an adapter or its cable."""

import pytest

from .harness.fabric import bring_up
from .harness.polling import eventually


def test_cable_pulled_under_traffic(ib_fabric):
    near, far, _ = ib_fabric.nodes
    before, address = near.counters(), near.hardware_address()
    near.guest.run(f"""
        {near.inside(f"traffic flood {far.ipv4} --size 1000 --count 300")} &
        {near.inside(f"ping -c 1 -W 30 {far.ipv4}")}
        {ib_fabric.hca(near).setting(cable=0)}
        wait
    """)
    near.await_carrier(present=False)
    ib_fabric.hca(near).set(cable=1)
    near.await_carrier()
    near.exchange(far)
    assert (near.counters() - before)["port_events"] >= 2
    assert near.hardware_address() == address
    assert not [line for line in near.log() if "did not complete" in line]


@pytest.mark.parametrize("fault", ["fail_post_send", "fail_send", "fail_post_recv", "fail_recv"])
def test_failed_request(ib_fabric, fault):
    """The sends that fail are unsignaled, unless a pause has closed the gap."""
    near, far, _ = ib_fabric.nodes
    hca, sends = ib_fabric.hca(near), fault.endswith("send")
    sender, receiver = (near, far) if sends else (far, near)
    near.set_rate(16)
    before, address = near.settled_counters(), near.hardware_address()
    hca.set(**{fault: "2 after 3"})

    def provoke():
        sender.run(f"traffic flood {receiver.ipv4} --count 40")
        return hca.get(fault)

    eventually(provoke, lambda left: left == "0")
    near.exchange(far)
    after = near.settled_counters()
    assert (after - before)["tx_errors" if sends else "qp_recoveries"] > 0
    assert after["tx_held_bytes"] == 0
    assert near.hardware_address() == address


def test_stall_loses_nothing(ib_fabric):
    near, far, _ = ib_fabric.nodes
    hca, before = ib_fabric.hca(near), near.counters()
    stream = near.start(f"traffic tcp {far.name} {far.ipv4} --kib 400")
    near.await_count("tx_packets", since=before, amount=20)
    hca.set(stall_ms=1000)
    stream.output()
    assert not (near.counters() - before).nonzero("tx_errors", "tx_dropped", "qp_recoveries")


def test_watchdog_restarts_a_wedged_queue(timed_infiniband):
    near, far = timed_infiniband.connect()
    hca = timed_infiniband.hca(near)
    hca.set(wedge=1)
    near.run(f"traffic flood {far.ipv4} --count 200")
    eventually(lambda: near.counters()["qp_recoveries"])
    hca.set(wedge=0)
    near.exchange(far)
    assert "adapter did not complete 128 sends" in near.log()
    near.guest.check_log(expected=["NETDEV WATCHDOG"])


def test_replugged_adapter_whose_first_queue_pair_fails(bounced):
    near, far = bounced.connect()
    hca = bounced.hca(near)
    bounced.remove_port(near)
    hca.set(fail_create_qp="always", plugged=1)
    assert hca.interfaces() == []
    assert f"no interface for {hca.name} port 1: E" in "\n".join(near.guest.log())

    hca.set(plugged=0, fail_create_qp=0)
    bounced.add_port(near)
    bring_up([near])
    far.ip("neighbour flush dev ib0")
    far.exchange(near)

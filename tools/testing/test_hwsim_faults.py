"""Each fault of ib_hwsim does what its documentation says, and no more."""

from errno import EIO, ENOMEM

import pytest

from .harness.hwsim import DEBUGFS
from .harness.probe import GRH_SIZE, QKEY, Send, State, Status

OK = Status.SUCCESS


def test_failed_posts(datagrams):
    near, far = datagrams
    near.hca.set(fail_post_send="2 after 3", fail_post_recv=1)
    attempts = [near.try_send(qp=far.qp, qkey=QKEY, count=5) for _ in range(3)]
    assert attempts == [(3, EIO), (0, EIO), (5, 0)]
    assert [near.try_receive() for _ in range(2)] == [(0, EIO), (1, 0)]
    assert len(near.poll(8)) == 8


def test_failed_creation_and_reset(infiniband):
    hca = infiniband.hcas[0]
    hca.set(fail_create_qp=1, fail_reset_qp="always")
    with pytest.raises(OSError, match=f"Errno {ENOMEM}"):
        infiniband.endpoint(hca, 0)
    endpoint = infiniband.endpoint(hca, 0)
    endpoint.activate()
    for _ in range(2):
        with pytest.raises(OSError, match=f"Errno {EIO}"):
            endpoint.move_to(State.RESET)
    assert endpoint.describe().state == State.RTS


def test_error_completions(datagrams):
    near, far = datagrams
    near.hca.set(fail_send="1 after 2")
    far.hca.set(fail_recv="1 after 1")
    far.receive(count=3)
    near.send_to(far, Send.UNSIGNALED, count=4)
    assert near.outcomes(2) == [(2, Status.GENERAL), (3, Status.FLUSHED)]
    assert far.outcomes(3) == [(0, OK), (1, Status.GENERAL), (2, Status.FLUSHED)]


def test_corruption(datagrams):
    near, far = datagrams
    near.hca.set(corrupt_send=1)
    far.receive()
    near.send_to(far, size=4)
    far.poll(1)
    assert far.load(4, offset=GRH_SIZE) == b"\0\0\0\1"
    assert near.load(4) == bytes(4)


def test_stall_ends_by_itself_and_lets_flushes_through(datagrams):
    near, far = datagrams
    near.hca.set(stall_ms=100_000)
    near.send_to(far)
    assert near.poll() == []
    near.hca.set(stall_ms=300)
    assert near.outcomes(1) == [(0, OK)]
    assert near.hca.get("stall_ms") == "0"

    near.hca.set(stall_ms=100_000)
    near.send_to(far)
    near.move_to(State.ERROR)
    assert near.outcomes(1) == [(0, Status.FLUSHED)]


def test_wedge_holds_everything_of_its_target(infiniband, datagrams):
    near, far = datagrams
    bystander = infiniband.endpoint(near.hca, 2)
    bystander.activate()
    bystander.do("ah", lid=near.hca.lid())
    before = near.hca.counters()
    near.hca.set(target_qp=hex(near.qp), wedge=1)
    near.receive(id=1)
    near.send_to(far, id=2)
    bystander.send_to(near)
    assert bystander.outcomes(1) == [(0, OK)]
    assert (near.hca.counters() - before).nonzero("drop") == {"drop_wedged": 1}
    near.move_to(State.ERROR)
    assert near.poll() == []
    near.hca.set(wedge=0)
    assert near.outcomes(2) == [(2, Status.FLUSHED), (1, Status.FLUSHED)]


def test_cable(datagrams):
    near, far = datagrams
    far.receive()
    before = near.hca.counters()
    near.hca.set(cable=0)
    near.hca.await_state("DOWN")
    near.send_to(far)
    assert near.outcomes(1) == [(0, OK)]
    assert (near.hca.counters() - before).nonzero("drop") == {"drop_port_down": 1}
    assert far.poll() == []
    near.hca.set(cable=1)
    near.hca.await_state()
    near.send_to(far)
    assert far.outcomes(1) == [(0, OK)]


def test_unplugging_with_requests_outstanding(infiniband, datagrams):
    near, far = datagrams
    near.hca.set(stall_ms=100_000)
    near.send_to(far)
    near.hca.set(plugged=0, stall_ms=0)
    assert infiniband.guest.attempt(f"[[ -e {near.hca.sysfs} ]]").status
    assert near.hca.qps() == {}
    infiniband.add_port(infiniband.nodes[0])
    near = infiniband.endpoint(near.hca, 0)
    near.activate()
    near.do("ah", lid=far.hca.lid())
    far.receive()
    near.send_to(far)
    assert far.outcomes(1) == [(0, OK)]


def test_input_is_tolerant(infiniband):
    hca = infiniband.hcas[0]
    for name, text, shown in [
        ("wedge", " ON", "1"),
        ("fail_send", "Always  AFTER 0x10 ", "always after 16"),
        ("fail_send", "off", "0"),
        ("target_qp", "131072", "0x20000"),
        ("target_qp", "All", "all"),
    ]:
        infiniband.guest.run(f"printf '{text}' >{DEBUGFS}/{hca.name}/{name}")
        assert hca.get(name) == shown


def test_bad_input_is_explained(infiniband):
    hca = infiniband.hcas[0]
    for name, text, hint in [
        ("cable", "2", "1 or 0"),
        ("plugged", "", "1 or 0"),
        ("stall_ms", "-1", "a number of milliseconds"),
        ("target_qp", "0x1000000", "a QP number"),
        ("fail_send", "1 after", "a count"),
        ("fail_recv", "9" * 100, "a count"),
    ]:
        before = hca.get(name)
        assert "Invalid argument" in infiniband.guest.attempt(hca.setting(**{name: text})).stderr
        assert f"{hca.name}/{name} takes {hint}" in "\n".join(infiniband.guest.log())
        assert hca.get(name) == before

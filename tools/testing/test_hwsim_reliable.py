"""Reliable connections on ib_hwsim: sends, RDMA WRITE, shared receive queues and retries."""

import pytest

from .harness.polling import eventually
from .harness.probe import Event, Send, State, Status

OK = Status.SUCCESS
# Its length is a prime, so a piece in the wrong place shows.
PATTERN = bytes(range(251))
REPEAT = 80
SIZE = len(PATTERN) * REPEAT


def test_send_and_write(infiniband):
    near, far = infiniband.reliable_pair(exposed=1)
    far.accept(near)
    near.connect(far)
    near.store(PATTERN, repeat=REPEAT)
    far.receive(id=1, size=SIZE + 1, sges=2)
    near.send(Send.UNSIGNALED, size=SIZE, sges=3)
    near.send(id=2, size=SIZE, sges=3, remote_address=far.address + SIZE + 1, rkey=far.key)
    near.send(id=3, size=0, sges=0, remote_address=0, rkey=0)
    assert near.outcomes(2) == [(2, OK), (3, OK)]
    assert [(it.id, it.status, it.size) for it in far.poll(1)] == [(1, OK, SIZE)]
    assert far.load(2 * SIZE + 2) == (PATTERN * REPEAT + b"\0") * 2
    assert far.describe().events == {Event.ESTABLISHED: 1}


@pytest.mark.parametrize("mistake", ["key", "domain", "access"])
def test_forbidden_write(infiniband, mistake):
    near, far = infiniband.reliable_pair(exposed=int(mistake != "domain"))
    far.accept(near, **({"access": 0} if mistake == "access" else {}))
    near.connect(far)
    near.store(b"trespass")
    near.send(count=2, remote_address=far.address, rkey=far.key + (mistake == "key"))
    assert near.outcomes(2) == [(0, Status.REMOTE_ACCESS), (1, Status.FLUSHED)]
    assert far.load(8) == bytes(8)
    assert eventually(far.describe, lambda it: it.events).events == {Event.QP_ACCESS_ERROR: 1}
    assert near.describe().state == far.describe().state == State.ERROR


@pytest.mark.parametrize(
    ("buffer", "here", "there"),
    [
        ({"size": 7}, Status.REMOTE_INVALID_REQUEST, Status.LOCAL_LENGTH),
        ({"lkey": 1}, Status.REMOTE_OPERATION, Status.LOCAL_PROTECTION),
    ],
)
def test_bad_receive_request_fails_both_ends(infiniband, buffer, here, there):
    near, far = infiniband.reliable_pair()
    far.accept(near)
    near.connect(far)
    far.receive(count=2, **buffer)
    near.send()
    assert near.outcomes(1) == [(0, here)]
    assert far.outcomes(2) == [(0, there), (1, Status.FLUSHED)]


def test_receiver_not_ready(infiniband):
    near, far = infiniband.reliable_pair()
    far.accept(near)
    near.connect(far, rnr_retries=2)
    before = far.hca.counters()
    near.send()
    assert near.outcomes(1) == [(0, Status.RNR_RETRIES_EXCEEDED)]
    assert (far.hca.counters() - before)["drop_no_buffer"] == 3

    near.connect(far, rnr_retries=7)
    near.send()
    far.hca.await_count("drop_no_buffer", before, 3 + 10)
    far.receive()
    assert near.outcomes(1) == [(0, OK)]


def test_unanswered_send_is_retried_and_then_fails(infiniband):
    near, far = infiniband.reliable_pair()
    far.accept(near, psn=5)
    near.connect(far, retries=2)
    far.receive()
    before = near.hca.counters()
    near.send()
    assert near.outcomes(1) == [(0, Status.RETRIES_EXCEEDED)]
    assert (near.hca.counters() - before)["retries"] == 2
    assert far.poll() == []


def test_shared_receive_queue_outlives_a_failed_connection(infiniband):
    near, far = infiniband.reliable_pair(srq=1)
    far.connect(near)
    near.connect(far)
    far.receive(id=1, count=2)
    near.send()
    assert far.outcomes(1) == [(1, OK)]
    far.move_to(State.ERROR)
    far.send(id=9)
    assert far.outcomes(1) == [(9, Status.FLUSHED)]
    assert far.describe().events == {Event.LAST_REQUEST_REACHED: 1}

    for end, peer in (far, near), (near, far):
        end.connect(peer)
    near.send()
    assert far.outcomes(1) == [(2, OK)]

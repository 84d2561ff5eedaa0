"""Datagrams, queues and completions on ib_hwsim are as strict as on hardware."""

from errno import EINVAL, ENOMEM

import pytest

from .harness.hwsim import DEFAULT_PARTITION
from .harness.polling import eventually
from .harness.probe import GRH_SIZE, MULTICAST_QP, QKEY, Arrived, Event, Send, State, Status

OK = Status.SUCCESS
MESSAGE = bytes(range(200))
LINK_LOCAL = 0xFE80 << 112


def test_datagram_is_gathered_scattered_and_counted(infiniband):
    near, far = infiniband.datagram_pair(sges=30)
    before = near.hca.counters(), far.hca.counters()
    near.store(MESSAGE)
    far.receive(id=7, size=300, sges=3, count=2)
    near.send_to(far, size=len(MESSAGE), sges=30, count=2)

    first, _ = far.poll(2)
    assert (first.id, first.status, first.size, first.flags) == (7, OK, GRH_SIZE + len(MESSAGE), 0)
    assert (first.qp, first.source_qp, first.source_lid) == (far.qp, near.qp, near.hca.lid())
    assert far.load(300) == bytes(GRH_SIZE) + MESSAGE + bytes(60)
    assert (near.hca.counters() - before[0]).nonzero("") == {
        "doorbells": 1,
        "send_requests": 2,
        "send_completions": 2,
        "tx_messages": 2,
        "tx_bytes": 400,
    }
    assert (far.hca.counters() - before[1]).nonzero("r", "polls") == {
        "recv_posts": 1,
        "recv_requests": 2,
        "recv_completions": 2,
        "rx_messages": 2,
        "rx_bytes": 400,
        "polls": 2,
    }


def test_global_route(datagrams):
    near, far = datagrams
    source, destination = (LINK_LOCAL + it.hca.port_guid for it in datagrams)
    far.receive(count=2)
    for gid in destination + 1, destination:
        near.do("ah", lid=far.hca.lid(), gid=gid)
        near.send_to(far)
    assert [found.flags for found in far.poll(1)] == [Arrived.WITH_GRH]
    assert far.load(GRH_SIZE)[8:] == source.to_bytes(16) + destination.to_bytes(16)


def test_empty_datagram_to_itself(datagrams):
    near, _ = datagrams
    near.do("ah", lid=near.hca.lid())
    near.receive(id=1)
    near.send_to(near, id=2, size=0, sges=0)
    assert [(it.id, it.status, it.size) for it in near.poll(2)] == [(1, OK, GRH_SIZE), (2, OK, 0)]


def test_slots_are_freed_by_polling_a_later_completion(infiniband):
    near, far = infiniband.datagram_pair(depth=4)
    request = {"qp": far.qp, "qkey": QKEY}
    far.receive(count=4)
    near.send_to(far, Send.UNSIGNALED, count=2)
    near.send_to(far, id=3)
    assert near.try_send(Send.UNSIGNALED, count=2, **request) == (1, ENOMEM)
    assert len(far.poll(4)) == 4
    assert near.try_send(**request) == (0, ENOMEM)
    assert near.outcomes(1) == [(3, OK)]
    assert near.try_send(count=4, **request) == (3, ENOMEM)


def test_buffer_is_read_after_the_post(datagrams):
    near, far = datagrams
    far.receive()
    near.hca.set(stall_ms=100_000)
    near.store(b"original")
    near.send_to(far)
    near.store(b"too soon")
    near.hca.set(stall_ms=0)
    far.poll(1)
    assert far.load(8, offset=GRH_SIZE) == b"too soon"


@pytest.mark.parametrize(
    ("mistake", "status"),
    [
        ("too long", Status.LOCAL_LENGTH),
        ("another domain's key", Status.LOCAL_PROTECTION),
        ("destroyed address handle", Status.LOCAL_OPERATION),
    ],
)
def test_send_error_stops_only_sending(infiniband, datagrams, mistake, status):
    near, far = datagrams
    request = {
        "too long": {"size": 4097},
        "another domain's key": {"lkey": infiniband.endpoint(near.hca, 2).key},
    }.get(mistake, {})
    near.hca.set(stall_ms=100_000)
    near.do("ah", lid=far.hca.lid())
    near.send_to(far, Send.UNSIGNALED, id=1, count=2, **request)
    if not request:
        near.do("destroy_ah")
    near.hca.set(stall_ms=0)
    assert near.outcomes(2) == [(1, status), (2, Status.FLUSHED)]
    assert near.describe().state == State.SQE

    near.receive(id=3)
    far.do("ah", lid=near.hca.lid())
    far.send_to(near)
    assert near.outcomes(1) == [(3, OK)]
    near.move_to(State.RTS)
    near.send_to(far, id=4, size=4096)
    assert near.outcomes(1) == [(4, OK)]


def test_short_receive_buffer_is_an_error(datagrams):
    near, far = datagrams
    far.receive(id=1, size=GRH_SIZE + 7, count=2)
    near.send_to(far, size=8)
    assert far.outcomes(2) == [(1, Status.LOCAL_LENGTH), (2, Status.FLUSHED)]
    far.receive(id=3)
    assert far.outcomes(1) == [(3, Status.FLUSHED)]


def test_completion_queue_overruns(infiniband):
    near, far = infiniband.datagram_pair(cqe=2)
    near.send_to(far, count=3)
    events = {Event.CQ_ERROR: 1, Event.QP_FATAL: 1}
    assert eventually(near.describe, lambda it: it.events == events).state == State.ERROR
    assert near.outcomes(2) == [(0, OK), (1, OK)]


def test_arming_is_one_shot_and_interrupts(datagrams):
    near, far = datagrams
    before = far.hca.counters()
    far.receive(count=8)

    def interrupts_after(flags):
        expected = (far.hca.counters() - before)["recv_completions"] + 1
        near.send_to(far, flags)
        raised = far.hca.await_count("recv_completions", before, expected)["interrupts"]
        return eventually(far.describe, lambda it: it.interrupts >= raised).interrupts

    assert interrupts_after(Send.UNSIGNALED) == 0
    assert far.do("arm") == 1, "a completion was missed"
    assert interrupts_after(Send.UNSIGNALED) == 1
    assert interrupts_after(Send.UNSIGNALED) == 1
    far.poll(3)
    assert far.do("arm", solicited=1) == 0
    assert interrupts_after(Send.UNSIGNALED) == 1
    assert interrupts_after(Send.SOLICITED) == 2
    assert far.describe().outside_interrupt == 0


def test_moderation_by_count_and_by_period(datagrams):
    near, far = datagrams
    before = far.hca.counters()
    far.receive(count=8)
    far.do("moderate", count=3, period=0)
    far.do("arm")
    near.send_to(far, count=2)
    assert far.hca.await_count("recv_completions", before, 2)["interrupts"] == 0
    near.send_to(far)
    eventually(far.describe, lambda it: it.interrupts == 1)

    far.do("moderate", count=3, period=50_000)
    far.do("arm")
    near.send_to(far)
    eventually(far.describe, lambda it: it.interrupts == 2)
    assert (far.hca.counters() - before)["interrupts"] == 2


def test_what_a_post_refuses(infiniband):
    near = infiniband.endpoint(infiniband.hcas[0], 0, depth=2, sges=2)
    near.do("ah", lid=1)
    assert near.try_receive() == (0, EINVAL)
    with pytest.raises(OSError, match=f"Errno {EINVAL}"):
        near.move_to(State.RTS, sq_psn=0)
    near.move_to(State.INIT, port_num=1, pkey_index=0, qkey=QKEY)
    assert near.try_send() == (0, EINVAL)
    assert near.try_receive(sges=3) == (0, EINVAL)
    assert near.try_receive(count=3) == (2, ENOMEM)
    near.move_to(State.RTR)
    near.move_to(State.RTS, sq_psn=0)
    for request in {"sges": 3}, {"flags": Send.INLINE}, {"flags": Send.CHECKSUM}:
        assert near.try_send(**request) == (0, EINVAL), request
    assert near.try_send(remote_address=1) == (0, EINVAL)


def test_reset_discards_requests_and_keeps_groups(infiniband):
    near, far = infiniband.datagram_pair(depth=2)
    group = {"gid": 0xFF12 << 112, "lid": 0xC123}
    near.do("attach", **group)
    before = near.hca.counters()
    near.receive(id=1, count=2)
    near.send_to(far, id=3, count=2)
    near.hca.await_count("send_completions", before, 2)
    near.move_to(State.RESET)
    near.activate()
    near.do("ah", **group)
    near.receive(id=5, count=2)
    near.send(id=7, qp=MULTICAST_QP, qkey=QKEY)
    assert near.outcomes(2) == [(5, OK), (7, OK)]


def test_drops_by_cause(datagrams):
    near, far = datagrams
    before = near.hca.counters(), far.hca.counters()
    near.send_to(far)
    far.hca.await_count("drop_no_buffer", before[1])
    far.receive()
    near.send_to(far, qkey=QKEY + 1)
    near.send_to(far, qp=far.qp + 1)
    near.do("ah", lid=999)
    near.send_to(far)
    near.do("ah", lid=far.hca.lid())
    # The high bit stands for the sender's own Q_Key.
    near.send_to(far, qkey=1 << 31)
    assert near.outcomes(5) == [(0, OK)] * 5
    assert len(far.poll(1)) == 1
    assert (near.hca.counters() - before[0]).nonzero("drop") == {"drop_no_route": 1}
    assert (far.hca.counters() - before[1]).nonzero("drop") == {
        "drop_no_buffer": 1,
        "drop_qkey": 1,
        "drop_no_qp": 1,
    }


def test_many_groups_and_address_handles(datagrams):
    near, _ = datagrams
    near.do("attach", gid=0xFF12 << 112, lid=0xC001, count=1000)
    near.do("ah", lid=1, count=10_000)
    assert near.hca.qps()[near.qp]["groups"] == "1000"
    near.receive(count=2)
    for step in 1000, 999:
        near.do("ah", gid=(0xFF12 << 112) + step, lid=0xC001 + step)
        near.send(Send.UNSIGNALED, qp=MULTICAST_QP, qkey=QKEY, size=step)
    assert [found.size for found in near.poll(1)] == [GRH_SIZE + 999]
    near.do("close")
    counters = near.hca.counters()
    assert counters["ahs_created"] - counters["ahs_destroyed"] < 10


def test_partitions(infiniband):
    full, limited, also_limited, _ = infiniband.hcas
    infiniband.manager.set_partitions(f"""{DEFAULT_PARTITION}
        Blue=0x0001: {full.port_guid:#x}=full, {limited.port_guid:#x}, {also_limited.port_guid:#x};
    """)

    def endpoint(hca, slot, pkey_index):
        eventually(lambda: hca.port("pkeys/1"), lambda pkey: int(pkey, 16) & 0x7FFF == 1)
        opened = infiniband.endpoint(hca, slot)
        opened.activate(pkey_index=pkey_index)
        opened.do("ah", lid=limited.lid())
        return opened

    receiver = endpoint(limited, 0, pkey_index=1)
    receiver.receive(count=3)
    before = limited.counters()
    outsider, peer, member = (
        endpoint(full, 1, 0),
        endpoint(also_limited, 2, 1),
        endpoint(full, 3, 1),
    )
    for sender in outsider, peer, member:
        sender.send_to(receiver)
    assert [(it.source_qp, it.pkey_index) for it in receiver.poll(1)] == [(member.qp, 1)]
    assert (limited.counters() - before).nonzero("drop") == {"drop_pkey": 2}

    infiniband.manager.set_partitions(DEFAULT_PARTITION)
    eventually(lambda: limited.port("pkeys/1"), lambda pkey: int(pkey, 16) == 0)
    member.send_to(receiver)
    limited.await_count("drop_pkey", before, 3)

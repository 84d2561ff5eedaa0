"""Fast registration and invalidation on ib_hwsim are as strict as on hardware."""

from errno import EINVAL, ENOMEM

import pytest

from .harness.probe import (
    LOCAL_WRITE,
    PAGE,
    REMOTE_READ,
    REMOTE_WRITE,
    Arrived,
    Opcode,
    Region,
    Send,
    Status,
    filling,
)

OK = Status.SUCCESS
REFUSED = Status.MEMORY_MANAGEMENT
MIB = 1 << 20
SIGNALED = {"flags": int(Send.SIGNALED)}
# More than a packet, so that a write which is checked piece by piece leaves a trace.
SIZE = 2 * PAGE


def connected(near, far):
    near.connect(far)
    far.connect(near)
    return near, far


@pytest.fixture
def pair(infiniband):
    return connected(*infiniband.reliable_pair())


def registered(endpoint, size=SIZE, **options):
    region = Region(endpoint).map(size, **options)
    assert endpoint.carry_out(region.registering()) == [OK]
    return region


def move_a_mebibyte(near, far):
    """There with two writes, and back with a send."""
    before = far.hca.counters()
    source = Region(near, pages=257).map(MIB, start=1, filled=1)
    sink = Region(far, pages=257).map(MIB, start=PAGE - 1)
    assert (sink.entries, sink.size, sink.address % PAGE) == (257, MIB, PAGE - 1)
    assert far.carry_out(sink.registering()) == [OK]
    far.receive(size=0)
    assert near.carry_out(
        source.registering(access=0),
        source.local(0, 5000) | sink.remote(),
        source.local(5000, MIB - 5000) | sink.remote(5000) | {"sges": 3},
        source.invalidating(),
        {"size": 0},
    ) == [OK]
    assert far.outcomes(1) == [(0, OK)]

    assert near.carry_out(source.map(MIB, start=2049).registering(LOCAL_WRITE)) == [OK]
    near.receive(**source.local(), sges=2)
    assert far.carry_out(sink.local(), sink.invalidating()) == [OK]
    assert [(it.status, it.size) for it in near.poll(1)] == [(OK, MIB)]
    assert sink.holds(filling(1, MIB), at=PAGE - 1)
    assert source.holds(filling(1, MIB), at=2049)
    assert (far.hca.counters() - before)["valid_remote_keys"] == 0


def test_a_mebibyte_within_one_port(infiniband):
    ends = (infiniband.endpoint(infiniband.hcas[0], slot, reliable=1, sges=3) for slot in (0, 1))
    move_a_mebibyte(*connected(*ends))


def test_a_mebibyte_through_bounce_buffers(bounced):
    near, far = connected(*bounced.reliable_pair())
    move_a_mebibyte(near, far)
    for endpoint in near, far:
        endpoint.do("close")


def test_no_queue_pair_is_forgotten_when_a_run_ends_early(infiniband):
    hca = infiniband.hcas[0]
    ends = [infiniband.endpoint(hca, slot, reliable=1, depth=64) for slot in (0, 1)]
    regions = [Region(end, pages=256).map(MIB) for end in ends]
    hca.set(stall_ms=100_000)
    for end, region in zip(ends, regions, strict=True):
        end.connect(end)
        writes = region.local() | region.remote() | {"count": 62}
        assert end.try_post(region.registering(), writes, region.invalidating()) == (64, 0)
    hca.set(stall_ms=0)
    assert [end.outcomes(1) for end in ends] == [[(2, OK)]] * 2


def test_mapping_stops_at_a_gap_or_a_full_list(infiniband):
    endpoint = infiniband.endpoint(infiniband.hcas[0], 0)
    region = Region(endpoint, pages=2)
    for options, expected in [
        ({"size": PAGE, "start": 100, "skip": 20}, (2, 120, PAGE - 20)),
        ({"size": SIZE, "gap": 1}, (1, 0, PAGE - 1)),
        ({"size": SIZE + 1}, (2, 0, SIZE)),
    ]:
        region.map(**options)
        assert (region.entries, region.address % PAGE, region.size) == expected
    for attempt in lambda: region.map(8, page_size=512), lambda: Region(endpoint, pages=513):
        with pytest.raises(OSError, match=f"Errno {EINVAL}"):
            attempt()
    endpoint.activate()
    assert endpoint.try_post(region.registering()) == (0, EINVAL)


def test_requests_take_slots_and_keys_are_counted(infiniband):
    near, far = connected(*infiniband.reliable_pair(depth=3))
    before = far.hca.counters()
    first, second = Region(far).map(8), Region(far).map(8)
    chain = first.registering(), first.invalidating() | SIGNALED, first.registering() | SIGNALED
    assert far.try_post(*chain, first.invalidating()) == (3, ENOMEM)
    assert [(it.id, it.opcode) for it in far.poll(2)] == [
        (1, Opcode.INVALIDATE),
        (2, Opcode.REGISTER),
    ]
    assert far.carry_out(second.registering(LOCAL_WRITE)) == [OK]
    assert (far.hca.counters() - before).nonzero("mrs", "regis", "inval", "valid", "tx") == {
        "mrs_created": 2,
        "registrations": 3,
        "invalidations": 1,
        "valid_keys": 2,
        "valid_remote_keys": 1,
    }
    first.deregister()
    assert near.carry_out({"size": 8} | first.remote()) == [Status.REMOTE_ACCESS]
    second.deregister()
    assert (far.hca.counters() - before).nonzero("mrs_destroyed", "valid") == {"mrs_destroyed": 2}


def test_a_new_mapping_waits_for_its_registration(pair):
    near, far = pair
    near.store(b"contents")
    sink = registered(far)
    old_target, old_invalidation = sink.remote(), sink.invalidating()
    sink.map(SIZE, start=7, shift=1 << 40)
    assert near.carry_out({"size": 8} | old_target) == [OK]
    assert far.carry_out(old_invalidation, sink.registering()) == [OK]
    assert near.carry_out({"size": 8} | sink.remote(SIZE - 8)) == [OK]
    assert near.carry_out({"size": 8} | sink.remote() | {"rkey": old_target["rkey"]}) == [
        Status.REMOTE_ACCESS
    ]
    assert sink.holds(b"contents", buffer=0)
    assert sink.holds(b"contents", at=7 + SIZE - 8)


@pytest.mark.parametrize("mistake", ["before", "after", "free", "access", "domain"])
def test_refused_write_changes_nothing(infiniband, pair, mistake):
    near, far = pair
    owner = far
    if mistake == "domain":
        owner = infiniband.endpoint(far.hca, 2, reliable=1)
        owner.connect(owner)
    sink = Region(owner).map(SIZE, start=100)
    chain = [sink.registering(LOCAL_WRITE | (REMOTE_READ if mistake == "access" else REMOTE_WRITE))]
    assert owner.carry_out(*chain, *[sink.invalidating()] * (mistake == "free")) == [OK]
    near.store(b"trespass", repeat=SIZE // 8)
    target = sink.remote({"before": -1, "after": 1}.get(mistake, 0))
    assert near.carry_out({"size": SIZE} | target) == [Status.REMOTE_ACCESS]
    assert sink.holds()


def test_refused_local_requests(infiniband):
    """On a queue pair that is its own peer, and is reset after each failure."""
    stranger = infiniband.endpoint(infiniband.hcas[0], 1, reliable=1)
    own = infiniband.endpoint(infiniband.hcas[0], 0, reliable=1)
    stranger.connect(stranger)
    own.connect(own)
    foreign, valid, free = registered(stranger), registered(own), Region(own).map(SIZE)
    moved, unmapped = Region(own).map(SIZE, shift=1), Region(own)
    for request, status in [
        (valid.registering(), REFUSED),
        (free.registering(REMOTE_WRITE), REFUSED),
        (free.registering() | {"register": valid.key}, REFUSED),
        (moved.registering(), REFUSED),
        (unmapped.registering(), REFUSED),
        (Region(stranger).map(SIZE).registering(), REFUSED),
        (foreign.invalidating(), REFUSED),
        ({"invalidate": valid.key + 1}, REFUSED),
        ({"invalidate": own.key}, REFUSED),
        (valid.local(1) | valid.remote(), Status.LOCAL_PROTECTION),
        (foreign.local() | valid.remote(), Status.LOCAL_PROTECTION),
    ]:
        assert own.carry_out(request, valid.invalidating()) == [status, Status.FLUSHED], request
        own.connect(own)
    # None of the flushed invalidations has revoked the key.
    assert own.carry_out(unmapped.invalidating(), {"size": 8} | valid.remote()) == [OK]

    own.hca.set(stall_ms=100_000)
    assert own.try_post(free.registering()) == (1, 0)
    free.map(SIZE)
    own.hca.set(stall_ms=0)
    assert own.outcomes(1) == [(0, REFUSED)]


def test_pulled_cable_fails_the_write_and_leaves_its_key_valid(infiniband):
    near, far = infiniband.reliable_pair()
    near.connect(far, retries=5)
    far.connect(near)
    source, before = Region(near).map(8), near.hca.counters()
    near.hca.set(cable=0)
    chain = source.registering(), source.local() | source.remote(), source.invalidating()
    assert near.carry_out(*chain) == [Status.RETRIES_EXCEEDED, Status.FLUSHED]
    assert (near.hca.counters() - before).nonzero("retries", "valid_remote") == {
        "retries": 5,
        "valid_remote_keys": 1,
    }


def test_receive_needs_local_write(pair):
    near, far = pair
    region = Region(far).map(SIZE)
    assert far.carry_out(region.registering(access=0)) == [OK]
    far.receive(**region.local())
    near.store(b"trespass")
    assert near.carry_out({"size": 8}) == [Status.REMOTE_OPERATION]
    assert far.outcomes(1) == [(0, Status.LOCAL_PROTECTION)]
    assert region.holds()


def test_send_with_invalidate(pair):
    near, far = pair
    before = far.hca.counters()
    shared, private = registered(far), Region(far).map(8)
    assert far.carry_out(private.registering(LOCAL_WRITE)) == [OK]
    far.receive(count=2)
    chain = ({"size": 8, "remote_invalidate": it.key} for it in (shared, private))
    assert near.carry_out(*chain) == [Status.REMOTE_OPERATION]
    first, second = far.poll(2)
    assert (first.flags, first.invalidated) == (Arrived.WITH_INVALIDATE, shared.key)
    assert second.status == REFUSED
    assert (far.hca.counters() - before).nonzero("valid") == {"valid_keys": 1}

"""lnd_rs moves checked data between unlike nodes, on each fabric, within its limits."""

import pytest

from .harness.lnd import reports

PAGE = 4096
MIB = 1 << 20
LONGEST_IMMEDIATE = 3976


def terms(peer):
    return peer["queue_depth"], peer["max_frags"], peer["concurrent_sends"]


def checked_loads(near, far, cases, count=2):
    loads = [
        near.benching(kind, far, size=size, offset=offset, count=count, verify=True)
        for size, offset in cases
        for kind in ("put", "get")
    ]
    for run in reports(near.guest, *loads):
        assert (run["ok"], run["completed"], run["bytes"]) == (True, count, count * run["size"]), (
            run
        )


@pytest.mark.timed
def test_lnd_payloads_around_each_boundary(lnds):
    """With 8 fragments, so that 8 pages and 9 are a boundary too."""
    near, far, _ = lnds
    near.guest.run(f"{near.adding(map_on_demand=8, cksum=True)}; {far.adding()}")
    edges = LONGEST_IMMEDIATE, PAGE, 8 * PAGE
    cases = [(0, 0), (1, PAGE - 1), *((edge + over, 0) for edge in edges for over in (0, 1))]
    cases += [(LONGEST_IMMEDIATE, 2000), (PAGE, 1), (8 * PAGE, 1), (MIB - 1, 0), (MIB, 0)]
    checked_loads(near, far, [*cases, (MIB, 1), (MIB, PAGE - 1)])


def test_lnd_transfers_under_the_checkers(lnds):
    near, far, _ = lnds
    near.guest.run(f"{near.adding(peer_credits=32)}; {far.adding(map_on_demand=32)}")
    checked_loads(near, far, [(100, 0), (3 * PAGE, 7)], count=20)
    checked_loads(far, near, [(MIB, 1)], count=1)
    assert near.ping(near)["nids"] == [near.nid]
    assert terms(near.peer(far)) == (8, 32, 16)


@pytest.mark.timed
@pytest.mark.parametrize(
    ("dialler", "listener", "expected", "rejects"),
    [
        ({}, {}, [(8, 257, 8), (8, 257, 8)], 0),
        ({"map_on_demand": 1}, {}, [(8, 2, 16), (8, 2, 8)], 0),
        ({"peer_credits": 32, "map_on_demand": 256}, {"map_on_demand": 32}, [(8, 32, 16)] * 2, 2),
        ({}, {"map_on_demand": 0, "concurrent_sends": 1}, [(8, 256, 8), (8, 256, 4)], 1),
        (
            {"peer_credits": 64, "credits": 16},
            {"peer_credits": 255},
            [(16, 257, 16), (16, 257, 32)],
            0,
        ),
    ],
    ids=["unset", "one", "LU-3322", "LU-15094", "credits"],
)
def test_lnd_negotiates(lnds, dialler, listener, expected, rejects):
    near, far, _ = lnds
    near.guest.run(f"{near.adding(**dialler)}; {far.adding(**listener)}")
    run, *shown = reports(
        near.guest,
        near.benching("get", far, size="64k", count=4, verify=True),
        near.showing(),
        far.showing(),
    )
    ours, theirs = (it["peers"][0] for it in shown)
    assert run["ok"]
    assert [terms(ours), terms(theirs)] == expected
    assert ours["counters"]["rejects"] == rejects


@pytest.mark.timed
def test_lnd_failed_negotiation_names_both_sides(lnds):
    near, far, _ = lnds
    near.guest.run(f"{near.adding(map_on_demand=0)}; {far.adding(map_on_demand=32)}")
    assert near.ping(far)["message"] == (
        "this node has map_on_demand=0 and so insists on 256 fragments, but the peer allows 32: "
        "unset map_on_demand here, or set it to 32"
    )
    assert far.ping(near)["message"] == (
        "the peer has map_on_demand=0 and so insists on 256 fragments, but this node allows 32: "
        "unset map_on_demand on either, or set it to 256 here"
    )
    assert f"{far.nid}: this node has map_on_demand=0" in "\n".join(near.guest.log())


@pytest.mark.timed
@pytest.mark.parametrize(
    ("ours", "limit"),
    [
        ({"peer_credits": 128, "concurrent_sends": 256}, 8),
        ({"peer_credits": 4, "concurrent_sends": 2}, 2),
    ],
    ids=["LU-10459", "two"],
)
def test_lnd_never_exceeds_concurrent_sends(lnds, ours, limit):
    """ib_hwsim refuses a post to a full send queue, which would fail the load."""
    near, far, _ = lnds
    near.guest.run(f"{near.adding(**ours)}; {far.adding(peer_credits=4)}")
    loads = [
        near.benching(kind, far, size=size, count=200, concurrency=200, verify=True)
        for kind in ("put", "get")
        for size in (64, 2 * PAGE)
    ]
    *runs, shown = reports(near.guest, *loads, near.showing())
    (peer,) = shown["peers"]
    assert all(run["ok"] for run in runs), runs
    assert peer["concurrent_sends"] == limit
    assert 2 <= peer["counters"]["peak_sends"] <= limit


@pytest.mark.timed
def test_lnd_signals_few_sends(lnds):
    near, far, _ = lnds
    near.guest.run(f"{near.adding(peer_credits=64)}; {far.adding(peer_credits=64)}")
    _, shown = reports(near.guest, near.benching("ping", far, count=640), far.showing())
    counters = shown["peers"][0]["counters"]
    assert counters["messages_sent"] == 641
    assert counters["send_completions"] == 640 // 16


@pytest.mark.timed
def test_lnd_has_256_connections(lnds):
    near, far, _ = lnds
    near.guest.run(f"{near.adding(conns_per_peer=256)}; {far.adding()}")
    all_up = f"until {near.showing()} | grep -q '\"connections\":256'; do sleep 1; done"
    load = near.benching("put", far, size="8k", count=512, concurrency=512, verify=True)
    script = near.pinging(far), f"{all_up}; {load}", near.showing(), far.showing()
    _, run, *shown = reports(near.guest, *script)
    ours, theirs = (it["peers"][0] for it in shown)
    assert run["ok"]
    assert (theirs["connections"], theirs["credits"] + ours["credits_owed"]) == (256, 256 * 8)


@pytest.mark.timed
def test_lnd_refuses_connections_past_its_limit(lnds):
    near, far, third = lnds
    near.guest.run(
        f"{near.adding(conns_per_peer=3)}; {far.adding(max_connections=2)}; {third.adding()}"
    )
    assert near.ping(far)["ok"]
    assert "out of memory or connections" in third.ping(far)["message"]
    assert far.network()["connections"] == 2


@pytest.mark.timed
def test_lnd_keeps_an_idle_connection_alive(lnds):
    near, far, _ = lnds
    near.guest.run(f"{near.adding(keepalive=2)}; {far.adding(keepalive=0)}")
    _, ours, theirs = reports(
        near.guest, near.pinging(far), f"sleep 20; {near.showing()}", far.showing()
    )
    assert ours["peers"][0]["counters"]["noops_sent"] >= 4
    assert theirs["peers"][0]["counters"]["noops_sent"] == 0


def test_lnd_leaves_no_key_valid(ib_lnds, ib_fabric):
    near, far, _ = ib_lnds
    near.guest.run(f"{near.adding()}; {far.adding()}")
    before = ib_fabric.simulator.counters()
    checked_loads(near, far, [(2 * PAGE, 1)], count=12)
    after = ib_fabric.simulator.counters()
    assert (after - before)["registrations"] == 2 * 2 * 12
    assert (after["valid_remote_keys"], (after - before)["error_completions"]) == (0, 0)


def test_lnd_lowers_its_depth_if_a_queue_pair_does_not_fit(ib_lnds, ib_fabric):
    """LU-12901, on each side."""
    near, far, _ = ib_lnds
    near.guest.run(f"{near.adding(peer_credits=32)}; {far.adding(peer_credits=32)}")
    for end in near, far:
        ib_fabric.hca(end.node).set(fail_create_qp=1)
    checked_loads(near, far, [(64, 0)], count=40)
    assert [near.peer(far)["queue_depth"], far.peer(near)["queue_depth"]] == [8, 8]

"""Whatever happens in mid-transfer, each operation ends once, with a name, and traffic resumes."""

import json
import re
from contextlib import contextmanager

import pytest

from .harness.lnd import LOST, lnds_of, reports
from .harness.polling import eventually
from .harness.roce import SoftRoce, dropping_arrivals, ending_drops

FOR_EVER = 10**9
NOT_THERE = {"no_listener", "no_route", "unreachable"}
"""A load that had nothing in flight at that moment dials again."""


def start_loads(near, far):
    """Returns once both are moving data. The counters may include earlier loads."""

    def moved():
        peer = near.peer(far)
        return [peer["counters"][it] if peer else 0 for it in ("bytes_sent", "bytes_received")]

    before = moved()
    jobs = [
        near.guest.start(
            near.benching(kind, far, size="16k", count=FOR_EVER, concurrency=2, verify=True)
        )
        for kind in ("put", "get")
    ]
    eventually(moved, lambda now: all(it - was > 1e5 for it, was in zip(now, before, strict=True)))
    return jobs


def errors(jobs):
    """Of loads that have failed, and have accounted for every operation."""
    results = [job.wait() for job in jobs]
    runs = [json.loads(result.stdout) for result in results]
    assert {result.status for result in results} == {1}
    assert all(run["started"] == run["completed"] + run["failed"] for run in runs), runs
    return {run["error"] for run in runs}


def resumes(near, far):
    eventually(lambda: near.ping(far), lambda it: it["ok"])
    assert near.bench("get", far, size="16k", count=4, verify=True)["ok"]


@contextmanager
def dropping(lnd, which=""):
    lnd.guest.run(dropping_arrivals(lnd.node, which))
    yield
    assert "packets 0 " not in lnd.node.run("nft list table netdev lossy")
    lnd.guest.run(ending_drops(lnd.node))


@contextmanager
def cut_off(fabric, lnd):
    if isinstance(fabric, SoftRoce):
        with dropping(lnd):
            yield
    else:
        fabric.hca(lnd.node).set(cable=0)
        yield
        fabric.hca(lnd.node).set(cable=1)
        fabric.hca(lnd.node).await_state()
        lnd.node.await_carrier()


def test_lnd_link_loss(lnds, connected_fabric):
    near, far, _ = lnds
    near.guest.run(f"{near.adding(timeout=8)}; {far.adding(timeout=8)}")
    jobs = start_loads(near, far)
    with cut_off(connected_fabric, far):
        # A PUT that has been delivered waits only for its ACK, and nothing tells of the loss.
        assert errors(jobs) <= {"no_answer", *LOST, *NOT_THERE}
    resumes(near, far)


def test_lnd_peer_restarts_and_then_rmmod(lnds):
    near, far, _ = lnds
    near.guest.run(f"{near.adding()}; {far.adding()}")
    jobs = start_loads(near, far)
    far.guest.run(far.deleting())
    assert errors(jobs) <= LOST | NOT_THERE
    far.add()
    resumes(near, far)
    jobs = start_loads(near, far)
    near.guest.run("rmmod lnd_rs")
    assert errors(jobs) <= {"shut_down", *LOST, *NOT_THERE}


@pytest.mark.timed
def test_lnd_peer_restarts_unnoticed(roce_lnds):
    near, far, _ = roce_lnds
    near.guest.run(f"{near.adding(keepalive=0)}; {far.adding(keepalive=0)}")
    assert near.ping(far)["ok"]
    with dropping(near):
        far.guest.run(f"{far.deleting()}; {far.adding(keepalive=0)}")
    assert near.peer(far)["connections"] == 1
    assert far.ping(near)["ok"]
    peer = near.peer(far)
    assert (peer["connections"], peer["last_error"]) == (1, "the peer has restarted")
    assert near.ping(far)["ok"]


@pytest.mark.timed
def test_lnd_survives_lost_packets(roce_lnds):
    """Soft-RoCE repeats a registration that is behind a retransmission, unless it is fenced."""
    near, far, _ = roce_lnds
    near.guest.run(f"{near.adding()}; {far.adding()}")
    assert near.ping(far)["ok"]
    # The ends drop different PSNs, or a packet and its ACK could be lost in turn on every retry.
    seldom = "@th,144,16 & 0x3f == {} limit rate 1/second burst 1 packets".format
    with dropping(near, seldom(7)), dropping(far, seldom(39)):
        loads = [near.benching(it, far, size="8k", count=64, verify=True) for it in ("put", "get")]
        runs = reports(near.guest, *(f"sleep 1; {load}" for load in loads * 10))
        assert {run.get("message") for run in runs} == {None}
    assert near.peer(far)["counters"]["connects"] == 1


@pytest.mark.timed
def test_lnd_connects_though_the_last_packet_of_the_handshake_is_lost(roce_lnds):
    """LU-8303. The attribute of that management datagram is 0x14."""
    near, far, _ = roce_lnds
    near.guest.run(f"{near.adding()}; {far.adding()}")
    with dropping(far, "@th,64,8 0x64 @th,352,16 0x14"):
        assert near.ping(far)["nanoseconds"] < 1e9
        assert near.peer(far)["counters"]["connects"] == far.peer(near)["connections"] == 1


@pytest.mark.timed
def test_lnd_gives_up_on_a_dead_node_in_time(roce_lnds):
    """LU-17480: the connection manager alone would try for over a minute."""
    near, far, _ = roce_lnds
    near.guest.run(f"{near.adding()}; {far.adding()}")
    clock = "echo $SECONDS"
    with dropping(far):
        start, dead, end = reports(near.guest, clock, near.pinging(far), clock)
        assert dead["pings"][0]["error"] == "unreachable"
        assert 12 <= end - start <= 30
        dialling = f"{near.pinging(far)} & sleep 2; rmmod lnd_rs; wait"
        start, ended, end = reports(near.guest, clock, dialling, clock)
        assert ended["pings"][0]["error"] == "shut_down"
        assert end - start < 12


@pytest.mark.timed
def test_lnd_crossing_connects(lnds):
    """LU-7646: nobody gives way, so nobody can be stuck."""
    near, far, _ = lnds
    near.guest.run(f"{near.adding(conns_per_peer=4)}; {far.adding(conns_per_peer=4)}")
    both = near.guest.run(f"{near.pinging(far)} & {far.pinging(near)}; wait $!")
    assert [json.loads(line)["pings"][0]["ok"] for line in both.splitlines()] == [True, True]
    assert near.peer(far)["counters"]["rejects"] == far.peer(near)["counters"]["rejects"] == 0


def test_lnd_rogue_peer_loses_its_own_connection_and_nothing_else(lnds):
    """It also offers a sink of the 100 fragments that it has negotiated, and one of 101."""
    bystander, victim, rogue = lnds
    victim.guest.run(f"{bystander.adding()}; {victim.adding()}; {bystander.pinging(victim)}")
    victim.guest.run(f"""
        modprobe lnd_rogue namespace_fd=9 me={rogue.nid} peer={victim.nid} \\
            9</run/netns/{rogue.node.name}
        rmmod lnd_rogue
    """)
    outcomes = dict(
        re.findall(r"lnd_rogue: (\w+): (status.*|closed)", "\n".join(victim.guest.log()))
    )
    assert outcomes.pop("exactly") == "status 10000, 10000 bytes right"
    assert outcomes.pop("one_more") == "status -90, 0 bytes right"
    assert list(outcomes.values()) == ["closed"] * 12
    assert bystander.bench("put", victim, size="8k", count=4, verify=True)["ok"]
    assert victim.peer(bystander)["counters"]["connects"] == 1


def test_lnd_faults_of_the_adapter(ib_lnds, ib_fabric):
    near, far, _ = ib_lnds
    hca = ib_fabric.hca(near.node)
    near.guest.run(f"{near.adding(timeout=8)}; {far.adding()}")

    def newest():
        reliable = (number for number, qp in hca.qps().items() if qp["type"] == "Reliable")
        return max(reliable, default=None)

    for fault, value, error in (
        ("fail_post_send", "1 after 5", "device"),
        ("fail_post_recv", "1 after 2", "device"),
        ("fail_send", "1 after 5", "link_failed"),
    ):
        resumes(near, far)
        hca.set(target_qp=newest(), **{fault: value})
        assert near.bench("get", far, size="8k", count=20)["error"] == error
        ib_fabric.simulator.clear_faults()
    jobs = start_loads(near, far)

    def wedge_and_peek():
        """GETs that lack only their invalidation succeed on closing, and their load dials again."""
        if number := newest():
            hca.set(target_qp=number, wedge=1)
        return all(job.peek() for job in jobs)

    eventually(wedge_and_peek)
    assert errors(jobs) & LOST
    assert hca.counters()["valid_remote_keys"] == 0
    ib_fabric.simulator.clear_faults()
    resumes(near, far)


@pytest.mark.long_on("ib")
def test_lnd_adapter_is_removed(fabric):
    if not isinstance(fabric, SoftRoce):
        fabric.connect()
    near, far, _ = lnds_of(fabric)
    near.guest.run(f"modprobe lnd_rs; {near.adding()}; {far.adding()}")
    jobs = start_loads(near, far)
    fabric.remove_port(near.node)
    assert errors(jobs) <= {"shut_down", *LOST, *NOT_THERE}
    assert reports(near.guest, near.showing("net")) == [{"networks": []}]
    near.guest.run("rmmod lnd_rs")
    fabric.add_port(near.node)


def test_lnd_load_stops_when_lndctl_is_killed(roce_lnds):
    near, far, _ = roce_lnds
    near.guest.run(f"{near.adding()}; {far.adding()}")
    for job in start_loads(near, far):
        job.signal("KILL")
    eventually(near.network, lambda network: network["buffer_bytes"] == 0)
    assert near.peer(far)["counters"]["failed"] == 0

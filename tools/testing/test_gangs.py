"""One client stripes over four servers. The scheduler's rules are tested in lnd_proto."""

import pytest

from .harness.lnd import LOST, lnds_of, reports
from .harness.node import Node
from .harness.roce import switch_port

pytestmark = pytest.mark.timed

FOR_EVER = 10**9


@pytest.fixture
def cluster(roce):
    extra = [Node(roce.guest, number) for number in (4, 5)]
    roce.nodes += extra
    roce.restore()
    lnds = lnds_of(roce)
    roce.guest.run("; ".join(["modprobe lnd_rs", *(it.adding(timeout=8) for it in lnds)]))
    yield lnds
    roce.guest.run("rmmod lnd_rs")
    for node in extra:
        roce.nodes.remove(node)
        roce.remove_port(node)
        roce.guest.run(f"ip link del {switch_port(node)}; ip netns del {node.name}")


def striping(client, kind, servers, **given):
    nids = ",".join(server.nid for server in servers)
    return client.ctl(f"bench {kind} {nids} --json --size 16k --verify", **given)


def once(client, state, count=1):
    """Prints the gangs, as soon as that many have the state."""
    return f"""until {client.showing("gang")} >/tmp/gangs &&
        (($(grep -o {state} /tmp/gangs | wc -l) >= {count})); do sleep 0.05; done; cat /tmp/gangs"""


def errors(load):
    assert load["started"] == load["completed"] + load["failed"]
    return [stripe["error"] for stripe in load["stripes"]]


def test_gangs_on_four_servers(cluster):
    """The scenarios share the nodes, which are slow to make."""
    client, *servers = cluster
    stripes_are_whole(client, servers)
    many_gangs_are_listed_and_replayed(client, servers)
    a_silent_server_holds_up_no_other_gang(client, servers)
    a_killed_server_ends_its_gang(client, servers[:3])


def stripes_are_whole(client, servers):
    *loads, too_wide = reports(
        client.guest,
        *(striping(client, kind, servers, count=10) for kind in ("put", "get")),
        striping(client, "put", servers, concurrency=9),
    )
    for load in loads:
        assert (load["ok"], load["bytes"], errors(load)) == (True, 40 * 16384, [None] * 4)
    assert (too_wide["error"], too_wide["started"]) == ("never_fits", 0)
    assert "wants 9 slots on a peer that has at most 8" in too_wide["message"]


def many_gangs_are_listed_and_replayed(client, servers):
    """They wait for a connection, so that they are all there while they are listed."""
    absent, pair = "192.0.2.99@o2ib", f"{servers[0].nid},{servers[1].nid}"
    client.guest.run(f"""
        for _ in {{1..70}}; do echo '0 put {absent} 1 1'; done >/tmp/absent
        printf '0 put {pair} 4k 100\\n1ms get {pair} 4k 1\\n' >/tmp/passing
    """)
    shown, gangs, fifo = reports(
        client.guest,
        f"{client.ctl('replay /tmp/absent')} 2>/dev/null & {once(client, 'stalled', 70)}; wait",
        *(client.ctl("replay /tmp/passing --json", fifo=it) for it in (False, True)),
    )
    assert len({gang["id"] for gang in shown["gangs"]}) == len(shown["gangs"]) == 70
    assert {(gang["state"], gang["waits_for"]) for gang in shown["gangs"]} == {("stalled", absent)}
    long, short = gangs["completion_seconds"]
    assert short < long / 2
    long, short = fifo["completion_seconds"]
    assert short > long / 2


def a_silent_server_holds_up_no_other_gang(client, servers):
    urgent = striping(client, "put", servers, count=FOR_EVER, priority=9)
    lowly = striping(client, "get", servers[:3], count=100)
    _, before, other, after, doomed = reports(
        client.guest,
        f"{urgent} >/tmp/urgent & {once(client, 'running')}",
        f"{lowly} >/tmp/lowly & lowly=$!; {once(client, 'waiting')}",
        f"ip link set {switch_port(servers[3].node)} nomaster; wait $lowly; cat /tmp/lowly",
        client.showing("gang"),
        "wait; cat /tmp/urgent",
    )
    assert sorted(gang["reserved"] for gang in before["gangs"]) in ([0, 32], [0, 24])
    assert (other["ok"], other["completed"]) == (True, 300)
    (gang,) = after["gangs"]
    assert (gang["state"], gang["waits_for"], gang["reserved"]) == ("stalled", servers[3].nid, 0)
    assert errors(doomed) == ["cancelled"] * 3 + [doomed["error"]]
    assert doomed["error"] in LOST
    assert doomed["message"].startswith(servers[3].nid)


def a_killed_server_ends_its_gang(client, servers):
    endless = striping(client, "get", servers, count=FOR_EVER)
    _, doomed, other, shown = reports(
        client.guest,
        f"{endless} >/tmp/endless & {once(client, 'running')}",
        f"{servers[0].deleting()}; wait; cat /tmp/endless",
        striping(client, "put", servers[1:], count=10),
        client.showing("gang"),
    )
    assert doomed["error"] in LOST
    assert errors(doomed) == [doomed["error"], "cancelled", "cancelled"]
    assert (other["ok"], shown) == (True, {"gangs": []})

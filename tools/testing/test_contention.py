"""Things at once, as under which ib_ipoib has crashed or locked up. The checkers are watching."""

from ipaddress import IPv6Address

import pytest

from .harness.connected import use_connected_mode
from .harness.fabric import bring_up
from .harness.polling import eventually
from .harness.subnet import FULL_MEMBER, group_gid, join_states

CLEAN = "tx_errors", "qp_recoveries"


def streams(near, far, count, kib):
    near.guest.run(f"""
        for ((n = 0; n < {count}; n++)); do
            {near.inside(f"traffic tcp {far.name} {far.ipv4} --kib {kib}")} &
            started+=($!)
        done
        for stream in ${{started[@]}}; do wait $stream; done
    """)


@pytest.mark.long
def test_sixteen_streams_in_each_mode(fabric):
    near, far = fabric.connect()
    streams(near, far, 16, kib=64)
    use_connected_mode([near, far])
    near.await_connection(far)
    streams(near, far, 16, kib=64)
    assert not near.settled_counters().nonzero("tx_held_bytes", *CLEAN)


@pytest.mark.long
def test_connected_stream_beside_a_multicast_flood(fabric):
    """The two queue pairs complete in no particular order."""
    near, far = fabric.connect()
    use_connected_mode([near, far])
    near.await_connection(far)
    near.ip("route add 239.0.0.0/8 dev ib0")
    far.ip("address add 239.1.2.3 dev ib0 autojoin")
    before = far.counters()
    flood = near.start("traffic flood 239.1.2.3 --size 1000")
    during = far.await_count("multicast", since=before, amount=20)
    streams(near, far, 1, kib=512)
    assert (far.counters() - before)["multicast"] > during["multicast"] + 128
    flood.signal()
    assert not near.settled_counters().nonzero("tx_held_bytes", *CLEAN)


def test_full_ring_wakes_in_each_mode(timed_testbed, fabric_kind):
    """The ring is the smallest, and only its last request is due a signal."""
    near, far = timed_testbed.fabric(fabric_kind).connect(send_queue_size=128, tx_signal_rate=128)

    def flood_then_ping():
        before = near.settled_counters()
        near.run(f"traffic flood {far.ipv4} --count 30 --burst 60")
        assert " 3 received" in near.run(f"ping -c 3 -w 5 {far.ipv4}")
        change = near.settled_counters() - before
        assert change["tx_queue_wakes"] == change["tx_queue_stops"] > 0
        assert not change.nonzero(*CLEAN)

    flood_then_ping()
    use_connected_mode([near, far])
    near.await_connection(far)
    flood_then_ping()


@pytest.mark.long
def test_groups_churn_through_port_events(bounced):
    near, far = bounced.connect(recv_queue_size=16)
    groups = [str(IPv6Address("ff05::3:0") + n) for n in range(200)]
    join, leave = (
        near.ip_batch(*(f"address {verb} {group} dev ib0 autojoin" for group in groups))
        for verb in ("add", "del")
    )

    def await_members(wanted):
        def members():
            states = join_states(bounced, near)
            return sum(states.get(group_gid(group)) == FULL_MEMBER for group in groups)

        eventually(members, lambda count: count == wanted)

    before = near.counters()
    churn = near.guest.start(f"{join}; until [[ -e /run/enough ]]; do {leave}; {join}; done")
    for _ in range(2):
        # A manager that starts asks every port to register again.
        bounced.simulator.bring_up()
        near.guest.run(bounced.hca(near).setting(cable=0) + bounced.hca(near).setting(cable=1))
        bounced.simulator.await_active()
    near.guest.run("touch /run/enough")
    churn.output()
    near.guest.run("rm /run/enough")

    assert (near.counters() - before)["port_events"] >= 6
    await_members(len(groups))
    far.run(f"traffic group {groups[-1]} {near.name} --sizes 100")
    near.guest.run(leave)
    await_members(0)


@pytest.mark.long
def test_rmmod_amid_mode_writes_children_and_port_flaps(bounced):
    near, far, _ = bounced.nodes
    guest, hca = near.guest, bounced.hca(near)
    sysfs = "/sys/class/net/ib0"
    loops = {
        "mode": near.with_sysfs(f"echo connected >{sysfs}/mode; echo datagram >{sysfs}/mode"),
        "sysfs": near.with_sysfs(
            f"cd {sysfs}; echo 0x8012 >create_child; echo 0x8012 >delete_child"
        ),
        "netlink": near.ip_batch("link add child link ib0 up type ipoib", "link del child"),
        "cable": f"{hca.setting(cable=0)}{hca.setting(cable=1)}sleep 1",
    }
    for _ in range(2):
        bounced.connect(recv_queue_size=16)
        near.start(f"ping -i 0.1 -s 3000 {far.ipv4}")
        # `ip link add` would load a driver for the link kind again.
        modprobe = guest.run("sysctl -n kernel.modprobe; sysctl -q kernel.modprobe=/bin/false")
        jobs = [
            guest.start(f"""
                while [[ -e /sys/module/ipoib_rs ]]; do
                    if {{ {script}; }} 2>/dev/null; then echo done; fi
                done
            """)
            for script in loops.values()
        ]
        for job in jobs:
            eventually(job.peek, lambda output: output.count("done") >= 2)
        # An open file of the driver's may hold the module for a moment.
        eventually(lambda: guest.attempt("rmmod ipoib_rs").status == 0)
        for job in jobs:
            job.output()
        guest.run(f"sysctl -q kernel.modprobe={modprobe}")
        guest.kill_jobs()
        assert list(near.links()) == ["lo"]
        assert hca.qps() == {}
    bounced.load_driver(recv_queue_size=16)
    bring_up([near, far])
    near.exchange(far)

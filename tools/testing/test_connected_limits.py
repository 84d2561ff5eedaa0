"""Connections through time, faults and limits, in the timed guest, where waiting is free.

Minutes can pass there between two commands, and retire a connection, so each step is one script.
"""

import re

import pytest

from .harness.connected import MAX_MTU, path_mtu, pinging, set_mode, setting_mode
from .harness.fabric import MTU, bring_up
from .harness.hwsim import DEFAULT_PARTITION
from .harness.infiniband import SimulatedFabric
from .harness.node import Counters
from .harness.offloads import checksum_errors
from .harness.roce import adding_port, dropping_arrivals, ending_drops, rdma_device

BIG = 30000


class NoSharedQueue(SimulatedFabric):
    def __init__(self, guest):
        super().__init__(guest, srq=0, send_sges=2, recv_sges=2)


def connect(fabric, count=2, **parameters):
    fabric.load_driver(**parameters)
    nodes = fabric.nodes[:count]
    set_mode(nodes, "connected")
    bring_up(nodes)
    return nodes


def watching(nodes, *steps):
    """Runs the scripts as one. Returns, for each, the counters of each node after it."""
    reading = "".join(f"{node.inside('ethtool -S ib0')}\n" for node in nodes)
    output = nodes[0].guest.run("".join(f"{step}\n{reading}" for step in steps), timeout=900)
    blocks = output.split("NIC statistics:")[1:]
    counters = [Counters({k: int(v) for k, v in re.findall(r"(\w+): (\d+)", it)}) for it in blocks]
    return [counters[at : at + len(nodes)] for at in range(0, len(counters), len(nodes))]


def idling(seconds):
    """The subnet manager's sweeps would be most of the cost."""
    return f"pkill -STOP opensm; sleep {seconds}; pkill -CONT opensm\n"


def traced(node, script):
    """What the driver's tracepoints say while it runs."""
    return node.guest.run(f"""
        cd /sys/kernel/debug/tracing; echo >trace; echo 1 >events/ipoib_rs/enable
        {script}
        echo 0 >events/ipoib_rs/enable; cat trace
    """)


def flooding(near, far, options):
    return near.inside(f"traffic flood {far.ipv4} {options}")


def aliases(near, far, numbers):
    """Neighbours that are all the peer. Their reserved flags differ, so each gets a connection."""
    rest = far.hardware_address()[1:].hex(":")
    near.ip(
        *(f"neighbour add 2001:db8::1:{n:x} lladdr {0x80 + n:x}:{rest} dev ib0" for n in numbers)
    )


def spreading(near, addresses, count):
    options = f"--addresses {addresses} --count {count} --pause-us 100"
    return near.inside(f"traffic spread 2001:db8::1:1 {options} >/dev/null")


@pytest.mark.parametrize("rate", [16, 128])
def test_each_connection_signals_selectively(timed_infiniband, rate):
    near, far = connect(timed_infiniband, tx_signal_rate=rate)
    aliases(near, far, range(1, 4))
    (near_0, far_0), (near_1, far_1), (near_2, _), (near_3, _) = watching(
        [near, far],
        f"{spreading(near, 3, 30)}; sleep 1",
        f"{spreading(near, 3, 3 * 1000)}; sleep 0.05",
        f"{flooding(near, far, '--count 1')}; sleep 1",
        "sleep 10",
    )
    sent, received = near_1 - near_0, far_1 - far_0
    assert near_1["cm_outbound"] >= 3
    assert sent["tx_packets"] == received["cm_rx_packets"] == 3000
    # The gap of each is closed by a marker, which the peer never sees.
    assert (sent["tx_gap_markers"], near_1["tx_in_flight"], received["rx_dropped"]) == (3, 0, 0)
    assert sent["tx_completions"] == 3 * (1000 // rate) + 3
    assert not (near_3 - near_2).nonzero("tx_")


@pytest.mark.long
def test_idle_connections_are_retired(timed_infiniband):
    near, far = connect(timed_infiniband)
    ping = pinging(near, far.ipv4, BIG)
    steps = watching(
        [near, far], ping, f"for _ in 1 2 3; do {idling(250)}{ping}; done", idling(610), ping
    )
    opened = steps[0][0]["cm_opened"]
    counts = [[(it["cm_outbound"], it["cm_inbound"]) for it in step] for step in steps]
    assert counts == [[(n, n)] * 2 for n in (1, 1, 0, 1)]
    assert [step[0]["cm_opened"] - opened for step in steps] == [0, 0, 0, 1]
    assert not steps[-1][0].nonzero("tx_errors", "tx_dropped", "cm_errors")


def test_datagrams_serve_beyond_the_limit(timed_infiniband):
    first, busy = connect(timed_infiniband, max_conn_qp=1)
    second = timed_infiniband.nodes[2]
    set_mode([second], "connected")
    bring_up([second])
    (_, before), (full, refused), (_, after) = watching(
        [busy, second],
        pinging(first, busy.ipv4, BIG),
        second.inside(f"traffic tcp {busy.name} {busy.ipv4} --kib 1000"),
        # Once there is room, the next packets ask again.
        f"{setting_mode(first, 'datagram')}sleep 61; {pinging(second, busy.ipv4, BIG)}; sleep 1",
    )
    assert (full["cm_inbound"], full["cm_outbound"], refused["cm_outbound"]) == (1, 1, 0)
    assert 0 < full["cm_refused"] == (refused - before)["cm_failures"] < 10
    assert any("refused a connection: there are max_conn_qp" in line for line in busy.log())
    assert after["cm_outbound"] == 1


def test_without_a_shared_queue_and_with_two_sges(timed_testbed):
    near, far = connect(
        timed_testbed.fabric(NoSharedQueue), max_nonsrq_conn_qp=3, recv_queue_size=16
    )
    assert near.link()["mtu"] == 2 * 8192 - 16
    aliases(near, far, range(1, 5))
    (_, busy), (_, full), (_, idle) = watching(
        [near, far],
        near.inside(f"traffic tcp {far.name} {far.ipv4} --kib 2000\n")
        + near.inside(f"traffic udp {far.name} {far.ipv4} --sizes 1,9000,16340,60000"),
        f"{spreading(near, 4, 4)}; sleep 1",
        f"{setting_mode(near, 'datagram')}sleep 1",
    )
    assert busy["rx_bytes"] / busy["cm_rx_packets"] > 2 * MTU
    assert (full["cm_inbound"], full["cm_refused"], idle["cm_inbound"]) == (3, 2, 0)


def test_traffic_resumes_after_each_fault(timed_infiniband):
    fabric = timed_infiniband
    near, far = connect(fabric, recv_queue_size=4)
    here, there = fabric.hca(near), fabric.hca(far)
    bounce = far.inside("ip -batch - <<<$'link set ib0 down\\nlink set ib0 up'")
    faults = [
        here.setting(fail_send="1 after 2"),
        here.setting(fail_post_send="1 after 2"),
        *[there.setting(fail_recv="1 after 2")] * 6,
        here.setting(fail_send=1, fail_create_qp=1),
        here.setting(fail_send=1) + there.setting(fail_create_qp=1),
        there.setting(fail_post_recv=1),
        f"{bounce}; sleep 0.1\n",
    ]
    ping, burst = pinging(near, far.ipv4, BIG), flooding(near, far, f"--size {BIG} --count 6")
    steps = watching([near, far], ping, *(f"{it}{burst}; sleep 0.5; {ping}" for it in faults))
    opened = [sender["cm_opened"] for sender, _ in steps]
    assert opened == sorted(set(opened))
    assert [receiver["qp_recoveries"] for _, receiver in steps][-3:] == [0, 1, 1]
    assert not steps[-1][0].nonzero("tx_oversized", "qp_recoveries")


@pytest.mark.timed
def test_traffic_resumes_after_a_peer_restarts_unnoticed(roce):
    """It has its old address, so only the failure of our connection can tell."""
    near, far = connect(roce)
    # The first few go as datagrams, until the connections are made.
    pings = far.inside(f"ping -q -c 60 {near.ipv4} >/dev/null || :")
    talk = f"{pings}; {pinging(far, near.ipv4, 100)} && echo answered || echo silent\n"
    restart = f"""
        {dropping_arrivals(near)}
        {far.inside(f"rdma link del {rdma_device(far)}")}; {adding_port(far)}; sleep 1
        {setting_mode(far, "connected")}
        {far.ip_batch(f"address add {far.ipv4}/24 dev ib0", "link set ib0 up")}
        {ending_drops(near)}
        {talk}
    """
    answered = near.guest.run(talk + restart * 4)
    assert answered.split() == ["answered"] * 5
    assert near.counters()["cm_errors"] > 0


def test_a_connection_that_closes_takes_no_buffers_with_it(timed_infiniband):
    """The interrupt for its last packets is still delayed when it ends."""
    near, far = connect(timed_infiniband)
    delay = far.inside("ethtool -C ib0 rx-usecs 65000 rx-frames 100")
    ending = timed_infiniband.hca(near).setting(fail_send="1 after 3")
    ending += flooding(near, far, "--count 4")
    (before,), (after,) = watching(
        [far], f"{pinging(near, far.ipv4, BIG)}; {delay}; sleep 1", f"{ending}; sleep 1"
    )
    assert ((after - before)["cm_rx_packets"], after["cm_inbound"]) == (3, 0)


def test_a_dead_peer_holds_up_others_for_a_second(timed_infiniband):
    fabric = timed_infiniband
    near, dead, alive = connect(fabric, 3)
    longest = near.inside(f"ping -c 15 -i 0.1 {alive.ipv4}") + " >/tmp/pings"
    before, during, after = watching(
        [near],
        f"{pinging(near, dead.ipv4, BIG)}; {pinging(near, alive.ipv4, BIG)}",
        fabric.hca(dead).setting(wedge=1) + f"{flooding(near, dead, '--count 140')}; {longest}",
        f"sleep 5\n{fabric.hca(dead).setting(wedge=0)}{pinging(near, dead.ipv4, BIG, 60)}",
    )
    pings = near.guest.run("cat /tmp/pings")
    assert " 15 received" in pings
    assert 500 < max(map(float, re.findall(r"time=([\d.]+)", pings))) < 1100
    assert (during[0] - before[0])["tx_stalled"] == 140 - 128
    assert (after[0] - before[0])["cm_errors"] == 1


def test_a_dead_peer_holds_up_neither_new_paths_nor_going_down(timed_infiniband):
    fabric = timed_infiniband
    near, dead, alive = connect(fabric, 3)
    aliases(near, dead, [1])
    unanswered = near.inside("traffic flood 2001:db8::1:1 --size 65000 --count 300")
    nanoseconds = near.guest.run(f"""
        {pinging(near, dead.ipv4, BIG)}; {pinging(near, alive.ipv4, BIG)}
        {fabric.hca(dead).setting(wedge=1)}{unanswered}
        {near.inside(f"traffic group 239.1.2.3 {alive.name} --sizes 1")}
        {flooding(near, dead, "--count 3")}
        began=$(date +%s%N); {near.inside("ip link set ib0 down")}; echo $(($(date +%s%N) - began))
    """)
    fabric.hca(dead).set(wedge=0)
    assert int(nanoseconds) < 0.5e9
    assert not [line for line in near.log() if "did not complete" in line]


def test_many_connections_cost_no_more_each(timed_infiniband, record_property):
    near, far = connect(timed_infiniband)
    aliases(near, far, range(1, 121))

    def cost(peers):
        warm = f"{spreading(near, peers, 2 * peers)}; sleep 1; "
        options = f"--addresses {peers} --count 2400 --pause-us 0"
        return int(near.guest.run(warm + near.inside(f"traffic spread 2001:db8::1:1 {options}")))

    few, many = cost(12), cost(120)
    record_property("figures", f"{few} instructions a packet to 12 peers, {many} to 120")
    assert near.counters()["cm_opened"] >= 120
    assert many < 1.3 * few


def test_tcp_packets_beyond_64_kib_are_segmented(timed_infiniband):
    """The peer is in datagram mode, so the length of a chain tells the size of its packet."""
    near, far = timed_infiniband.connect()
    set_mode([near], "connected")
    errors = checksum_errors(far)
    stream = f"traffic tcp {far.name} {far.ipv4} --kib 6000 --block-kib 256"
    trace = traced(near, near.inside(stream))
    assert max(map(int, re.findall(r"post: .* count=(\d+)", trace))) > 65536 / MTU + 8
    assert checksum_errors(far) == errors
    assert not far.counters().nonzero("rx_dropped")


def test_a_request_in_another_partition_is_refused(timed_infiniband):
    fabric = timed_infiniband
    fabric.simulator.bring_up(f"{DEFAULT_PARTITION} Other=0x0001, ipoib: ALL=full;")
    near, far = connect(fabric)
    near.ip(
        "link add link ib0 name child up type ipoib pkey 0x8001 mode connected",
        "address add 192.0.2.1/24 dev child",
        f"neighbour add 192.0.2.2 lladdr {far.hardware_address().hex(':')} dev child",
    )
    sending = near.inside(f"traffic flood 192.0.2.2 --size {BIG} --count 1")
    (before,), (after,) = watching([far], "sleep 2", f"{sending}; sleep 1")
    assert (after - before).nonzero("cm_", "rx_") == {"cm_refused": 1}
    assert any("it is for another partition" in line for line in far.log())


def test_datagram_mode_has_no_shared_queue(timed_infiniband):
    near, _ = timed_infiniband.connect()
    for mode, queues in ("datagram", 0), ("connected", 1), ("datagram", 0):
        set_mode([near], mode)
        assert len(near.guest.run("rdma resource show srq").splitlines()) == queues


def test_every_mix_of_modes_with_the_in_tree_driver(timed_infiniband):
    fabric = timed_infiniband
    ours, theirs, _ = fabric.nodes
    # It allows no retry when it is out of buffers, so its ring must be larger than our bursts.
    fabric.load_in_tree_driver([theirs])
    fabric.guest.run(f"""
        ip link set {fabric.hca(ours).interfaces()[0]} netns {fabric.nodes[2].name}
        modprobe ipoib_rs coexist=1 ports={fabric.hca(ours).name}
    """)
    fabric.adopt([ours])
    bring_up([ours, theirs])
    traffic = "".join(
        sender.inside(f"traffic {kind} {receiver.name} {address} {size}\n")
        for sender, receiver in ((ours, theirs), (theirs, ours))
        for address in (receiver.ipv4, receiver.ipv6)
        for kind, size in (("tcp", "--kib 1000"), ("udp", "--sizes 1,2000,9000,65000"))
    )
    # A sender in connected mode loses the first packet that is too long for a datagram peer.
    learning = "".join(
        f"{theirs.inside(f'ping -c 1 -W 1 -s {BIG} {it}')} >/dev/null || true\n"
        for it in (ours.ipv4, ours.ipv6)
    )
    for our_mode, their_mode, connections in (
        ("datagram", "datagram", (0, 0)),
        ("connected", "datagram", (1, 0)),
        ("connected", "connected", (1, 1)),
        ("datagram", "connected", (0, 0)),
    ):
        set_mode([ours], our_mode)
        set_mode([theirs], their_mode)
        ((counters,),) = watching([ours], f"sleep 1\n{learning}{traffic}")
        assert (counters["cm_outbound"], counters["cm_inbound"]) == connections
        assert not counters.nonzero("tx_dropped", "rx_dropped", "cm_failures", "cm_errors")
        if connections == (1, 1):
            assert (ours.link()["mtu"], path_mtu(ours, theirs.ipv4)) == (MAX_MTU, None)
            # ib_ipoib may keep its own for longer.
            _, (idle,) = watching([ours], pinging(theirs, ours.ipv4, BIG), idling(910))
            assert (idle["cm_outbound"], idle["cm_inbound"]) == (0, 0)


def test_tracepoints(timed_nodes):
    near, far, _ = timed_nodes
    near.set_rate(128)
    trace = traced(near, f"{flooding(near, far, '--count 15 --burst 60')}; sleep 0.1")
    qpn = hex(int.from_bytes(near.hardware_address()[1:4]))
    posted = re.findall(rf"ipoib_rs_post: dev=ib0 qpn={qpn} first=\d+ count=(\d+) signaled=", trace)
    retired = re.findall(
        rf"_completion: dev=ib0 qpn={qpn} last=\d+ retired=(\d+) succeeded=1", trace
    )
    assert sum(map(int, posted)) == sum(map(int, retired)) >= 900
    assert trace.count("ipoib_rs_stop: dev=ib0") == trace.count("ipoib_rs_wake: dev=ib0") > 0

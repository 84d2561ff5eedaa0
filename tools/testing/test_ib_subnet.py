"""Traffic resumes unaided after whatever the subnet manager does, and goes on without one."""

from ipaddress import IPv6Address
from operator import itemgetter

import pytest

from .harness.fabric import MTU
from .harness.hwsim import DEFAULT_PARTITION
from .harness.node import HOUR_MS
from .harness.polling import eventually
from .harness.subnet import default_partition, paths_file
from .harness.wire import BROADCAST

ADDRESSING = itemgetter("address", "broadcast", "mtu")


@pytest.fixture
def pair(ib_fabric):
    """Two connected nodes, which must also get over the return of the usual subnet."""
    near, far, third = ib_fabric.nodes
    addresses = [node.link()["address"] for node in (near, far)]
    yield near, far
    ib_fabric.restore()
    for node, address in zip((near, far), addresses, strict=True):
        usual = address, BROADCAST.hex(":"), MTU
        eventually(node.link, lambda it, usual=usual: ADDRESSING(it) == usual)
        probe_neighbours(node, every_ms=HOUR_MS)
    near.reach(far)
    near.reach(third)


def probe_neighbours(node, every_ms):
    """By default the stack notices a dead neighbour within a minute."""
    timers = f"base_reachable {every_ms} delay_probe {every_ms}"
    node.ip(f"ntable change name arp_cache dev ib0 {timers}", "neighbour flush dev ib0")


def exchange_afresh(near, far):
    """With no neighbour known, this needs the broadcast group."""
    near.ip("neighbour flush dev ib0")
    near.exchange(far)


def lid_of_path(fabric, node, peer):
    rows = map(str.split, fabric.guest.run(f"cat {paths_file(fabric, node)}").splitlines())
    lids = {IPv6Address(gid).packed: int(lid, 16) for gid, _, lid, *_ in rows}
    return lids[peer.hardware_address()[4:]]


def test_manager_dies_and_restarts(ib_fabric, pair):
    near, far = pair
    ib_fabric.manager.stop()
    # Repeated probes have the path checked. Getting no answer must not lose it.
    before = near.counters()
    near.run(f"arping -I ib0 -c 4 -w 60 {far.ipv4}")
    near.await_count("path_failures", since=before)
    exchange_afresh(near, far)
    assert near.log() == []

    ib_fabric.simulator.bring_up()
    near.await_count("port_events", since=before)
    exchange_afresh(near, far)


def test_manager_fails_over(ib_fabric, pair):
    near, far = pair
    standby = ib_fabric.simulator.managers[2]
    # Of two managers with one priority, that with the lower GUID would take over at once.
    ib_fabric.manager.start(sm_priority=1)
    ib_fabric.manager.await_log()
    standby.start(sminfo_polling_timeout=500, polling_retry_number=2, transaction_timeout=500)
    standby.await_log("Entering STANDBY state")
    ib_fabric.manager.stop()
    standby.await_log()
    assert int(ib_fabric.hca(near).port("sm_lid"), 16) == standby.hca.lid()
    exchange_afresh(near, far)


def test_lids_are_swapped(ib_fabric, pair):
    near, far = pair
    here, there = map(ib_fabric.hca, pair)
    swapped = {here: there.lid(), there: here.lid()}
    ib_fabric.manager.start(lids=swapped)
    eventually(lambda: {hca: hca.lid() for hca in swapped}, lambda lids: lids == swapped)
    near.exchange(far)
    assert lid_of_path(ib_fabric, near, far) == swapped[there]


def test_peer_gets_another_lid_and_nobody_tells_us(ib_fabric, pair):
    near, far = pair
    near.ip("ntable change name arp_cache dev ib0 ucast_probes 60")
    probe_neighbours(near, every_ms=1000)
    near.reach(far)
    there, before = ib_fabric.hca(far), near.counters()
    lid = there.lid() + 100
    lids = {hca: hca.lid() for hca in ib_fabric.hcas} | {there: lid}
    ib_fabric.manager.start(lids=lids, no_clients_rereg="TRUE")
    eventually(there.lid, lambda found: found == lid)
    near.exchange(far)
    assert lid_of_path(ib_fabric, near, far) == lid
    assert (near.counters() - before)["port_events"] == 0


def test_subnet_prefix_changes(ib_fabric, pair):
    near, far = pair
    probe_neighbours(near, every_ms=1000)
    near.reach(far)
    prefix = bytes.fromhex("fec0 0000 0000 0001")
    ib_fabric.manager.start(subnet_prefix=f"0x{prefix.hex()}")
    for node in pair:
        eventually(node.hardware_address, lambda address: address[4:12] == prefix)
    near.exchange(far)


def test_first_pkey_changes(ib_fabric, pair):
    near, far = pair
    ib_fabric.manager.set_partitions(f"{DEFAULT_PARTITION} Blue=0x12, indx0, ipoib: ALL=full;")
    broadcast = BROADCAST.hex(":").replace("1b:ff:ff", "1b:80:12")
    for node in pair:
        eventually(node.link, lambda link: link["broadcast"] == broadcast)
    exchange_afresh(near, far)
    assert [qp["pkey"] for qp in ib_fabric.hca(near).qps().values()] == ["0x8012"]


def test_broadcast_group_changes(ib_fabric, pair):
    near, far = pair
    ib_fabric.simulator.bring_up(default_partition("mtu=5, Q_Key=0x5eed"))
    for node in pair:
        eventually(node.link, lambda link: link["mtu"] == 4092)
    exchange_afresh(near, far)
    assert [qp["qkey"] for qp in ib_fabric.hca(near).qps().values()] == ["0x5eed"]

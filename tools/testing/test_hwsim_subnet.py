"""Unmodified OpenSM, diagnostic tools and ib_ipoib work on ib_hwsim."""

import re

import pytest

from .harness.connected import use_connected_mode
from .harness.fabric import bring_up
from .harness.hwsim import SWITCH_GUID
from .harness.infiniband import QKEY
from .harness.polling import eventually
from .harness.probe import MULTICAST_QP

BROADCAST = {"gid": 0xFF12_401B_FFFF_0000_0000_0000_FFFF_FFFF, "lid": 0xC000}


def fields(output):
    """Of a diagnostic tool's `Name:.....value` lines."""
    return dict(re.findall(r"^(\w+):\.+(.*)$", output, re.MULTILINE))


@pytest.mark.timed
def test_diagnostic_tools(infiniband):
    run, hca = infiniband.guest.run, infiniband.hcas[1]
    lid = hca.lid()
    assert re.search(
        rf"State: Active.*Rate: 40.*Base lid: {lid}\b", run(f"ibstat {hca.name}"), re.S
    )
    topology = run("ibnetdiscover")
    assert len(re.findall(r'^Ca\s+1 .*"hwsim\d"', topology, re.MULTILINE)) == 4
    assert run("iblinkinfo --switches-only").count("Active/  LinkUp") == 4
    assert f"{hca.port_guid:#018x}" in run(f"saquery {lid}")

    (switch,) = re.findall(rf'"S-{SWITCH_GUID:016x}".* port 0 lid (\d+)', topology)
    assert int(fields(run(f"smpquery switchinfo {switch}"))["McastFdbCap"]) >= 1000
    # By LID as far as the switch, and from there by a directed route.
    assert run(f"smpquery --combined nodedesc {switch} 0,{hca.index + 1}").endswith(hca.name)
    assert "ERR" not in infiniband.manager.log()


def test_port_counters(infiniband, datagrams):
    near, far = datagrams
    run, lid = infiniband.guest.run, near.hca.lid()
    near.send_to(far, size=4000, count=10)
    near.poll(10)
    assert int(far.hca.port("counters/port_rcv_data")) >= 10_000
    assert int(fields(run(f"perfquery --reset_after_read {lid} 1"))["PortXmitData"]) >= 10_000
    assert int(fields(run(f"perfquery --extended {lid} 1"))["PortXmitData"]) < 10_000


def test_in_tree_driver(infiniband):
    near, far, absent = infiniband.nodes
    infiniband.load_in_tree_driver([near, far], recv_queue_size=32)
    bring_up([near, far])
    near.exchange(far)
    near.run(f"traffic tcp {far.name} {far.ipv6} --kib 256")

    # Attaching is not joining: the switch forwards only to ports that OpenSM has in the group.
    joined, stranger = (infiniband.endpoint(infiniband.hca(it), it.number) for it in (far, absent))
    for endpoint in joined, stranger:
        endpoint.activate(qkey=QKEY + 1)
        endpoint.do("attach", **BROADCAST)
        endpoint.receive()
    sender = infiniband.endpoint(infiniband.hca(near), 0)
    sender.activate()
    sender.do("ah", **BROADCAST)
    sender.send(qp=MULTICAST_QP, qkey=QKEY + 1)
    assert [found.source_qp for found in joined.poll(1)] == [sender.qp]
    assert stranger.poll() == []
    for endpoint in joined, stranger:
        endpoint.do("close")

    use_connected_mode([near, far])
    near.run(f"traffic tcp {far.name} {far.ipv4} --kib 1024")
    near.run(f"ping -c 1 -W 30 -M do -s 65000 {far.ipv4}")


@pytest.mark.timed
def test_subnet_manager_changes(infiniband):
    """ib_ipoib recovers from each only if it gets the right event."""
    near, far, _ = infiniband.nodes
    hca, manager = infiniband.hca(far), infiniband.manager
    infiniband.load_in_tree_driver([near, far], recv_queue_size=32)
    bring_up([near, far])

    def resolve_afresh():
        near.ip("neighbour flush all")
        near.reach(far)

    manager.start(lids={hca: 77}, sm_priority=1)
    eventually(hca.lid, lambda lid: lid == 77)
    resolve_afresh()

    standby = infiniband.simulator.managers[2]
    standby.start(sminfo_polling_timeout=200, polling_retry_number=1, transaction_timeout=200)
    standby.await_log("Entering STANDBY state")
    manager.stop()
    standby.await_log()
    assert int(hca.port("sm_lid"), 16) == standby.hca.lid()
    # The new manager knows of no member until each has joined again.
    eventually(
        lambda: infiniband.guest.attempt("saquery --smkey 1 -m").stdout,
        lambda members: f"{hca.port_guid >> 16 & 0xFFFF:x}:{hca.port_guid & 0xFFFF:x}" in members,
    )
    resolve_afresh()

    standby.start(subnet_prefix="0xfec0000000000001")
    eventually(lambda: hca.port("gids/0"), lambda gid: gid.startswith("fec0:0000:0000:0001:"))


@pytest.mark.timed
def test_disabling_a_switch_port(infiniband):
    hca, run = infiniband.hcas[1], infiniband.guest.run
    for action, state in ("disable", "DOWN"), ("enable", "ACTIVE"):
        run(f"ibportstate --Direct 0,1 {hca.index + 1} {action}")
        hca.await_state(state)

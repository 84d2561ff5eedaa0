"""The controls whose effect a comparison of values with ib_ipoib does not show."""

import re

from .harness.polling import eventually
from .harness.subnet import group_gid, paths_file

GROUP = "239.1.2.3"


def rings(node):
    """The largest sizes, and then those in use."""
    return [int(size) for size in re.findall(r"^[RT]X:\s+(\d+)", node.run("ethtool -g ib0"), re.M)]


def groups(guest, directory):
    rows = map(str.split, guest.run(f"cat {directory}/groups").splitlines())
    return {gid: " ".join(state[:2]) for gid, *state in rows}


def test_rings_change_under_traffic_and_the_address_stays(timed_infiniband):
    near, far = timed_infiniband.connect()
    hca, address = timed_infiniband.hca(near), near.hardware_address()
    stream = near.start(f"traffic tcp {far.name} {far.ipv4} --kib 8192")
    wait = "until (($(</sys/class/net/ib0/statistics/tx_bytes) > 50000)); do sleep 0.001; done"
    near.guest.run(near.with_sysfs(f"{wait}; ethtool -G ib0 rx 20 tx 1"))
    stream.output()
    assert rings(near) == [256, 128, 32, 16]
    assert near.hardware_address() == address

    near.settled_counters()
    flood = near.inside(f"traffic flood {far.ipv4} --count 100")
    assert near.counters(after=hca.setting(stall_ms=500) + flood)["tx_in_flight"] in (15, 16)
    assert "exceeds maximum" in near.guest.attempt(near.inside("ethtool -G ib0 tx 256")).stderr
    near.run("ethtool -G ib0 rx 256 tx 128")
    assert rings(near) == [256, 128, 256, 128]
    near.exchange(far)


def test_umcast_leaves_a_group_to_another_user_of_the_port(timed_infiniband):
    fabric, gid = timed_infiniband, str(group_gid(GROUP))
    ours, other, _ = fabric.nodes
    hca = fabric.hca(ours)
    fabric.guest.run(f"""
        modprobe ib_ipoib recv_queue_size=2
        ip link set ib0 netns {other.name}
        modprobe ipoib_rs coexist=1 ports={hca.name}
    """)
    fabric.adopt([ours])
    directory = paths_file(fabric, ours).removesuffix("/paths")
    fabric.guest.run(ours.with_sysfs("echo 1 >/sys/class/net/ib0/umcast"))
    assert "info_kind" not in ours.run("ip -json -details link show ib0")
    other.ip("link set ib0 up", f"address add {GROUP}/32 dev ib0 autojoin")
    listed = f"grep -rh 'GID: {gid.split('::')[0]}.*:{gid.split('::')[1]}' /sys/kernel/debug/ipoib"
    eventually(lambda: fabric.guest.attempt(listed).stdout)

    ours.ip(*(f"address add {it}/32 dev ib0 autojoin" for it in (GROUP, "239.1.2.4")))
    ours.ip("link set ib0 up")
    unshared = str(group_gid("239.1.2.4"))
    found = eventually(
        lambda: groups(fabric.guest, directory), lambda it: it.get(unshared) == "member joined"
    )
    assert gid not in found
    other.ip("link set ib0 down")
    eventually(lambda: groups(fabric.guest, directory), lambda it: it.get(gid) == "member joined")


def test_mode_is_written_as_network_manager_does_on_each_activation(timed_nodes):
    near, far, _ = timed_nodes
    script = "ip link set ib0 down; echo datagram >/sys/class/net/ib0/mode; ip link set ib0 up"
    near.guest.run(near.with_sysfs(script))
    near.exchange(far)


def test_address_that_the_port_lacks_gives_no_carrier(timed_infiniband):
    near, far = timed_infiniband.connect()
    own = near.link()["address"]
    near.ip("link set ib0 down", f"link set ib0 address {own[:-2]}99", "link set ib0 up")
    guid = timed_infiniband.hca(near).port_guid & ~0xFF | 0x99
    eventually(near.log, lambda log: f"no carrier: the port has no GUID {guid:#018x}" in log)
    assert near.link()["permaddr"] == own
    near.ip("link set ib0 down", f"link set ib0 address {own}", "link set ib0 up")
    near.exchange(far)


def test_options_of_ib_ipoib_load_and_infiniband_leaves_roce_alone(timed_infiniband):
    guest = timed_infiniband.guest
    levels = " ".join(f"{kind}debug_level=1" for kind in ("", "mcast_", "data_", "cm_data_"))
    guest.run(f"""
        ip link add underlay type dummy
        modprobe rdma_rxe
        rdma link add soft type rxe netdev underlay
        modprobe ipoib_rs ports=infiniband max_nonsrq_conn_qp=7 {levels}
    """)
    assert all(hca.interfaces() for hca in timed_infiniband.hcas)
    assert len(guest.run("ip -oneline link show type ipoib").splitlines()) == 4
    log = "\n".join(guest.log())
    assert "no interface for soft port 1: it is not in ports=" in log
    assert "unknown parameter" not in log
    guest.run("rdma link del soft; ip link del underlay")

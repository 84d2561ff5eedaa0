"""Child interfaces: their partitions, and every way in which they come and go."""

import json
from collections import Counter
from pathlib import Path

import pytest

from .harness.fabric import bring_up
from .harness.hwsim import DEFAULT_PARTITION
from .harness.polling import eventually
from .harness.roce import SoftRoce
from .test_ib_rdma_cm import connect

HERE = Path(__file__).parent
PODS = 100


def child_address(node):
    return f"2001:db8:1::{node.number}"


def adding_child(node, name, options=""):
    """Commands of `ip`."""
    return (
        f"link add link ib0 name {name} up type ipoib {options}",
        f"address add {child_address(node)}/64 dev {name}",
    )


def await_carriers(node, **wanted):
    def carriers():
        return {name: "LOWER_UP" in link["flags"] for name, link in node.links().items()}

    eventually(carriers, lambda found: wanted.items() <= found.items())


def exchange(near, far):
    near.run(f"traffic udp {far.name} {child_address(far)} --sizes 1,900,3000")


def partitions(fabric, **members):
    """Each keyword is a partition, such as `p8001`, with the nodes that are in it."""
    lines = [DEFAULT_PARTITION]
    for name, nodes in members.items():
        ports = ", ".join(f"{fabric.hca(node).port_guid:#x}=full" for node in nodes)
        lines.append(f"{name}=0x{name[1:]}, ipoib: {ports};")
    return "\n".join(lines)


def test_carrier_follows_the_pkey_and_traffic_stays_in_its_partition(ib_fabric):
    near, far, outsider = nodes = ib_fabric.nodes
    guest, manager = ib_fabric.guest, ib_fabric.manager
    near.ip(*adding_child(near, "blue", "pkey 0x8001"))
    guest.run(far.with_sysfs("echo 0x8001 >/sys/class/net/ib0/create_child"))
    far.ip("link set ib0.8001 up", f"address add {child_address(far)}/64 dev ib0.8001")
    outsider.ip(*adding_child(outsider, "red", "pkey 2"))
    complaint = "blue: no carrier: the port is not in partition 0x8001"
    eventually(guest.log, lambda log: any(line.endswith(complaint) for line in log))

    manager.set_partitions(partitions(ib_fabric, p8001=[near, far], p8002=[far, outsider]))
    await_carriers(near, blue=True)
    await_carriers(far, **{"ib0.8001": True})
    await_carriers(outsider, red=True)
    exchange(near, far)

    # The outsider knows the address of the child, and their ports share another partition.
    target, before = child_address(far), ib_fabric.hca(far).counters()
    outsider.ip(f"neighbour add {target} dev red lladdr {far.links()['ib0.8001']['address']}")
    outsider.run(f"traffic flood {target} --count 5")
    ib_fabric.hca(far).await_count("drop_pkey", since=before, amount=5)
    assert outsider.links()["red"]["stats64"]["rx"]["packets"] == 0

    manager.set_partitions(partitions(ib_fabric, p8001=[far]))
    await_carriers(near, blue=False, ib0=True)
    await_carriers(far, **{"ib0.8001": True})
    manager.set_partitions(partitions(ib_fabric, p8003=[near], p8001=[near, far]))
    await_carriers(near, blue=True)
    await_carriers(far, **{"ib0.8001": True})
    exchange(near, far)

    near.ip("link del blue")
    guest.run(far.with_sysfs("echo 0x8001 >/sys/class/net/ib0/delete_child"))
    outsider.ip("link del red")
    assert [set(node.links()) for node in nodes] == [{"lo", "ib0"}] * 3
    ib_fabric.manager.set_partitions(DEFAULT_PARTITION)


def test_child_in_another_namespace_reaches_its_host_and_a_peer(timed_testbed, fabric_kind):
    fabric = timed_testbed.connected_fabric(fabric_kind)
    near, far, _ = fabric.nodes
    pod = fabric.add_bystander()
    near.ip(f"link add link ib0 name ib0 netns {pod.name} numtxqueues 4 mtu 1500 type ipoib")
    bring_up([pod])
    for peer in near, far:
        pod.exchange(peer)
    link = json.loads(pod.run("ip -json -details link show ib0"))[0]
    assert (link["num_tx_queues"], link["mtu"]) == (1, 1500)

    pod.delete_namespace()
    fabric.guest.run("ip link del ib0")
    for peer in near, far:
        peer.ip(f"neighbour flush to {pod.ipv4}")


def test_roce_refuses_other_partitions(roce_nodes):
    node = roce_nodes[0]
    reason = "RoCE has no partitions: its only P_Key is 0xffff"
    add = node.inside("ip link add link ib0 name child type ipoib pkey 0x8001")
    assert reason in node.guest.attempt(add).stderr
    create = node.with_sysfs("echo 0x8001 >/sys/class/net/ib0/create_child")
    assert "Operation not supported" in node.guest.attempt(create).stderr
    assert node.log() == [reason]
    assert set(node.links()) == {"lo", "eth0", "ib0"}


def test_rdma_cm_tells_a_child_from_its_parent_by_address(ib_fabric):
    client, server, _ = ib_fabric.nodes
    client.ip(f"address add {child_address(client)}/64 dev ib0", "address add 192.0.2.1/24 dev ib0")
    server.ip(*adding_child(server, "child"), "address add 192.0.2.2/24 dev child")
    await_carriers(server, child=True)
    links = server.links()
    for address, name in (
        (child_address(server), "child"),
        ("192.0.2.2", "child"),
        (server.ipv4, "ib0"),
    ):
        assert connect(client, server, address) == ""
        accepted = [line for line in client.guest.log() if "cm_probe: accepted" in line]
        assert accepted[-1].endswith(f" {links[name]['ifindex']}")
    server.ip("link del child")
    client.ip(f"address del {child_address(client)}/64 dev ib0", "address del 192.0.2.1/24 dev ib0")
    client.ip("neighbour flush dev ib0")
    client.reach(server)


CHURN = """
cd /sys/class/net
while [[ -e ib0 ]]; do
    echo 0x7fff >ib0/create_child && echo connected >ib0.7fff/mode &&
        echo 0x7fff >ib0/delete_child && echo round || true
done
"""


@pytest.mark.long
def test_removal_with_busy_children(fabric):
    """On one fabric the module goes, and on the other the port."""
    near, far = fabric.connect(recv_queue_size=16)
    guest, pod = fabric.guest, fabric.add_bystander()
    near.ip(f"link add link ib0 name ib0 netns {pod.name} type ipoib", *adding_child(near, "other"))
    bring_up([pod])
    pod.start(f"traffic flood {far.ipv4} --size 1000")
    churn = guest.start(near.with_sysfs(CHURN))
    eventually(churn.peek, lambda output: output.count("round") >= 2)

    if isinstance(fabric, SoftRoce):
        fabric.unload_driver()
    else:
        fabric.remove_port(near)
    churn.output()
    guest.kill_jobs()
    assert set(near.links()) | set(pod.links()) <= {"lo", "eth0"}
    guest.run(f"ip netns del {pod.name}")


def test_any_allocation_of_a_new_child_may_fail(ib_fabric, record_property):
    node = ib_fabric.nodes[0]
    outcomes = node.run(f"env PYTHONPATH={HERE.parent} python3 -m testing.fail_children").split()
    record_property("figures", str(Counter(outcomes)))
    assert outcomes.count("ENOMEM") >= 20
    assert outcomes[-1] == "added"
    assert len(ib_fabric.hca(node).qps()) == 1


def test_hundred_pods(timed_infiniband, record_property):
    (host,) = timed_infiniband.connect(1)
    script = host.inside(f"python3 {HERE}/replay_cni.py {PODS}")
    figures = json.loads(host.guest.run(script, timeout=900))
    record_property("figures", str(figures))
    assert figures["heard"] == PODS
    assert figures["kib"] < PODS * 1536
    assert figures["up_seconds"] < 10
    assert len(timed_infiniband.hca(host).qps()) == 1

"""Joining and leaving multicast groups, as the subnet administrator sees it."""

from .harness.polling import eventually
from .harness.subnet import FULL_MEMBER, SEND_ONLY_MEMBER, await_join_state, group_gid, join_states

ALL_HOSTS = "224.0.0.1"


def test_send_only_then_full_and_back(ib_fabric):
    near, far, _ = ib_fabric.nodes
    group = "239.7.7.7"
    near.run(f"traffic group {group} {far.name} --sizes 100")
    assert join_states(ib_fabric, near)[group_gid(group)] == SEND_ONLY_MEMBER

    listener = near.start(f"socat -u UDP-RECV:7,ip-add-membership={group}:ib0 /dev/null")
    await_join_state(ib_fabric, near, group, FULL_MEMBER)
    far.run(f"traffic group {group} {near.name} --sizes 100")
    near.run(f"traffic group {group} {far.name} --sizes 100")

    # It has been sending, so it goes on as a sender.
    listener.signal()
    await_join_state(ib_fabric, near, group, SEND_ONLY_MEMBER)
    near.run(f"traffic group {group} {far.name} --sizes 100")


def test_listener_leaves_when_the_stack_does(ib_fabric):
    node, group = ib_fabric.nodes[0], "ff05::888"
    for change, state in ("add", FULL_MEMBER), ("del", 0):
        node.ip(f"address {change} {group} dev ib0 autojoin")
        await_join_state(ib_fabric, node, group, state)


def test_going_down_leaves_every_group(ib_fabric):
    near, _, node = ib_fabric.nodes
    await_join_state(ib_fabric, node, ALL_HOSTS, FULL_MEMBER)
    node.ip("link set ib0 down")
    eventually(lambda: join_states(ib_fabric, node), lambda states: not states)
    assert [qp["groups"] for qp in ib_fabric.hca(node).qps().values()] == ["0"]
    node.ip("link set ib0 up")
    node.exchange(near)

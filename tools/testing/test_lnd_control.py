"""Adding networks: who may, where they belong, and what goes wrong."""

import re
import subprocess

import pytest

from .harness.lnd import lnds_of, reports
from .harness.polling import eventually
from .harness.roce import switch_port

pytestmark = pytest.mark.timed
NOBODY = "setpriv --reuid 65534 --regid 65534 --clear-groups"


def refusal(lnd, command):
    result = lnd.guest.attempt(command)
    assert result.status == 1, result
    return result.stderr


def test_lnd_listens_only_once_an_administrator_adds_a_network(roce_lnds):
    near, far, _ = roce_lnds
    assert "lnd_rs" not in near.guest.run("rdma resource show cm_id")
    assert "lndctl net add --if DEV --net o2ib" in near.ping(far)["message"]
    near.add()
    assert near.ping(far)["error"] == "no_listener"
    unprivileged = far.node.inside(f"{NOBODY} lndctl")
    for command in "net add --if eth0", "net del --if eth0", f"ping {near.nid}":
        assert "CAP_NET_ADMIN" in refusal(far, f"{unprivileged} {command}")
    assert reports(far.guest, f"{unprivileged} net show --json") == [{"networks": []}]


def test_lnd_explains_what_it_cannot_add(roce_lnds):
    near, *_ = roce_lnds
    near.add()
    assert "o2ib exists, on eth0" in refusal(near, near.adding())
    assert "port 987 of 192.0.2.1" in refusal(near, near.adding(net="o2ib1"))
    loopback = refusal(near, near.ctl("net add --if lo --net o2ib2"))
    assert "no RDMA device has 127.0.0.1" in loopback
    assert "on RoCE, name the Ethernet device" in loopback
    assert "nowhere" in refusal(near, near.ctl("net add --if nowhere"))
    assert "no such network" in refusal(near, near.ctl("net del --net o2ib3"))
    assert near.network()["nid"] == near.nid


def test_lnd_networks_are_apart(roce_lnds):
    near, far, third = roce_lnds
    second = {"net": "O2IB7", "service": 2000}
    near.guest.run(
        "; ".join(
            [near.adding(**second), near.adding(), far.adding(**second), third.adding(net="o2ib1")]
        )
    )
    good, wrong, shown = reports(
        near.guest,
        near.ctl(f"ping ' {far.address}@O2ib7' --json"),
        near.pinging(third),
        near.showing(),
    )
    assert good["pings"][0]["nids"] == [f"{far.address}@o2ib7"]
    assert "another NID or network" in wrong["pings"][0]["message"]
    assert [peer["nid"] for peer in shown["peers"]] == [third.nid, f"{far.address}@o2ib7"]
    near.guest.run(near.ctl("net del --net o2ib"))
    assert near.network()["service"] == 2000


def test_lnd_lists_more_peers_than_one_answer_holds(roce_lnds):
    near, *_ = roce_lnds
    near.add()
    nids = [f"192.0.2.{host}@o2ib" for host in range(100, 200)]
    _, shown = reports(near.guest, near.ctl(f"ping {' '.join(nids)} --json"), near.showing())
    assert [(peer["nid"], peer["state"]) for peer in shown["peers"]] == [
        (it, "down") for it in nids
    ]


def test_lnd_parameters_set_the_defaults(roce_lnds):
    near, far, _ = roce_lnds
    near.guest.run("""
        rmmod lnd_rs
        modprobe lnd_rs peer_credits=16 map_on_demand=1 use_privileged_port=0 tos=104
    """)
    near.guest.run(f"{near.adding(require_privileged_port=True)}; {far.adding(peer_credits=12)}")
    shown = [
        (it["peer_credits"], it["max_frags"], it["concurrent_sends"])
        for it in (near.network(), far.network())
    ]
    assert shown == [(16, 2, 32), (12, 2, 24)]
    assert far.ping(near)["error"] == "refused"
    near.guest.run(f"rmmod lnd_rs; {near.adding(require_privileged_port=True)}; {far.adding()}")
    assert far.ping(near)["ok"]


def test_lnd_network_goes_with_its_namespace(roce):
    near, far, _ = lnds_of(roce)
    near.guest.run(f"{near.adding()}; {far.adding()}; {near.pinging(far)}")
    near.guest.run(f"ip netns del {far.node.name}")
    eventually(lambda: near.guest.attempt(f"ip link show {switch_port(far.node)}").status)
    assert near.peer(far).get("connections", 0) == 0
    near.guest.run("rmmod lnd_rs")


def test_tshark_decodes_lnd_traffic(roce_lnds, tmp_path):
    near, far, _ = roce_lnds
    loads = [near.benching(kind, far, size="8k", count=1) for kind in ("put", "get")]
    loads.append(near.benching("put", far, size=64, count=8))
    tcpdump = near.node.inside("tcpdump -Ui eth0 --immediate-mode -w - udp")
    capture = near.guest.run(f"""
        {near.adding()}; {far.adding()}
        {tcpdump} >/tmp/lnd.pcap 2>/tmp/lnd.log &
        until grep -q listening /tmp/lnd.log; do sleep 1; done
        ({"; ".join(loads)}) >/dev/null
        sleep 5; kill $!; wait
        basenc --base16 -w 0 /tmp/lnd.pcap; rm /tmp/lnd.*
    """)
    (tmp_path / "lnd.pcap").write_bytes(bytes.fromhex(capture))
    command = ["tshark", "-r", tmp_path / "lnd.pcap", "-Y", "lnet", "-O", "lnet"]
    decoded = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    names = "CONNREQ CONNACK NOOP IMMEDIATE PUT_REQ PUT_ACK PUT_DONE GET_REQ GET_DONE"
    assert set(re.findall(r"IBLND_MSG_(\w+)", decoded)) == set(names.split())
    assert set(re.findall(r"Message type: (\w+)", decoded)) >= {"ACK", "GET", "PUT", "REPLY"}
    assert f"lnd address: {near.address}" in decoded
    # It flags the payload of every small PUT to a portal that it does not know, Lustre's too.
    flagged = re.findall(r"Expert Info.*", decoded)
    assert [it for it in flagged if "msg_type:1 ib_type:d1" not in it] == []

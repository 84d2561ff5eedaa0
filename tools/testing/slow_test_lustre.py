"""lnd_rs against real Lustre, in two guests joined by soft-RoCE. `make test-lustre` runs these."""

import re
from contextlib import ExitStack

import pytest

from vm import Guest, Machine, build_image, prebuilt_image

from .harness.lnd import Lnd, reports
from .harness.lustre import (
    AWAITING_BATCH,
    STOPPING,
    adding,
    is_clean,
    lustre_build,
    preparing,
    starting,
)
from .harness.node import Node
from .harness.polling import eventually
from .harness.user import user

MIB = 1 << 20
# Sizes and offsets. Lustre's client panics if an offset makes the data reach one more page.
SHAPES = [(8, 0), (3976, 0), (3984, 0), (4088, 8), (63488, 2048), (MIB, 0), (MIB - 4088, 4088)]
SELFTEST_PARAMETERS = "/sys/module/lnet_selftest/parameters"


def plugging(address):
    return f"""
        modprobe rdma_rxe
        ip link set eth0 up mtu 4200
        ip address add {address}/24 dev eth0
        rdma link add rxe0 type rxe netdev eth0
    """


class Lustre:
    address = "192.0.2.2"
    nid = f"{address}@o2ib"

    def __init__(self, image, machine):
        self.guest = Guest(image, machine)
        self.power = ExitStack()

    def boot(self):
        """If it is running, it first crashes."""
        self.power.close()
        self.guest = self.power.enter_context(Guest(self.guest.image, self.guest.machine))
        self.guest.run(plugging(self.address))

    def start(self, **parameters):
        script = [STOPPING, starting(**parameters), adding("eth0"), "modprobe lnet_selftest"]
        self.guest.run("\n".join(script))

    def ping(self, peer):
        return self.guest.run(f"lnetctl ping --timeout 60 {peer.nid}")

    def lst(self, peer, tests, loop, then=AWAITING_BATCH):
        return self.guest.run(
            f"""
            trap 'lst end_session' EXIT
            {preparing(self.nid, peer.nid, tests, concurrency=4, loop=loop)}
            lst run tests
            {then}
            lst show_error clients servers
            """,
            timeout=600,
        )

    def log(self):
        return "\n".join(self.guest.log())


@pytest.fixture(scope="module")
def guests(tmp_path_factory):
    machine = Machine(cpus=1, link=tmp_path_factory.mktemp("link") / "socket")
    with ExitStack() as held:
        lustre = Lustre(held.enter_context(prebuilt_image(lustre_build())), machine)
        ours = held.enter_context(Guest(held.enter_context(build_image("stock")), machine))
        node = Node(ours, 1)
        ours.run(f"""
            ip netns add {node.name}
            ip link set eth0 netns {node.name}
            {node.with_sysfs(plugging("192.0.2.1"))}
        """)
        with lustre.power:
            lustre.boot()
            yield Lnd(node, "eth0", "192.0.2.1"), lustre


@pytest.fixture
def ours(guests):
    """With no network yet."""
    ours, _ = guests
    ours.guest.run("modprobe lnd_rs")
    yield ours
    ours.guest.kill_jobs()
    ours.guest.run("rmmod lnd_rs")
    print(*ours.guest.log(), sep="\n")
    ours.guest.check_log()


@pytest.fixture
def lustre(guests):
    """Newly started, at its defaults."""
    _, lustre = guests
    if not lustre.guest.alive:
        lustre.boot()
    lustre.start()
    yield lustre
    lustre.guest.kill_jobs()
    print(lustre.log())
    lustre.guest.check_log()


def terms(ours, lustre):
    peer = ours.peer(lustre)
    return peer["queue_depth"], peer["max_frags"]


def await_data(ours, lustre):
    eventually(lambda: ours.peer(lustre).get("counters", {}).get("bytes_received", 0) > MIB)


def check_bulk_both_ways(ours, lustre):
    for kind in "put", "get":
        run = ours.bench(kind, lustre, size=MIB, offset=4088, count=4, verify=True)
        assert run["ok"], (run["message"], ours.peer(lustre))


@pytest.mark.parametrize("first", ["lnetctl", "lndctl"])
def test_pings_connect_at_the_first_try(ours, lustre, first):
    ours.add()
    for program in sorted(["lnetctl", "lndctl"], key=lambda it: it != first):
        if program == "lnetctl":
            assert f"- nid: {ours.nid}" in lustre.ping(ours)
        else:
            assert ours.ping(lustre)["nids"] == [lustre.nid]
    counters = ours.peer(lustre)["counters"]
    assert (counters["connects"], counters["rejects"], ours.network()["refusals"]) == (1, 0, 0)
    assert terms(ours, lustre) == (8, 257)


def test_lustre_rejects_our_queue_depth_and_takes_our_fragments(ours, lustre):
    """It allows the most fragments that there can be, so it has none to reject."""
    ours.add(peer_credits=32, map_on_demand=16)
    check_bulk_both_ways(ours, lustre)
    assert "queue depth too large:  32 (<=8 wanted)" in lustre.log()
    assert ours.peer(lustre)["counters"]["rejects"] == 1
    assert terms(ours, lustre) == (8, 16)


def test_we_reject_lustres_queue_depth_and_fragments(ours, lustre):
    lustre.start(peer_credits=32)
    ours.add(map_on_demand=32)
    lustre.ping(ours)
    assert ours.network()["refusals"] == 2
    assert terms(ours, lustre) == (8, 32)
    check_bulk_both_ways(ours, lustre)


def test_checksums_and_several_connections(ours, lustre):
    """Only we send checksums. With fast registration, Lustre's own do not cover the right bytes."""
    lustre.start(conns_per_peer=3, require_privileged_port=1)
    ours.add(cksum=True, conns_per_peer=3, selftest=True)
    check_bulk_both_ways(ours, lustre)
    tests = ["ping", *(f"brw {it} check=full size=64k" for it in ("read", "write"))]
    assert is_clean(lustre.lst(ours, tests, loop=10))
    assert ours.peer(lustre)["connections"] == 3


def test_lst_pings_and_reads_our_statistics(ours, lustre):
    ours.add(selftest=True)
    watching = f"""
        lst stat --delay 2 --count 1 servers
        lst ping --group servers
        lst stop tests
        {AWAITING_BATCH}
    """
    shown = lustre.lst(ours, ["ping"], loop=-1, then=watching)
    assert is_clean(shown), shown
    assert f": Active [session: load id: {lustre.nid}]" in shown
    rates = re.findall(r"\[[RW]\] Avg: (\d+) +RPC/s", shown)
    assert len(rates) == 2, shown
    assert all(map(int, rates)), shown


@pytest.mark.parametrize("direction", ["read", "write"])
def test_lst_bulk(ours, lustre, direction):
    ours.add(selftest=True)
    cases = [("check=full", *it) for it in SHAPES] + [("check=simple", 20480, 0), ("", 20480, 0)]
    tests = [f"brw {direction} {check} size={size} off={offset}" for check, size, offset in cases]
    shown = lustre.lst(ours, tests, loop=2)
    assert is_clean(shown), shown
    moved = ours.peer(lustre)["counters"]["bytes_sent" if direction == "read" else "bytes_received"]
    data = 8 * sum(size for _, size, _ in cases)
    assert data < moved < data + 65536


def test_wrong_data_is_noticed(ours, lustre):
    ours.add(selftest=True)
    lustre.guest.run(f"echo 1000 >{SELFTEST_PARAMETERS}/brw_inject_errors")
    assert ours.bench("get", lustre, size=65536, count=20, verify=True)["error"] == "corrupt"
    shown = lustre.lst(ours, ["brw write check=full size=64k"], loop=5)
    assert "Total 1 error nodes in servers" in shown
    assert "finished with brw_status: 74" in lustre.log()


def test_lst_cannot_make_us_a_client(ours, lustre):
    ours.add(selftest=True)
    script = preparing(ours.nid, lustre.nid, ["ping"], concurrency=1, loop=1)
    result = lustre.guest.attempt(f"trap 'lst end_session' EXIT\n{script}")
    assert result.status
    assert re.search(r"add test failed on .*: Operation not supported", result.stderr), result


def test_bench(ours, lustre):
    ours.add()
    loads = [
        ours.benching(kind, lustre, size=size, offset=offset, count=8, verify=True)
        for kind in ("put", "get")
        for size, offset in [*SHAPES, (8192, 1), (MIB, 4095)]
    ]
    loads += [ours.benching("ping", lustre, count=200, selftest=it) for it in (False, True)]
    for run in reports(ours.guest, *loads):
        assert run["ok"], run
        assert (run["completed"], run["bytes"]) == (run["count"], run["count"] * run["size"])
    assert not re.search(r"L(Net|ustre)Error", lustre.log())


def test_userspace_peer(ours, lustre):
    ours.guest.run("modprobe rdma_ucm")
    loads = [
        user(ours, f"bench {kind} {lustre.nid}", size=size, count=8, verify=True)
        for kind in ("put", "get")
        for size in (3976, MIB)
    ]
    loads += [
        user(ours, f"bench ping {lustre.nid}", count=100, selftest=it) for it in (False, True)
    ]
    ping, *runs = reports(ours.guest, user(ours, f"ping {lustre.nid}"), *loads)
    assert ping["pings"][0]["nids"] == [lustre.nid]
    for run in runs:
        assert run["ok"], run

    server = ours.guest.start(user(ours, "serve /tmp", allow=lustre.nid) + " 2>&1")
    eventually(server.peek)
    assert f"- nid: {ours.nid}" in lustre.ping(ours)


def test_bench_says_why_it_cannot_run(ours, lustre):
    ours.add()
    assert ours.bench("put", lustre, size=4097)["error"] == "invalid"
    lustre.guest.run(f"export LST_SESSION=1; lst new_session; lst add_group all {lustre.nid}")
    assert ours.bench("put", lustre)["error"] == "in_session"
    lustre.guest.run("LST_SESSION=1 lst end_session; rmmod lnet_selftest")
    assert ours.bench("put", lustre)["error"] == "no_selftest"


def test_lustre_reboots_under_our_load(ours, lustre):
    ours.add()
    load = ours.guest.start(ours.benching("get", lustre, size=65536, count=10**9, verify=True))
    await_data(ours, lustre)
    lustre.boot()
    lustre.start()
    assert load.wait().status == 1
    check_bulk_both_ways(ours, lustre)
    lustre.ping(ours)


def test_we_restart_under_lustres_load(ours, lustre):
    ours.add(selftest=True)
    test = "brw write check=full size=64k"
    script = preparing(lustre.nid, ours.nid, [test], concurrency=4, loop=-1)
    lustre.guest.run(f"echo 20 >{SELFTEST_PARAMETERS}/rpc_timeout\n{script}\nlst run tests")
    await_data(ours, lustre)
    ours.guest.run(f"rmmod lnd_rs; modprobe lnd_rs; {ours.adding(selftest=True)}")
    # A batch stops at its first errors.
    lustre.guest.run(f"""
        export LST_SESSION=1
        {AWAITING_BATCH}
        lst end_session
        rmmod lnet_selftest
    """)
    shown = lustre.lst(ours, [test], loop=2)
    assert is_clean(shown), shown
    check_bulk_both_ways(ours, lustre)

"""The userspace peer. Most tests are one script, in the guest that is cheap to run."""

import json
import re

import pytest

from .harness.roce import dropping_arrivals, ending_drops
from .harness.user import NOBODY, at_exit, serving, starting, stopping, user

MIB = 1 << 20
PIECE = MIB // 2
KINDS = ("put", "get")
ENTER = "rm -rf /tmp/user; mkdir -p /tmp/user/{served,other,third}; cd /tmp/user"


def run(lnd, *lines):
    """The lines that a script prints, in a fresh directory."""
    return lnd.guest.run("\n".join([ENTER, *lines])).splitlines()


def failing(command):
    """Prints its status and its first complaint, in one line."""
    return f"said=$({command} 2>&1 >/dev/null) && exit 9; echo \"$? ${{said%%$'\\n'*}}\""


def assert_said(lines, *patterns):
    assert len(lines) == len(patterns), lines
    for line, pattern in zip(lines, patterns, strict=True):
        assert re.search(pattern, line), lines


def reports_in(lines):
    return [json.loads(line) for line in lines if line.startswith("{")]


def both_ways(command):
    """Three bulk transfers each way, off the edge of a page."""
    return [command(f"bench {it} --size 70001 --offset 4001 --count 3 --verify") for it in KINDS]


def assert_three_sinks(verbs, window):
    windows = 0 if window == "off" else 3
    assert (verbs["binds"], verbs["local_invalidations"]) == (windows, windows)


@pytest.mark.parametrize(
    "window", ["2", *(pytest.param(it, marks=pytest.mark.timed) for it in ("1", "off"))]
)
def test_user_and_kernel_exchange_checked_data(roce_lnds, window):
    kernel, client, server = roce_lnds
    *loads, served = reports_in(
        run(
            kernel,
            kernel.adding(),
            serving(server, "served", kernel, memory_window=window),
            *both_ways(lambda it: user(client, f"{it} {kernel.nid}", memory_window=window)),
            *both_ways(lambda it: kernel.ctl(f"{it} {server.nid} --json")),
            stopping(server),
        )
    )
    assert [load["bytes"] for load in loads] == [3 * 70001] * 4
    assert_three_sinks(loads[1]["verbs"], window)
    assert_three_sinks(served["verbs"], window)


@pytest.mark.timed
@pytest.mark.parametrize(
    "given",
    [
        {"memory_window": 1, "max_unack_cqe": 1},
        {"memory_window": 2, "receive_cq": True, "max_unack_cqe": 3},
        {"memory_window": "off"},
        {"remote_invalidate": True},
    ],
    ids=["type1", "type2", "off", "remote_invalidate"],
)
def test_user_peers_exchange_checked_data_despite_loss(roce_lnds, given):
    client, server, _ = roce_lnds
    loads = [(kind, size) for kind in KINDS for size in (0, 3976, 3977, 9000)]
    # Irregular, or it could hit the same packet at each retry. 100 is the handshake's opcode.
    lost = "@th,64,8 != 100 numgen inc mod 211 { 22, 41, 67, 84, 115, 128, 157, 191 }"
    *reports, served = reports_in(
        run(
            client,
            serving(server, "served", client, **given),
            *(user(client, f"bench {it} {server.nid} --count 2 --verify", **given) for it in KINDS),
            at_exit(ending_drops(server.node)),
            dropping_arrivals(server.node, lost),
            *(
                user(client, f"bench {kind} {server.nid} --verify", size=size, count=40, **given)
                for kind, size in loads
            ),
            stopping(server),
        )
    )
    assert [it["bytes"] for it in reports] == [2 * MIB] * 2 + [40 * size for _, size in loads]

    verbs, is_off = reports[-1]["verbs"], given.get("memory_window") == "off"
    assert verbs["registrations"] == (41 if is_off else 9)
    assert verbs["acks"] <= verbs["events"] // given.get("max_unack_cqe", 64)
    assert verbs["acks"] > 0 or "max_unack_cqe" not in given
    closed_by = "remote" if "remote_invalidate" in given else "local"
    for end, sinks in [(verbs, 40), (served["verbs"], 82)]:
        assert end["binds"] == end[f"{closed_by}_invalidations"] == (0 if is_off else sinks)
        assert end["binds"] == end["local_invalidations"] + end["remote_invalidations"]


@pytest.mark.timed
def test_user_default_window_on_soft_roce_cannot_be_invalidated_by_a_peer(roce_lnds):
    """Doing that twice to one of type 2 would crash the kernel."""
    client, server, _ = roce_lnds
    load = user(client, f"bench put {server.nid}", size="8k", count=1, remote_invalidate=True)
    script = serving(server, "served", client), f"{load} || :", stopping(server)
    attempt, served = reports_in(run(client, *script))
    assert not attempt["ok"]
    assert (served["verbs"]["binds"], served["verbs"]["remote_invalidations"]) == (1, 0)


def exercise(lnd, name):
    return json.loads(lnd.node.run(f"verbs-exercise {name} {lnd.address}"))


@pytest.mark.timed
def test_user_grant_allows_its_own_bytes_and_nothing_else(roce_lnds):
    findings = exercise(roce_lnds[0], "access")
    for window in ("1", "2", "off"):
        assert findings.pop(f"{window} Whole") == {"error": None, "changed": 8200}
    assert len(findings) == 3 * 7 + 1
    assert findings == {case: {"error": "remote access error", "changed": 0} for case in findings}


@pytest.mark.timed
def test_user_queues_ack_their_own_events_and_never_hang(roce_lnds):
    findings = exercise(roce_lnds[0], "teardown")
    assert len(findings) == 16
    for it in findings:
        sends, receives, limit = it["sends"], it["receives"], it["max_unacked"]
        counts = [sends, receives] if it["receive_queue"] else [sends + receives]
        assert it["fired"] == ["Send"] * counts[0] + ["Receive"] * sum(counts[1:])
        assert it["acks"] == sum(count // limit for count in counts)
        assert it["final_acks"] == sum(count % limit > 0 for count in counts)


@pytest.mark.timed
def test_user_files_arrive_whole_without_privilege(roce_lnds):
    client, server, _ = roce_lnds
    sizes = [0, 1, PIECE, 9 * PIECE + 1]
    through = f"prlimit --memlock={8 * MIB} {NOBODY}"

    def move(arguments):
        return user(client, arguments, through, service=9870)

    lines = run(
        client,
        "chmod 777 served other",
        serving(server, "served", client, through=through, service=9870, writable=True),
        *(
            f"head -c {size} /dev/urandom >'a {size}'; {move(f'put {server.nid} "a {size}"')}"
            for size in sizes
        ),
        *(move(f"get {server.nid} 'a {size}' other") for size in sizes),
        'for file in a*; do cmp {,served/}"$file"; cmp {,other/}"$file"; done',
        "[[ $(ls -A served) == $(ls -d a*) ]]",
        # The server's idle buffers, which are of another size, must give up their locked memory.
        move(f"bench get {server.nid} --count 9"),
    )
    assert [it["bytes"] for it in reports_in(lines)] == [*sizes, *sizes, 9 * MIB]


@pytest.mark.timed
def test_user_file_is_striped_and_needs_its_own_stripes(roce_lnds):
    client, _, third = roce_lnds
    nids = [it.nid for it in roce_lnds]

    def move(verb, servers, paths):
        return user(client, f"{verb} {','.join(servers)} {paths}")

    load, *said, sizes = run(
        client,
        *(
            serving(it, directory, client, writable=True)
            for it, directory in zip(roce_lnds, ["served", "other", "third"], strict=True)
        ),
        user(client, f"bench put {','.join(nids)} --size 9k --count 2 --verify --priority 3"),
        f"head -c {4 * PIECE + 5} /dev/urandom >big; echo >small",
        *(
            f"{move('put', nids, it)} >/dev/null; {move('get', nids[::-1], f'{it} copy')} "
            f">/dev/null; cmp {it} copy"
            for it in ("big", "small")
        ),
        "sizes=$(stat -c %s {served,other,third}/big); rm copy",
        *(failing(move("get", nids[:count], "big copy")) for count in (1, 2)),
        "cp third/small third/big",
        failing(move("get", nids, "big copy")),
        "[[ ! -e copy ]]; echo $sizes",
    )
    assert [it["completed"] for it in json.loads(load)["stripes"]] == [2, 2, 2]
    assert_said(
        said, *["big: it is one of 3 stripes"] * 2, f"{third.nid}: big: .* not stored together"
    )
    assert sizes.split() == [str(4096 + it) for it in (2 * PIECE, PIECE + 5, PIECE)]


@pytest.mark.timed
def test_user_server_refuses_and_says_why(roce_lnds):
    client, server, stranger = roce_lnds
    lines = run(
        client,
        "echo secret >secret; ln -s ../secret served/link; mkfifo served/fifo",
        serving(server, "served", client),
        *(
            failing(user(client, f"get {server.nid} {path} copy"))
            for path in ("../secret", "/tmp/user/secret", "link", "fifo", "missing")
        ),
        failing(user(client, f"put {server.nid} secret")),
        "mount -t tmpfs -o size=1m small third; truncate -s 9M secret",
        at_exit("umount -l /tmp/user/third"),
        serving(stranger, "third", client, writable=True),
        failing(user(client, f"put {stranger.nid} secret")),
        failing(user(stranger, f"ping {server.nid}")),
        stopping(server),
        "echo $(ls -A . served third)",
    )
    assert_said(
        lines,
        *["^1 .*outside the served directory"] * 3,
        "fifo: not a regular file",
        "missing: No such file",
        "read-only",
        "secret: No space left",
        "^1 .*refused",
        f"{stranger.nid}: .*not among the peers that are allowed",
        "verbs",
        "^.: other secret served third served: fifo link third:$",
    )


@pytest.mark.timed
def test_user_transfer_that_is_cut_off_leaves_no_file(roce_lnds):
    client, server, _ = roce_lnds

    def begin(verb, paths, directory):
        return f"""{user(client, f"{verb} {server.nid} {paths}")} 2>&1 & mover=$!
            until [[ $(find {directory} -name '.lndctl-*' -size +0) ]]; do sleep 0.01; done"""

    lines = run(
        client,
        "truncate -s 1T huge served/huge; echo old >served/old",
        serving(server, "served", client, writable=True),
        begin("put", "huge old", "served"),
        "kill -KILL $mover; wait $mover 2>/dev/null || true",
        "while [[ $(find served -name '.lndctl-*') ]]; do sleep 0.5; done",
        begin("get", "huge other", "other"),
        "kill -TERM $mover; wait $mover || echo $? $(ls -A other)",
        begin("get", "huge other", "other"),
        stopping(server, "KILL"),
        "wait $mover || echo $? $(ls -A other)",
        "echo $(ls -A served; cat served/old)",
    )
    gone = f"{server.nid}: the (peer closed the connection|connection failed)"
    assert_said(lines, "interrupted", "^1$", gone, "^1$", "^huge old old$")


@pytest.mark.timed
def test_user_mistakes_are_named(roce_lnds):
    client, server, _ = roce_lnds
    ping = f"ping {server.nid}"
    lines = run(
        client,
        serving(server, "served", client),
        failing(user(client, ping).replace("eth0", "eth9")),
        failing(user(client, ping).replace("eth0", "lo")),
        failing(user(client, "ping 192.0.2.2@tcp")),
        *(
            failing(user(client, command, f"prlimit --memlock={limit} {NOBODY}"))
            for command, limit in [(ping, 65536), (f"bench get {server.nid}", MIB)]
        ),
        failing(user(client, f"serve . --allow {server.nid}", NOBODY)),
        failing(user(server, f"serve . --allow {client.nid}")),
        failing(user(client, f"serve nowhere --allow {server.nid}")),
    )
    assert_said(
        lines,
        "^1 .*no interface eth9",
        "^1 .*no RDMA device has the address 127.0.0.1.*on RoCE, name the Ethernet device",
        "^2 .*network must be o2ib",
        *(f"^1 .*limit of {kib} KiB of locked memory .* ulimit -l" for kib in (64, 1024)),
        "port 987 takes CAP_NET_BIND_SERVICE",
        "port 987 is in use",
        "nowhere: No such file",
    )


@pytest.mark.timed
def test_user_ping_reports_each_node_by_the_deadline(roce_lnds):
    client, server, deaf = roce_lnds
    nids = [server.nid, "192.0.2.99@o2ib", deaf.nid, "192.0.2.2@o2ib7"]
    mixed, status, *both = run(
        client,
        serving(server, "served", client),
        f"{user(client, f'ping {" ".join(nids)} --deadline 2')} || echo $?",
        # Two processes have one NID, and neither ends the other's connection.
        f"{user(client, f'bench ping {server.nid} --count 2000')} & first=$!",
        f"sleep 0.1; {user(client, f'ping {server.nid}')}; wait $first",
    )
    pings = json.loads(mixed)["pings"]
    assert [it["nid"] for it in pings] == nids
    assert [it.get("error") for it in pings] == [None, "deadline", "no_listener", "other_network"]
    assert (pings[0]["nids"], status) == ([server.nid], "1")
    assert reports_in(both)[1]["completed"] == 2000


@pytest.mark.timed
def test_user_library_example(roce_lnds):
    client, server, _ = roce_lnds
    kept, counts = run(
        client,
        starting(server, server.node.inside("mailbox eth0")),
        client.node.inside(f"mailbox eth0 {server.nid} hello"),
    )
    assert kept == f"{server.nid} has: hello"
    assert re.fullmatch(r"([1-9]\d*) events, \1 acks", counts)

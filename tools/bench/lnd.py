"""The rows of the lnd suite: lnd_rs against bare verbs, as perftest drives them."""

import json
from functools import partial

from testing.harness.lnd import Lnd, reports
from testing.harness.polling import eventually
from testing.harness.roce import rdma_device

from .memory import freed_by
from .results import BenchError, Reading, Target
from .soft_roce import IPV4_GID_INDEX
from .stage import Comparison, Stage

KERNEL = "lnd_rs on soft-RoCE"
MIB = 1 << 20
CONNECTIONS = 32
COUNTED = {
    "messages_sent": "messages",
    "doorbells": "doorbells",
    "send_completions": "send completions",
}


def _count_for(size: int) -> int:
    return min(8192, 64 * MIB // size)


def perftest(stage: Stage, program: str, size: int) -> float:
    """Instructions for each message, at its defaults. On one CPU its polling competes with
    soft-RoCE, so it sleeps on events where it can, and gets the better of two priorities."""
    with stage.lnds() as (near, far, *_):

        def command(end: Lnd, niceness: int) -> str:
            return f"nice -n {niceness} " + end.node.inside(
                f"{program} --ib-dev {rdma_device(end.node)} --gid-index {IPV4_GID_INDEX} "
                f"--size {size} --iters {max(_count_for(size), 128)} --noPeak --CPU-freq "
                f"--out_json --out_json_file /tmp/{end.node.name}.json "
                + ("--events" if program == "ib_send_bw" else "")
            )

        def rate(niceness: int) -> float:
            server = far.guest.start(command(far, niceness))
            eventually(lambda: far.node.run("ss -H --tcp --listening"))
            near.guest.run(f"{command(near, niceness)} {far.address}")
            server.output()
            results = json.loads(near.guest.run(f"cat /tmp/{near.node.name}.json"))["results"]
            return float(results["BW_average"] * MIB / size)

        return 1e9 / max(rate(0), rate(19))


def operation(stage: Stage, kind: str, size: int, concurrency: int = 8) -> Reading:
    """Instructions for each operation, after as many again to warm up."""
    count = _count_for(size)
    with stage.lnds() as (near, far, *_):
        near.guest.run(f"{near.adding()}; {far.adding()}")
        load = near.benching(kind, far, size=size, count=count, concurrency=concurrency)
        _, run, *shown = reports(near.guest, load, load, near.showing(), far.showing())
    if not run["ok"]:
        raise BenchError(run["message"])
    counters = [it["peers"][0]["counters"] for it in shown]
    events = {name: sum(it[key] for it in counters) / 2 / count for key, name in COUNTED.items()}
    return Reading(run["nanoseconds"] / count, events)


def _against(program: str, kind: str, size: int, stage: Stage) -> dict[str, Reading]:
    return {
        "lnd_rs": operation(stage, kind, size),
        program: Reading(perftest(stage, program, size)),
    }


def _alone(kind: str, size: int, concurrency: int, stage: Stage) -> dict[str, Reading]:
    return {"lnd_rs": operation(stage, kind, size, concurrency)}


def _connection_kib(stage: Stage) -> dict[str, Reading]:
    """The mean of the two ends, at rest after bulk traffic both ways, with soft-RoCE's share."""
    with stage.lnds() as (near, far, *_):
        near.guest.run(f"{near.adding(conns_per_peer=CONNECTIONS)}; {far.adding()}")
        loads = (near.benching(it, far, size=MIB, count=2 * CONNECTIONS) for it in ("put", "get"))
        *_, shown = reports(near.guest, *loads, near.showing())
        assert shown["peers"][0]["connections"] == CONNECTIONS
        freed = freed_by(near.guest, f"{near.deleting()}; {far.deleting()}")
    return {"lnd_rs": Reading(freed / 2 / CONNECTIONS / 1024)}


def _row(name: str, kind: str, size: int, program: str, ratio: float | None = None) -> Comparison:
    measure = partial(_against, program, kind, size)
    return Comparison(name, KERNEL, "instructions", measure, Target(ratio), peer=program)


ROWS = [
    _row("put-1m", "put", MIB, "ib_write_bw", 0.85),
    _row("get-1m", "get", MIB, "ib_write_bw", 0.85),
    _row("put-64", "put", 64, "ib_send_bw", 0.8),
    _row("put-3k", "put", 3072, "ib_send_bw", 0.8),
    _row("put-64k", "put", 65536, "ib_write_bw"),
    Comparison("ping", KERNEL, "instructions", partial(_alone, "ping", 1, 8), Target()),
    Comparison("ping-alone", KERNEL, "instructions", partial(_alone, "ping", 1, 1), Target()),
    Comparison("connection-memory", KERNEL, "KiB", _connection_kib, Target(limit=300)),
]

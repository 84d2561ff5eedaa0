"""The rows of the lnd suite: lnd_rs against bare verbs, as perftest drives them."""

from functools import cache, partial

from testing.harness.lnd import reports

from . import perftest
from .memory import freed_by
from .results import BenchError, Reading, Target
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


@cache
def bare_verbs(stage: Stage, program: str, size: int) -> float:
    """Instructions for each message of perftest at its defaults. On one CPU its polling competes
    with soft-RoCE, so it sleeps on events where it can, and gets the better of two priorities."""
    near, far, *_ = stage.fabric.nodes
    command = f"{program} --size {size} --iters {max(_count_for(size), 128)}"
    command += " --events" if program == "ib_send_bw" else ""
    mib_per_second = max(
        perftest.run(f"nice -n {it} {command}", near, far, witness=near, figure="BW_average")
        for it in (0, 19)
    )
    return 1e9 * size / MIB / mib_per_second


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
        program: Reading(bare_verbs(stage, program, size)),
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

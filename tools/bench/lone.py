"""The gang suite's rows for lone transfers: lnd_rs against a build of it with no scheduler."""

import shlex
from dataclasses import dataclass, replace
from functools import cache, partial
from statistics import fmean

from testing.harness.lnd import reports
from vm import CHECKOUT, make

from .results import BenchError, Reading, Target
from .stage import Comparison, Stage

OURS, PEER = "lnd_rs", "no scheduler"
ABSENT = "192.0.2.99@o2ib"
SAME, OTHER = 1, 2
LOADINGS = 6
"""Counts differ by about 1% from one loading of a module to the next, and less within one."""
AS_CHEAP = 0.98


@dataclass(frozen=True)
class Load:
    kind: str
    size: int
    count: int
    concurrency: int = 8
    gang_on: int | None = None
    """A node on which a gang has a member. Its other node is absent, so that it takes no CPU."""


@cache
def _loading_peer(stage: Stage) -> str:
    make(stage.image, "no_gangs")
    module = CHECKOUT / f"build/{stage.image.release}-no-gangs/lnd_rs.ko"
    return f"modprobe lnd_rs; rmmod lnd_rs; insmod {shlex.quote(str(module))}"


def _instructions(load: Load, build: str, stage: Stage) -> float:
    """For each operation, after as many again to warm up."""
    with stage.lnds("modprobe lnd_rs" if build == OURS else _loading_peer(stage)) as lnds:
        near, far = lnds[0], lnds[SAME]
        near.guest.run("; ".join(it.adding() for it in lnds[: OTHER + 1]))
        running = near.benching(
            load.kind, far, size=load.size, count=load.count, concurrency=load.concurrency
        )
        measuring = running
        if load.gang_on:
            gang = near.ctl(f"bench put {lnds[load.gang_on].nid},{ABSENT}")
            measuring = f"{gang} &>/dev/null & sleep 0.1; {running}"
        _, run, shown = reports(near.guest, running, measuring, f"{near.showing('gang')}; wait")
    if not run["ok"]:
        raise BenchError(run["message"])
    gangs = 1 if load.gang_on and build == OURS else 0
    if len(shown["gangs"]) != gangs:
        raise BenchError(f"{build} should have had {gangs} gangs during the load, not {shown}")
    return float(run["nanoseconds"] / load.count)


def _measure(load: Load, stage: Stage) -> dict[str, Reading]:
    builds = OURS, PEER
    pairs = [{it: _instructions(load, it, stage) for it in builds} for _ in range(LOADINGS)]
    return {it: Reading(fmean(pair[it] for pair in pairs)) for it in builds}


def _row(name: str, load: Load, ratio: float | None = AS_CHEAP) -> Comparison:
    measure = partial(_measure, load)
    return Comparison(
        f"lone-{name}", "Lone transfers", "instructions", measure, Target(ratio), OURS, PEER
    )


PUT, PING = Load("put", 64, 4096), Load("ping", 1, 1024, concurrency=1)
ROWS = [
    _row("put", PUT),
    _row("put-beside", replace(PUT, gang_on=OTHER)),
    _row("put-among", replace(PUT, gang_on=SAME)),
    _row("ping", PING),
    _row("ping-among", replace(PING, gang_on=SAME)),
    _row("get-1m-deferred", Load("get", 1 << 20, 32, concurrency=32, gang_on=SAME)),
    _row("put-deferred", replace(PUT, gang_on=SAME, concurrency=1024), None),
]

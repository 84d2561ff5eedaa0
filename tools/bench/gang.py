"""The rows of the gang suite: the scheduler against first come, first served on each connection."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from statistics import fmean, quantiles

from testing.harness.lnd import Json, reports

from . import lone
from .gang_mix import SERVERS, TRANSFER_BYTES, Gang, equal_sized, heavy_tailed
from .results import Reading, Target
from .stage import Comparison, Stage

type Mix = Callable[[int], list[Gang]]
type Figure = Callable[[Sequence[Json]], float]

GANGS, FIFO = "gangs", "first come"
LOADS = 50, 70, 90
SEEDS = 5
FEW, MANY = 10, 10_000


@cache
def _replay(stage: Stage, mix: Mix, seed: int, seconds: float) -> dict[str, Json]:
    """What `lndctl replay` reports under each policy, when the gangs arrive within `seconds`."""
    with stage.lnds() as lnds:
        client, servers = lnds[0], lnds[1 : SERVERS + 1]
        lines = [
            f"{gang.arrival * seconds:.9f} {gang.verb} "
            f"{','.join(servers[it].nid for it in gang.servers)} {TRANSFER_BYTES} {gang.transfers}"
            for gang in mix(seed)
        ]
        client.guest.run("cat >/tmp/mix <<END\n" + "\n".join(lines) + "\nEND")
        client.guest.run("; ".join(it.adding() for it in lnds))
        warm_ups = [
            client.benching(verb, server, size=TRANSFER_BYTES, count=16)
            for server in servers
            for verb in ("put", "get")
        ]
        # Without a real-time priority, soft-RoCE would delay the arrivals.
        return {
            policy: reports(
                client.guest,
                *warm_ups,
                "chrt --fifo 1 " + client.ctl("replay /tmp/mix --json", fifo=policy == FIFO),
            )[-1]
            for policy in (GANGS, FIFO)
        }


def _at_load(stage: Stage, mix: Mix, seed: int, percent: int | None) -> dict[str, Json]:
    """Full load is the rate of first come, first served when all gangs arrive at once."""
    at_once = _replay(stage, mix, seed, 0)
    return (
        _replay(stage, mix, seed, at_once[FIFO]["seconds"] * 100 / percent) if percent else at_once
    )


def _mean(runs: Sequence[Json]) -> float:
    return fmean(run["mean_seconds"] for run in runs)


def _p99(runs: Sequence[Json]) -> float:
    return float(quantiles((it for run in runs for it in run["completion_seconds"]), n=100)[-1])


def _whole(runs: Sequence[Json]) -> float:
    return fmean(run["seconds"] for run in runs)


def _milliseconds(
    mix: Mix, percent: int | None, seeds: Sequence[int], figure: Figure, stage: Stage
) -> dict[str, Reading]:
    runs = [_at_load(stage, mix, seed, percent) for seed in seeds]
    return {it: Reading(1000 * figure([run[it] for run in runs])) for it in (GANGS, FIFO)}


def _rows(name: str, title: str, mix: Mix, drawn: range, gain: float | None) -> list[Comparison]:
    def row(
        suffix: str, percent: int | None, seeds: Sequence[int], figure: Figure, ratio: float | None
    ) -> Comparison:
        section = f"{title}, seeds {drawn[0]} to {drawn[-1]}"
        measure = partial(_milliseconds, mix, percent, seeds, figure)
        return Comparison(f"{name}-{suffix}", section, "ms", measure, Target(ratio), GANGS, FIFO)

    rows = [row("throughput", None, drawn, _whole, 0.95)]
    for load in LOADS:
        rows.append(row(f"{load}-mean", load, drawn, _mean, gain))
        for place, seed in enumerate(drawn if gain else [], 1):
            rows.append(row(f"{load}-mean-{place}", load, [seed], _mean, None))
        rows.append(row(f"{load}-p99", load, drawn, _p99, None))
    return rows


def _decisions(stage: Stage) -> dict[str, Reading]:
    guest = stage.fabric.guest
    return {f"{it:,} gangs": Reading(float(guest.run(f"decisions {it}"))) for it in (MANY, FEW)}


def rows(first_seed: int) -> list[Comparison]:
    seeds = range(first_seed, first_seed + SEEDS)
    return [
        *_rows("heavy", "Heavy-tailed gangs", heavy_tailed, seeds, 2),
        *_rows("equal", "Equal-sized gangs", equal_sized, seeds, None),
        Comparison(
            "decisions",
            "The scheduler alone, for each gang of 48 transfers",
            "instructions",
            _decisions,
            Target(0.67),
            f"{MANY:,} gangs",
            f"{FEW:,} gangs",
        ),
        *lone.ROWS,
    ]

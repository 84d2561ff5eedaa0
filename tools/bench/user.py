"""The lnd suite's rows for the userspace peer."""

import json
from functools import cache, partial
from typing import Any

from testing.harness.lnd import Lnd, lnds_of
from testing.harness.user import serving, user

from .lnd import MIB, bare_verbs
from .results import Reading, Target
from .stage import Comparison, Stage

USER = "lndctl --user on soft-RoCE"
TRANSFERS = 128
REGISTRATION = "registration"
SINGLY = "acked singly"


def _ends(stage: Stage) -> list[Lnd]:
    return lnds_of(stage.fabric)[:2]


@cache
def _exercise(stage: Stage, name: str) -> Any:
    near, _ = _ends(stage)
    return json.loads(near.node.run(f"verbs-exercise {name} {near.address}"))


def _bulk(kind: str, stage: Stage) -> dict[str, Reading]:
    """The run includes registering its buffers."""
    near, far = _ends(stage)
    load = user(near, f"bench {kind} {far.nid}", size=MIB, count=TRANSFERS, concurrency=8)
    run = json.loads(near.guest.run(f"{serving(far, '/tmp', near)}\n{load}"))
    return {
        "lndctl": Reading(run["nanoseconds"] / TRANSFERS),
        "ib_write_bw": Reading(bare_verbs(stage, "ib_write_bw", MIB)),
    }


def _grant(window: str, stage: Stage) -> dict[str, Reading]:
    costs = _exercise(stage, "grant-cost")
    return {"lndctl": Reading(costs[window]), REGISTRATION: Reading(costs["off"])}


def _acks(figure: str, scale: int, threshold: int, stage: Stage) -> dict[str, Reading]:
    costs = _exercise(stage, "ack-cost")
    return {
        name: Reading(scale * costs[str(it)][figure])
        for name, it in [("lndctl", threshold), (SINGLY, 1)]
    }


_row = partial(Comparison, section=USER, unit="instructions", ours="lndctl")

ROWS = [
    *(
        _row(f"user-{it}-1m", measure=partial(_bulk, it), target=Target(0.85), peer="ib_write_bw")
        for it in ("put", "get")
    ),
    *(
        _row(f"user-window-{it}", measure=partial(_grant, it), target=Target(5), peer=REGISTRATION)
        for it in "12"
    ),
    *(
        _row(
            f"user-acks-{it}",
            unit="calls per 1,024 events",
            measure=partial(_acks, "acks", 1024, it),
            target=Target(it),
            peer=SINGLY,
        )
        for it in (4, 16, 64)
    ),
    _row(
        "user-event-64", measure=partial(_acks, "nanoseconds", 1, 64), target=Target(), peer=SINGLY
    ),
]

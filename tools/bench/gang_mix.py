"""The seeded traffic on which gang scheduling is judged.

Each gang reads or writes equal stripes on one to four servers, in transfers of 16 KiB. Gangs arrive
at random moments. The lengths of stripes are evenly spaced quantiles of a distribution, so a seed
changes their order, widths, servers and times, but no seed lacks the tail.
"""

import random
from dataclasses import dataclass

SERVERS = 4
TRANSFER_BYTES = 16 << 10
PARETO_SHAPE = 1.1
LONGEST_STRIPE = 1024


@dataclass(frozen=True)
class Gang:
    # As a fraction of the whole run.
    arrival: float
    verb: str
    servers: list[int]
    # To each server.
    transfers: int


def _arrange(chance: random.Random, shapes: list[tuple[int, int]]) -> list[Gang]:
    chance.shuffle(shapes)
    arrivals = sorted(chance.random() for _ in shapes)
    return [
        Gang(arrival, chance.choice(["put", "get"]), chance.sample(range(SERVERS), width), length)
        for arrival, (width, length) in zip(arrivals, shapes, strict=True)
    ]


def heavy_tailed(seed: int, count: int = 500) -> list[Gang]:
    """Stripes follow a bounded Pareto distribution: half are a single transfer."""
    chance = random.Random(seed)
    reach = 1 - LONGEST_STRIPE**-PARETO_SHAPE
    lengths = [int((1 - reach * (i + 0.5) / count) ** (-1 / PARETO_SHAPE)) for i in range(count)]
    return _arrange(chance, [(chance.randint(1, SERVERS), length) for length in lengths])


def equal_sized(seed: int, count: int = 150) -> list[Gang]:
    """No order of these is better than another."""
    return _arrange(random.Random(seed), [(2, 8)] * count)

"""A row of a benchmark, and the choice of rows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

from .link import Link, Setup
from .results import IN_TREE, OURS, BenchError, Reading, Target
from .stage import Comparison
from .workloads import Traffic


@dataclass(frozen=True)
class Row:
    name: str
    section: str
    unit: str
    measure: Callable[[Link], Reading]
    target: Target = field(default_factory=Target)
    setup: Setup = field(default_factory=Setup)
    drivers: Sequence[str] = (IN_TREE, OURS)
    traffic: Traffic | None = None
    """What --profile runs."""


def select[R: (Row, Comparison)](rows: Sequence[R], patterns: Sequence[str]) -> list[R]:
    """The rows that match any of these shell patterns."""
    for pattern in patterns:
        if not any(fnmatchcase(row.name, pattern) for row in rows):
            names = ", ".join(row.name for row in rows)
            raise BenchError(f"no row matches {pattern!r}; choose from {names}")
    return [row for row in rows if any(fnmatchcase(row.name, pattern) for pattern in patterns)]

"""What a run has measured, how that compares with the targets, and its form in JSON."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Self

OURS, IN_TREE, VETH, PERFTEST = DRIVERS = ("ipoib_rs", "ib_ipoib", "veth", "ib_send_bw")
MET, MISSED, UNMEASURED = "met", "MISSED", "not measured"


class BenchError(Exception):
    """The benchmark cannot do what was asked."""


@dataclass(frozen=True)
class Reading:
    value: float
    events: dict[str, float] = field(default_factory=dict)
    """For each packet on the wire, or each operation of the LND."""


@dataclass(frozen=True)
class Target:
    ratio: float | None = None
    """The least that the peer's figure may be, divided by ours."""
    limit: float | None = None
    """The most that ours may be."""

    def __str__(self) -> str:
        if self.ratio:
            return f"{self.ratio:g}x"
        return f"at most {self.limit:g}" if self.limit else ""


@dataclass(frozen=True)
class Result:
    name: str
    section: str
    unit: str
    target: Target
    readings: dict[str, Reading]
    """By driver."""
    ours: str = OURS
    peer: str = IN_TREE

    def record(self, driver: str, reading: Reading) -> None:
        """Of repeated readings keeps the least, since a busy host only adds time."""
        self.readings[driver] = min(
            reading, self.readings.get(driver, reading), key=lambda r: r.value
        )

    def ratio(self) -> float | None:
        """How many times better than the peer ours is."""
        ours, theirs = self.readings.get(self.ours), self.readings.get(self.peer)
        return theirs.value / ours.value if ours and theirs and ours.value else None

    def verdict(self) -> str:
        """Empty if there is no target."""
        ours, ratio = self.readings.get(self.ours), self.ratio()
        if self.target.limit and ours:
            return MET if ours.value <= self.target.limit else MISSED
        if self.target.ratio and ratio:
            return MET if ratio >= self.target.ratio else MISSED
        return UNMEASURED if self.target != Target() else ""


@dataclass(frozen=True)
class Run:
    suite: str
    environment: str
    results: list[Result]

    def shortfalls(self) -> list[Result]:
        return [result for result in self.results if result.verdict() in (MISSED, UNMEASURED)]

    def save(self, path: Path) -> None:
        path.write_text(json.dumps(asdict(self), indent=1) + "\n")

    @classmethod
    def load(cls, path: Path) -> Self:
        try:
            run = json.loads(path.read_text())
            for result in run["results"]:
                result["target"] = Target(**result["target"])
                result["readings"] = {key: Reading(**r) for key, r in result["readings"].items()}
            results = [Result(**result) for result in run["results"]]
            return cls(run["suite"], run["environment"], results)
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise BenchError(f"{path} does not hold a run's results: {error!r}") from None

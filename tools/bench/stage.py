"""Where the rows of the lnd and gang suites are measured."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory

from testing.harness.lnd import Lnd, lnds_of
from testing.harness.node import Node
from testing.harness.roce import SoftRoce
from vm import Guest, Image, Machine

from .results import Reading, Target

ETHERNET_MTU = 4200
"""Enough for RoCE's largest packets."""
NODES = 5


class Stage:
    """Nodes on soft-RoCE, in a guest whose clock counts instructions. It boots at its first use."""

    def __init__(self, image: Image, held: ExitStack) -> None:
        self.image = image
        self._held = held

    @cached_property
    def fabric(self) -> SoftRoce:
        share = Path(self._held.enter_context(TemporaryDirectory(prefix="bench-")))
        guest = self._held.enter_context(Guest(self.image, Machine(icount=True, shares=[share])))
        fabric = SoftRoce(guest, ETHERNET_MTU)
        fabric.nodes = [Node(guest, number + 1) for number in range(NODES)]
        fabric.restore()
        return fabric

    @contextmanager
    def lnds(self, loading: str = "modprobe lnd_rs") -> Iterator[list[Lnd]]:
        """With lnd_rs loaded, and no network."""
        guest = self.fabric.guest
        guest.run(loading)
        yield lnds_of(self.fabric)
        guest.run("rmmod lnd_rs")
        guest.check_log()


@dataclass(frozen=True)
class Comparison:
    """A row that measures all of its contenders itself. Their figures are costs: less is better."""

    name: str
    section: str
    unit: str
    measure: Callable[[Stage], dict[str, Reading]]
    target: Target
    ours: str = "lnd_rs"
    peer: str = ""
    """The reading that the ratio is against."""

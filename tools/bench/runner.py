"""Takes rows through as few boots, fabrics and loads of a driver as will serve them."""

import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from vm import Guest, Image, Machine

from .link import Link
from .network import RoceNetwork, SimulatedNetwork
from .rows import Row

WALL_CLOCK_TURNS = 3
"""The drivers take turns, so that a busy spell of the host does not fall on one alone."""


def visit(image: Image, rows: Sequence[Row]) -> Iterator[tuple[Row, Link]]:
    """Each row with each of its drivers, ready to be measured."""
    for wall_clock in dict.fromkeys(row.setup.wall_clock for row in rows):
        with (
            tempfile.TemporaryDirectory(prefix="bench-") as share,
            Guest(image, Machine(icount=not wall_clock, shares=[Path(share)])) as guest,
        ):
            yield from _visit_in(guest, [row for row in rows if row.setup.wall_clock == wall_clock])


def _visit_in(guest: Guest, rows: Sequence[Row]) -> Iterator[tuple[Row, Link]]:
    for setup in dict.fromkeys(row.setup for row in rows):
        sharing = [row for row in rows if row.setup == setup]
        network = (RoceNetwork if setup.roce else SimulatedNetwork)(guest, setup)
        drivers = list(dict.fromkeys(driver for row in sharing for driver in row.drivers))
        for driver in drivers * (WALL_CLOCK_TURNS if setup.wall_clock else 1):
            link = network.connect(driver)
            yield from ((row, link) for row in sharing if driver in row.drivers)
            network.disconnect()
        network.dismantle()
        guest.check_log()

"""Waiting for what happens asynchronously, without depending on how long it takes."""

import time
from collections.abc import Callable

PATIENCE = 120.0


def eventually[T](
    probe: Callable[[], T], accept: Callable[[T], object] = bool, pause: float = 0.05
) -> T:
    """The first value of `probe` that is acceptable."""
    deadline = time.monotonic() + PATIENCE
    while not accept(value := probe()):
        if time.monotonic() > deadline:
            raise AssertionError(f"after {PATIENCE:.0f} s of waiting it is still {value!r}")
        time.sleep(pause)
    return value

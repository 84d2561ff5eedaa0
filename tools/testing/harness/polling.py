"""Waiting for what happens asynchronously, without depending on how long it takes."""

import time
from collections.abc import Callable

PATIENCE = 120.0


def eventually[T](probe: Callable[[], T], accept: Callable[[T], object] = bool) -> T:
    """The first value of `probe` that is acceptable."""
    began = time.monotonic()
    while not accept(value := probe()):
        waited = time.monotonic() - began
        if waited > PATIENCE:
            raise AssertionError(f"after {PATIENCE:.0f} s of waiting it is still {value!r}")
        # Probing takes the guest's time from what is awaited.
        time.sleep(min(0.05 + waited / 4, 1))
    return value

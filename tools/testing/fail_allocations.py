"""In the debug guest: loads a module again and again, failing each of its allocations in turn.

usage: fail_allocations.py FILE NAME PARAMETERS

Prints how each load ended. An allocation is the module's if its code is near the top of the stack.
"""

import ctypes
import errno
import itertools
import re
import subprocess
import sys
from pathlib import Path

FAILSLAB = Path("/sys/kernel/debug/failslab")
FAIL_NTH = Path("/proc/thread-self/fail-nth")
LIBC = ctypes.CDLL(None, use_errno=True)


def load(image: bytes, parameters: str) -> str:
    failed = LIBC.init_module(image, ctypes.c_ulong(len(image)), parameters.encode())
    return errno.errorcode[ctypes.get_errno()] if failed else "loaded"


def unload(name: str) -> None:
    assert LIBC.delete_module(name.encode(), 0) == 0


def functions(module: str) -> dict[str, tuple[int, int]]:
    """Where each starts and ends. /proc/kallsyms would take many seconds to say so."""
    base = int(Path(f"/sys/module/{module}/sections/.text").read_text(), 16)
    file = subprocess.check_output(["modinfo", "-n", module], text=True).strip()
    listing = subprocess.check_output(["nm", "--print-size", "--no-sort", file], text=True)
    found = re.findall(r"^(\w+) (\w+) [tT] (\S+)$", listing, re.MULTILINE)
    return {
        name: (base + int(offset, 16), base + int(offset, 16) + int(size, 16))
        for offset, size, name in found
    }


def text_range(module: str) -> tuple[int, int]:
    starts, ends = zip(*functions(module).values(), strict=True)
    return min(starts), max(ends)


def main(file: str, name: str, parameters: str) -> None:
    image = Path(file).read_bytes()
    assert load(image, parameters) == "loaded"
    # Each later load gets the place that this one leaves.
    start, end = text_range(name)
    # The MAD layer's many receive buffers for each port would take too long.
    skipped = functions("ib_core")["ib_mad_post_receive_mads"]
    unload(name)
    settings = {
        "ignore-gfp-wait": "N",
        "verbose": "0",
        "stacktrace-depth": "8",
        "require-start": hex(start),
        "require-end": hex(end),
        "reject-start": hex(skipped[0]),
        "reject-end": hex(skipped[1]),
    }
    original = {setting: (FAILSLAB / setting).read_text() for setting in settings}
    for setting, value in settings.items():
        (FAILSLAB / setting).write_text(value)

    for nth in itertools.count(1):
        FAIL_NTH.write_text(str(nth))
        outcome = load(image, parameters)
        unused = int(FAIL_NTH.read_text())
        FAIL_NTH.write_text("0")
        if outcome == "loaded":
            unload(name)
        print(outcome, flush=True)
        if unused:
            break
    for setting, value in original.items():
        (FAILSLAB / setting).write_text(value)


if __name__ == "__main__":
    main(*sys.argv[1:])

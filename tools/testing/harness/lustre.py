"""Real Lustre's LNet, from a build that somebody else has made. See Documentation/lustre.md."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from vm import VmError

from .fabric import loading

VARIABLE = "LUSTRE_BUILD"
PARTS = (
    "vmlinuz",
    "lib/modules/*/modules.dep",
    "lib/modules/*/**/ko2iblnd.ko*",
    "lib/modules/*/**/lnet_selftest.ko*",
    "bin/lnetctl",
    "bin/lst",
)

STOPPING = """
    [[ ! -e /sys/module/lnet_selftest ]] || rmmod lnet_selftest
    [[ ! -e /sys/module/ko2iblnd ]] || { lnetctl lnet unconfigure; rmmod ko2iblnd; }
"""
AWAITING_BATCH = "until [[ $(lst query tests) == *stopped* ]]; do sleep 0.5; done"


def lustre_build() -> Path:
    if not (name := os.environ.get(VARIABLE)):
        raise VmError(f"set {VARIABLE} to a built Lustre; see Documentation/lustre.md")
    built = Path(name).resolve()
    if missing := [part for part in PARTS if not any(built.glob(part))]:
        raise VmError(f"{VARIABLE}: {built} lacks {', '.join(missing)}")
    return built


def starting(**parameters: int) -> str:
    """A script that starts LNet with no network, and with these parameters of ko2iblnd."""
    return f"""
        modprobe lnet
        {loading("ko2iblnd", **parameters)}
        lnetctl lnet configure
    """


def adding(interface: str) -> str:
    return f"lnetctl net add --net o2ib --if {interface}"


def preparing(client: str, server: str, tests: Sequence[str], concurrency: int, loop: int) -> str:
    """A script that makes a session. Its batch `tests` repeats each `concurrency * loop` times."""
    shape = f"--batch tests --from clients --to servers --concurrency {concurrency} --loop {loop}"
    return f"""
        export LST_SESSION=1
        modprobe lnet_selftest
        lst new_session load
        lst add_group clients {client}
        lst add_group servers {server}
        lst add_batch tests
        {"; ".join(f"lst add_test {shape} {test}" for test in tests)}
    """


def is_clean(shown: str) -> bool:
    """Whether `lst show_error clients servers` has found no error."""
    return re.findall(r"Total (\d+) error nodes", shown) == ["0", "0"]

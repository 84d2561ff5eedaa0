"""The guest's serial console, which carries the kernel's log."""

import re
import socket
import threading
import time
from collections.abc import Sequence
from contextlib import suppress

from .channel import send

FAULT = re.compile(
    r"WARNING:|\bBUG\b|Oops|Kernel panic|UBSAN:|CFI failure|rust_kernel: panicked"
    r"|INFO: (task .* blocked|trying to register non-static key|rcu\w* .*stall)"
    r"|NETDEV WATCHDOG|unregister_netdevice: waiting|ref_tracker:"
    # The stack may keep a page for the minute of IPv6 reassembly. A leak is reported again later.
    r"|page_pool_release_retry.* inflight \d{3,} sec"
)
# Debian's kernel says this of the emulated CPU.
HARMLESS = re.compile(r"RETBleed|Speculative Return Stack Overflow|Spectre")


class Console:
    """Collects the lines as they arrive, so that they survive a crash."""

    def __init__(self, line: socket.socket) -> None:
        self.lines: list[str] = []
        self._socket = line
        self._ended = False
        self._changed = threading.Condition()
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def _read(self) -> None:
        with suppress(ConnectionError), self._socket.makefile("rb") as stream:
            for line in stream:
                with self._changed:
                    self.lines.append(line.decode(errors="replace").rstrip())
                    self._changed.notify_all()
        with self._changed:
            self._ended = True
            self._changed.notify_all()

    def wait_for(self, text: str, since: int, timeout: float) -> bool:
        """Whether a line from number `since` on shows `text` in time."""

        def is_shown() -> bool:
            return any(text in line for line in self.lines[since:])

        with self._changed:
            self._changed.wait_for(lambda: self._ended or is_shown(), timeout)
            return is_shown()

    def wait_for_end(self) -> None:
        self._reader.join()

    def request_backtraces(self) -> None:
        """SysRq for the blocked tasks and the busy CPUs. To QEMU, Ctrl-A b is a serial break."""
        for key in b"w", b"l":
            send(self._socket, b"\x01b" + key)
            time.sleep(1.5)


def first_fault(log: Sequence[str], expected: Sequence[str] = ()) -> str | None:
    """The log from its first fault on, leaving aside those that match an `expected` pattern."""
    for number, line in enumerate(log):
        if FAULT.search(line) and not HARMLESS.search(line):
            # WARN() prints its message on the line before.
            start = max(number - 1, 0)
            heading = "\n".join(log[start : number + 1])
            if not any(re.search(pattern, heading) for pattern in expected):
                return "\n".join(log[start:])
    return None

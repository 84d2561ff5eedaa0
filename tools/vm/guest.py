"""A running guest, and commands in it."""

import itertools
import re
import shlex
import socket
import subprocess
import tempfile
import warnings
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from .channel import send
from .console import Console, first_fault
from .errors import CommandError, GuestTimeoutError, KernelError, KernelStartError
from .image import CHECKOUT, Image
from .machine import Machine, qemu_command

TIMEOUT = 180.0
"""Seconds. It tells a hang from a slow machine, so it is far above what anything should take."""
MARK = "vm: log mark"
MOUNTED = "vm: root mounted"
"""init.sh logs this before any of the project's modules can load."""
MOUNTING = 120.0

# kmemleak reports an object once it is five seconds old and unchanged since the scan before.
AUDIT = """
if [[ -e /proc/lockdep_stats ]] && ! grep -q 'debug_locks: *1' /proc/lockdep_stats; then
    echo 'lockdep has turned itself off'
fi
leaks=/sys/kernel/debug/kmemleak
if [[ -e $leaks && $(</proc/cmdline) != *kmemleak=off* ]]; then
    sleep 5 &
    echo scan >$leaks
    wait
    echo scan >$leaks
    cat $leaks
fi
"""


@dataclass(frozen=True)
class Result:
    """How a script ended. The outputs lack their final newlines."""

    status: int
    stdout: str
    stderr: str


class Guest:
    """Boots on entering a `with` block, and is switched off on leaving it.

    Scripts are bash with `set -e -o pipefail`, run as root. `ports` names further virtio ports:
    `self.ports[NAME]` is the host's end of one, and `$(port NAME)` the guest's.
    """

    def __init__(
        self, image: Image, machine: Machine | None = None, ports: Sequence[str] = ()
    ) -> None:
        self.image = image
        self.machine = machine or Machine()
        self.ports: dict[str, socket.socket] = {}
        self._port_names = ("console", "agent", *ports)
        self._serials = itertools.count()
        self._unfinished: set[int] = set()
        self._checked_lines = 0
        self._held = ExitStack()

    def __enter__(self) -> Self:
        # Under emulation Debian's kernel, on rare occasions, hangs or crashes as it starts.
        try:
            self._start_kernel()
        except KernelStartError as error:
            warnings.warn(f"booting again: {error}", stacklevel=2)
            self._start_kernel()
        with self._held:
            self._receive("booting", TIMEOUT * (3 if self.machine.disk else 1))
            self._held = self._held.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._held.close()

    @property
    def alive(self) -> bool:
        return self._qemu.poll() is None

    def run(self, script: str, timeout: float | None = TIMEOUT) -> str:
        """The output of a script that must succeed."""
        return self.start(script).output(timeout)

    def attempt(self, script: str, timeout: float | None = TIMEOUT) -> Result:
        """The result of a script that may fail."""
        return self.start(script).wait(timeout)

    def start(self, script: str) -> "Job":
        """Starts a script in the background."""
        job = Job(self, next(self._serials), script)
        self._request("start", job.serial, script)
        self._unfinished.add(job.serial)
        return job

    def kill_jobs(self) -> None:
        """Kills the scripts that nobody has waited for."""
        self._request("signal", "KILL", *self._unfinished)
        for serial in list(self._unfinished):
            self._finish(serial, "a killed job", TIMEOUT)

    def log(self) -> list[str]:
        """What the kernel has logged since the last `check_log`, up to this moment."""
        if self.alive:
            mark, since = f"{MARK} {next(self._serials)}.", len(self._console.lines)
            self._request("mark", mark)
            if not self._console.wait_for(mark, since, TIMEOUT):
                raise self._hung("writing the kernel's log")
        return self._unchecked_log()

    def check_log(self, expected: Sequence[str] = ()) -> None:
        """Fails on a fault in `log()`, or if an `expected` pattern is missing from it."""
        log = self.log()
        self._checked_lines += len(log)
        if fault := first_fault(log, expected):
            raise KernelError(f"the kernel reported a fault:\n{fault}")
        for pattern in expected:
            if not any(re.search(pattern, line) for line in log):
                raise KernelError(f"the kernel did not log the expected warning {pattern!r}")

    def audit(self) -> None:
        """Fails if the kernel has leaked memory or given up checking locks. Takes seconds."""
        if findings := self.run(AUDIT):
            raise KernelError(f"the kernel's checkers found:\n{findings}")

    def shut_down(self) -> None:
        """Has systemd stop a guest that has a disk, as for a reboot. Fails as `check_log` does."""
        self._send("systemctl", "reboot")
        try:
            self._qemu.wait(TIMEOUT)
        except subprocess.TimeoutExpired:
            raise self._hung("shutting down") from None
        self._console.wait_for_end()
        self.check_log()

    def _start_kernel(self) -> None:
        with ExitStack() as held:
            self._launch(held)
            if not self._console.wait_for(MOUNTED, 0, MOUNTING):
                self._console.request_backtraces()
                raise KernelStartError(f"the kernel did not start\n{self._last_words()}")
            self._held = held.pop_all()

    def _launch(self, held: ExitStack) -> None:
        settings = Path(held.enter_context(tempfile.TemporaryDirectory(prefix="vm-")), "settings")
        disk = self.machine.disk
        settings.write_text(
            f"checkout={shlex.quote(str(CHECKOUT))} image={self.image.directory}\n"
            f"kernel={self.image.kernel} writable_root={self.machine.writable_root:d}\n"
            f"disk={bool(disk):d} base={shlex.quote(str(disk.base or '')) if disk else ''}\n"
            f"set -- {shlex.join(map(str, self.machine.shares))}\n"
        )
        with ExitStack() as far_ends:
            channels = {}
            for name in self._port_names:
                near, far = socket.socketpair()
                self.ports[name] = held.enter_context(near)
                channels[name] = far_ends.enter_context(far).fileno()
            command = qemu_command(self.machine, self.image, settings, channels, held)
            self._qemu = subprocess.Popen(
                ["setpriv", "--pdeathsig", "KILL", *command],
                stdin=subprocess.DEVNULL,
                # QEMU's own complaints join the console's lines.
                stdout=channels["console"],
                stderr=subprocess.STDOUT,
                pass_fds=list(channels.values()),
                start_new_session=True,
            )
        self._console = Console(self.ports["console"])
        held.callback(self._switch_off)

    def _switch_off(self) -> None:
        self._qemu.kill()
        self._qemu.wait()
        self._console.wait_for_end()

    def _unchecked_log(self) -> list[str]:
        return [line for line in self._console.lines if MARK not in line][self._checked_lines :]

    def _last_words(self) -> str:
        self._switch_off()
        log = self._unchecked_log()
        return first_fault(log) or "\n".join(log[-200:])

    def _hung(self, doing: str) -> GuestTimeoutError:
        self._console.request_backtraces()
        return GuestTimeoutError(f"timed out {doing}\n{self._last_words()}")

    def _send(self, *words: str | int) -> None:
        request = shlex.join(map(str, words)).encode(errors="surrogateescape")
        if not (self.alive and send(self.ports["agent"], b"%d\n%s" % (len(request), request))):
            raise KernelError(f"the guest has died\n{self._last_words()}")

    def _receive(self, doing: str, timeout: float | None) -> Result:
        self.ports["agent"].settimeout(timeout)
        reply = b""
        while reply.count(0) < 3:
            try:
                more = self.ports["agent"].recv(1 << 20)
            except TimeoutError:
                raise self._hung(doing) from None
            except ConnectionError:
                more = b""
            if not more:
                raise KernelError(f"the guest died while {doing}\n{self._last_words()}")
            reply += more
        status, stdout, stderr, _ = reply.decode(errors="replace").split("\0")
        return Result(int(status), stdout, stderr)

    def _request(self, *words: str | int) -> Result:
        self._send(*words)
        return self._receive("waiting for the agent", TIMEOUT)

    def _finish(self, serial: int, script: str, timeout: float | None) -> Result:
        self._unfinished.remove(serial)
        self._send("finish", serial)
        return self._receive(f"running: {script}", timeout)


@dataclass(frozen=True)
class Job:
    """A script in the background. Wait for it at most once."""

    guest: Guest
    serial: int
    script: str

    def peek(self) -> str:
        """What it has printed so far, on either stream."""
        so_far = self.guest._request("peek", self.serial)
        return so_far.stdout + so_far.stderr

    def signal(self, name: str = "TERM") -> None:
        """Signals all of its processes."""
        self.guest._request("signal", name, self.serial)

    def wait(self, timeout: float | None = TIMEOUT) -> Result:
        return self.guest._finish(self.serial, self.script, timeout)

    def output(self, timeout: float | None = TIMEOUT) -> str:
        """Waits for it to succeed."""
        result = self.wait(timeout)
        if result.status:
            raise CommandError(
                f"exit status {result.status} from: {self.script}\n{result.stdout}\n{result.stderr}"
            )
        return result.stdout

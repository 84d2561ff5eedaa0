"""Runs a command in a guest as if it ran here: on this process's standard streams."""

import os
import shlex
import socket
import termios
import threading
import tty
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from .channel import send
from .guest import Guest

PORTS = ("stdin", "stdout", "stderr")


class _Output:
    """Relays one of the command's outputs.

    It passes through a pipe because a port can be opened only once, and scripts reopen
    /dev/stderr. A port has no end of file, so the guest counts the bytes to wait for.
    """

    def __init__(self, guest: Guest, name: str, descriptor: int) -> None:
        self._copied = 0
        self._progress = threading.Condition()
        self._job = guest.start(f"tee $(port {name}) </run/{name} | wc -c")
        copy = threading.Thread(target=self._copy, args=(guest.ports[name], descriptor))
        copy.daemon = True
        copy.start()

    def _copy(self, port: socket.socket, descriptor: int) -> None:
        with open(descriptor, "wb", closefd=False) as stream:
            while data := port.recv(1 << 16):
                stream.write(data)
                stream.flush()
                with self._progress:
                    self._copied += len(data)
                    self._progress.notify()

    def drain(self) -> None:
        total = int(self._job.output(timeout=None))
        with self._progress:
            self._progress.wait_for(lambda: self._copied == total)


def _copy_input(port: socket.socket) -> None:
    # The guest may be gone before the input ends.
    with suppress(OSError):
        while (data := os.read(0, 1 << 16)) and send(port, data):
            pass
    with suppress(OSError):
        port.shutdown(socket.SHUT_WR)


def run_in_foreground(guest: Guest, command: Sequence[str], timeout: float | None) -> int:
    """Returns the exit status of `command`, or of a shell. The guest needs the `PORTS`."""
    guest.run("mkfifo /run/stdin /run/stdout /run/stderr")
    outputs = _Output(guest, "stdout", 1), _Output(guest, "stderr", 2)
    guest.start("cat $(port stdin) >/run/stdin")
    with ExitStack() as terminal:
        if not command and os.isatty(0):
            columns, rows = os.get_terminal_size(0)
            shell = f"stty cols {columns} rows {rows}; exec bash"
            term = os.environ.get("TERM", "dumb")
            command = ["env", f"TERM={term}", "script", "-qec", shell, "/dev/null"]
            terminal.callback(termios.tcsetattr, 0, termios.TCSADRAIN, tty.setraw(0))
        threading.Thread(target=_copy_input, args=(guest.ports["stdin"],), daemon=True).start()
        result = guest.attempt(
            "exec </run/stdin >/run/stdout 2>/run/stderr\n"
            f"cd {shlex.quote(str(Path.cwd()))}\n"
            f"LC_ALL=C.UTF-8 exec setsid --wait {shlex.join(command or ['bash'])}",
            timeout,
        )
        # What the command left running, all outside the agent's session, holds the pipes open.
        guest.attempt("killall5 -9")
        for output in outputs:
            output.drain()
    return result.status

"""In the debug guest: opens ib0 again and again, failing each of the driver's allocations in turn.

usage: fail_opening.py failslab|fail_page_alloc PEER

Each round must get as far as a joined group and an answer from PEER, an IPv4 address. Prints how
many allocations were failed.

Most are the worker's, so `fail-nth` cannot reach them. `interval` can: it is compared with a count
of the candidates since boot, which only this script advances.
"""

import errno
import fcntl
import itertools
import socket
import struct
import sys
import time
from contextlib import suppress
from pathlib import Path

from testing.fail_allocations import text_range

SIOCSIFFLAGS = 0x8914
IFF_UP, IFF_MULTICAST = 0x1, 0x1000
ALL_HOSTS = "224.0.0.1"
ECHO_REQUEST = bytes.fromhex("0800 f7ff 0000 0000")


def set_flags(flags: int) -> None:
    with socket.socket() as control:
        fcntl.ioctl(control, SIOCSIFFLAGS, struct.pack("16sH22x", b"ib0", flags))


def await_answer(peer: str, destination: str) -> None:
    with socket.socket(type=socket.SOCK_RAW, proto=socket.IPPROTO_ICMP) as icmp:
        icmp.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"ib0")
        icmp.settimeout(0.1)
        deadline = time.monotonic() + 60
        while time.monotonic() < deadline:
            with suppress(TimeoutError):
                icmp.sendto(ECHO_REQUEST, (destination, 0))
                while icmp.recvfrom(100)[1][0] != peer:
                    pass
                return
    sys.exit(f"{peer} does not answer a ping to {destination}")


def open_and_use(peer: str) -> None:
    try:
        set_flags(IFF_UP | IFF_MULTICAST)
    except OSError as error:
        if error.errno != errno.ENOMEM:
            raise
        set_flags(IFF_UP | IFF_MULTICAST)
    await_answer(peer, peer)
    await_answer(peer, ALL_HOSTS)
    set_flags(IFF_MULTICAST)


def main(injector: str, peer: str) -> None:
    directory = Path("/sys/kernel/debug", injector)

    def configure(settings: dict[str, object]) -> None:
        for name, value in settings.items():
            (directory / name).write_text(str(value))

    start, end = text_range("ipoib_rs")
    settings: dict[str, object] = {
        "times": 0,
        "interval": 1,
        "ignore-gfp-wait": "N",
        "verbose": 0,
        "stacktrace-depth": 10,
        "require-start": hex(start),
        "require-end": hex(end),
        "probability": 100,
    }
    if injector == "fail_page_alloc":
        settings["min-order"] = 0
    original: dict[str, object] = {name: (directory / name).read_text() for name in settings}
    configure(settings)

    counted = 0
    for nth in itertools.count(1):
        configure({"interval": counted + nth, "times": 1})
        open_and_use(peer)
        if int((directory / "times").read_text()):
            print(nth - 1)
            break
        # An interval of one is not counted.
        counted += nth if counted + nth > 1 else 0
    configure(dict(reversed(original.items())))


if __name__ == "__main__":
    main(*sys.argv[1:])

"""In the debug guest: adds a child of ib0 again and again, failing one allocation each time.

Prints how each attempt ended. Each of the first allocations, which include the driver's, is failed.
Registration makes many more, whose failures are undone in a few ways, so only some of those are.
"""

import errno
import itertools
import socket

from testing.fail_allocations import FAIL_NTH, FAILSLAB
from testing.replay_cni import ACK, CREATE, RTM_DELLINK, RTM_NEWLINK, ask, link, new_child


def add(request: bytes, nth: int) -> tuple[str, bool]:
    """The outcome, and whether there were that many allocations."""
    with FAIL_NTH.open("wb", 0) as fail, FAIL_NTH.open("rb", 0) as remaining:
        fail.write(b"%d" % nth)
        try:
            ask(RTM_NEWLINK, request, ACK | CREATE)
            outcome = "added"
        except OSError as error:
            outcome = errno.errorcode[error.errno or 0]
        unused = int(remaining.read(20))
        fail.write(b"0")
    return outcome, not unused


def main() -> None:
    settings = {"ignore-gfp-wait": "N", "verbose": "0"}
    original = {setting: (FAILSLAB / setting).read_text() for setting in settings}
    for setting, value in settings.items():
        (FAILSLAB / setting).write_text(value)
    for nth in itertools.chain(range(1, 70), itertools.count(70, 25)):
        outcome, was_reached = add(new_child("child", {}), nth)
        print(outcome, flush=True)
        if "child" in dict(socket.if_nameindex()).values():
            ask(RTM_DELLINK, link("child"))
        if not was_reached:
            break
    for setting, value in original.items():
        (FAILSLAB / setting).write_text(value)


if __name__ == "__main__":
    main()

"""The command line of scripts/vm."""

import argparse
import os
import re
import signal
import sys
from pathlib import Path

from . import Guest, GuestTimeoutError, Machine, VmError, build_image
from .foreground import PORTS, run_in_foreground

DEFAULT_TIMEOUT = 900
TIMED_OUT, FAILED = 124, 125


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def absolute(text: str) -> Path:
    return Path(os.path.abspath(text))


def directory(text: str) -> Path:
    if not Path(text).is_dir():
        raise argparse.ArgumentTypeError(f"{text} is not a directory")
    return absolute(text)


def pattern(text: str) -> str:
    try:
        return re.compile(text).pattern
    except re.PatternError as error:
        raise argparse.ArgumentTypeError(f"{text!r}: {error}") from None


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="scripts/vm",
        usage="%(prog)s [OPTION]... [CMD...]",
        description="Builds what changed, boots a guest, and runs CMD (or a shell) there as root, "
        "in the current directory. The checkout is read-only; modprobe loads its modules.",
        epilog=f"The exit status is CMD's, or {TIMED_OUT} after a timeout, or {FAILED} if the "
        "kernel reports a fault or the guest cannot run.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add(
        "--kernel",
        choices=("stock", "debug"),
        default="stock",
        help="Debian's own (the default), or one with KASAN, lockdep, kmemleak and KUnit",
    )
    processors = parser.add_mutually_exclusive_group()
    processors.add_argument(
        "--cpus", type=positive, default=Machine.cpus, metavar="N", help="default: %(default)s"
    )
    processors.add_argument(
        "--icount", action="store_true", help="one CPU, on which an instruction takes 1 ns"
    )
    add(
        "--memory",
        type=positive,
        default=Machine.memory_mib,
        metavar="MIB",
        help="default: %(default)s",
    )
    add(
        "--timeout",
        type=positive,
        metavar="SECONDS",
        help=f"for CMD; default: {DEFAULT_TIMEOUT}, and none for a shell",
    )
    add(
        "--share",
        type=directory,
        action="append",
        default=[],
        metavar="DIR",
        help="show DIR, writable, at the same path",
    )
    add("--writable-root", action="store_true", help="allow changes, which end with the guest")
    add(
        "--link",
        type=absolute,
        metavar="SOCKET",
        help="join eth0 to that of a second guest, which is given the same Unix socket",
    )
    add(
        "--expect-warning",
        type=pattern,
        action="append",
        default=[],
        metavar="REGEX",
        help="a kernel warning that must appear, and is then no failure",
    )
    add(
        "--append",
        action="append",
        default=[],
        metavar="ARGUMENT",
        help="add to the kernel's command line",
    )
    add("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    return parser.parse_args()


def run(options: argparse.Namespace) -> int:
    machine = Machine(
        cpus=options.cpus,
        memory_mib=options.memory,
        icount=options.icount,
        shares=sorted(options.share),
        writable_root=options.writable_root,
        link=options.link,
        kernel_arguments=options.append,
    )
    command = options.command[1:] if options.command[:1] == ["--"] else options.command
    timeout = options.timeout or (DEFAULT_TIMEOUT if command else None)
    with build_image(options.kernel) as image, Guest(image, machine, PORTS) as guest:
        status = run_in_foreground(guest, command, timeout)
        guest.check_log(options.expect_warning)
        guest.audit()
    return status


def main() -> int:
    # End as any filter does when its reader has gone. QEMU dies with this process.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    try:
        return run(parse_arguments())
    except VmError as error:
        print(f"scripts/vm: {error}", file=sys.stderr)
        return TIMED_OUT if isinstance(error, GuestTimeoutError) else FAILED
    except KeyboardInterrupt:
        return 128 + signal.SIGINT


sys.exit(main())

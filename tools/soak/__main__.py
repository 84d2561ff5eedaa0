"""The command line of scripts/soak."""

import argparse
import functools
import math
import random
import signal
import sys
from dataclasses import replace

from testing.harness.bounced import Bounced
from testing.harness.fabric import Fabric
from testing.harness.roce import SoftRoce
from testing.harness.testbed import DEBUG_MACHINE, Testbed
from vm import VmError, build_image

from .run import soak

FABRICS: dict[str, type[Fabric]] = {"roce": SoftRoce, "ib": Bounced}
SEEDS = range(1 << 32)

say = functools.partial(print, flush=True)


def minutes(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"must be more than 0, not {text}")
    return float(text)


def seed(text: str) -> int:
    if int(text) not in SEEDS:
        raise argparse.ArgumentTypeError(f"must be from 0 to {SEEDS[-1]}, not {text}")
    return int(text)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="scripts/soak",
        description="Changes everything about the interfaces under checked traffic, on the debug "
        "kernel. Stops at the first kernel report, hang or corrupt byte.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--seed", type=seed, default=random.choice(SEEDS), metavar="N", help="default: random")
    add("--minutes", type=minutes, default=60, metavar="M", help="in all; default: %(default)s")
    add("--fabric", type=str.lower, choices=FABRICS, help="default: each, for half of the time")
    return parser.parse_args()


def run(testbed: Testbed, options: argparse.Namespace) -> None:
    names = [options.fabric] if options.fabric else list(FABRICS)
    for name in names:
        say(f"Soaking as with --seed {options.seed} --fabric {name}")
        seconds = 60 * options.minutes / len(names)
        say(soak(testbed.fabric(FABRICS[name]), options.seed, seconds, say))
        testbed.end_test()
    say("Unloading, and looking for leaks")
    testbed.close()


def main() -> int:
    options = parse_arguments()
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    try:
        with build_image("debug") as image:
            testbed = Testbed(image, replace(DEBUG_MACHINE, take_turns=False))
            try:
                run(testbed, options)
            except (VmError, AssertionError):
                print(*testbed.discard(), sep="\n", file=sys.stderr)
                raise
    except (VmError, AssertionError) as error:
        print(f"scripts/soak: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    say("No kernel report, hang, corrupt byte or leak.")
    return 0


sys.exit(main())

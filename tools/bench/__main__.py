"""The command line of scripts/bench."""

import argparse
import re
import signal
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from vm import CHECKOUT, VmError, build_image

from . import ipoib
from .chart import draw
from .profile import profile
from .results import DRIVERS, OURS, BenchError, Result, Run
from .rows import Row, select
from .runner import visit
from .tables import number, report

SUITES = {"ipoib": ipoib.ROWS}
PAGE = CHECKOUT / "Documentation/performance.md"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="scripts/bench",
        description="Measures the driver against its peers on Debian's kernel, in QEMU. "
        "Prints tables, and writes JSON and a chart.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("rows", nargs="*", type=str.lower, metavar="ROW", help="a name or a pattern, as 'tcp*'")
    add("--suite", type=str.lower, choices=SUITES, default="ipoib", help="default: %(default)s")
    add(
        "--driver",
        type=str.lower,
        choices=DRIVERS,
        action="append",
        help=f"may be repeated; default: all, and {OURS} for --profile",
    )
    add(
        "--output",
        type=Path,
        default=CHECKOUT / "build/bench",
        metavar="DIR",
        help="in the checkout; default: build/bench",
    )
    add("--check", action="store_true", help="fail unless every row meets its target")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--list", action="store_true", help="name the rows")
    add("--profile", action="store_true", help="show where the rows' instructions go")
    add("--publish", type=Path, metavar="JSON", help=f"put a run's figures into {PAGE.name}")
    return parser.parse_intermixed_args()


def chosen_rows(options: argparse.Namespace) -> list[Row]:
    rows = [row for row in SUITES[options.suite] if row.traffic or not options.profile]
    if options.profile and not options.rows:
        raise BenchError(f"--profile needs a row; choose from {', '.join(r.name for r in rows)}")
    wanted = options.driver or ([OURS] if options.profile else DRIVERS)
    rows = [
        replace(row, drivers=drivers)
        for row in select(rows, options.rows or ["*"])
        if (drivers := [driver for driver in row.drivers if driver in wanted])
    ]
    if not rows:
        raise BenchError(f"none of those rows runs on {' or '.join(wanted)}")
    return rows


def measure(rows: Sequence[Row]) -> Run:
    results = {row.name: Result(row.name, row.section, row.unit, row.target, {}) for row in rows}
    with build_image("stock") as image:
        for row, link in visit(image, rows):
            print(f"{row.name}, {link.driver}: ", end="", file=sys.stderr, flush=True)
            reading = row.measure(link)
            results[row.name].record(link.driver, reading)
            print(number(reading.value), row.unit, file=sys.stderr)
        return Run(f"Measured on Linux {image.release}, in QEMU.", list(results.values()))


def show_profiles(rows: Sequence[Row]) -> None:
    with build_image("stock") as image:
        for row, link in visit(image, rows):
            assert row.traffic
            print(f"## {row.name}\n\n{profile(row.traffic, link)}\n", flush=True)


def publish(run: Run) -> None:
    """Replaces all that follows the page's last heading."""
    method, heading, _ = re.split(r"(^## Figures\n)", PAGE.read_text(), flags=re.MULTILINE)
    PAGE.write_text(f"{method}{heading}\n{report(run)}\n")
    draw(run, PAGE.with_suffix(".svg"))


def benchmark(rows: Sequence[Row], stem: Path) -> Run:
    stem.parent.mkdir(parents=True, exist_ok=True)
    run = measure(rows)
    run.save(stem.with_suffix(".json"))
    draw(run, stem.with_suffix(".svg"))
    print(f"\n{report(run)}\n\nWrote {stem}.json and {stem}.svg.")
    return run


def execute(options: argparse.Namespace) -> None:
    rows = chosen_rows(options)
    if options.list:
        print(*(row.name for row in rows), sep="\n")
    elif options.profile:
        show_profiles(rows)
    elif options.publish:
        publish(Run.load(options.publish))
    else:
        shortfalls = benchmark(rows, options.output / options.suite).shortfalls()
        if options.check and shortfalls:
            raise BenchError("; ".join(f"{r.name}: {r.verdict().lower()}" for r in shortfalls))


def main() -> int:
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    try:
        execute(parse_arguments())
    except (BenchError, VmError, OSError, AssertionError) as error:
        print(f"scripts/bench: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return 0


sys.exit(main())

"""The command line of scripts/bench."""

import argparse
import random
import re
import signal
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from vm import CHECKOUT, VmError, build_image

from . import gang, ipoib, lnd, lustre, user
from .chart import draw
from .profile import profile
from .results import DRIVERS, OURS, BenchError, Result, Run
from .rows import Row, select
from .runner import visit
from .stage import Comparison, Stage
from .tables import number, report

COMPARISONS = "gang", "lnd"
PAGES = {"ipoib": "performance.md", "lnd": "lnd-performance.md", "gang": "gangs.md"}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="scripts/bench",
        description="Measures the modules against their peers on Debian's kernel, in QEMU. "
        "Prints tables, and writes JSON and a chart.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("rows", nargs="*", type=str.lower, metavar="ROW", help="a name or a pattern, as 'tcp*'")
    add("--suite", type=str.lower, choices=PAGES, default="ipoib", help="default: %(default)s")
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
    add(
        "--seed",
        type=int,
        default=random.randrange(1000, 1_000_000),
        metavar="N",
        help="the first of the gang suite's five; default: random",
    )
    add("--check", action="store_true", help="fail unless every row meets its target")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--list", action="store_true", help="name the rows")
    add("--profile", action="store_true", help="show where the rows' instructions go")
    add("--publish", type=Path, metavar="JSON", help="put a run's figures into its suite's page")
    return parser.parse_intermixed_args()


def chosen_rows(options: argparse.Namespace) -> list[Row]:
    rows = [row for row in ipoib.ROWS if row.traffic or not options.profile]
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


def comparisons(options: argparse.Namespace) -> list[Comparison]:
    if options.suite == "gang":
        return gang.rows(options.seed)
    return [*lnd.ROWS, *user.ROWS, *lustre.rows()]


def measure(rows: Sequence[Row]) -> Run:
    results = {row.name: Result(row.name, row.section, row.unit, row.target, {}) for row in rows}
    with build_image("stock") as image:
        for row, link in visit(image, rows):
            print(f"{row.name}, {link.driver}: ", end="", file=sys.stderr, flush=True)
            reading = row.measure(link)
            results[row.name].record(link.driver, reading)
            print(number(reading.value), row.unit, file=sys.stderr)
        return Run("ipoib", f"Measured on Linux {image.release}, in QEMU.", list(results.values()))


def compare(suite: str, rows: Sequence[Comparison]) -> Run:
    results = []
    with build_image("stock") as image, ExitStack() as held:
        stage = Stage(image, held)
        for row in rows:
            print(f"{row.name}: ", end="", file=sys.stderr, flush=True)
            readings = row.measure(stage)
            results.append(
                Result(row.name, row.section, row.unit, row.target, readings, row.ours, row.peer)
            )
            print(
                *(f"{it} {number(readings[it].value)}" for it in readings),
                row.unit,
                file=sys.stderr,
            )
        return Run(suite, f"Measured on Linux {image.release}, in QEMU.", results)


def show_profiles(rows: Sequence[Row]) -> None:
    with build_image("stock") as image:
        for row, link in visit(image, rows):
            assert row.traffic
            print(f"## {row.name}\n\n{profile(row.traffic, link)}\n", flush=True)


def publish(run: Run) -> None:
    """Replaces all that follows the page's last heading."""
    page = CHECKOUT / "Documentation" / PAGES[run.suite]
    method, heading, _ = re.split(r"(^## Figures\n)", page.read_text(), flags=re.MULTILINE)
    page.write_text(f"{method}{heading}\n{report(run)}\n")
    if run.suite not in COMPARISONS:
        draw(run, page.with_suffix(".svg"))


def conclude(run: Run, options: argparse.Namespace) -> None:
    saved = options.output / f"{run.suite}.json"
    run.save(saved)
    print(f"\n{report(run)}\n\nWrote {saved}.")
    if run.suite not in COMPARISONS:
        draw(run, saved.with_suffix(".svg"))
        print(f"Wrote {saved.with_suffix('.svg')}.")
    if options.check and (shortfalls := run.shortfalls()):
        raise BenchError("; ".join(f"{r.name}: {r.verdict().lower()}" for r in shortfalls))


def execute(options: argparse.Namespace) -> None:
    options.output.mkdir(parents=True, exist_ok=True)
    if options.publish:
        publish(Run.load(options.publish))
    elif options.suite in COMPARISONS:
        if options.profile or options.driver:
            raise BenchError("--profile and --driver are for the ipoib suite")
        chosen = select(comparisons(options), options.rows or ["*"])
        if options.list:
            print(*(row.name for row in chosen), sep="\n")
        else:
            conclude(compare(options.suite, chosen), options)
    elif options.list:
        print(*(row.name for row in chosen_rows(options)), sep="\n")
    elif options.profile:
        show_profiles(chosen_rows(options))
    else:
        conclude(measure(chosen_rows(options)), options)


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

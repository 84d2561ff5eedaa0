"""`make bench` measures, judges and refuses bad input. How fast anything is, is not tested."""

import shutil
import subprocess
from xml.etree import ElementTree

import pytest

from bench.chart import draw
from bench.ipoib import ROWS, SWEEP, WORKLOADS
from bench.results import IN_TREE, MET, MISSED, OURS, UNMEASURED, VETH, Reading, Result, Run, Target
from bench.tables import report
from vm import CHECKOUT


def bench(*arguments):
    command = ["scripts/bench", *arguments]
    return subprocess.run(command, cwd=CHECKOUT, capture_output=True, text=True)


def result(target, name="tcp4", section=WORKLOADS, **values):
    readings = {driver: Reading(value, {"doorbells": 0.5}) for driver, value in values.items()}
    return Result(name, section, "instructions/KiB", target, readings)


@pytest.mark.parametrize(
    ("target", "values", "verdict"),
    [
        (Target(ratio=2.5), {OURS: 400, IN_TREE: 1000}, MET),
        (Target(ratio=2.5), {OURS: 401, IN_TREE: 1000}, MISSED),
        (Target(ratio=2.5), {OURS: 400}, UNMEASURED),
        (Target(limit=0.07), {OURS: 0.07, IN_TREE: 1}, MET),
        (Target(limit=0.07), {OURS: 0.08}, MISSED),
        (Target(limit=0.07), {IN_TREE: 1}, UNMEASURED),
        (Target(), {OURS: 400}, ""),
    ],
)
def test_bench_verdict(target, values, verdict):
    judged = result(target, **values)
    assert judged.verdict() == verdict
    assert bool(Run("ipoib", "", [judged]).shortfalls()) == (verdict in (MISSED, UNMEASURED))


def test_bench_tables_and_chart_come_from_the_json(tmp_path):
    results = [
        result(Target(ratio=2.5), ipoib_rs=2000, ib_ipoib=5500),
        result(Target(), "sweep-tcp4-rate-128", SWEEP, ipoib_rs=1900),
    ]
    Run("ipoib", "Somewhere.", results).save(tmp_path / "run.json")
    run = Run.load(tmp_path / "run.json")
    cells = ["tcp4", "instructions/KiB", "2,000", "5,500", "2.75x", "2.5x", "met"]
    assert cells in [line.replace("|", " ").split() for line in report(run).splitlines()]
    draw(run, tmp_path / "run.svg")
    labels = {text.strip() for text in ElementTree.parse(tmp_path / "run.svg").getroot().itertext()}
    assert {"tcp4", "2.75x", "128"} <= labels


def test_bench_publishes_to_the_page_of_the_runs_own_suite(tmp_path):
    for directory in "tools/bench", "tools/testing", "tools/vm", "Documentation":
        shutil.copytree(CHECKOUT / directory, tmp_path / directory)
    Run("gang", "Somewhere.", [result(Target(), ipoib_rs=1)]).save(tmp_path / "run.json")
    publishing = ["python3", "-m", "bench", "--publish", tmp_path / "run.json"]
    subprocess.run(publishing, cwd=tmp_path / "tools", check=True)
    pages = (tmp_path / "Documentation").glob("*.md")
    assert [page.name for page in pages if "Somewhere." in page.read_text()] == ["gangs.md"]


def test_bench_selects_rows_in_any_case():
    assert bench("--list").stdout.split() == list(dict.fromkeys(row.name for row in ROWS))
    assert bench("--suite", "IPoIB", "--list", "TCP?").stdout.split() == ["tcp4", "tcp6"]


@pytest.mark.parametrize(
    ("arguments", "remedy"),
    [
        ("--suite nfs", "ipoib"),
        ("--suite gang --seed soon", "invalid int value: 'soon'"),
        ("--driver e1000", "ib_ipoib"),
        ("tcp5", "tcp4, tcp6"),
        ("--profile", "tcp4, tcp6"),
        ("--profile memory", "tcp4, tcp6"),
        ("--driver veth memory", "none of those rows runs on veth"),
        ("--publish README.md", "does not hold a run's results"),
    ],
)
def test_bench_explains_bad_input(arguments, remedy):
    done = bench(*arguments.split())
    assert done.returncode != 0
    assert remedy in done.stderr
    assert "Traceback" not in done.stderr


def test_bench_measures_and_checks(tmp_path):
    """Leaving ib_ipoib out fails the check of a ratio, whatever the figures are."""
    rows = "udp-64", "send-completions-udp-64"
    done = bench("--check", "--driver", OURS, "--driver", VETH, "--output", tmp_path, *rows)
    assert done.returncode == 1
    assert done.stderr.endswith("scripts/bench: udp-64: not measured\n")
    cost, completions = Run.load(tmp_path / "ipoib.json").results
    assert all(cost.readings[driver].value > 0 for driver in (OURS, VETH))
    assert "lost" not in cost.readings[OURS].events
    assert completions.readings[OURS].value == pytest.approx(1 / 16, rel=0.1)

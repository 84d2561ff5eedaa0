"""A pytest plugin that ends the run with what tests recorded, and `N passed, N failed`.

A skipped test has failed.
"""

import pytest

_passed: dict[str, bool] = {}
_figures: list[str] = []


def pytest_runtest_logreport(report: pytest.TestReport) -> None:
    _passed[report.nodeid] = _passed.get(report.nodeid, True) and report.passed
    if report.when == "call":
        _figures.extend(f"{report.head_line}: {value}" for _, value in report.user_properties)


def pytest_collectreport(report: pytest.CollectReport) -> None:
    if not report.passed:
        _passed[report.nodeid] = False


def pytest_sessionfinish(session: pytest.Session) -> None:
    if not all(_passed.values()):
        session.exitstatus = pytest.ExitCode.TESTS_FAILED


def pytest_unconfigure() -> None:
    passed = sum(_passed.values())
    print(*_figures, f"{passed} passed, {len(_passed) - passed} failed", sep="\n")

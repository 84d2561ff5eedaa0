"""The KUnit suites. The cases are listed from the source, so that none can vanish unnoticed."""

import re

import pytest

from vm import CHECKOUT


def cases_in_source():
    for path in sorted((CHECKOUT / "tests-kunit").rglob("*.rs")):
        _, *parts = re.split(r"#\[kunit_tests\((\w+)\)\]", path.read_text())
        for suite, body in zip(parts[::2], parts[1::2], strict=True):
            for case in re.findall(r"#\[test\].*?\bfn (\w+)", body, re.DOTALL):
                yield f"{suite}.{case}"


CASES = list(cases_in_source())


@pytest.fixture(scope="module")
def ktap(debug_testbed):
    guest = debug_testbed.empty_guest()
    guest.run("modprobe ipoib_rs_kunit; rmmod ipoib_rs_kunit")
    return "\n".join(guest.log())


@pytest.fixture
def verdicts(ktap, testbed):
    """By case. Asking for `testbed` has the kernel's log checked."""
    _, *parts = re.split(r"# Subtest: (\w+)", ktap)
    return {
        f"{suite}.{case}": verdict + directive
        for suite, body in zip(parts[::2], parts[1::2], strict=True)
        for verdict, case, directive in re.findall(r"  (ok|not ok) \d+ (\w+)(.*)", body)
    }


def test_kunit_runs_what_the_source_has(verdicts):
    assert CASES
    assert sorted(verdicts) == sorted(CASES)


@pytest.mark.parametrize("case", CASES)
def test_kunit(case, verdicts, ktap):
    assert verdicts[case] == "ok", ktap

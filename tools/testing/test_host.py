"""What needs no guest: the linters, and the tests that cargo runs."""

import re
import subprocess
import tomllib

import pytest

from vm import CHECKOUT


def run(*command):
    done = subprocess.run(command, cwd=CHECKOUT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize("linter", run("scripts/lint", "--list").split())
def test_lint(linter):
    run("scripts/lint", linter)


@pytest.mark.parametrize(
    "member", tomllib.loads((CHECKOUT / "Cargo.toml").read_text())["workspace"]["members"]
)
def test_cargo(member):
    output = run("cargo", "test", "--manifest-path", f"{member}/Cargo.toml")
    results = re.findall(r"test result: ok\. (\d+) passed; 0 failed; (\d+) ignored", output)
    assert sum(int(passed) for passed, _ in results) > 0
    assert sum(int(ignored) for _, ignored in results) == 0

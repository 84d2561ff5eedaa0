"""`make demo` runs, and believes only counters that bear it out."""

import subprocess

import pytest

from demo.proof import COUNTERS, DisprovedError, prove_rate
from vm import CHECKOUT


def make_demo(fabric):
    command = ["make", "demo", f"FABRIC={fabric}"]
    return subprocess.run(command, cwd=CHECKOUT, capture_output=True, text=True)


@pytest.mark.parametrize("name", ["RoCE", "ib"])
def test_demo_confirms_the_rate(name):
    done = make_demo(name)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "$ insmod ipoib_rs.ko tx_signal_rate=16" in done.stdout
    assert " 0% packet loss" in done.stdout
    assert "One completion per 16 sends: confirmed." in done.stdout


def test_demo_names_the_fabrics():
    done = make_demo("token-ring")
    assert done.returncode != 0
    assert "choose from" in done.stderr
    assert "roce" in done.stderr


@pytest.mark.parametrize(
    "values",
    [
        pytest.param((1600, 1600, 0, 0, 1600), id="every_send_signaled"),
        pytest.param((1600, 50, 0, 0, 50), id="every_32nd_signaled"),
        pytest.param((1600, 100, 0, 0, 99), id="completion_lost"),
        pytest.param((1600, 810, 800, 0, 810), id="mostly_forced"),
        pytest.param((0, 0, 0, 0, 0), id="no_traffic"),
    ],
)
def test_demo_rejects_other_rates(values):
    with pytest.raises(DisprovedError):
        prove_rate(dict(zip(COUNTERS, values, strict=True)), 16)

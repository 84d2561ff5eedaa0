"""A minute of `make soak`."""

import itertools
import subprocess

import pytest

from soak.churn import RoceChurn
from soak.run import soak
from vm import CHECKOUT

SEED = 1


@pytest.mark.long_on("roce")
def test_soak(fabric, record_property):
    record_property("figures", soak(fabric, SEED, seconds=30, say=print))


def test_soak_follows_its_seed(roce):
    def steps(seed):
        return list(itertools.islice(RoceChurn(roce, seed).steps(), 50))

    assert steps(1) == steps(1) != steps(2)


@pytest.mark.parametrize(
    "option", ["--seed=-1", "--seed=x", "--minutes=0", "--minutes=nan", "--fabric=ethernet"]
)
def test_soak_names_a_bad_option(option):
    done = subprocess.run([CHECKOUT / "scripts/soak", option], capture_output=True, text=True)
    assert done.returncode == 2
    assert option.split("=")[0] in done.stderr.splitlines()[-1]

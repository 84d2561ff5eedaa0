"""Fixtures for what is peculiar to InfiniBand, and to ib_hwsim."""

import pytest

from .infiniband import InfiniBand
from .probe import Pair
from .testbed import Testbed


@pytest.fixture
def infiniband(testbed: Testbed) -> InfiniBand:
    """As `fabric`, on InfiniBand alone."""
    return testbed.fabric(InfiniBand)


@pytest.fixture
def datagrams(infiniband: InfiniBand) -> Pair:
    return infiniband.datagram_pair()

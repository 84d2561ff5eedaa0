"""The fixtures; Documentation/testing.md says which to use when."""

from collections.abc import Generator, Iterator
from contextlib import ExitStack

import pytest

from vm import Guest, Machine, build_image

from .harness.bounced import Bounced
from .harness.fabric import Fabric
from .harness.infiniband import InfiniBand
from .harness.lnd import Lnd, lnds_of
from .harness.node import Node
from .harness.roce import SoftRoce
from .harness.testbed import DEBUG_MACHINE, Testbed

pytest_plugins = ["testing.harness.verdict", "testing.harness.hwsim_fixtures"]

FABRICS: dict[str, type[Fabric]] = {"roce": SoftRoce, "ib": InfiniBand}
FABRIC_FIXTURES = {
    "roce": {"roce", "roce_lnds", "roce_nodes"},
    "ib": {"bounced", "ib_fabric", "timed_infiniband"},
    "hwsim": {"infiniband"},
}
CONNECTED = {"connected_fabric", "ib_fabric", "roce_lnds", "roce_nodes", "timed_nodes"}
TESTBED = pytest.StashKey[Testbed]()


def _is_timed(item: pytest.Function) -> bool:
    return "timed_testbed" in item.fixturenames or bool(item.get_closest_marker("timed"))


def _testbed(kernel: str, machine: Machine) -> Iterator[Testbed]:
    with build_image(kernel) as image:
        testbed = Testbed(image, machine)
        yield testbed
        testbed.close()


def _lend(testbed: Testbed, request: pytest.FixtureRequest) -> Iterator[Testbed]:
    request.node.stash[TESTBED] = testbed
    yield testbed
    with ExitStack() as on_failure:
        on_failure.callback(testbed.discard)
        testbed.end_test()
        on_failure.pop_all()


@pytest.fixture(scope="session")
def debug_testbed() -> Iterator[Testbed]:
    yield from _testbed("debug", DEBUG_MACHINE)


@pytest.fixture(scope="session")
def icount_testbed() -> Iterator[Testbed]:
    yield from _testbed("stock", Machine(icount=True))


@pytest.fixture
def testbed(request: pytest.FixtureRequest) -> Iterator[Testbed]:
    name = "icount_testbed" if _is_timed(request.node) else "debug_testbed"
    yield from _lend(request.getfixturevalue(name), request)


@pytest.fixture
def timed_testbed(icount_testbed: Testbed, request: pytest.FixtureRequest) -> Iterator[Testbed]:
    yield from _lend(icount_testbed, request)


@pytest.fixture(params=FABRICS)
def fabric_kind(request: pytest.FixtureRequest) -> type[Fabric]:
    """In the debug guest, InfiniBand has real DMA, for the checkers to watch."""
    kind = FABRICS[request.param]
    return Bounced if kind is InfiniBand and not _is_timed(request.node) else kind


@pytest.fixture
def guest(testbed: Testbed) -> Guest:
    """The debug guest, with nothing in it."""
    return testbed.empty_guest()


@pytest.fixture
def fabric(testbed: Testbed, fabric_kind: type[Fabric]) -> Fabric:
    """Each kind of fabric in turn, with the driver not loaded."""
    return testbed.fabric(fabric_kind)


@pytest.fixture
def roce(testbed: Testbed) -> SoftRoce:
    """As `fabric`, for what is peculiar to RoCE."""
    return testbed.fabric(SoftRoce)


@pytest.fixture
def connected_fabric(testbed: Testbed, fabric_kind: type[Fabric]) -> Fabric:
    """The fabric under `nodes`."""
    return testbed.connected_fabric(fabric_kind)


@pytest.fixture
def nodes(connected_fabric: Fabric) -> list[Node]:
    """Three connected nodes. Leave them as they were, except that the signal rate is anyone's."""
    return connected_fabric.nodes


def _with_lnd(fabric: Fabric) -> Iterator[list[Lnd]]:
    fabric.guest.run("modprobe lnd_rs")
    yield lnds_of(fabric)
    if fabric.guest.alive:
        fabric.guest.run("[[ ! -e /sys/module/lnd_rs ]] || rmmod lnd_rs")


@pytest.fixture
def lnds(connected_fabric: Fabric) -> Iterator[list[Lnd]]:
    """`nodes` with lnd_rs loaded for this test, and no network yet."""
    yield from _with_lnd(connected_fabric)


@pytest.fixture
def roce_lnds(testbed: Testbed) -> Iterator[list[Lnd]]:
    """As `lnds`, on soft-RoCE alone."""
    yield from _with_lnd(testbed.connected_fabric(SoftRoce))


@pytest.fixture
def ib_lnds(ib_fabric: Fabric) -> Iterator[list[Lnd]]:
    """As `lnds`, on InfiniBand alone."""
    yield from _with_lnd(ib_fabric)


@pytest.fixture
def roce_nodes(testbed: Testbed) -> list[Node]:
    """As `nodes`, for what is peculiar to RoCE."""
    return testbed.connected_fabric(SoftRoce).nodes


@pytest.fixture
def timed_nodes(timed_testbed: Testbed, fabric_kind: type[Fabric]) -> list[Node]:
    """As `nodes`, on Debian's kernel, in a guest whose clock does not feel the host's load."""
    return timed_testbed.connected_fabric(fabric_kind).nodes


@pytest.fixture
def bounced(testbed: Testbed) -> Bounced:
    """As `infiniband`, with real DMA."""
    return testbed.fabric(Bounced)


@pytest.fixture
def ib_fabric(testbed: Testbed) -> Bounced:
    """As `connected_fabric`, for what is peculiar to InfiniBand."""
    return testbed.connected_fabric(Bounced)


@pytest.fixture
def timed_infiniband(timed_testbed: Testbed) -> InfiniBand:
    """As `infiniband`, in the guest of `timed_nodes`."""
    return timed_testbed.fabric(InfiniBand)


@pytest.fixture(params=[1, 16, 128], ids="rate{}".format)
def rate(request: pytest.FixtureRequest) -> int:
    """Every send signaled, the default, and the size of the ring."""
    return int(request.param)


def _fabric_of(item: pytest.Function) -> str:
    used = set(item.fixturenames)
    if "fabric_kind" in used:
        return str(item.callspec.params["fabric_kind"])
    return next((kind for kind, fixtures in FABRIC_FIXTURES.items() if used & fixtures), "")


def _batch_of(item: pytest.Function) -> str:
    """The tests of a batch run on one worker, so that no other makes the same guest or fabric."""
    if _is_timed(item):
        return "timed"
    if "testbed" in item.fixturenames:
        return _fabric_of(item) or "debug"
    return item.path.stem


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items: list[pytest.Function]) -> None:
    """Puts the tests that can share a guest and a fabric next to each other."""
    for item in items:
        if any(mark.args == (_fabric_of(item),) for mark in item.iter_markers("long_on")):
            item.add_marker("long")
        item.add_marker(pytest.mark.xdist_group(_batch_of(item)))
    items.sort(
        key=lambda it: (_batch_of(it), _fabric_of(it), CONNECTED.isdisjoint(it.fixturenames))
    )


@pytest.hookimpl(trylast=True)
def pytest_runtest_teardown(item: pytest.Function, nextitem: pytest.Function | None) -> None:
    """Stops the timed guest between uses, because it keeps a host CPU busy even while it idles."""
    was_timed = _is_timed(item) and TESTBED in item.stash
    if was_timed and nextitem and not _is_timed(nextitem):
        item.stash[TESTBED].close()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(
    item: pytest.Item,
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    if report.failed and report.when != "teardown" and (testbed := item.stash.get(TESTBED, None)):
        report.sections.append(("kernel log", "\n".join(testbed.discard())))
    return report

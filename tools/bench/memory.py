"""The kernel memory that an interface holds, found by taking it away."""

import re
import statistics
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from testing.harness.hwsim import Simulator
from vm import Guest

from .link import Link
from .results import Reading
from .workloads import Traffic

PAGE = 4096

# Frees are deferred by RCU and by page pools. Shrinking makes the slabs' counts exact.
SNAPSHOT = """
sleep 2
for cache in /sys/kernel/slab/*/shrink; do echo 1 >$cache; done
echo 1 >/proc/sys/vm/stat_refresh
printf '%s\\n' "$(</proc/zoneinfo)" "$(</proc/vmstat)" "$(</proc/slabinfo)"
echo ---
"""


def _used(snapshot: str) -> int:
    """Bytes of the kernel's, plus a constant: every page not accounted for, and slab objects."""
    assert "\nnr_free_pages " in snapshot
    elsewhere = "free_pages|slab_reclaimable|slab_unreclaimable|file_pages|anon_pages"
    pages = re.findall(rf"^(?:nr_(?:{elsewhere})| +count:) +(\d+)", snapshot, re.MULTILINE)
    objects = re.findall(r"^\S+ +(\d+) +\d+ +(\d+) .*: tunables", snapshot, re.MULTILINE)
    return sum(int(count) * int(size) for count, size in objects) - PAGE * sum(map(int, pages))


def freed_by(guest: Guest, script: str) -> int:
    """The bytes of kernel memory that go with a script that prints nothing."""
    # One script does it all, so that the page cache and the processes stay as they are.
    _, before, after, _ = guest.run(f"{SNAPSHOT * 2} {script} {SNAPSHOT}").split("---")
    return _used(before) - _used(after)


def _module_alone(guest: Guest, module: str) -> int:
    guest.run(f"modprobe {module}")
    return freed_by(guest, f"rmmod {module}")


@contextmanager
def _unplugged(simulator: Simulator) -> Iterator[None]:
    assert simulator.manager.configuration
    partitions, options = simulator.manager.configuration
    simulator.manager.stop()
    for hca in simulator.hcas:
        hca.set(plugged=0)
    yield
    for hca in simulator.hcas:
        hca.set(plugged=1)
    simulator.manager.start(partitions, None, **options)
    simulator.await_active()


def interface_kib(traffic: Sequence[Traffic], link: Link) -> Reading:
    """The mean of the sender's and the receiver's, with its queues. It ends the link."""
    for workload in traffic:
        workload.send(link)
    guest = link.near.guest
    with_interfaces = freed_by(guest, f"rmmod {link.driver}")
    assert link.simulator
    with _unplugged(link.simulator):
        # The median, since a late free of anything else would count as the module's.
        module_alone = statistics.median(_module_alone(guest, link.driver) for _ in range(3))
    return Reading((with_interfaces - module_alone) / 2 / 1024)

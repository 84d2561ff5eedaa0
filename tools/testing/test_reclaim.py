"""A file system may need the link to free memory, so the link must not wait for a file system."""

import re
from contextlib import contextmanager
from pathlib import Path

import pytest

from vm import Guest, Machine, build_image

from .harness.connected import use_connected_mode
from .harness.hwsim import DEBUGFS
from .harness.infiniband import InfiniBand
from .harness.polling import eventually

TRACING = "/sys/kernel/tracing"


@contextmanager
def allocations_that_may_write_back(guest):
    """Fills a list with their stacks, for workers. Lockdep takes fs_reclaim for each of them."""
    instance = f"{TRACING}/instances/reclaim"
    guest.run(f"""
        [[ -d {TRACING}/instances ]] || mount -t tracefs tracefs {TRACING}
        mkdir {instance}; cd {instance}
        echo 1 >options/stacktrace; echo 1 >options/sym-offset
        echo 'name == "fs_reclaim" && comm ~ "kworker*"' >events/lock/lock_acquire/filter
        echo 1 >events/lock/lock_acquire/enable
    """)
    stacks = []
    yield stacks
    trace = guest.run(f"echo 0 >{instance}/tracing_on; cat {instance}/trace; rmdir {instance}")
    kept, written = re.search(r"entries-written: (\d+)/(\d+)", trace).groups()
    assert kept == written
    stacks += trace.split("<stack trace>")[1:]


@pytest.mark.long
def test_connecting_and_recovering_start_no_writeback(bounced):
    near, far = bounced.connect(recv_queue_size=16)
    hca = bounced.hca(near)
    use_connected_mode([near, far])
    with allocations_that_may_write_back(near.guest) as stacks:
        near.await_connection(far)
        # The first fails the connection, and the second the datagram queue pair.
        for target in far.ipv4, "198.51.100.255":
            hca.set(fail_send=1)
            near.run(f"ping -b -c 2 -i 0.2 -W 1 {target} || true")
            eventually(lambda: hca.get("fail_send"), lambda left: left == "0")
            near.await_connection(far)
        hca.set(cable=0)
        near.await_carrier(present=False)
        hca.set(cable=1)
        near.await_connection(far)
    assert any("[ib_cm]" in stack for stack in stacks), "the core's own allocations show"
    assert [stack for stack in stacks if "[ipoib_rs]" in stack] == []


@pytest.mark.long
def test_nfs_writes_back_under_memory_pressure():
    script = Path(__file__).with_name("nfs_writeback.sh")
    with build_image("stock") as image, Guest(image, Machine(icount=True, memory_mib=384)) as guest:
        fabric = InfiniBand(guest)
        fabric.restore()
        client, server = fabric.connect()
        use_connected_mode([client, server])
        hca = fabric.hca(client)
        arguments = f"{server.name} {server.ipv4} {client.name} {DEBUGFS}/{hca.name}/cable"
        before = hca.counters()
        dirty_kib, reclaimed = map(int, guest.run(f"bash {script} {arguments}").split())
        assert min(dirty_kib, reclaimed) > 1000
        sent = hca.counters() - before
        assert sent["tx_bytes"] / sent["tx_messages"] > 4096, "too long for datagrams"
        guest.check_log()

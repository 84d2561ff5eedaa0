"""Loading ib_hwsim: its settings, its size, and failures on the way."""

from errno import EINVAL, EOPNOTSUPP
from pathlib import Path

import pytest

from vm import Guest, Machine, build_image

from .harness.connected import use_connected_mode
from .harness.fabric import bring_up
from .harness.hwsim import DEBUGFS, Simulator
from .harness.infiniband import SimulatedFabric
from .harness.probe import GRH_SIZE, QKEY, Arrived, Send, Status


class Unusual(SimulatedFabric):
    def __init__(self, guest):
        super().__init__(guest, send_sges=1, inline_size=64, mtu=2048, srq=0, checksum=1)


@pytest.fixture
def unusual(testbed):
    return testbed.fabric(Unusual)


def test_limits(unusual):
    assert unusual.guest.run("cd /sys/module/ib_hwsim/parameters; echo $(<send_sges)") == "1"
    for options, error in ({"sges": 2}, EINVAL), ({"inline": 65}, EINVAL), ({"srq": 1}, EOPNOTSUPP):
        with pytest.raises(OSError, match=f"Errno {error}"):
            unusual.endpoint(unusual.hcas[0], 0, **options)
    near = unusual.endpoint(unusual.hcas[0], 0)
    near.activate()
    near.do("ah", lid=1)
    near.send(id=1, size=2048)
    near.send(id=2, size=2049)
    assert near.outcomes(2) == [(1, Status.SUCCESS), (2, Status.LOCAL_LENGTH)]


def test_inline_data_is_copied_by_the_post(unusual):
    near, far = unusual.datagram_pair(inline=64)
    far.receive()
    near.hca.set(stall_ms=100_000)
    near.store(b"original")
    assert near.try_send(Send.INLINE, qp=far.qp, qkey=QKEY, size=65) == (0, EINVAL)
    near.send_to(far, Send.INLINE, lkey=0)
    near.store(b"replaced")
    near.hca.set(stall_ms=0)
    far.poll(1)
    assert far.load(8, offset=GRH_SIZE) == b"original"
    assert near.hca.counters()["send_inline"] == 1


def internet_checksum(data):
    words = data + bytes(len(data) % 2)
    total = sum(int.from_bytes(words[at : at + 2]) for at in range(0, len(words), 2))
    while total >> 16:
        total = (total & 0xFFFF) + (total >> 16)
    return (total ^ 0xFFFF).to_bytes(2)


def test_checksum_offload_for_ipv6(unusual):
    """ib_ipoib, below, offloads only IPv4."""
    near, far = unusual.datagram_pair()
    addresses = bytes.fromhex("20010db8" + "00" * 11 + "01" + "20010db8" + "00" * 11 + "02")
    headers = bytes.fromhex("86dd0000 60000000 000b 11 40") + addresses
    udp = bytes.fromhex("1388 1389 000b"), b"odd"
    checksum = internet_checksum(addresses + bytes.fromhex("000b 0011") + bytes(2).join(udp))
    wrong, right = (headers + field.join(udp) for field in (b"??", checksum))
    before = near.hca.counters()
    near.store(wrong)
    far.receive(count=3)
    near.hca.set(corrupt_send="1 after 1")
    near.send_to(far, size=len(wrong))
    near.send_to(far, Send.CHECKSUM, size=len(wrong), count=2)
    assert [found.flags for found in far.poll(3)] == [0, 0, Arrived.CHECKSUM_OK]
    assert far.load(len(right), offset=GRH_SIZE) == right
    assert (near.hca.counters() - before)["send_checksummed"] == 2


def test_in_tree_driver_with_checksum_offload_and_no_srq(unusual):
    near, far, _ = unusual.nodes
    unusual.load_in_tree_driver([near, far], recv_queue_size=64)
    bring_up([near, far])
    # The far end's stack checks what the adapter computed, and the near end trusts the adapter.
    assert "tx-checksumming: on" in near.run("ethtool -k ib0")
    far.run("ethtool -K ib0 rx off tx off")
    near.exchange(far)
    near.run(f"traffic tcp {far.name} {far.ipv4} --kib 256")

    use_connected_mode([near, far])
    near.run(f"traffic tcp {far.name} {far.ipv4} --kib 512")
    queues = [qp["recvs"] for qp in unusual.hca(far).qps().values() if qp["type"] == "Reliable"]
    assert any(int(posted) > 0 for posted in queues)


def test_bad_settings_are_explained(guest):
    for setting, advice in [
        ("hcas=0", "hcas must be from 1 to 64, not 0"),
        ("delay_us=-1", "delay_us must be from 0 to 100000, not -1"),
        ("mtu=1500", "mtu must be 256, 512, 1024, 2048 or 4096, not 1500"),
    ]:
        assert "Invalid argument" in guest.attempt(f"modprobe ib_hwsim {setting}").stderr
        assert advice in "\n".join(guest.log())


def test_an_open_file_keeps_the_module(guest):
    with Simulator(guest, hcas=1):
        assert "in use" in guest.attempt(f"rmmod ib_hwsim 3<{DEBUGFS}/time").stderr


@pytest.mark.long
def test_failed_allocations_leak_nothing(guest):
    """The scan at the end of the run would find the leak."""
    script = Path(__file__).with_name("fail_allocations.py")
    command = f"modprobe ib_core; python3 {script} $(modinfo -n ib_hwsim) ib_hwsim hcas=1"
    *failures, last = guest.run(command, timeout=900).split()
    assert last == "loaded"
    assert failures.count("ENOMEM") >= 15
    # The failures reach the verbs that the core calls during registration.
    log = "\n".join(guest.log())
    for thing in "PD", "CQ", "QP0", "QP1":
        assert f"Couldn't create ib_mad {thing}" in log


def test_33_adapters():
    with build_image("stock") as image, Guest(image, Machine()) as guest:
        with Simulator(guest, hcas=33) as simulator:
            simulator.bring_up()
            guest.run("""
                modprobe ib_ipoib recv_queue_size=8
                ip netns add far
                for n in {0..31}; do echo "link set ib$n up"; done | ip -batch -
                ip link set ib32 netns far up
                ip address add 198.51.100.1/24 dev ib0
                ip -n far address add 198.51.100.2/24 dev ib32
                ping -c 1 -w 60 198.51.100.2
            """)
            # The broadcast that resolves the address reaches every port.
            listener = simulator.hcas[31]
            before = listener.counters()
            guest.start("ip netns exec far ping -b -i 0.2 198.51.100.255")
            listener.await_count("rx_messages", before)
        guest.check_log()


def test_real_dma_through_bounce_buffers(bounced):
    """Dismantling the fabric checks that nothing stays mapped."""
    near, far = bounced.datagram_pair()
    near.store(b"synced")
    near.store(b"stale!", unsynced=1)
    far.receive()
    near.send_to(far, size=6)
    far.poll(1)
    assert far.load(6, offset=GRH_SIZE, unsynced=1) == bytes(6)
    assert far.load(6, offset=GRH_SIZE) == b"synced"
    for endpoint in near, far:
        endpoint.do("close")

    here, there, _ = bounced.nodes
    bounced.load_in_tree_driver([here, there], recv_queue_size=32)
    bring_up([here, there])
    here.run(f"traffic tcp {there.name} {there.ipv4} --kib 256")

"""Any value is safe, and the one in effect is shown."""

import pytest

NAMES = "tx_signal_rate", "send_queue_size", "recv_queue_size"


def in_effect(guest):
    values = guest.run(f"cd /sys/module/ipoib_rs/parameters; cat {' '.join(NAMES)}")
    return tuple(map(int, values.split()))


@pytest.mark.timed
def test_defaults(fabric):
    node = fabric.nodes[0]
    fabric.load_driver()
    assert in_effect(fabric.guest) == (16, 128, 256)
    assert node.rate() == 16


@pytest.mark.parametrize(
    ("given", "effective"),
    [
        ((0, 0, 0), (1, 128, 2)),
        ((-4, -4, -4), (1, 128, 2)),
        ((2000000000, 2000000000, 2000000000), (8192, 8192, 8192)),
        ((2000000000, 128, 256), (128, 128, 256)),
        ((17, 129, 3), (32, 256, 4)),
    ],
    ids=lambda values: "_".join(map(str, values)),
)
def test_values_are_clamped_then_rounded(guest, given, effective):
    settings = " ".join(f"{name}={value}" for name, value in zip(NAMES, given, strict=True))
    guest.run(f"modprobe ipoib_rs {settings}")
    assert in_effect(guest) == effective
    guest.run("rmmod ipoib_rs")


@pytest.mark.parametrize(("value", "rate"), [(0, 1), (2000000000, 8192)])
def test_extreme_values_carry_traffic(timed_testbed, fabric_kind, value, rate):
    near, far = timed_testbed.fabric(fabric_kind).connect(**dict.fromkeys(NAMES, value))
    assert near.rate() == rate
    near.run(f"traffic flood {far.ipv4} --count 9000")
    assert near.settled_counters()["tx_packets"] > 8192
    near.run(f"traffic udp {far.name} {far.ipv4} --sizes 100 --rounds 10")


def test_value_that_is_no_number_is_refused(guest):
    assert guest.attempt("modprobe ipoib_rs tx_signal_rate=often").status != 0
    assert any("tx_signal_rate" in line for line in guest.log())


def test_ethtool_clamps_then_rounds(timed_nodes):
    node, other, _ = timed_nodes
    other.set_rate(8)
    for given, effective in (0, 1), (3, 4), (129, 128), (17, 32), (2000000000, 128):
        node.set_rate(given)
        assert node.rate() == effective
    assert other.rate() == 8

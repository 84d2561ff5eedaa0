"""What cannot be delivered or sent is dropped, and counted under its cause."""

import pytest

from .harness.fabric import MTU
from .harness.wire import BROADCAST, IPV4, UNKNOWN_TYPE, header, send_raw

RX_CAUSES = "rx_runts", "rx_oversized", "rx_unknown_type", "rx_no_memory"
TX_CAUSES = "tx_unresolved", "tx_oversized", "tx_unknown_type", "tx_no_memory", "tx_link_down"
MALFORMED = {
    "rx_runts": [b"\x08", b"\x08\x00\x00"],
    "rx_oversized": [header(IPV4) + bytes(MTU + 1), header(IPV4) + bytes(MTU + 64)],
    "rx_unknown_type": [header(UNKNOWN_TYPE) + bytes(100), header(0) + bytes(100)],
}


@pytest.mark.parametrize("cause", MALFORMED)
def test_malformed_datagram(connected_fabric, cause):
    sender, receiver, _ = connected_fabric.nodes
    before = receiver.counters()
    # The last is as large as may be. It shows that the others have been dealt with.
    connected_fabric.inject(sender, receiver, *MALFORMED[cause], header(IPV4) + bytes(MTU))
    change = receiver.await_count("rx_packets", since=before)
    assert change.nonzero("rx_packets", "rx_dropped", *RX_CAUSES) == {
        "rx_packets": 1,
        "rx_dropped": 2,
        cause: 2,
    }


@pytest.mark.long
def test_dropped_datagrams_give_their_buffers_back(fabric):
    sender, receiver = fabric.connect(recv_queue_size=8)
    for cause, payloads in MALFORMED.items():
        for _ in range(2):
            before = receiver.counters()
            fabric.inject(sender, receiver, *payloads * 2)
            assert receiver.await_count(cause, since=before, amount=4)["rx_dropped"] == 4
    sender.exchange(receiver)


def test_unknown_type_is_not_sent(nodes):
    sender = nodes[0]
    before = sender.counters()
    send_raw(sender, BROADCAST + header(UNKNOWN_TYPE) + bytes(100))
    change = sender.await_count("tx_dropped", since=before)
    assert change.nonzero("tx_posted", "tx_dropped", *TX_CAUSES) == {
        "tx_dropped": 1,
        "tx_unknown_type": 1,
    }


def test_unreachable_destination_does_not_block_others(fabric):
    near, far = fabric.connect()
    gone = far.hardware_address()[:-1] + b"\x63"
    near.ip(f"neighbour add 198.51.100.99 lladdr {gone.hex(':')} dev ib0")
    before = near.counters()
    near.run("traffic flood 198.51.100.99 --count 200")
    near.exchange(far)
    change = near.await_count("tx_unresolved", since=before, amount=200)
    assert change.nonzero("qp_recoveries", "tx_dropped", *TX_CAUSES) == {
        "tx_dropped": 200,
        "tx_unresolved": 200,
    }

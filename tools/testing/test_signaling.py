"""One completion for every N sends, and the exceptions to that."""

import time

import pytest


def flood(sender, receiver, options):
    before = sender.settled_counters()
    sender.run(f"traffic flood {receiver.ipv4} {options}")
    return sender.settled_counters() - before


def test_counters_account_for_every_request(nodes, rate):
    sender, receiver, _ = nodes
    sender.set_rate(rate)
    change = flood(sender, receiver, "--count 400")
    assert change["tx_packets"] == 400
    assert change["tx_posted"] == 400 + change["tx_gap_markers"]
    assert change["tx_completions"] == change["tx_signaled"] >= 400 // rate
    periodic = change["tx_signaled"] - change["tx_forced_signals"] - change["tx_gap_markers"]
    assert 0 <= periodic <= 400 // rate


def test_full_ring_stops_the_queue_and_wakes_it(timed_nodes):
    sender, receiver, _ = timed_nodes
    sender.set_rate(128)
    change = flood(sender, receiver, "--count 15 --burst 60")
    assert change["tx_packets"] == 900
    assert change["tx_queue_wakes"] == change["tx_queue_stops"] > 0


def test_sustained_load_completes_once_in_n(timed_nodes, rate, record_property):
    sender, receiver, _ = timed_nodes
    sender.set_rate(rate)
    change = flood(sender, receiver, "--count 10000")
    packets, completions, forced = (
        change[name] for name in ("tx_packets", "tx_completions", "tx_forced_signals")
    )
    record_property("figures", f"{packets} packets, {completions} completions, {forced} forced")
    assert packets >= 5000
    assert completions - forced <= 1.1 * packets / rate
    # Only a full ring forces a signal here, and it is half empty before it fills again.
    assert forced <= packets / 64 + 1


def test_one_doorbell_per_burst(timed_nodes):
    sender, receiver, _ = timed_nodes
    sender.set_rate(16)
    # First the stack cuts the bursts up, and marks them with xmit_more; then the driver does.
    for offload in "off", "on":
        sender.run(f"ethtool -K ib0 tx-udp-segmentation {offload}")
        change = flood(sender, receiver, "--count 3 --burst 32")
        assert change["tx_packets"] == 96
        assert change["tx_doorbells"] - change["tx_gap_markers"] == 3


def test_receive_buffers_are_posted_in_chains(timed_nodes):
    sender, receiver, _ = timed_nodes
    before = receiver.counters()
    flood(sender, receiver, "--count 15 --burst 60")
    change = receiver.counters() - before
    assert change["rx_packets"] > 256
    assert 0 < change["rx_doorbells"] <= change["rx_packets"] / 4


@pytest.mark.timed
def test_rate_changes_under_traffic(nodes):
    near, far, _ = nodes
    stream = near.start(f"""sh -ec '
        until [ -e /run/enough ]; do traffic tcp {far.name} {far.ipv4} --kib 300; done
        rm /run/enough'
    """)
    for rate in 128, 1, 64, 2, 16:
        near.set_rate(rate)
        near.await_count("tx_packets", since=near.counters(), amount=130)
        assert near.rate() == rate
    near.guest.run("touch /run/enough")
    stream.output()


def test_idle_interface_posts_nothing(nodes):
    near, far, _ = nodes
    near.set_rate(16)
    near.exchange(far)
    before = near.settled_counters()
    time.sleep(1)
    assert not (near.counters() - before).nonzero("tx_", "rx_")

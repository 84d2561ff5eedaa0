"""The module or the adapter goes away under traffic, and comes back."""

from .harness.fabric import bring_up


def flood_both_ways(near, far):
    near.set_rate(128)
    for sender, receiver in (near, far), (far, near):
        sender.start(f"traffic flood {receiver.ipv4} --size 1000")
    near.await_count("rx_packets", since=near.counters(), amount=50)
    far.await_count("rx_packets", since=far.counters(), amount=50)


def test_rmmod_under_traffic(fabric):
    near, far = fabric.connect()
    flood_both_ways(near, far)
    fabric.unload_driver()
    fabric.guest.kill_jobs()
    assert "ib0" not in near.links() | far.links()
    assert not [line for line in near.log() if "did not complete" in line]

    fabric.load_driver()
    bring_up([near, far])
    near.exchange(far)


def test_port_removal_under_traffic(fabric):
    near, far = fabric.connect()
    flood_both_ways(near, far)
    fabric.remove_port(near)
    fabric.guest.kill_jobs()
    assert "ib0" not in near.links()
    assert not [line for line in near.log() if "did not complete" in line]

    fabric.add_port(near)
    bring_up([near])
    far.ip("neighbour flush dev ib0")
    near.exchange(far)

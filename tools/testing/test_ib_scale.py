"""Many destinations: the cost of a packet, the limits on waiting, and ageing.

These are in the timed guest, where a nanosecond is an instruction and waiting is free. Minutes can
pass there between two commands, so each measurement is one script.
"""

from ipaddress import IPv6Address

import pytest

from .harness.hwsim import DEBUGFS
from .harness.subnet import paths_file, querying_members

NEIGHBOURS, FIRST_NEIGHBOUR = 10_000, IPv6Address("2001:db8::1:0")
GROUPS, FIRST_GROUP = 1000, IPv6Address("ff05::1:0")


def add_neighbours(node, peer, count):
    """Gives each a GID of its own, all on the peer's port, which drops what it gets for them.

    OpenSM finds a link-local GID by its GUID alone, so the GIDs differ in the bits of the prefix
    that it ignores. To the driver each is a destination, with its own query and address handle.
    """
    address = peer.hardware_address().hex(":").split(":")
    lladdr = ":".join([*address[:10], "%02x", "%02x", *address[12:]])
    node.guest.run(f"""
        awk 'BEGIN {{ for (n = 1; n <= {count}; n++)
            printf "neighbour add {str(FIRST_NEIGHBOUR)[:-1]}%x lladdr {lladdr} dev ib0\\n",
                n - 1, n / 256, n % 256 }}' | {node.inside("ip -batch -")}
    """)


def spread(node, first, addresses, count, pause_us=0):
    options = f"--addresses {addresses} --count {count} --pause-us {pause_us}"
    return node.inside(f"traffic spread {first} {options}")


def counter(node, name):
    return node.inside(f"ethtool -S ib0 | sed -n 's/ *{name}: //p'")


def measure(guest, **steps):
    """Runs the scripts as one, and returns the number that each printed, if any."""
    script = "\n".join(f"value=$({step}); echo {name} $value" for name, step in steps.items())
    rows = (line.split() for line in guest.run(script, timeout=1800).splitlines())
    return {row[0]: int(row[1]) for row in rows if row[1:]}


def test_cost_stays_flat_and_memory_comes_back(timed_infiniband, record_property):
    fabric = timed_infiniband
    near, far = fabric.connect()
    add_neighbours(near, far, NEIGHBOURS)
    slab = "awk 'NR > 2 && /^kmalloc/ { sum += $2 * $4 } END { print sum }' /proc/slabinfo"
    balance = "/ahs_created/ { n += $2 } /ahs_destroyed/ { n -= $2 } END { print n }"
    handles = f"awk '{balance}' {DEBUGFS}/{fabric.hca(near).name}/counters"
    paths = f"wc -l <{paths_file(fabric, near)}"
    members = f"{querying_members(fabric)} | grep -c 'MGID.*::1:[0-9a-f]*$' || true"
    to_one_neighbour = spread(near, FIRST_NEIGHBOUR, 1, 2000)
    to_one_group = spread(near, FIRST_GROUP, 1, 2000)

    def warm_up(first, addresses):
        return f"{spread(near, first, addresses, addresses, pause_us=2000)} >/dev/null; sleep 1"

    found = measure(
        fabric.guest,
        find_one=f"{warm_up(FIRST_NEIGHBOUR, 1)}; {warm_up(FIRST_GROUP, 1)}",
        one_neighbour=to_one_neighbour,
        one_group=to_one_group,
        slab_before=slab,
        find_all=f"{warm_up(FIRST_NEIGHBOUR, NEIGHBOURS)}; {warm_up(FIRST_GROUP, GROUPS)}",
        slab_full=slab,
        paths_full=paths,
        members_full=members,
        all_neighbours=spread(near, FIRST_NEIGHBOUR, NEIGHBOURS, NEIGHBOURS),
        all_groups=spread(near, FIRST_GROUP, GROUPS, 2 * GROUPS),
        dropped=counter(near, "tx_dropped"),
        paths_young=f"sleep 290; {paths}",
        # One neighbour stays in use.
        lookups=counter(near, "path_lookups"),
        age=f"{spread(near, FIRST_NEIGHBOUR, 1, 32, pause_us=10_000_000)} >/dev/null",
        lookups_old=counter(near, "path_lookups"),
        paths_old=paths,
        handles_old=handles,
        members_old=members,
        # The stack has a neighbour for each group, too.
        slab_old=f"{near.inside('ip neighbour flush dev ib0 nud noarp')}; sleep 1; {slab}",
    )
    record_property("figures", found)
    assert found["dropped"] == 0
    assert min(found["paths_full"], found["paths_young"]) >= NEIGHBOURS + GROUPS
    assert found["members_full"] == GROUPS
    assert found["all_neighbours"] < 1.25 * found["one_neighbour"]
    assert found["all_groups"] < 1.25 * found["one_group"]

    assert (found["paths_old"], found["members_old"]) == (1, 0)
    assert found["lookups_old"] == found["lookups"]
    assert found["handles_old"] < 10
    growth = found["slab_full"] - found["slab_before"]
    assert found["slab_old"] - found["slab_before"] < growth / 5


@pytest.mark.parametrize(
    ("destinations", "waiting"),
    [(1, 256), (16, 2048), (3000, 1024)],
    ids=["for_one", "in_all", "look_ups"],
)
def test_packets_that_wait_for_a_path_are_bounded(timed_infiniband, destinations, waiting):
    near, far = timed_infiniband.connect()
    add_neighbours(near, far, destinations)
    sent = 3000
    found = measure(
        near.guest,
        silence=timed_infiniband.manager.hca.setting(cable=0),
        send=spread(near, FIRST_NEIGHBOUR, destinations, sent),
        at_once=counter(near, "tx_unresolved"),
        later=f"sleep 30; {counter(near, 'tx_unresolved')}",
        failures=counter(near, "path_failures"),
    )
    assert (found["at_once"], found["later"]) == (sent - waiting, sent)
    assert found["failures"] == min(destinations, waiting)
    near.exchange(far)

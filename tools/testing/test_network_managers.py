"""NetworkManager and systemd-networkd, unmodified, activate a profile with a partition."""

import json

import pytest

from vm import Disk, Machine, build_image

from .harness.hwsim import DEFAULT_PARTITION
from .harness.site import ADAPTERS, Site, writing

PARTITIONS = f"{DEFAULT_PARTITION} Storage=0x0001, ipoib: ALL=full;"
ADDRESS, PEER = "192.0.2.1", "192.0.2.2"


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """ib0 is the client's. Its peer has an address in the partition alone."""
    machine = Machine(cpus=1, disk=Disk(tmp_path_factory.mktemp("site") / "disk"))
    with build_image("stock") as image, Site(image, machine) as site:
        site.guest.run(f"modprobe ipoib_rs; modprobe ib_hwsim hcas={ADAPTERS}")
        site.start_manager(PARTITIONS)
        site.node(2, "ib1").ip(
            "link add storage link ib0 type ipoib pkey 0x8001",
            f"address add {PEER}/24 dev storage",
            "link set storage up",
        )
        yield site


def check_partition(site, name):
    """Returns the link's IPoIB attributes."""
    site.guest.run(f"until ping -c 1 -W 1 {PEER}; do sleep 0.5; done")
    (link,) = json.loads(site.guest.run(f"ip -json -details address show {name}"))
    assert (link["link"], link["linkinfo"]["info_data"]["key"]) == ("ib0", "0x8001")
    assert ADDRESS in [address["local"] for address in link["addr_info"]]
    return link["linkinfo"]["info_data"]


@pytest.mark.long
def test_network_manager_activates_a_partition(site):
    """It finds the port by its hardware address, and writes `mode` on each activation."""
    site.guest.run(f"""
        systemctl start NetworkManager
        add() {{ nmcli connection add type infiniband autoconnect no ipv6.method disabled "$@"; }}
        add con-name port mac $(</sys/class/net/ib0/address) transport-mode connected \\
            ip4 198.51.100.1/24
        add con-name storage ifname ib0.8001 parent ib0 p-key 0x8001 ip4 {ADDRESS}/24
        nmcli --wait 170 connection up port
        nmcli --wait 170 connection up storage
    """)
    check_partition(site, "ib0.8001")
    site.guest.run("""
        [[ $(</sys/class/net/ib0/mode) == connected ]]
        ping -c 1 -W 60 198.51.100.2
        nmcli connection delete storage port
        while [[ -e /sys/class/net/ib0.8001 ]]; do sleep 0.2; done
        systemctl stop NetworkManager
    """)


@pytest.mark.long
def test_networkd_activates_a_partition(site):
    profile = {
        "/etc/systemd/network/port.network": """
            [Match]
            Name=ib0
            Type=infiniband
            [Network]
            Address=198.51.100.1/24
            LinkLocalAddressing=no
            IPoIB=storage
        """,
        # With an address of networkd's making, a child gets carrier from neither driver.
        "/etc/systemd/network/storage.netdev": """
            [NetDev]
            Name=storage
            Kind=ipoib
            MACAddress=none
            [IPoIB]
            PartitionKey=0x8001
            Mode=datagram
            IgnoreUserspaceMulticastGroups=yes
        """,
        "/etc/systemd/network/storage.network": f"""
            [Match]
            Name=storage
            [Network]
            Address={ADDRESS}/24
            LinkLocalAddressing=no
        """,
    }
    site.guest.run(f"""
        {writing(profile)}
        systemctl start systemd-networkd
        /usr/lib/systemd/systemd-networkd-wait-online --timeout=170 -i ib0 -i storage
    """)
    assert check_partition(site, "storage")["umcast"] == "0001"
    site.guest.run("systemctl stop systemd-networkd{.socket,}; ip link delete storage")

"""The usual clients of an IPoIB interface, unmodified."""

import re
import shlex

from .harness.polling import eventually

LEASED = "198.51.100.77"
# With /sys read-only, as in a container, networkd does not wait for udev.
NETWORKD = """
mount -o remount,bind,ro /sys
mount -t tmpfs -o mode=755 tmpfs /run
mkdir -p /run/systemd/network
printf '%032d\\n' 1 >/run/machine-id
mount --bind /run/machine-id /etc/machine-id
printf '%s\\n' [Match] Name=ib0 [Network] DHCP=ipv4 >/run/systemd/network/ib0.network
exec /usr/lib/systemd/systemd-networkd
"""
# The packet type, length and link header of each frame, but for the flags and queue pair number.
CAPTURE = """
import socket, sys
raw = socket.socket(socket.AF_PACKET, socket.SOCK_RAW)
raw.bind(("ib0", 3))
socket.socket(type=socket.SOCK_DGRAM).sendto(b"data", (sys.argv[1], 9))
for _ in range(4):
    frame, (_, _, kind, _, source) = raw.recvfrom(1000)
    print(kind, len(frame), frame[4:26].hex(), source.hex())
"""


def test_dhcp_lease(timed_infiniband):
    server, client = timed_infiniband.connect()
    client.ip("address flush dev ib0")
    dnsmasq = server.start(
        "dnsmasq --no-daemon --conf-file=/dev/null --port=0 --no-ping --leasefile-ro"
        f" --interface=ib0 --dhcp-range={LEASED},{LEASED}"
    )
    eventually(dnsmasq.peek, lambda log: "IP range" in log)
    networkd = client.guest.start(client.with_sysfs(NETWORKD))
    eventually(networkd.peek, lambda log: f"DHCPv4 address {LEASED}/24" in log)
    assert f"DHCPACK(ib0) {LEASED}" in dnsmasq.peek()
    server.run(f"traffic udp {client.name} {LEASED} --sizes 100")


def test_tcpdump_decodes_both_directions(timed_infiniband):
    near, far = timed_infiniband.connect()
    near.ip("neighbour flush dev ib0")
    tcpdump = near.start("tcpdump -i ib0 -n -t -c 4 -Z root arp or icmp")
    eventually(tcpdump.peek, lambda output: "listening on ib0" in output)
    near.run(f"ping -c 1 -W 30 {far.ipv4}")
    assert [
        line.split(", length")[0].split(", id")[0] for line in tcpdump.output().splitlines()
    ] == [
        f"ARP, Request who-has {far.ipv4} tell {near.ipv4}",
        f"ARP, Reply {far.ipv4} is-at {far.hardware_address().hex(':')}",
        f"IP {near.ipv4} > {far.ipv4}: ICMP echo request",
        f"IP {far.ipv4} > {near.ipv4}: ICMP echo reply",
    ]


def test_raw_sockets_see_the_headers_of_ib_ipoib(timed_infiniband):
    def headers(load):
        """Of an ARP request, its reply, a datagram, and the refusal of that."""
        load()
        near, far, _ = timed_infiniband.nodes
        for node in near, far:
            node.run("sysctl net.ipv6.conf.ib0.disable_ipv6=1")
            node.ip(f"address add {node.ipv4}/24 dev ib0", "link set ib0 up")
        near.reach(far)
        far.ip(f"neighbour change {near.ipv4} dev ib0 nud permanent")
        near.ip("neighbour flush dev ib0")
        frames = near.run(f"python3 -c {shlex.quote(CAPTURE)} {far.ipv4}").splitlines()
        timed_infiniband.unload_driver()
        return frames

    theirs = headers(lambda: timed_infiniband.load_in_tree_driver(timed_infiniband.nodes))
    assert [frame.split()[0] for frame in theirs] == ["4", "0", "4", "0"]
    assert headers(timed_infiniband.load_driver) == theirs


def test_arping_announces_an_address(timed_nodes):
    near, far, _ = timed_nodes
    stale = near.hardware_address()[:1] + b"\xab" * 3 + near.hardware_address()[4:]
    far.ip(f"neighbour replace {near.ipv4} dev ib0 lladdr {stale.hex(':')} nud stale")
    near.run(f"arping -A -c 1 -I ib0 {near.ipv4}")
    neighbour = f"ip neighbour show {near.ipv4}"
    eventually(lambda: far.run(neighbour), lambda shown: near.link()["address"] in shown)
    far.exchange(near)


def test_bond_fails_over_under_traffic(bounced):
    host, far, spare = bounced.nodes
    bounced.load_driver(recv_queue_size=64)
    far.bring_up()
    spare.ip(f"link set ib0 netns {host.name} name ib1")
    host.ip(
        "link add bond0 type bond mode active-backup miimon 100 num_grat_arp 5",
        "link set ib0 master bond0",
        "link set ib1 master bond0",
        f"address add {host.ipv4}/24 dev bond0",
        "link set bond0 up",
    )
    host.reach(far)
    refusal = host.guest.attempt(host.inside("ip link add link bond0 name child type ipoib"))
    assert "not a link of this type" in refusal.stderr

    def sent(name):
        return host.links()[name]["stats64"]["tx"]["bytes"]

    (active,) = re.findall(r"active_slave (\w+)", host.run("ip -details link show bond0"))
    owner, backup = (host, "ib1") if active == "ib0" else (spare, "ib0")
    # The adapter goes as soon as the stream is under way, so most of that takes the other.
    stream = host.start(f"traffic tcp {far.name} {far.ipv4} --kib 1024")
    wait = f"until (($(</sys/class/net/{active}/statistics/tx_bytes) > 50000)); do sleep 0.01; done"
    host.guest.run(host.with_sysfs(wait) + "\n" + bounced.hca(owner).setting(cable=0))
    stream.output()
    assert sent(active) > 50_000
    assert sent(backup) > 100_000
    links = host.links()
    assert links["bond0"]["address"] == links[backup]["address"]
    host.ip("link del bond0")

"""In a guest: does what Kubernetes' ipoib-cni does, with the same netlink requests, for many pods.

usage: replay_cni.py COUNT, in a namespace whose ib0 is up and has 198.51.100.1/24

Every pod then talks to its host and to the next pod, and hears a multicast. Prints figures as JSON.
"""

import json
import os
import re
import socket
import struct
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

RTM_NEWLINK, RTM_DELLINK, RTM_GETLINK, RTM_SETLINK, RTM_NEWADDR = 16, 17, 18, 19, 20
NLMSG_ERROR = 2
REQUEST, ACK, CREATE = 0x1, 0x4, 0x600
IFLA_IFNAME, IFLA_LINK, IFLA_LINKINFO, IFLA_NET_NS_FD, IFLA_CARRIER = 3, 5, 18, 28, 33
INFO_KIND, INFO_DATA = 1, 2
PKEY, MODE, UMCAST = 1, 2, 3
IFA_LOCAL = 2
IFF_UP = 1
PORT = 5000
GROUP = "239.1.2.3"
PATIENCE = 120
HOST = os.open("/proc/self/ns/net", os.O_RDONLY)


def pack(attributes: dict[int, bytes]) -> bytes:
    return b"".join(
        struct.pack("HH", 4 + len(value), number) + value + bytes(-len(value) % 4)
        for number, value in attributes.items()
    )


def unpack(data: bytes) -> dict[int, bytes]:
    attributes = {}
    while data:
        length, number = struct.unpack_from("HH", data)
        attributes[number] = data[4:length]
        data = data[length + -length % 4 :]
    return attributes


def ask(kind: int, body: bytes, flags: int = ACK) -> bytes:
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW) as netlink:
        netlink.send(struct.pack("IHHII", 16 + len(body), kind, REQUEST | flags, 0, 0) + body)
        reply = netlink.recv(1 << 16, socket.MSG_DONTWAIT)
    if struct.unpack_from("IH", reply)[1] == NLMSG_ERROR:
        (status,) = struct.unpack_from("i", reply, 16)
        if status:
            raise OSError(-status, os.strerror(-status))
    return reply[16:]


def link(name: str = "", up: bool | None = None) -> bytes:
    index = socket.if_nametoindex(name) if name else 0
    return struct.pack("BBHiII", 0, 0, 0, index, IFF_UP * bool(up), IFF_UP * (up is not None))


def describe(name: str) -> dict[int, bytes]:
    return unpack(ask(RTM_GETLINK, link(name), flags=0)[16:])


def new_child(name: str, settings: dict[int, bytes]) -> bytes:
    attributes = {
        IFLA_LINK: struct.pack("I", socket.if_nametoindex("ib0")),
        IFLA_IFNAME: name.encode() + b"\0",
        IFLA_LINKINFO: pack({INFO_KIND: b"ipoib", INFO_DATA: pack(settings)}),
    }
    return link() + pack(attributes)


@contextmanager
def within(namespace: int) -> Iterator[None]:
    os.setns(namespace)
    yield
    os.setns(HOST)


def new_namespace() -> int:
    with within(HOST):
        os.unshare(os.CLONE_NEWNET)
        return os.open("/proc/self/ns/net", os.O_RDONLY)


def add(pod: int, address: str) -> None:
    master = unpack(describe("ib0")[IFLA_LINKINFO])
    assert master[INFO_KIND] == b"ipoib\0"
    settings = unpack(master[INFO_DATA])
    (pkey,) = struct.unpack("H", settings[PKEY])
    settings |= {PKEY: struct.pack("H", pkey & 0x7FFF), UMCAST: struct.pack("H", 1)}
    name = f"veth{pod:08x}"
    ask(RTM_NEWLINK, new_child(name, settings), ACK | CREATE)
    ask(RTM_SETLINK, link(name) + pack({IFLA_NET_NS_FD: struct.pack("I", pod)}))
    with within(pod):
        Path(f"/proc/sys/net/ipv4/conf/{name}/proxy_arp").write_text("1")
        ask(RTM_SETLINK, link(name, up=False))
        ask(RTM_SETLINK, link(name) + pack({IFLA_IFNAME: b"net1\0"}))
        ask(RTM_SETLINK, link("net1", up=True))
        subnet = struct.pack("BBBBI", socket.AF_INET, 24, 0, 0, socket.if_nametoindex("net1"))
        ask(RTM_NEWADDR, subnet + pack({IFA_LOCAL: socket.inet_aton(address)}), ACK | CREATE)


def listen(interface: str) -> socket.socket:
    """Once the interface has carrier."""
    while describe(interface)[IFLA_CARRIER] != b"\1":
        time.sleep(0.01)
    udp = socket.socket(type=socket.SOCK_DGRAM)
    udp.bind(("", PORT))
    udp.settimeout(PATIENCE)
    group = struct.pack(
        "4s4si", socket.inet_aton(GROUP), bytes(4), socket.if_nametoindex(interface)
    )
    udp.setsockopt(socket.IPPROTO_IP, socket.IP_ADD_MEMBERSHIP, group)
    udp.setsockopt(socket.IPPROTO_IP, socket.IP_MULTICAST_IF, group)
    return udp


def exchange(near: socket.socket, far: socket.socket, address: str) -> None:
    payload = os.urandom(1500)
    near.sendto(payload, (address, PORT))
    received, sender = far.recvfrom(2000)
    far.sendto(received, sender)
    assert near.recv(2000) == payload


def available_kib() -> int:
    return int(re.findall(r"MemAvailable: *(\d+)", Path("/proc/meminfo").read_text())[0])


def main(count: int) -> None:
    pods = {f"198.51.100.{101 + number}": new_namespace() for number in range(count)}
    host = listen("ib0")
    sockets = {}
    memory, began = available_kib(), time.monotonic()
    for address, pod in pods.items():
        add(pod, address)
    for address, pod in pods.items():
        with within(pod):
            sockets[address] = listen("net1")
    figures = {"up_seconds": time.monotonic() - began, "kib": memory - available_kib()}

    for near, address in zip(sockets.values(), [*pods][1:] + [*pods][:1], strict=True):
        exchange(near, host, "198.51.100.1")
        exchange(near, sockets[address], address)
    host.sendto(b"all", (GROUP, PORT))
    figures["heard"] = sum(udp.recv(10) == b"all" for udp in sockets.values())

    began = time.monotonic()
    for pod in pods.values():
        with within(pod):
            ask(RTM_DELLINK, link("net1"))
    print(json.dumps(figures | {"delete_seconds": time.monotonic() - began}))


if __name__ == "__main__":
    main(int(sys.argv[1]))

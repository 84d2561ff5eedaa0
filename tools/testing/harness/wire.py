"""IPoIB frames (RFC 4391), as a packet socket sees them."""

from collections.abc import Callable

from .node import Node
from .polling import eventually

IPV4 = 0x0800
ARP = 0x0806
UNKNOWN_TYPE = 0x88B5
BROADCAST = bytes.fromhex("00ffffff ff12401b ffff0000 00000000 ffffffff")


def header(ethertype: int) -> bytes:
    return ethertype.to_bytes(2) + bytes(2)


def send_raw(node: Node, frame: bytes) -> None:
    """`frame` starts with the destination's 20-byte address."""
    send = node.inside("socat -u - INTERFACE:ib0")
    node.guest.run(f"basenc --decode --base16 <<<{frame.hex().upper()} | {send}")


def capture(node: Node, interface: str, action: Callable[[], object]) -> list[bytes]:
    """The frames that a SOCK_RAW packet socket receives during `action`."""
    socket = node.start(f"socat -u -x INTERFACE:{interface} /dev/null")
    eventually(lambda: node.run("ss -H --packet"))
    action()
    # The socket's queue is empty once socat has read it all.
    eventually(lambda: node.run("ss -H --packet").split()[1], lambda queued: queued == "0")
    socket.signal()
    dump = socket.wait().stderr
    return [bytes.fromhex(line) for line in dump.splitlines() if line.startswith(" ")]

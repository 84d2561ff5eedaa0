"""The command line of scripts/demo, and the demonstration itself."""

import argparse
import signal
import sys

from testing.harness.hwsim import Hca
from testing.harness.node import Node
from testing.harness.polling import eventually
from testing.harness.roce import SoftRoce
from vm import Guest, Machine, VmError, build_image

from .proof import COUNTERS, DisprovedError, prove_rate
from .terminal import Terminal, comment

RATE = 16
INSMOD = f"insmod ipoib_rs.ko tx_signal_rate={RATE}"


def start_roce(terminal: Terminal) -> list[Node]:
    comment("Each node is a network namespace, with a soft-RoCE port on its Ethernet device.")
    fabric = SoftRoce(terminal.guest)
    del fabric.nodes[2:]
    fabric.restore()
    terminal.type("rdma link")
    comment("The driver gives each port an interface.")
    terminal.type("modprobe ib_cm")
    terminal.type(INSMOD)
    return fabric.nodes


def start_infiniband(terminal: Terminal) -> list[Node]:
    comment("Two simulated InfiniBand adapters on a switch, which OpenSM brings up.")
    terminal.type("modprobe -a ib_umad ib_cm ib_hwsim")
    terminal.type("opensm --daemon --sweep 0")
    for index in 0, 1:
        Hca(terminal.guest, index).await_state()
    terminal.type("iblinkinfo --cas-only")

    near, far = nodes = [Node(terminal.guest, number) for number in (1, 2)]
    comment("Each node is a network namespace. The first gets this driver, the second ib_ipoib.")
    terminal.type(f"{INSMOD} ports=hwsim0 coexist=1")
    terminal.type("modprobe ib_ipoib")
    (theirs,) = Hca(terminal.guest, 1).interfaces()
    for node, name in (near, "ib0"), (far, theirs):
        terminal.type(f"ip netns add {node.name}")
        terminal.type(f"ip link set {name} netns {node.name} name ib0")
        terminal.type("ethtool -i ib0 | grep driver", node)
    return nodes


FABRICS = {"roce": start_roce, "ib": start_infiniband}


def bring_up(terminal: Terminal, nodes: list[Node]) -> None:
    for node in nodes:
        terminal.type(f"ip addr add {node.ipv4}/24 dev ib0", node)
        terminal.type("ip link set ib0 up", node)
    for node in nodes:
        node.await_carrier()
        terminal.type("ip addr show ib0", node)


def send_traffic(terminal: Terminal, near: Node, far: Node) -> None:
    comment("Traffic. The guest's clock counts instructions, so these speeds are not hardware's.")
    terminal.type(f"ping -c 3 -i 0.2 {far.ipv4}", near)
    terminal.type("iperf3 --server --one-off --daemon", far)
    eventually(lambda: far.run("ss -H --tcp --listening"))
    terminal.type(f"iperf3 --client {far.ipv4} --bytes 32M --interval 0.1", near)


def show_signaling(terminal: Terminal, node: Node) -> None:
    comment("A full ring forces a signal, and a marker completes the last sends before a pause.")
    node.settled_counters()
    terminal.type("cat /sys/module/ipoib_rs/parameters/tx_signal_rate")
    shown = terminal.type(f"ethtool -S ib0 | grep -E '{'|'.join(COUNTERS)}'", node)
    counters = {name.strip(): int(n) for name, n in (row.split(":") for row in shown.splitlines())}
    print(f"\n{prove_rate(counters, RATE)}\n\nOne completion per {RATE} sends: confirmed.")


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="scripts/demo",
        description="Boots Debian's kernel in QEMU, and sends traffic through the driver.",
    )
    parser.add_argument(
        "--fabric", type=str.lower, choices=FABRICS, default="roce", help="default: %(default)s"
    )
    start = FABRICS[parser.parse_args().fabric]
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    comment("Building what changed, and booting Debian's kernel in QEMU.")
    try:
        # With a real clock, each pause of a busy host would look like the end of the traffic.
        with build_image("stock") as image, Guest(image, Machine(icount=True)) as guest:
            terminal = Terminal(guest)
            terminal.type("uname -r")
            near, far = start(terminal)
            bring_up(terminal, [near, far])
            send_traffic(terminal, near, far)
            guest.check_log()
            show_signaling(terminal, near)
    except (VmError, DisprovedError, AssertionError) as error:
        print(f"scripts/demo: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return 0


sys.exit(main())

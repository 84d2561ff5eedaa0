"""A site's machine: Debian 13 under systemd and udev, with a disk that lasts across reboots.

At each boot a soft-RoCE port appears, and then three InfiniBand adapters. It is rdma-core's own
udev rules and services that ask for ib_ipoib.
"""

import json
import shlex
import subprocess
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from vm import CHECKOUT, Guest, Image, Machine

from .hwsim import DEFAULT_PARTITION, Hca, SubnetManager
from .node import Node

ADAPTERS = 3
SEND_QUEUE_SIZE = "512"
CONFIGURATION = {
    # rdma-core knows an InfiniBand adapter by its driver's name.
    "/etc/udev/rules.d/70-hwsim.rules": """
        SUBSYSTEM=="infiniband", KERNEL=="hwsim*", ENV{ID_RDMA_INFINIBAND}="1"
    """,
    "/etc/systemd/system/adapters.service": f"""
        [Unit]
        Before=vm-agent.service
        [Service]
        Type=oneshot
        ExecStart=ip link add underlay up type dummy
        ExecStart=rdma link add rxe0 type rxe netdev underlay
        ExecStart=modprobe ib_hwsim hcas={ADAPTERS}
        [Install]
        WantedBy=vm-agent.service
    """,
    # modprobe has no trailing comments: those words become options, which the kernel ignores.
    "/etc/modprobe.d/site.conf": f"""
        options ib_ipoib recv_queue_size=64 # it's $(touch /run/interpreted)
        options ib_ipoib send_queue_size={SEND_QUEUE_SIZE}
    """,
    # Storage protocols, which take seconds to load.
    "/etc/rdma/modules/rdma.conf": "",
}


def build_package(directory: Path, name: str = "ipoib-rs-dkms") -> Path:
    """A copy of what `make deb` makes, which another worker may be about to replace."""
    script = f'make deb; cp build/{name}_*.deb "$0"'
    package = directory / "package.deb"
    subprocess.run(["flock", "debian", "sh", "-ec", script, package], cwd=CHECKOUT, check=True)
    return package


def writing(files: dict[str, str]) -> str:
    """A script that writes these files, without their indentation."""
    script = ""
    for path, text in files.items():
        lines = "\n".join(line.strip() for line in text.strip().splitlines())
        script += f"echo {shlex.quote(lines)} >{path}\n"
    return script


class Site:
    """Formats the machine's disk. Leaving a `with` block switches it off."""

    guest: Guest

    def __init__(self, image: Image, machine: Machine) -> None:
        assert machine.disk
        machine.disk.format()
        self._image = image
        self._machine = machine
        self._running = ExitStack()

    def __enter__(self) -> "Site":
        self.guest = self._running.enter_context(Guest(self._image, self._machine))
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        with self._running:
            if not failure:
                self.guest.check_log()

    def plug_in(self) -> None:
        """Configures the machine, and gives it its adapters now and at every boot."""
        self.guest.run(f"""
            {writing(CONFIGURATION)}
            udevadm control --reload
            systemctl enable --now adapters.service
        """)

    def reboot(self, *kernel_arguments: str) -> None:
        self.guest.shut_down()
        self._running.close()
        machine = replace(self._machine, kernel_arguments=kernel_arguments)
        self.guest = self._running.enter_context(Guest(self._image, machine))

    def driver(self) -> str:
        """The IPoIB modules that are loaded, once the boot has asked for ib_ipoib."""
        return self.guest.run("""
            [[ -d /sys/module/ib_hwsim ]]
            if [[ ! -e /run/asked ]]; then
                unit=rdma-load-modules@infiniband.service
                until [[ $(systemctl is-active $unit) =~ ^(active|failed)$ ]]; do sleep 1; done
                systemctl status $unit >/run/asked || { cat /run/asked; false; }
            fi
            udevadm settle
            for it in ib_ipoib ipoib_rs; do [[ ! -d /sys/module/$it ]] || echo $it; done
        """)

    def parameter(self, driver: str, name: str) -> str:
        return self.guest.run(f"cat /sys/module/{driver}/parameters/{name}")

    def interfaces(self) -> dict[str, int]:
        """The port GUID of each IPoIB interface, by name."""
        return {
            link["ifname"]: int(link["address"].replace(":", "")[-16:], 16)
            for link in json.loads(self.guest.run("ip -json link"))
            if link["link_type"] == "infiniband"
        }

    def start_manager(self, partitions: str = DEFAULT_PARTITION) -> None:
        self.guest.run("modprobe ib_umad")
        SubnetManager(Hca(self.guest, ADAPTERS - 1)).start(partitions)

    def node(self, number: int, interface: str) -> Node:
        """Moves the interface to a namespace, as that node's ib0, and brings it up."""
        node = Node(self.guest, number)
        self.guest.run(
            f"ip netns add {node.name}; ip link set {interface} netns {node.name} name ib0"
        )
        node.bring_up()
        return node

    def ping(self) -> None:
        """From ib0 to ib1, which stay in their namespaces until the next boot or driver."""
        self.start_manager()
        near, far = self.node(1, "ib0"), self.node(2, "ib1")
        near.await_carrier()
        near.reach(far)

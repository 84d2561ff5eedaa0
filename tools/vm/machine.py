"""The virtual hardware, as QEMU's arguments."""

import fcntl
import os
import re
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from .image import Image

# With these features a string instruction counts once per byte, which would distort --icount.
EMULATED_CPU = "max,-erms,-fsrm,-fsrs,-fzrm,-fsrc"
KERNEL_ARGUMENTS = (
    "console=ttyS0 loglevel=5 printk.devkmsg=on sysrq_always_enabled oops=panic panic=-1 "
    "no_timer_check"
)
# systemd boots as far as basic.target, and keeps off the console, which is the kernel's log.
SYSTEMD_ARGUMENTS = (
    "systemd.unit=vm-agent.service systemd.show_status=0 systemd.firstboot=0 "
    "systemd.default_timeout_start_sec=600"
)


@dataclass(frozen=True)
class Disk:
    """An installed system, which systemd boots. Changes last from one guest to the next."""

    path: Path
    """Holds the changes."""
    base: Path | None = None
    """The system's own root, with no checkout. By default it is that of any other guest."""

    def format(self) -> None:
        """Makes the file, with no changes in it."""
        subprocess.run(["mkfs.ext4", "-qF", self.path, "8G"], check=True, capture_output=True)


@dataclass(frozen=True)
class Machine:
    """How a guest is equipped. It never has a route to the host's network."""

    cpus: int = 2
    memory_mib: int = 2048
    take_turns: bool = False
    """Emulated CPUs share one thread, so that none spins on a lock while the host runs others."""
    icount: bool = False
    """One instruction takes one nanosecond, on one CPU whatever `cpus` says."""
    shares: Sequence[Path] = ()
    """Absolute directories to show, writable, at the same path."""
    writable_root: bool = False
    link: Path | None = None
    """A Unix socket: the two guests that name it are joined by their eth0."""
    kernel_arguments: Sequence[str] = ()
    disk: Disk | None = None
    """Needs the stock kernel."""


def qemu_command(
    machine: Machine, image: Image, settings: Path, channels: Mapping[str, int], held: ExitStack
) -> list[str]:
    """`channels` are sockets by name: "console" is the serial line, the others virtio ports."""
    arguments = [KERNEL_ARGUMENTS, f"VM_SETTINGS={settings}", *machine.kernel_arguments]
    if image.has_kmemleak:
        # Any slab check turns off SLUB's sheaves, whose stale pointers hide leaked objects.
        arguments.append("slab_debug=Z")
    if machine.disk:
        arguments.append(SYSTEMD_ARGUMENTS)
    command = ["qemu-system-x86_64", "-nodefaults", "-display", "none", "-no-reboot"]
    command += ["-m", str(machine.memory_mib), *_processors(machine)]
    command += ["-kernel", f"{image.kernel}/vmlinuz", "-initrd", f"{image.directory}/initramfs"]
    command += ["-append", " ".join(arguments), "-device", "virtio-serial-pci,max_ports=8"]
    for name, descriptor in channels.items():
        chardev = f"socket,id={name},fd={descriptor}"
        if name == "console":
            command += ["-chardev", f"{chardev},mux=on", "-serial", "chardev:console"]
        else:
            command += ["-chardev", chardev]
            command += ["-device", f"virtserialport,chardev={name},name={name}"]
    export = "local,security_model=none,multidevs=remap"
    command += ["-virtfs", f"{export},mount_tag=root,path=/,readonly=on"]
    for tag, share in enumerate(machine.shares):
        command += ["-virtfs", f"{export},mount_tag=share{tag},path={_escaped(share)}"]
    if machine.disk:
        command += [
            "-drive",
            f"if=virtio,format=raw,cache=unsafe,file={_escaped(machine.disk.path)}",
        ]
    if machine.link:
        command += _link(machine.link, held)
    return command


def _escaped(path: Path) -> str:
    return str(path).replace(",", ",,")


def _processors(machine: Machine) -> list[str]:
    accelerator = "tcg,thread=single" if machine.take_turns else "tcg"
    emulated = ["-accel", accelerator, "-cpu", EMULATED_CPU]
    if machine.icount:
        return [*emulated, "-smp", "1", "-icount", "shift=0,sleep=off"]
    # Some virtual machines have a /dev/kvm that opens, but whose guests hang.
    virtualizes = re.search(r"\b(vmx|svm)\b", Path("/proc/cpuinfo").read_text())
    kvm = virtualizes and os.access("/dev/kvm", os.R_OK | os.W_OK)
    return [*(["-accel", "kvm", "-cpu", "host"] if kvm else emulated), "-smp", str(machine.cpus)]


def _link(socket: Path, held: ExitStack) -> list[str]:
    """Whichever guest takes the lock listens, so the two may start in any order."""
    lock = held.enter_context(open(f"{socket}.lock", "w"))  # noqa: SIM115 (`held` closes it)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        role, number = "server=on", 1
    except BlockingIOError:
        role, number = "server=off,reconnect-ms=200", 2
    return [
        *("-netdev", f"stream,id=link,addr.type=unix,addr.path={_escaped(socket)},{role}"),
        *("-device", f"virtio-net-pci,netdev=link,romfile=,mac=52:54:00:00:00:0{number}"),
    ]

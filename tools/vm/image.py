"""Builds the checkout and gathers what a guest boots from."""

import fcntl
import hashlib
import json
import lzma
import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from .errors import VmError

HERE = Path(__file__).resolve().parent
CHECKOUT = HERE.parents[1]
BOOT_MODULES = ("virtio_pci", "virtio_console", "virtio_net", "9pnet_virtio", "9p", "overlay")


@dataclass(frozen=True)
class Image:
    """A kernel and a snapshot of the checkout's build, which later builds do not disturb."""

    kernel: Path
    """Holds `vmlinuz`, `lib/modules` and, if we build for it, `build`."""
    directory: Path
    """Holds `initramfs`, `bin` and `lib/modules`."""

    @property
    def release(self) -> str:
        (modules,) = (self.kernel / "lib/modules").iterdir()
        return modules.name

    @property
    def has_kmemleak(self) -> bool:
        return (self.kernel / "build/include/config/DEBUG_KMEMLEAK").exists()


@contextmanager
def build_image(kernel: str) -> Iterator[Image]:
    """Builds whatever changed, for the "stock" or the "debug" kernel."""
    found = subprocess.run(
        [CHECKOUT / "scripts/env/kernel", kernel], stdin=subprocess.DEVNULL, stdout=subprocess.PIPE
    )
    if found.returncode:
        raise VmError(f"the {kernel} kernel is not available")
    (CHECKOUT / "build").mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="vm-") as directory:
        image = Image(Path(found.stdout.decode().strip()), Path(directory))
        with (CHECKOUT / "build/vm.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            _add_modules(image)
            _add_programs(image)
        _add_initramfs(image)
        yield image


@contextmanager
def prebuilt_image(built: Path) -> Iterator[Image]:
    """Somebody else's `vmlinuz`, `lib/modules` and `bin`, with nothing of ours."""
    with tempfile.TemporaryDirectory(prefix="vm-") as directory:
        image = Image(built, Path(directory))
        shutil.copytree(built / "bin", image.directory / "bin")
        # Relative, because the guest follows it before the host's root is its own.
        (image.directory / "lib").symlink_to(os.path.relpath(built / "lib", image.directory))
        _add_initramfs(image)
        yield image


def _quietly(*command: str | Path, cwd: Path = CHECKOUT, feed: str = "") -> str:
    # A calling make's flags and variables are not meant for ours.
    env = {name: value for name, value in os.environ.items() if not name.startswith("MAKE")}
    done = subprocess.run(command, cwd=cwd, env=env, input=feed, capture_output=True, text=True)
    if done.returncode:
        raise VmError(f"{command[0]} failed:\n{done.stderr}")
    return done.stdout


def make(image: Image, target: str) -> None:
    """Makes a target of the checkout's Makefile for the image's kernel."""
    _quietly("make", f"-j{os.process_cpu_count()}", f"KDIR={image.kernel}/build", target)


def _add_modules(image: Image) -> None:
    make(image, "modules")
    installed = image.kernel / "lib/modules" / image.release
    tree = image.directory / "lib/modules" / image.release
    (tree / "updates").mkdir(parents=True)
    for entry in (installed / "kernel", *installed.glob("modules.*")):
        (tree / entry.name).symlink_to(entry)

    # depmod reads every module of the kernel, so keep its index until ours change how they link.
    linkage = [str(image.kernel)]
    for module in sorted((CHECKOUT / "build" / image.release).glob("*.ko")):
        shutil.copy(module, tree / "updates")
        fields = _quietly("modinfo", module).splitlines()
        linkage += [f for f in fields if f.startswith(("name:", "depends:", "softdep:", "alias:"))]
    index = CHECKOUT / "build/depmod" / hashlib.sha256(str(linkage).encode()).hexdigest()[:12]
    if not index.exists():
        partial = index.with_name("partial")
        (partial / "lib/modules" / image.release).mkdir(parents=True, exist_ok=True)
        _quietly("depmod", "-b", image.directory, "-o", partial, image.release)
        partial.rename(index)
    for entry in (index / "lib/modules" / image.release).iterdir():
        (tree / entry.name).unlink(missing_ok=True)
        (tree / entry.name).symlink_to(entry)


def _add_programs(image: Image) -> None:
    (image.directory / "bin").mkdir()
    build = ("cargo", "build", "--release", "--bins", "--examples")
    messages = _quietly(*build, "--message-format=json-render-diagnostics")
    for message in messages.splitlines():
        if program := json.loads(message).get("executable"):
            shutil.copy(program, image.directory / "bin")


def _add_initramfs(image: Image) -> None:
    root = image.directory / "initramfs.d"
    root.mkdir()
    shutil.copy("/usr/bin/busybox", root)
    shutil.copy(HERE / "init.sh", root / "init")
    plan = _quietly(
        "modprobe", "-d", image.kernel, "-S", image.release, "--show-depends", "-a", *BOOT_MODULES
    )
    modules = [line.split()[1] for line in plan.splitlines() if line.startswith("insmod ")]
    # Only Debian's kernel has these as modules, and it compresses them.
    for order, module in enumerate(dict.fromkeys(modules)):
        (root / f"{order:02}.ko").write_bytes(lzma.decompress(Path(module).read_bytes()))
    names = "\n".join(entry.name for entry in root.iterdir())
    _quietly("cpio", "-o", "-H", "newc", "-O", image.directory / "initramfs", cwd=root, feed=names)

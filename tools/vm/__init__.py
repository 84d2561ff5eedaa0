"""QEMU guests that run the project's modules. Works inside scripts/buildenv.

with build_image("debug") as image, Guest(image, Machine(cpus=2)) as guest:
    guest.run("modprobe ipoib_rs")
    guest.check_log()
"""

from .errors import CommandError, GuestTimeoutError, KernelError, VmError
from .guest import Guest, Job, Result
from .image import CHECKOUT, Image, build_image, make, prebuilt_image
from .machine import Disk, Machine

__all__ = [
    "CHECKOUT",
    "CommandError",
    "Disk",
    "Guest",
    "GuestTimeoutError",
    "Image",
    "Job",
    "KernelError",
    "Machine",
    "Result",
    "VmError",
    "build_image",
    "make",
    "prebuilt_image",
]

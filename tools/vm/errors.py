"""What can go wrong with a guest."""


class VmError(Exception):
    """A guest could not be built, booted or used."""


class CommandError(VmError):
    """A command in the guest exited with a non-zero status."""


class KernelError(VmError):
    """The guest's kernel reported a fault, or the guest died."""


class GuestTimeoutError(VmError):
    """The guest did not answer in time, and has been stopped."""


class KernelStartError(VmError):
    """The guest hung or died before any of the project's code could run."""

"""The simulated fabric with real DMA, in a guest where every buffer bounces.

A missing sync then shows as wrong data, and a missing unmap or a misused call as a report from
DMA_API_DEBUG.
"""

import re

from vm import Guest

from .infiniband import SimulatedFabric

BOUNCING = "swiotlb=force"
"""What the guest's command line needs. It affects no other device there."""
CHECKER = "/sys/kernel/debug/dma-api"


def mappings(guest: Guest, least_bytes: int = 0) -> set[str]:
    """The DMA addresses of what the drivers have mapped for the adapters."""
    dump = guest.run(f"cat {CHECKER}/dump")
    found = re.findall(r"hwsim.* D=(\w+) L=(\w+)", dump)
    return {address for address, size in found if int(size, 16) >= least_bytes}


class Bounced(SimulatedFabric):
    def __init__(self, guest: Guest) -> None:
        assert BOUNCING in guest.machine.kernel_arguments
        super().__init__(guest, dma=1)

    def dismantle(self) -> None:
        super().dismantle()
        assert not mappings(self.guest)
        assert self.guest.run(f"cd {CHECKER}; echo $(<disabled) $(<error_count)") == "N 0"

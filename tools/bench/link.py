"""What a row is measured on."""

import shlex
from dataclasses import dataclass, field

from testing.harness.fabric import MTU
from testing.harness.hwsim import Simulator
from testing.harness.node import Node

from .results import Reading

GROUP = "233.252.0.1"
PEERS = [f"2001:db8::1:{peer:x}" for peer in range(256)]


@dataclass(frozen=True)
class Setup:
    """The conditions. None leaves a setting of ib_hwsim at its default."""

    roce: bool = False
    wall_clock: bool = False
    mtu: int = MTU
    connected: bool = False
    """Whether both ends are in connected mode. `mtu` is then set, and not the group's."""
    sges: int | None = None
    delay_us: int | None = None
    srq: bool | None = None
    far_adapters: int = 1
    """With more than one, they share the addresses in PEERS."""
    near_driver: str | None = None
    """Drives the sender, whichever driver is being measured."""
    far_driver: str | None = None


@dataclass(frozen=True)
class Link:
    """`near` sends to `far`, each through its ib0."""

    setup: Setup
    driver: str
    near: Node
    far: Node
    simulator: Simulator | None
    """If the traffic crosses it."""
    readings: dict[object, Reading] = field(default_factory=dict)

    def script(self, script: str) -> str:
        """Runs a script in the sender's namespace."""
        return self.near.run(f"bash -ec {shlex.quote(script)}")

"""A guest that lasts from test to test, since booting one takes longer than most tests."""

from contextlib import ExitStack

from vm import Guest, Image, Machine

from .fabric import Fabric
from .node import Node

SHARED_NODES = 3


class Testbed:
    def __init__(self, image: Image, machine: Machine) -> None:
        self._image = image
        self._machine = machine
        self._running = ExitStack()
        self._guest: Guest | None = None
        self._fabric: Fabric | None = None
        self._shared: list[Node] = []

    def empty_guest(self) -> Guest:
        """The guest, with no fabric and none of the project's modules."""
        if not self._guest:
            self._guest = self._running.enter_context(Guest(self._image, self._machine))
        self._dismantle()
        return self._guest

    def new_fabric[F: Fabric](self, kind: type[F]) -> F:
        self._fabric = fabric = kind(self.empty_guest())
        return fabric

    def shared_fabric[F: Fabric](self, kind: type[F]) -> F:
        """A fabric of connected nodes, which the next test may get too."""
        if self._shared and isinstance(self._fabric, kind):
            return self._fabric
        fabric = self.new_fabric(kind)
        self._shared = fabric.connect(SHARED_NODES)
        return fabric

    def end_test(self) -> None:
        """Cleans up after a test, and fails if the kernel has reported a fault."""
        if self._guest:
            self._guest.kill_jobs()
            if not self._shared:
                self._dismantle()
            self._guest.check_log()

    def discard(self) -> list[str]:
        """Switches off a guest whose state is in doubt, and returns the end of its log."""
        guest, self._guest, self._fabric, self._shared = self._guest, None, None, []
        self._running.close()
        return guest.log() if guest else []

    def close(self) -> None:
        """Fails if the tests have leaked kernel memory, or turned lockdep off."""
        with self._running:
            if self._guest:
                self._dismantle()
                self._guest.audit()
                self._guest.check_log()

    def _dismantle(self) -> None:
        if self._fabric:
            self._fabric.dismantle()
        self._fabric, self._shared = None, []

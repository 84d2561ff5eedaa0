"""A guest that lasts from test to test, since booting one takes longer than most tests."""

from contextlib import ExitStack

from vm import Guest, Image, Machine

from .bounced import BOUNCING
from .fabric import Fabric

# By default each port maps a thousand management buffers, which takes the checkers seconds.
DEBUG_MACHINE = Machine(take_turns=True, kernel_arguments=[BOUNCING, "ib_core.recv_queue_size=64"])
STEADYING_CLOCK = "chrt --idle 0 steady_clock &"


class Testbed:
    def __init__(self, image: Image, machine: Machine) -> None:
        self._image = image
        self._machine = machine
        self._running = ExitStack()
        self._guest: Guest | None = None
        self._fabric: Fabric | None = None
        self._connected = False

    def empty_guest(self) -> Guest:
        """The guest, with no fabric and none of the project's modules."""
        if not self._guest:
            self._guest = self._running.enter_context(Guest(self._image, self._machine))
            if self._machine.icount:
                self._guest.run(STEADYING_CLOCK)
        self._dismantle()
        return self._guest

    def fabric[F: Fabric](self, kind: type[F]) -> F:
        """A fabric on which the driver is not loaded."""
        self._unload()
        if not isinstance(self._fabric, kind):
            self._fabric = kind(self.empty_guest())
        self._fabric.restore()
        return self._fabric

    def connected_fabric[F: Fabric](self, kind: type[F]) -> F:
        """A fabric with every ib0 up, which the next test may get as this one leaves it."""
        if self._connected and isinstance(self._fabric, kind):
            return self._fabric
        fabric = self.fabric(kind)
        fabric.connect(len(fabric.nodes))
        self._connected = True
        return fabric

    def end_test(self) -> None:
        """Cleans up after a test, and fails if the kernel has reported a fault."""
        if self._guest:
            self._guest.kill_jobs()
            if not self._connected:
                self._unload()
            self._guest.check_log()

    def discard(self) -> list[str]:
        """Switches off a guest whose state is in doubt, and returns the end of its log."""
        guest, self._guest, self._fabric, self._connected = self._guest, None, None, False
        self._running.close()
        return guest.log() if guest else []

    def close(self) -> None:
        """Fails if the tests have leaked kernel memory, or turned lockdep off."""
        with self._running:
            if guest := self._guest:
                self._dismantle()
                self._guest = None
                guest.audit()
                guest.check_log()

    def _unload(self) -> None:
        if self._fabric:
            self._fabric.unload_driver()
        self._connected = False

    def _dismantle(self) -> None:
        self._unload()
        if self._fabric:
            self._fabric.dismantle()
        self._fabric = None

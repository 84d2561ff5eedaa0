"""Commands in the guest, shown as if somebody typed them."""

import sys

from testing.harness.node import Node
from vm import Guest


def comment(text: str) -> None:
    print(f"\n# {text}", flush=True)


class Terminal:
    def __init__(self, guest: Guest) -> None:
        self.guest = guest

    def type(self, command: str, node: Node | None = None) -> str:
        """Runs a command, in the node's namespace if one is given, where the modules are."""
        prompt = f"{node.name if node else 'guest'}$ {command}"
        print(f"\033[1m{prompt}\033[0m" if sys.stdout.isatty() else prompt, flush=True)
        script = node.inside(command) if node else command
        output = self.guest.run(f"cd /lib/modules/{self.guest.image.release}/updates; {script}")
        if output:
            print(output, flush=True)
        return output

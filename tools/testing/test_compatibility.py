"""What an administrator sees differs from ib_ipoib exactly as compatibility.md says."""

import re
from pathlib import Path

from vm import CHECKOUT

SCRIPT = Path(__file__).with_name("administer.sh")
NOTHING = "nothing"


def observe(fabric, module):
    guest = fabric.guest
    guest.run(f"modprobe {module} recv_queue_size=128")
    lines = guest.run(f"bash {SCRIPT}", timeout=600).splitlines()
    fabric.unload_driver()
    rows = (line.partition("\t") for line in lines)
    return [(command, " ".join(output.split())) for command, _, output in rows]


def documented():
    """The rows that begin with a command and what each driver answers."""
    text = (CHECKOUT / "Documentation/compatibility.md").read_text().replace("\\|", "¦")
    cell = rf"(?:`([^`]+)`|{re.escape(NOTHING)})"
    rows = re.findall(rf"^\| {cell} \| {cell} \| {cell} \|", text, re.MULTILINE)
    return [tuple(cell.replace("¦", "|") for cell in row) for row in rows]


def test_each_difference_is_documented(timed_infiniband):
    theirs = observe(timed_infiniband, "ib_ipoib")
    ours = observe(timed_infiniband, "ipoib_rs")
    assert ours[-1] == ("kind a", "ipoib pkey 0xffff mode datagram umcast 0000")
    assert not [command for command, _ in theirs + ours if command.startswith("never")]
    differences = [
        (command, their_output, our_output)
        for (command, their_output), (_, our_output) in zip(theirs, ours, strict=True)
        if their_output != our_output
    ]
    assert set(differences) ^ set(documented()) == set()

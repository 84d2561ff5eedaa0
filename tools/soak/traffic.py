"""The soak's checked traffic: each node sends to the next, and gets its streams back."""

import json
from collections import Counter

from testing.harness.fabric import Fabric
from testing.harness.hwsim import printing
from testing.harness.offloads import checksum_errors
from testing.harness.polling import eventually

from .churn import child_address

GROUP = "ff05::50a"
FLOWS_PER_NODE = 7
"""TCP and UDP to three addresses, and the group."""


class Traffic:
    def __init__(self, fabric: Fabric, seed: int) -> None:
        self._nodes = nodes = fabric.nodes
        self._guest = fabric.guest
        self._errors = self._checksum_errors()
        self._files = [f"/run/{node.name}.progress" for node in nodes]
        self._jobs = []
        for near, far, file in zip(nodes, nodes[1:] + nodes[:1], self._files, strict=True):
            addresses = f"{far.name} {far.ipv4} {far.ipv6} {child_address(far)} {GROUP}"
            options = f"--progress {file} --seed {seed + near.number}"
            endure = near.inside(f"traffic endure {addresses} {options}")
            self._jobs.append(self._guest.start(f"echo {{}} >{file}; {endure}"))

    def _checksum_errors(self) -> int:
        return sum(map(checksum_errors, self._nodes))

    def progress(self) -> Counter[str]:
        """The bytes checked so far, by flow. Fails if any has arrived changed."""
        complaints = "".join(job.peek() for job in self._jobs)
        assert not complaints, complaints
        reports = self._guest.run("\n".join(map(printing, self._files)))
        return Counter(
            {
                f"{node.name} {flow}": count
                for node, report in zip(self._nodes, reports.splitlines(), strict=True)
                for flow, count in json.loads(report).items()
            }
        )

    def await_every_flow(self) -> None:
        before = self.progress()
        flows = len(self._nodes) * FLOWS_PER_NODE

        def stuck() -> list[str]:
            now = self.progress()
            idle = [flow for flow, count in now.items() if count == before[flow]]
            return idle if len(now) == flows else ["some have not begun"]

        eventually(stuck, lambda flows: not flows)
        # The stack drops what fails its checksum, and TCP would hide that.
        assert self._checksum_errors() == self._errors, "packets arrived with wrong checksums"

    def stop(self) -> int:
        """Returns how many bytes were checked."""
        total = self.progress().total()
        self._guest.kill_jobs()
        return total

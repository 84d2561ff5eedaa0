"""One soak of one fabric."""

import shlex
import time
from collections.abc import Callable

from testing.harness.fabric import Fabric
from testing.harness.infiniband import SimulatedFabric
from testing.harness.polling import eventually
from vm import CommandError

from .churn import (
    CHILD,
    PARTITIONS,
    PODS,
    RINGS,
    Churn,
    Effect,
    InfiniBandChurn,
    RoceChurn,
    Step,
    child_address,
)
from .traffic import Traffic

# An address changes with its queue pair, and the stack would take a minute to notice.
PROBING = "base_reachable 2000 delay_probe 1000"


def _equip(churn: Churn) -> str:
    """A script that adds what is missing. It resets nothing, since that could cure a fault."""
    script = ""
    for node in churn.nodes:
        commands = [
            f"ntable change name arp_cache dev ib0 {PROBING}",
            *(f"ntable change name ndisc_cache dev {name} {PROBING}" for name in ("ib0", CHILD)),
            f"address replace {node.ipv4}/24 dev ib0",
            f"address replace {node.ipv6}/64 dev ib0",
            f"address replace {child_address(node)}/64 dev {CHILD}",
            *(f"link set {name} up" for name in ("ib0", CHILD)),
        ]
        batch = node.ip_batch(*commands)
        script += f"{batch} || {{ {node.inside(churn.adding_child('connected'))}; {batch}; }}\n"
    return script


def _take(fabric: Fabric, step: Step) -> None:
    jobs = [step.node.start(f"bash -ec {shlex.quote(it.script)}") for it in step.changes]
    excused = any(change.effect != Effect.NONE for change in step.changes)
    for change, job in zip(step.changes, jobs, strict=True):
        try:
            job.output()
        except CommandError:
            if change.effect != Effect.NONE or not excused:
                raise
    removed = any(change.effect == Effect.REMOVES_INTERFACE for change in step.changes)
    if removed and isinstance(fabric, SimulatedFabric):
        fabric.adopt([node for node in fabric.nodes if "ib0" not in node.links()])


def soak(fabric: Fabric, seed: int, seconds: float, say: Callable[[str], None]) -> str:
    """Takes a fabric with no driver. Raises an exception at the first fault, or sums up."""
    churn: Churn
    if isinstance(fabric, SimulatedFabric):
        fabric.manager.set_partitions(PARTITIONS)
        churn = InfiniBandChurn(fabric, seed)
    else:
        churn = RoceChurn(fabric, seed)
    guest = fabric.guest
    fabric.load_driver(**RINGS)
    guest.run(f"ip netns add {PODS}\n{_equip(churn)}")
    traffic = Traffic(fabric, seed)

    began, changes = time.monotonic(), 0
    for number, step in enumerate(churn.steps(), 1):
        names = ", ".join(change.name for change in step.changes)
        say(f"{time.monotonic() - began:5.0f} s, step {number}, {step.node.name}: {names}")
        _take(fabric, step)
        changes += len(step.changes)
        guest.run(_equip(churn))
        last = time.monotonic() - began >= seconds
        if step.checked or last:
            traffic.await_every_flow()
        guest.check_log()
        if last:
            break

    guest.run(f"ip netns del {PODS}")
    checked = traffic.stop()
    for node in fabric.nodes:
        eventually(node.counters, lambda counters: counters["tx_held_bytes"] == 0)
    return f"{changes} changes in {time.monotonic() - began:.0f} s, {checked:,} bytes checked"

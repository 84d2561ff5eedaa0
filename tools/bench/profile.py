"""Where a workload's instructions go, by kernel symbol.

The samples come from a timer, so they cannot fall where interrupts are off. One that comes late
names the wrong code, and is counted apart.
"""

import bisect
import statistics
import subprocess
from collections import Counter
from pathlib import Path

from .link import Link
from .tables import table
from .workloads import Traffic

PERIOD_NS = 79_999
"""Long, because a sample takes microseconds, in which the fabric would move unobserved."""
JITTER_NS = 400
LENGTHENING = 16
SHOWN = 60
KERNEL_START = 1 << 63


class Symbols:
    def __init__(self, kallsyms: str) -> None:
        entries = (line.split() for line in kallsyms.splitlines())
        self._sorted = sorted(
            (int(address, 16), name, module[0].strip("[]") if module else "kernel")
            for address, kind, name, *module in entries
            if kind in "tTwW"
        )

    def at(self, address: int) -> tuple[str, ...]:
        """The name and the module."""
        if address < KERNEL_START:
            return "(load)", "userspace"
        return self._sorted[bisect.bisect(self._sorted, address, key=lambda entry: entry[0]) - 1][
            1:
        ]


def _output(*command: str | Path) -> str:
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def _punctual_samples(data: Path, start_ns: int, end_ns: int) -> list[int]:
    """Their addresses, without those of the thread that measures idle time."""
    samples = []
    for line in _output("perf", "script", "-fi", data, "--ns", "-F", "comm,time,ip").splitlines():
        thread, stamp, address = line.strip().rsplit(maxsplit=2)
        time = int(stamp.rstrip(":").replace(".", ""))
        if start_ns <= time < end_ns and not (thread == "idle" and int(address, 16) < KERNEL_START):
            samples.append((time, int(address, 16)))
    phase = statistics.mode(time % PERIOD_NS for time, _ in samples)
    return [at for time, at in samples if (time - phase + JITTER_NS) % PERIOD_NS < 2 * JITTER_NS]


def profile(traffic: Traffic, link: Link) -> str:
    (share,) = link.near.guest.machine.shares
    data, kallsyms = share / "perf.data", share / "kallsyms"
    link.script(f"""
        echo 0 >/proc/sys/kernel/perf_cpu_time_max_percent
        cat /proc/kallsyms >{kallsyms}
    """)
    record = (
        f"perf record --quiet --all-cpus -e cpu-clock -c {PERIOD_NS} --clockid monotonic "
        f"--no-buildid --no-bpf-event --synth no --mmap-pages 16M --output /tmp/perf.data "
        # perf is still busy when its command starts.
        """-- sh -c 'sleep 0.1; exec "$@"' -"""
    )
    with traffic.prepared(link):
        plain = traffic.send(link)
        sampled = traffic.scaled(LENGTHENING).send(link, record)
    link.script(f"cp /tmp/perf.data {data}")

    # Sampling takes time of its own, so the shares are applied to the undisturbed run.
    per_sample = plain.busy_ns / plain.units / (sampled.busy_ns / PERIOD_NS)
    symbols = Symbols(kallsyms.read_text())
    hits = Counter(map(symbols.at, _punctual_samples(data, sampled.start_ns, sampled.end_ns)))
    modules = Counter[str]()
    for (_, module), count in hits.items():
        modules[module] += count
    modules["(interrupts off, less the fabric)"] = round(plain.cost / per_sample) - hits.total()

    def cost(count: int) -> list[str]:
        return [f"{count * per_sample:,.0f}", f"{count * per_sample / plain.cost:.1%}"]

    top = hits.most_common(SHOWN)
    names = _output("llvm-cxxfilt", *(name for (name, _), _ in top)).splitlines()
    by_symbol = [[name[-110:], at[1], *cost(n)] for name, (at, n) in zip(names, top, strict=True)]
    by_module = [[module, *cost(count)] for module, count in modules.most_common()]
    heading = [f"per {traffic.unit}", "share"]
    return "\n\n".join(
        [
            f"### {link.driver}: {plain.cost:,.0f} instructions per {traffic.unit}",
            table(["module", *heading], by_module, text_columns=1),
            table(["symbol", "module", *heading], by_symbol, text_columns=2),
        ]
    )

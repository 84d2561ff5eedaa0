"""ib_hwsim and OpenSM in a guest: settings, counters and faults. No IPoIB driver is involved."""

import shlex
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Self

from vm import Guest

from .node import Counters
from .polling import eventually

DEBUGFS = "/sys/kernel/debug/ib_hwsim"
SWITCH_GUID = 0x0200_5349_4D00_0000
DEFAULT_PARTITION = "Default=0x7fff, ipoib: ALL=full;"
NO_FAULTS: dict[str, int | str] = {
    "wedge": 0,
    "stall_ms": 0,
    "fail_create_qp": 0,
    "fail_reset_qp": 0,
    "fail_post_send": 0,
    "fail_post_recv": 0,
    "fail_send": 0,
    "fail_recv": 0,
    "corrupt_send": 0,
    "target_qp": "all",
    "cable": 1,
    "plugged": 1,
}


def printing(path: str) -> str:
    """A script that does what cat would, without the cost of starting it."""
    return f'echo "$(<{path})"'


def _read(guest: Guest, path: str) -> str:
    return guest.run(printing(path))


def _read_counters(guest: Guest, path: str) -> Counters:
    rows = (line.split() for line in _read(guest, path).splitlines())
    return Counters({name: int(value) for name, value in rows})


@dataclass(frozen=True)
class Hca:
    """A simulated adapter."""

    guest: Guest
    index: int

    @property
    def name(self) -> str:
        return f"hwsim{self.index}"

    @property
    def guid(self) -> int:
        return SWITCH_GUID + (self.index + 1 << 8)

    @property
    def port_guid(self) -> int:
        return self.guid + 1

    @property
    def sysfs(self) -> str:
        return f"/sys/class/infiniband/{self.name}"

    def port(self, attribute: str) -> str:
        """A file of the port in sysfs."""
        return _read(self.guest, f"{self.sysfs}/ports/1/{attribute}")

    def lid(self) -> int:
        return int(self.port("lid"), 16)

    def await_state(self, state: str = "ACTIVE") -> None:
        eventually(lambda: self.port("state"), lambda shown: shown.endswith(state))

    def interfaces(self) -> list[str]:
        """Its netdevices in the initial namespace."""
        script = f'shopt -s nullglob; set -- {self.sysfs}/device/net/*; echo "${{@##*/}}"'
        return self.guest.run(script).split()

    def setting(self, **files: int | str) -> str:
        """A script that writes these files in debugfs, in order."""
        return "".join(
            f"echo {shlex.quote(str(value))} >{DEBUGFS}/{self.name}/{name}\n"
            for name, value in files.items()
        )

    def set(self, **files: int | str) -> None:
        """For example `set(cable=0)` or `set(fail_post_send="1 after 3")`."""
        self.guest.run(self.setting(**files))

    def get(self, name: str) -> str:
        return _read(self.guest, f"{DEBUGFS}/{self.name}/{name}")

    def counters(self) -> Counters:
        return _read_counters(self.guest, f"{DEBUGFS}/{self.name}/counters")

    def await_count(self, name: str, since: Counters, amount: int = 1) -> Counters:
        """The change in the counters, once the named one has grown by `amount`."""
        return eventually(lambda: self.counters() - since, lambda change: change[name] >= amount)

    def qps(self) -> dict[int, dict[str, str]]:
        """The consumers' queue pairs, by number."""
        heading, *rows = (line.split() for line in self.get("qps").splitlines())
        qps = {int(row[0], 16): dict(zip(heading, row, strict=True)) for row in rows}
        return {number: qp for number, qp in qps.items() if number > 1}


class SubnetManager:
    """An OpenSM. It outlives the test's jobs, and remembers LIDs from one start to the next."""

    def __init__(self, hca: Hca) -> None:
        self.guest = hca.guest
        self.hca = hca
        self.directory = f"/run/opensm/{hca.name}"
        self.configuration: tuple[str, Mapping[str, int | str]] | None = None
        """The partitions and the options, while it runs."""
        self._pid = 0

    def _writing(self, name: str, text: str) -> str:
        return f"echo {shlex.quote(text)} >{self.directory}/{name}\n"

    def start(
        self,
        partitions: str = DEFAULT_PARTITION,
        lids: Mapping[Hca, int] | None = None,
        **options: int | str,
    ) -> None:
        """Starts or restarts it. `options` are those of opensm.conf; `lids` are to be assigned."""
        self.stop()
        settings = {
            "guid": hex(self.hca.port_guid),
            "log_file": f"{self.directory}/log",
            "force_log_flush": "TRUE",
            "partition_config_file": f"{self.directory}/partitions",
            # An emulated guest can pause for longer than the default of 200 ms.
            "transaction_timeout": 2000,
            **options,
        }
        files = {
            "log": "",
            "partitions": partitions,
            "options": "\n".join(f"{name} {value}" for name, value in settings.items()),
        }
        if lids:
            files["guid2lid"] = "".join(
                f"{hca.port_guid:#018x} {lid:#06x} {lid:#06x}\n\n" for hca, lid in lids.items()
            )
        script = f"""
            [[ -d {self.directory} ]] || mkdir -p {self.directory}
            {"".join(self._writing(name, text) for name, text in files.items())}
            export OSM_CACHE_DIR={self.directory} OSM_TMP_DIR={self.directory}
            setsid opensm --config {self.directory}/options &>/dev/null &
            echo $!
        """
        self._pid = int(self.guest.run(script))
        self.configuration = partitions, options

    def stop(self) -> None:
        """Kills it, with no word to the subnet."""
        if self.configuration:
            self.guest.run(f"kill -KILL {self._pid}")
            eventually(lambda: self.guest.attempt(f"[[ -d /proc/{self._pid} ]]").status)
        self.configuration = None

    def log(self) -> str:
        return _read(self.guest, f"{self.directory}/log")

    def await_log(self, text: str = "SUBNET UP") -> None:
        eventually(self.log, lambda log: text in log)

    def applying(self, partitions: str) -> str:
        """A script that has it apply another partitions.conf, which it does in the background."""
        return self._writing("partitions", partitions) + f"kill -HUP {self._pid}"

    def set_partitions(self, partitions: str) -> None:
        assert self.configuration
        self.guest.run(self.applying(partitions))
        self.configuration = partitions, self.configuration[1]


class Simulator:
    """The loaded module. Leaving a `with` block unloads it."""

    def __init__(self, guest: Guest, hcas: int = 2, **settings: int) -> None:
        self.guest = guest
        self.hcas = [Hca(guest, index) for index in range(hcas)]
        self.managers = [SubnetManager(hca) for hca in self.hcas]
        """One for each adapter, none of them started."""
        parameters = " ".join(f"{name}={value}" for name, value in settings.items())
        guest.run(f"modprobe ib_umad; modprobe ib_hwsim hcas={hcas} {parameters}")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        if not failure:
            self.unload()

    @property
    def manager(self) -> SubnetManager:
        """The usual one. It is on the last adapter, so that faults on the others spare it."""
        return self.managers[-1]

    def bring_up(self, partitions: str = DEFAULT_PARTITION) -> None:
        """Starts the usual subnet manager, and waits for every port."""
        self.manager.start(partitions)
        self.manager.await_log()
        self.await_active()

    def await_active(self, hcas: Iterable[Hca] = ()) -> None:
        files = " ".join(f"{hca.sysfs}/ports/1/state" for hca in hcas or self.hcas)
        script = f"for file in {files}; do read -r _ state <$file; echo $state; done"
        eventually(lambda: set(self.guest.run(script).split()), lambda found: found == {"ACTIVE"})

    def clear_faults(self) -> None:
        self.guest.run("".join(hca.setting(**NO_FAULTS) for hca in self.hcas))

    def counters(self) -> Counters:
        """The sums over all adapters."""
        return _read_counters(self.guest, f"{DEBUGFS}/counters")

    def time(self) -> Counters:
        """What the fabric itself has spent."""
        return _read_counters(self.guest, f"{DEBUGFS}/time")

    def unload(self) -> None:
        # An adapter waits for the answers to its multicast leaves, so the managers go last.
        self.guest.run("rmmod ib_hwsim")
        for manager in self.managers:
            manager.stop()
        self.guest.run("rm -rf /run/opensm")

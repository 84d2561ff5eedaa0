"""Raw verbs in the guest's kernel, through the module in tests-kunit/probe (debug kernel only)."""

import json
from collections.abc import Mapping
from enum import IntEnum, IntFlag
from typing import Any, NamedTuple

from .hwsim import Hca, printing

COMMAND = "/sys/kernel/debug/ib_probe/command"
QKEY = 0x1234
GRH_SIZE = 40
MULTICAST_QP = 0xFFFFFF
REMOTE_WRITE = 2


class State(IntEnum):
    RESET = 0
    INIT = 1
    RTR = 2
    RTS = 3
    SQE = 5
    ERROR = 6


class Status(IntEnum):
    SUCCESS = 0
    LOCAL_LENGTH = 1
    LOCAL_OPERATION = 2
    LOCAL_PROTECTION = 4
    FLUSHED = 5
    REMOTE_INVALID_REQUEST = 9
    REMOTE_ACCESS = 10
    REMOTE_OPERATION = 11
    RETRIES_EXCEEDED = 12
    RNR_RETRIES_EXCEEDED = 13
    GENERAL = 21


class Event(IntEnum):
    CQ_ERROR = 0
    QP_FATAL = 1
    QP_ACCESS_ERROR = 3
    ESTABLISHED = 4
    LAST_REQUEST_REACHED = 16


class Send(IntFlag):
    UNSIGNALED = 0
    SIGNALED = 2
    SOLICITED = 4
    INLINE = 8
    CHECKSUM = 16


class Arrived(IntFlag):
    WITH_GRH = 1
    CHECKSUM_OK = 8


class Completion(NamedTuple):
    id: int
    status: int
    opcode: int
    size: int
    flags: int
    qp: int
    source_qp: int
    source_lid: int
    pkey_index: int


class Description(NamedTuple):
    qp: int
    key: int
    address: int
    state: int
    interrupts: int
    outside_interrupt: int
    event_counts: list[int]

    @property
    def events(self) -> dict[Event, int]:
        return {Event(kind): count for kind, count in enumerate(self.event_counts) if count}


class Endpoint:
    """A queue pair with its own domain, completion queue and 64 KiB of memory.

    A verb that fails raises OSError. Opening a `slot` (0 to 7) closes what was in it.
    """

    def __init__(self, hca: Hca, slot: int, **options: int) -> None:
        self.hca = hca
        self.slot = slot
        options = {"guid": hca.guid, "depth": 16, "sges": 1, "cqe": 64, **options}
        self.qp, self.key, self.address, *_ = self.do("open", **options)

    def do(self, verb: str, **arguments: int | str) -> Any:
        return self._do_each(verb, arguments)[0]

    def _do_each(self, verb: str, *commands: Mapping[str, int | str]) -> list[Any]:
        script = ""
        for arguments in commands:
            words = " ".join(f"{name}={value}" for name, value in arguments.items())
            # One write for the whole line, however long; echo would cut it up.
            write = "dd bs=1M iflag=fullblock status=none <<<" if len(words) > 900 else "echo "
            script += f"{write}'{verb} {self.slot} {words}' >{COMMAND}; {printing(COMMAND)}\n"
        replies = [json.loads(line) for line in self.hca.guest.run(script).splitlines()]
        for reply in replies:
            if isinstance(reply, int) and reply < 0:
                raise OSError(-reply, f"{verb} failed")
        return replies

    def describe(self) -> Description:
        return Description(*self.do("query"))

    def move_to(self, state: State, **attributes: int) -> None:
        self.do("modify", qp_state=state, **attributes)

    def activate(self, qkey: int = QKEY, pkey_index: int = 0) -> None:
        """Takes a datagram queue pair from RESET to RTS."""
        self._do_each(
            "modify",
            {"qp_state": State.INIT, "port_num": 1, "pkey_index": pkey_index, "qkey": qkey},
            {"qp_state": State.RTR},
            {"qp_state": State.RTS, "sq_psn": 0},
        )

    def accept(self, peer: "Endpoint", access: int = REMOTE_WRITE, psn: int = 0) -> None:
        """Takes a reliable queue pair from RESET to RTR."""
        self.move_to(State.INIT, port_num=1, pkey_index=0, qp_access_flags=access)
        path = {"lid": peer.hca.lid(), "dest_qp_num": peer.qp, "path_mtu": 4}
        self.move_to(State.RTR, **path, rq_psn=psn, max_dest_rd_atomic=0, min_rnr_timer=20)

    def connect(self, peer: "Endpoint", retries: int = 0, rnr_retries: int = 0) -> None:
        """Takes a reliable queue pair from RESET to RTS, with a timeout of 67 ms."""
        self.accept(peer)
        limits = {"timeout": 14, "retry_cnt": retries, "rnr_retry": rnr_retries}
        self.move_to(State.RTS, **limits, sq_psn=0, max_rd_atomic=0)

    def try_send(self, flags: Send = Send.SIGNALED, **request: int) -> tuple[int, int]:
        """How many requests of the chain were accepted, and the errno that refused the next."""
        posted, result = self.do("send", flags=int(flags), **{"size": 8, **request})
        return posted, -result

    def try_receive(self, **request: int) -> tuple[int, int]:
        posted, result = self.do("recv", **{"size": 8192, **request})
        return posted, -result

    def send(self, flags: Send = Send.SIGNALED, **request: int) -> None:
        assert self.try_send(flags, **request) == (request.get("count", 1), 0)

    def send_to(self, peer: "Endpoint", flags: Send = Send.SIGNALED, **request: int) -> None:
        """Sends datagrams, by the last address handle that was made."""
        self.send(flags, **{"qp": peer.qp, "qkey": QKEY, **request})

    def receive(self, **request: int) -> None:
        assert self.try_receive(**request) == (request.get("count", 1), 0)

    def poll(self, want: int = 0, **limits: int) -> list[Completion]:
        """Waits for that many completions, and a little longer."""
        return [Completion(*fields) for fields in self.do("poll", want=want, **limits)]

    def outcomes(self, want: int = 0, **limits: int) -> list[tuple[int, Status]]:
        return [(found.id, Status(found.status)) for found in self.poll(want, **limits)]

    def store(self, data: bytes, **options: int) -> None:
        self.do("store", hex=data.hex(), **options)

    def load(self, size: int, **options: int) -> bytes:
        return bytes.fromhex(self.do("load", size=size, **options))


Pair = tuple[Endpoint, Endpoint]

"""Raw verbs in the guest's kernel, through the module in tests-kunit/probe (debug kernel only)."""

import json
import struct
from collections.abc import Mapping
from enum import IntEnum, IntFlag
from typing import Any, NamedTuple, Self

from .hwsim import Hca, printing

COMMAND = "/sys/kernel/debug/ib_probe/command"
QKEY = 0x1234
GRH_SIZE = 40
MULTICAST_QP = 0xFFFFFF
LOCAL_WRITE = 1
REMOTE_WRITE = 2
REMOTE_READ = 4
WRITABLE = LOCAL_WRITE | REMOTE_WRITE
PAGE = 4096

Request = dict[str, int]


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
    MEMORY_MANAGEMENT = 6
    REMOTE_INVALID_REQUEST = 9
    REMOTE_ACCESS = 10
    REMOTE_OPERATION = 11
    RETRIES_EXCEEDED = 12
    RNR_RETRIES_EXCEEDED = 13
    GENERAL = 21


class Opcode(IntEnum):
    SEND = 0
    WRITE = 1
    INVALIDATE = 6
    REGISTER = 10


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
    WITH_INVALIDATE = 4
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
    invalidated: int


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


def _words(arguments: Mapping[str, int | str]) -> str:
    return " ".join(f"{name}={value}" for name, value in arguments.items())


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
        return self._do_each(verb, _words(arguments))[0]

    def _do_each(self, verb: str, *commands: str) -> list[Any]:
        script = ""
        for words in commands:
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
            f"qp_state={State.INIT} port_num=1 pkey_index={pkey_index} qkey={qkey}",
            f"qp_state={State.RTR}",
            f"qp_state={State.RTS} sq_psn=0",
        )

    def _accepting(self, peer: "Endpoint", access: int = REMOTE_WRITE, psn: int = 0) -> list[str]:
        path = f"lid={peer.hca.lid()} dest_qp_num={peer.qp} path_mtu=4"
        return [
            f"qp_state={State.INIT} port_num=1 pkey_index=0 qp_access_flags={access}",
            f"qp_state={State.RTR} {path} rq_psn={psn} max_dest_rd_atomic=0 min_rnr_timer=20",
        ]

    def accept(self, peer: "Endpoint", **options: int) -> None:
        """Takes a reliable queue pair from RESET to RTR. The options are `access` and `psn`."""
        self._do_each("modify", *self._accepting(peer, **options))

    def connect(self, peer: "Endpoint", retries: int = 0, rnr_retries: int = 0) -> None:
        """Resets a reliable queue pair and takes it to RTS, with a timeout of 67 ms."""
        limits = f"timeout=14 retry_cnt={retries} rnr_retry={rnr_retries}"
        self._do_each(
            "modify",
            f"qp_state={State.RESET}",
            *self._accepting(peer),
            f"qp_state={State.RTS} {limits} sq_psn=0 max_rd_atomic=0",
        )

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

    def try_post(self, *chain: Request) -> tuple[int, int]:
        """As `try_send`, for unlike requests. Their IDs count up, and the last is signaled."""
        flags = [0] * (len(chain) - 1) + [int(Send.SIGNALED)]
        parts = (_words({"id": at, "flags": flags[at], **it}) for at, it in enumerate(chain))
        posted, result = self._do_each("send", " ; ".join(parts))[0]
        return posted, -result

    def carry_out(self, *chain: Request) -> list[Status]:
        """Posts as `try_post` does, and returns the statuses of the completions."""
        assert self.try_post(*chain) == (len(chain), 0)
        return [status for _, status in self.outcomes(1)]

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


class Region:
    """A region for fast registration. `key` and the rest are those of the last `map`."""

    def __init__(self, endpoint: Endpoint, pages: int = 4) -> None:
        self.endpoint = endpoint
        self.number, self.key = endpoint.do("region", pages=pages)
        self.buffer = self.entries = self.address = self.size = 0

    def map(self, size: int, **options: int) -> Self:
        """Maps a new buffer that has one list entry for each page, and advances the key."""
        reply = self.endpoint.do("map", region=self.number, size=size, **options)
        self.buffer, self.entries, self.address, self.size = reply
        self.key = self.key & ~0xFF | self.key + 1 & 0xFF
        return self

    def registering(self, access: int = WRITABLE) -> Request:
        return {"register": self.key, "region": self.number, "access": access}

    def invalidating(self) -> Request:
        return {"invalidate": self.key}

    def local(self, at: int = 0, size: int | None = None) -> Request:
        """Its bytes as the data of a request."""
        size = self.size if size is None else size
        return {"lkey": self.key, "address": self.address + at, "size": size}

    def remote(self, at: int = 0) -> Request:
        """Its bytes as the target of a write."""
        return {"rkey": self.key, "remote_address": self.address + at}

    def holds(self, data: bytes = b"", at: int = 0, buffer: int | None = None) -> bool:
        """Whether the buffer's pages have `data` at that position, and nothing but zeros beside."""
        buffer = self.buffer if buffer is None else buffer
        size, digest = self.endpoint.do("digest", region=self.number, buffer=buffer)
        expected = 0
        for (word,) in struct.iter_unpack("<Q", (bytes(at) + data).ljust(size, b"\0")):
            expected = (expected * 31 + word) % 2**64
        return bool(digest == expected)

    def deregister(self) -> None:
        self.endpoint.do("deregister", region=self.number)


def filling(start: int, size: int) -> bytes:
    """A part of the pages of a buffer that was mapped with `filled=1`."""
    return (bytes(range(251)) * ((start + size) // 251 + 1))[start : start + size]


Pair = tuple[Endpoint, Endpoint]

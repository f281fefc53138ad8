"""Messages through torch.distributed's key-value store.

Gloo and NCCL can't poll for a message, or give up on one without breaking the group, and NCCL would put tuning
traffic on the GPU that is being timed. The store that every process group has is free of those problems.
"""

import atexit
import itertools
import struct
import threading
import uuid
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from disttune.comm.errors import DistributedError
from disttune.comm.transport import Receipt, Transport
from disttune.log import describe_error

_HEADER = struct.Struct("!IQIII")  # sender, serial, bytes that follow, parts stored apart, readers
_INLINE_BYTES = 2048
_PART_BYTES = 4 << 20  # TCPStore refuses values over 8 MiB


@dataclass
class _Parcel:
    peers: list[int]
    data: bytes
    await_reading: bool
    header: bytes = b""
    done: bool = False


class StoreTransport(Transport):
    """Each rank has an inbox key that the others append to. A thread makes the calls, because they can block.

    The store may hold the keys of an earlier job, as torchrun keeps it when it restarts the workers. So rank 0 picks a
    new prefix for the keys. Each other rank asks for it under a new name of its own, which no old answer can have.
    """

    def __init__(self, store: Any, rank: int, size: int, *, may_host_store: bool) -> None:
        self.rank, self.size = rank, size
        self._store = store
        self._prefix = uuid.uuid4().hex if rank == 0 else ""
        self._unheard = set(range(1, size) if rank == 0 else ())  # ranks that may still ask for the prefix
        self._answered = 0
        self._may_host_store = may_host_store
        self._serials = itertools.count()
        self._outbox: deque[_Parcel] = deque()
        self._unread: list[_Parcel] = []
        self._inbox: deque[tuple[int, bytes]] = deque()
        self._wanted, self._news = threading.Event(), threading.Event()
        self._broken: str | None = None
        self._closing = False
        self._thread = threading.Thread(target=self._carry, name="disttune-store", daemon=True)
        self._thread.start()
        atexit.register(self._close)

    def send(self, peers: Sequence[int], data: bytes, *, last: bool = False) -> Receipt:
        # The store dies with its host, and takes unread messages with it.
        parcel = _Parcel(list(peers), data, last and self._may_host_store)
        self._outbox.append(parcel)
        self._wanted.set()
        return lambda: parcel.done or not last

    def poll(self) -> list[tuple[int, bytes]]:
        broken = self._broken
        self._news.clear()
        arrived = [self._inbox.popleft() for _ in range(len(self._inbox))]
        if broken and not arrived:
            raise DistributedError(broken)
        self._wanted.set()
        return arrived

    def idle(self, seconds: float) -> None:
        self._news.wait(seconds)

    def _carry(self) -> None:
        try:
            name = uuid.uuid4().hex
            self._store.append("asking", f"{name} " if self.rank else "")  # `get` blocks on a key that doesn't exist
            while not self._prefix and self._is_wanted():
                if self._store.check([f"answer/{name}"]):
                    self._prefix = self._store.get(f"answer/{name}").decode()
                    self._wanted.set()
            self._store.append(self._key("inbox", self.rank), b"")
            while self._is_wanted():
                if self._unheard:
                    self._tell_prefix()
                while self._outbox:
                    self._push(self._outbox.popleft())
                self._fetch()
                self._unread = [parcel for parcel in self._unread if not self._was_read(parcel)]
        except Exception as error:
            self._broken = (
                f"rank {self.rank} lost torch.distributed's store, so its host (rank 0, or torchrun) is gone or "
                f"unreachable ({describe_error(error, 120)})"
            )
            self._news.set()

    def _is_wanted(self) -> bool:
        if not self._closing:
            self._wanted.wait()
            self._wanted.clear()
        return not self._closing

    def _tell_prefix(self) -> None:
        names = self._store.get("asking").decode().split()
        for name in names[self._answered :]:
            self._store.set(f"answer/{name}", self._prefix)
        self._answered = len(names)

    def _key(self, *parts: object) -> str:
        return "/".join(map(str, (self._prefix, *parts)))

    def _push(self, parcel: _Parcel) -> None:
        serial, data = next(self._serials), parcel.data
        starts = range(0, len(data) if len(data) > _INLINE_BYTES else 0, _PART_BYTES)
        for part, start in enumerate(starts):
            self._store.set(self._key("part", self.rank, serial, part), data[start : start + _PART_BYTES])
        inline = b"" if starts else data
        parcel.header = _HEADER.pack(self.rank, serial, len(inline), len(starts), len(parcel.peers))
        for peer in parcel.peers:
            self._store.append(self._key("inbox", peer), parcel.header + inline)
        self._unread.append(parcel)  # the fetch that follows proves that the store has it

    def _was_read(self, parcel: _Parcel) -> bool:
        while parcel.await_reading and parcel.peers:
            if parcel.header in self._store.get(self._key("inbox", parcel.peers[-1])):
                return False
            parcel.peers.pop()
        parcel.done = True
        if parcel.await_reading:
            self._news.set()
        return True

    def _fetch(self) -> None:
        key, read = self._key("inbox", self.rank), 0
        messages: list[tuple[int, bytes]] = []
        content = self._store.get(key)
        while content:
            messages.extend(self._unpack(content, read))
            read = len(content)
            # Empties the inbox, or returns it with whatever was appended meanwhile.
            content = self._store.compare_set(key, content, b"")
        if messages:
            self._unheard.difference_update(sender for sender, _ in messages)
            self._inbox.extend(messages)
            self._news.set()

    def _unpack(self, content: bytes, offset: int) -> Iterator[tuple[int, bytes]]:
        while offset < len(content):
            sender, serial, length, parts, readers = _HEADER.unpack_from(content, offset)
            offset += _HEADER.size + length
            if not parts:
                yield sender, content[offset - length : offset]
                continue
            keys = [self._key("part", sender, serial, part) for part in range(parts)]
            data = b"".join(map(self._store.get, keys))
            counter = self._key("read", sender, serial)
            if self._store.add(counter, 1) == readers:
                for key in (*keys, counter):
                    self._store.delete_key(key)
            yield sender, data

    def _close(self) -> None:
        # A thread that comes back from C++ after the interpreter has gone aborts the process.
        self._closing = True
        self._wanted.set()
        self._thread.join(1.0)

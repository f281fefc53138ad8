"""Connecting the workers of a program that have formed a process group, without the program's help."""

import contextlib
import fcntl
import json
import os
import struct
import tempfile
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from disttune.comm.communicator import Communicator
from disttune.comm.errors import DistributedError
from disttune.comm.mapping import Mapping
from disttune.comm.torch_dist import TorchDist, end_with_group
from disttune.comm.transport import Receipt, Transport
from disttune.log import describe_error

HEADER = struct.Struct("!QQ")  # of a record: a number, and how many bytes follow
_WAIT_S = 60.0  # for members that aren't under the command, and so never come
_IN_USE, _ALIVE = 0, 1  # the bytes of an inbox that are locked
_ACROSS_HOSTS, _APART = "across hosts", "apart"


def connect_workers(folder: str, mapping: Mapping, timeout_s: float) -> Communicator | None:
    """Collective over torch's default group. None, on all its members, unless all of them call this."""
    import torch.distributed as dist

    store = dist.PrefixStore("disttune/workers", dist.distributed_c10d._get_default_store())
    wait_s = min(timeout_s, _WAIT_S)
    try:
        place = _decide(store, folder, mapping, wait_s) if mapping.rank == 0 else _ask(store, folder, mapping, wait_s)
    except RuntimeError:  # rank 0 has gone on, and ended its group
        return None
    if place == _APART:
        return None
    if place == _ACROSS_HOSTS:
        end_with_group(comm := TorchDist(mapping, timeout_s=timeout_s))
        return comm
    return Communicator(FolderTransport(place, mapping.rank, mapping.world_size), mapping, timeout_s)


def _decide(store: Any, folder: str, mapping: Mapping, wait_s: float) -> str:
    """Each key is removed by its reader, since a later group may use the same store."""
    keys = [f"folder/{rank}" for rank in range(1, mapping.world_size)]
    place = _APART
    if _holds_within(lambda: store.check(keys), wait_s):
        is_one_command = {_take(store, key) for key in keys} == {folder}
        place = tempfile.mkdtemp(prefix="group-", dir=folder) if is_one_command else _ACROSS_HOSTS
    for rank in range(1, mapping.world_size):
        store.set(f"place/{rank}", json.dumps(place))
    return place


def _ask(store: Any, folder: str, mapping: Mapping, wait_s: float) -> str:
    question, answer = f"folder/{mapping.rank}", f"place/{mapping.rank}"
    store.set(question, json.dumps(folder))
    place = _take(store, answer) if _holds_within(lambda: store.check([answer]), 2 * wait_s) else _APART
    store.delete_key(question)
    return place


def _take(store: Any, key: str) -> str:
    value: str = json.loads(store.get(key))
    store.delete_key(key)
    return value


def _holds_within(condition: Callable[[], bool], limit_s: float) -> bool:
    deadline = time.monotonic() + limit_s
    while not (holds := condition()) and time.monotonic() < deadline:
        time.sleep(0.01)
    return holds


class FolderTransport(Transport):
    """A file for each rank, which the others append to.

    The group's own store would end with its rank 0, whom an engine may stop first. Held open, it would also give
    the engine's next group the keys of this one.
    """

    def __init__(self, folder: str, rank: int, size: int) -> None:
        self.rank, self.size = rank, size
        flags = os.O_RDWR | os.O_CREAT | os.O_APPEND
        self._inboxes = [os.open(os.path.join(folder, str(peer)), flags, 0o600) for peer in range(size)]
        for inbox in self._inboxes:
            weakref.finalize(self, os.close, inbox).atexit = False
        self._marks = [Path(folder, f"{peer}.started") for peer in range(size)]
        fcntl.lockf(self._inboxes[rank], fcntl.LOCK_EX, 1, _ALIVE)  # unlike flock's, a forked child doesn't keep it
        self._marks[rank].touch()

    def is_gone(self, peer: int) -> bool:
        try:
            self._marks[peer].stat()
            fcntl.lockf(self._inboxes[peer], fcntl.LOCK_SH | fcntl.LOCK_NB, 1, _ALIVE)
        except OSError:
            return False
        return True

    def send(self, peers: Sequence[int], data: bytes, *, last: bool = False) -> Receipt:
        message = HEADER.pack(self.rank, len(data)) + data
        for peer in peers:
            with self._locked(peer) as inbox:
                rest = memoryview(message)
                while rest:
                    rest = rest[os.write(inbox, rest) :]
        return lambda: True

    def poll(self) -> list[tuple[int, bytes]]:
        if not os.fstat(self._inboxes[self.rank]).st_size:
            return []
        with self._locked(self.rank) as inbox, open(inbox, "rb", closefd=False) as file:
            file.seek(0)
            arrived = list(read_records(file.read()))
            os.ftruncate(inbox, 0)
        return arrived

    @contextlib.contextmanager
    def _locked(self, rank: int) -> Iterator[int]:
        inbox = self._inboxes[rank]
        try:
            fcntl.lockf(inbox, fcntl.LOCK_EX, 1, _IN_USE)
            yield inbox
        except OSError as error:
            raise DistributedError(f"rank {self.rank} can't reach the others: {describe_error(error)}") from error
        finally:
            fcntl.lockf(inbox, fcntl.LOCK_UN, 1, _IN_USE)


def read_records(content: bytes) -> Iterator[tuple[int, bytes]]:
    """Each one's number and bytes. One that a kill has cut short is left out."""
    start = 0
    while start + HEADER.size <= len(content):
        number, length = HEADER.unpack_from(content, start)
        start += HEADER.size + length
        if start <= len(content):
            yield number, content[start - length : start]

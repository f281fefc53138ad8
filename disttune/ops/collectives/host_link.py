"""Ranks of one host, gathering through shared memory. Sockets say when it is filled, and show a rank that has ended."""

import mmap
import socket
import struct
import threading
import weakref
from collections.abc import Callable, Iterable
from contextlib import suppress

import torch
from torch import Tensor

from disttune.comm import DistributedError

SLOT_BYTES = 2 << 20  # larger parts leave the cache before their sum, and smaller ones take more meetings
_TURNS = 2  # When a rank comes back to a slot, all have met since they read it. So a part needs only one meeting.
_HEADER = struct.Struct("q24s")


def memory_bytes(size: int) -> int:
    return _TURNS * size * SLOT_BYTES


class HostLink:
    def __init__(self, rank: int, peers: dict[int, socket.socket], memory: mmap.mmap) -> None:
        self._rank, self._peers = rank, peers
        with torch.inference_mode(False):
            self._slots = torch.frombuffer(memory, dtype=torch.uint8).view(_TURNS, -1, SLOT_BYTES).unbind()
        self._turn = 0
        self._lock = threading.Lock()
        self._close = weakref.finalize(self, close_all, peers.values())
        self._close.atexit = False  # the program's own exit handlers may still sum

    def reduce(self, x: Tensor, out: Tensor, combine: Callable[[Tensor], Tensor], timeout_s: float | None) -> None:
        """`x` and `out` are vectors, and may be the same. `combine` gets a part of `x` from each rank, as rows."""
        count, step = x.shape[0], SLOT_BYTES // x.element_size()
        header = _HEADER.pack(count, str(x.dtype).encode())
        with self._lock:
            if not self._close.alive:
                raise DistributedError("an earlier sum over this group failed half-way, so its ranks are out of step")
            try:
                self._wait_at_most(timeout_s)
                for start in range(0, count, step):
                    own, total = (x, out) if count <= step else (x[start : start + step], out[start : start + step])
                    parts = self._slots[self._turn].view(x.dtype)[:, : own.shape[0]]
                    self._turn = (self._turn + 1) % _TURNS
                    parts[self._rank].copy_(own)
                    self._meet(header)
                    # As in gloo, the host doesn't wait for this upload. CUDA stages pageable memory before it returns.
                    total.copy_(combine(parts), non_blocking=True)
            except BaseException:
                self._hang_up()
                raise

    def _wait_at_most(self, timeout_s: float | None) -> None:
        for peer in self._peers.values():
            if peer.gettimeout() != timeout_s:
                peer.settimeout(timeout_s)

    def _hang_up(self) -> None:
        """The others then raise too, and don't wait. Closing isn't enough if a forked child has a copy."""
        for peer in self._peers.values():
            with suppress(OSError):
                peer.shutdown(socket.SHUT_RDWR)
        self._close()

    def _meet(self, header: bytes) -> None:
        other, replies = self._rank, {}
        try:
            for other in self._peers:
                self._peers[other].send(header, socket.MSG_NOSIGNAL)
            for other in self._peers:
                replies[other] = self._peers[other].recv(_HEADER.size)
                if not replies[other]:
                    raise ConnectionError
        except TimeoutError:
            raise DistributedError(f"rank {other} of the group didn't join a sum within the group's timeout") from None
        except OSError as error:
            raise DistributedError(f"rank {other} of the group has ended, or has failed in a sum") from error
        for other, theirs in replies.items():
            if theirs != header:
                raise DistributedError(
                    f"the ranks have different things to sum: {_described(header)} on rank {self._rank} of the group, "
                    f"and {_described(theirs)} on rank {other}"
                )


def _described(header: bytes) -> str:
    count, dtype = _HEADER.unpack(header)
    return f"{count} elements of {dtype.rstrip(bytes(1)).decode()}"


def close_all(peers: Iterable[socket.socket]) -> None:
    for peer in peers:
        peer.close()

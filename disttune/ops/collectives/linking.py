"""Making a gloo group's `HostLink`. All ranks get one, or none does.

Nothing has a file name, so a job that is killed leaves nothing behind, and a small /dev/shm doesn't matter.
"""

import contextlib
import mmap
import os
import socket
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from disttune.log import describe_error, logger
from disttune.ops.collectives.host_link import HostLink, close_all, memory_bytes

IS_SUPPORTED = hasattr(os, "memfd_create")

_TOKEN_BYTES = 16
_STEP_TIMEOUT_S = 10.0  # what a step waits for has been sent already

_links: "weakref.WeakKeyDictionary[Any, HostLink | None]" = weakref.WeakKeyDictionary()


def link_of(group: Any, device: torch.device) -> HostLink | None:
    """None if the ranks can't share memory, as across hosts. The first call for a group is collective."""
    try:
        return _links[group]
    except KeyError:
        return _links.setdefault(group, _Linker(group, device).link())


def timeout_of(group: Any, device: torch.device) -> float | None:
    """In seconds. A program may change it at any time."""
    return group._get_backend(device).options._timeout.total_seconds() or None


class _Linker:
    def __init__(self, group: Any, device: torch.device) -> None:
        self._group, self._device = group, device
        self._rank, self._size = group.rank(), group.size()
        self._peers: dict[int, socket.socket] = {}
        self._exits = contextlib.ExitStack()
        # Other users of the host can see the sockets' names, but not the password.
        self._name, self._password = self._from_first_rank(), self._from_first_rank()

    def link(self) -> HostLink | None:
        steps = self._listen, self._connect, self._accept, self._offer_memory, self._map_memory
        with self._exits, contextlib.ExitStack() as on_failure:
            on_failure.callback(close_all, self._peers.values())
            if not all(map(self._works_on_all, steps)):
                return None
            on_failure.pop_all()
        return HostLink(self._rank, self._peers, self._memory)

    def _from_first_rank(self) -> bytes:
        token = torch.tensor(list(os.urandom(_TOKEN_BYTES)), dtype=torch.uint8, device=self._device)
        dist.broadcast(token, dist.get_global_rank(self._group, 0), self._group)
        return bytes(token.tolist())

    def _works_on_all(self, step: Callable[[], None]) -> bool:
        failures = 0
        try:
            step()
        except (OSError, AttributeError) as error:  # the second on another system than Linux
            logger.info("This group's sums can't go through shared memory: %s", describe_error(error))
            failures = 1
        total = torch.tensor([failures], device=self._device)
        dist.all_reduce(total, group=self._group)
        return not total.item()

    def _listen(self) -> None:
        self._listener = self._exits.enter_context(_new_socket())
        self._listener.bind(self._address(self._rank))
        self._listener.listen(self._size)

    def _connect(self) -> None:
        for other in range(self._rank):
            peer = self._peers[other] = _new_socket()
            peer.connect(self._address(other))
            peer.send(self._greeting(self._rank))

    def _accept(self) -> None:
        expected = {self._greeting(other): other for other in range(self._rank + 1, self._size)}
        while expected:
            with contextlib.ExitStack() as on_failure:
                peer = on_failure.enter_context(self._listener.accept()[0])
                peer.settimeout(_STEP_TIMEOUT_S)
                if (other := expected.pop(peer.recv(2 * _TOKEN_BYTES), None)) is None:
                    raise ConnectionError("a process that isn't in the group has connected")
                self._peers[other] = peer
                on_failure.pop_all()

    def _offer_memory(self) -> None:
        if self._rank == 0:
            self._keep(os.memfd_create("disttune"))
            os.posix_fallocate(self._descriptor, 0, memory_bytes(self._size))  # an error now, not SIGBUS later
            for peer in self._peers.values():
                socket.send_fds(peer, [b"m"], [self._descriptor])

    def _map_memory(self) -> None:
        if self._rank != 0:
            if not (descriptors := socket.recv_fds(self._peers[0], 1, 1)[1]):
                raise OSError("the memory's descriptor didn't arrive")
            self._keep(descriptors[0])
        self._memory = mmap.mmap(self._descriptor, memory_bytes(self._size))

    def _keep(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._exits.callback(os.close, descriptor)

    def _address(self, rank: int) -> str:
        return f"\0disttune-{self._name.hex()}-{rank}"

    def _greeting(self, rank: int) -> bytes:
        return self._password + rank.to_bytes(4)


def _new_socket() -> socket.socket:
    made = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    made.settimeout(_STEP_TIMEOUT_S)
    return made

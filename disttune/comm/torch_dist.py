"""The torch.distributed back end, for gloo and NCCL alike."""

import datetime
import functools
import os
import socket
import weakref
from collections import Counter
from typing import Any

from disttune.comm.communicator import DEFAULT_TIMEOUT_S, Communicator
from disttune.comm.errors import DistributedError
from disttune.comm.launcher import LOOPBACK
from disttune.comm.mapping import Mapping, fit_mapping
from disttune.comm.store import StoreTransport
from disttune.comm.transport import Transport
from disttune.imports import on_destroying_groups
from disttune.log import describe_error

_made_for: Counter[tuple[int, ...]] = Counter()
# The server stops with its last handle, and the program may destroy its group.
_keep_serving: dict[Transport, Any] = {}


class TorchDist(Communicator):
    """A `Communicator` for a program that has set up torch.distributed. All members of the group construct it together.

    Args:
        mapping: How the job's ranks are grouped.
        group: The process group, by default that of all ranks.
        timeout_s: How long a rank may stay silent, as in `init`.
        grace_s: How long a rank waits for its whole group, as in `init`.

    >>> import torch.distributed as dist
    >>> dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    >>> mapping = disttune.Mapping(dist.get_world_size(), dist.get_rank(), tp_size=dist.get_world_size())
    >>> disttune.AutoTuner.get().setup_distributed_state(mapping, disttune.TorchDist(mapping))
    >>> dist.destroy_process_group()
    """

    def __init__(
        self, mapping: Mapping, group: Any = None, *, timeout_s: float = DEFAULT_TIMEOUT_S, grace_s: float | None = None
    ) -> None:
        import torch.distributed as dist

        if not dist.is_available() or not dist.is_initialized():
            raise DistributedError("TorchDist needs torch.distributed: call init_process_group() first, or use init()")
        given: Any = dist.group.WORLD if group is None else group
        if not isinstance(given, dist.ProcessGroup):
            raise TypeError(f"group must be a process group that this rank belongs to, not {group!r}")
        mapping = fit_mapping(mapping, given.rank(), given.size(), whole_job=group is None)
        members = tuple(dist.get_process_group_ranks(given))
        transport = _private_transport(given.get_group_store(), members, mapping, dist.get_rank() == 0)
        super().__init__(transport, mapping, timeout_s, grace_s)
        self._members, self._world = members, weakref.ref(dist.distributed_c10d._get_default_group())

    def torch_ranks(self) -> tuple[int, ...]:
        """Each rank's number in torch's default group. Empty once the program has started another one."""
        import torch.distributed as dist

        return self._members if self._world() is dist.group.WORLD else ()


def end_with_group(comm: TorchDist) -> None:
    """Lets the store stop when the program destroys its groups, so that the next ones don't find their keys."""
    del _keep_serving[comm.mailbox.transport]


def meet_at_store(host: str, port: int, mapping: Mapping, timeout_s: float, grace_s: float | None) -> Communicator:
    """Join through the job's store without making a process group, so that the program can still make its own."""
    import torch.distributed as dist

    hosts_store = _hosts_store(mapping.rank)
    try:
        # Left to itself the store listens on every interface.
        listener = socket.create_server((LOOPBACK, port), backlog=1024) if hosts_store and host == LOOPBACK else None
        store = dist.TCPStore(
            host,
            port,
            is_master=hosts_store,
            timeout=datetime.timedelta(seconds=timeout_s),
            wait_for_workers=False,
            multi_tenant=True,  # the program's own init_process_group() then shares it
            master_listen_fd=listener.detach() if listener else None,
        )
    except (OSError, RuntimeError) as error:
        raise DistributedError(
            f"rank {mapping.rank} couldn't {'open the store' if hosts_store else 'reach rank 0'} at {host}:{port}: "
            f"check MASTER_ADDR and MASTER_PORT ({describe_error(error, 160)})"
        ) from error
    transport = _private_transport(store, tuple(range(mapping.world_size)), mapping, hosts_store)
    return Communicator(transport, mapping, timeout_s, grace_s)


def _private_transport(store: Any, members: tuple[int, ...], mapping: Mapping, may_host_store: bool) -> StoreTransport:
    import torch.distributed as dist

    _made_for[members] += 1
    # A connection of its own, because the program may block the shared one in a wait.
    own = dist.PrefixStore(f"disttune/{_made_for[members]}", store.clone())
    transport = StoreTransport(own, mapping.rank, mapping.world_size, may_host_store=may_host_store)
    _keep_serving[transport] = store
    _watch_groups()
    return transport


def _hosts_store(rank: int) -> bool:
    return rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"


@functools.cache
def _watch_groups() -> None:
    import torch.distributed as dist

    on_destroying_groups(dist.distributed_c10d, _remove_keys_of_groups)


def _remove_keys_of_groups() -> None:
    """They would have gone with a server that we keep running. The next groups would find old addresses in them."""
    import torch.distributed as dist

    store = dist.distributed_c10d._get_default_store()
    if _hosts_store(dist.get_rank()) and _port_of(store) in set(map(_port_of, _keep_serving.values())) - {None}:
        for key in store.list_keys():
            if "disttune/" not in key:
                store.delete_key(key)


def _port_of(store: Any) -> int | None:
    return getattr(getattr(store, "_underlying_non_prefix_store", store), "port", None)

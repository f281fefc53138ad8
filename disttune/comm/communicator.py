"""The public face of a set of ranks."""

import math
import os
import pickle
import socket
import uuid
from collections.abc import Callable
from typing import Any

import cloudpickle
import numpy as np

from disttune.comm.channel import Channel
from disttune.comm.mailbox import Mailbox
from disttune.comm.mapping import Mapping
from disttune.comm.traffic import refuse_if_barred
from disttune.comm.transport import SoloTransport, Transport

DEFAULT_TIMEOUT_S = 600.0
DEFAULT_GRACE_S = 10.0

_IMPORT_ID = uuid.uuid4().hex


def check_seconds(value: Any, name: str) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < math.inf:
        raise ValueError(f"{name} must be a positive number of seconds, not {value!r}")
    return float(value)


class Communicator:
    """Collectives with deadlines, apart from the model's traffic. Get one from `init`, `MPIDist` or `TorchDist`.

    All ranks must call the same collectives in the same order, or they raise `DistributedError`.

    >>> comm = disttune.init()
    >>> comm.barrier()
    >>> comm.broadcast("from rank 0")
    'from rank 0'
    >>> comm.allgather(comm.rank)
    [0]
    >>> comm.allreduce_max([1.0, 2.0])
    array([1., 2.])
    """

    def __init__(
        self,
        transport: Transport | None = None,
        mapping: Mapping | None = None,
        timeout_s: float = DEFAULT_TIMEOUT_S,
        grace_s: float | None = None,
        process: str | None = None,
    ) -> None:
        self.mailbox = Mailbox(transport or SoloTransport(), check_seconds(timeout_s, "timeout_s"))
        self.mapping = mapping or Mapping()
        self.grace_s = min(DEFAULT_GRACE_S, timeout_s / 2) if grace_s is None else check_seconds(grace_s, "grace_s")
        self.waits_at_misses = grace_s is not None  # under `PARALLEL`; otherwise only collective ops use `grace_s`
        self.channel = Channel(self.mailbox, range(self.world_size), ("collectives",))
        # The nth tuning context on one rank meets the nth on another. Visits are contexts that only an op brought here.
        self.scopes_opened = self.visits = 0
        process = process or f"{_IMPORT_ID}-{os.getpid()}"  # ranks may have been forked after the import
        # Knowing the processes lets an op's own group be found among the job's ranks, whatever its back end.
        members = self.channel.exchange("joining disttune's communicator", (process, socket.gethostname()), list)
        self.processes: tuple[str, ...] = tuple(process for process, _ in members)
        self.rank_of = {process: rank for rank, process in enumerate(self.processes)}
        self.hosts: tuple[str, ...] = tuple(host for _, host in members)
        self.everyone = " ".join(self.processes)  # a name for all of them together

    @property
    def rank(self) -> int:
        """This process's number among the communicator's ranks, from 0."""
        return self.mailbox.rank

    @property
    def world_size(self) -> int:
        """The number of ranks."""
        return self.mailbox.size

    def barrier(self) -> None:
        """Wait until all ranks have called it."""
        self._exchange("barrier()", None, lambda _: None)

    def broadcast(self, obj: Any, root: int = 0) -> Any:
        """Return, on every rank, the `obj` that the rank `root` passed. It is pickled on the way."""
        if not isinstance(root, int) or not 0 <= root < self.world_size:
            raise ValueError(f"root must be a rank from 0 to {self.world_size - 1}, not {root!r}")
        mine = cloudpickle.dumps(obj) if self.rank == root and self.world_size > 1 else None
        data = self._exchange(f"broadcast(root={root})", mine, lambda items: items[root])
        return obj if self.rank == root else pickle.loads(data)

    def allgather(self, obj: Any) -> list[Any]:
        """Return every rank's `obj`, in the order of the ranks. They are pickled on the way."""
        if self.world_size == 1:
            return [obj]
        return [pickle.loads(data) for data in self._exchange("allgather()", cloudpickle.dumps(obj), list)]

    def allreduce_max(self, array: Any) -> np.ndarray:
        """Return the element-wise maximum of the ranks' `array`, as a new NumPy array. A tensor or a list will do."""
        values = np.array(array.detach().cpu().numpy() if hasattr(array, "detach") else array)
        if values.dtype.kind not in "biuf":
            raise TypeError(f"allreduce_max needs numbers, not {values.dtype}")
        call = f"allreduce_max() of shape {values.shape}"
        return np.asarray(self._exchange(call, values, lambda arrays: np.max(arrays, axis=0)))

    def catch_up(self) -> None:
        """For disttune's own use. Passes over the steps at which the others have timed out waiting for this rank.

        A rank that has failed before such a step would otherwise be one behind for good.
        """

        def was_missed(*address: Any) -> bool:
            return (self.mailbox.abort_cause(address) or "").startswith("timed out")

        self.mailbox.refresh()
        while was_missed("autotune", self.scopes_opened + 1, "world", 1):
            self.scopes_opened += 1
        while was_missed(*self.channel.address, self.channel.rounds + 1):
            self.channel.rounds += 1

    def _exchange(self, call: str, item: Any, decide: Callable[[list[Any]], Any]) -> Any:
        if self.world_size > 1:
            refuse_if_barred(f"the communicator's {call}")
        return self.channel.exchange(f"in {call}", item, decide)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(rank={self.rank}, world_size={self.world_size})"

    def __deepcopy__(self, memo: dict[int, Any]) -> "Communicator":
        return self  # a model that holds one can be copied, and the copy talks to the same ranks

    def __reduce__(self) -> Any:
        raise TypeError("a communicator belongs to its process, and can't be pickled")

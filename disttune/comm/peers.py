"""The members of a model's process group, for an op that is given the group but no communicator."""

import weakref
from typing import Any

from disttune.comm.communicator import Communicator
from disttune.comm.mapping import Mapping
from disttune.comm.torch_dist import TorchDist, end_with_group


class Peers:
    """Stands in a `TuningConfig` for the group's communicator, since building one is collective and serving isn't.

    `job` is always the tuner's own communicator.
    """

    def __init__(self, group: Any) -> None:
        import torch.distributed as dist

        self.ranks = tuple(dist.get_process_group_ranks(group))
        self._world_size = dist.get_world_size()
        self._group = weakref.ref(group)  # the program may destroy it
        self._own: Communicator | None = None

    def have_met(self, job: Communicator) -> bool:
        return self._own is not None or self._places_in(job) is not None

    def meet(self, job: Communicator) -> None:
        """Collective over the group."""
        group, size = self._group(), len(self.ranks)
        assert group is not None
        mapping = Mapping(size, group.rank(), tp_size=size)
        self._own = TorchDist(mapping, group, timeout_s=job.mailbox.timeout_s, grace_s=job.grace_s)
        self._own.waits_at_misses = job.waits_at_misses
        end_with_group(self._own)

    def communicator(self, job: Communicator) -> Communicator:
        """One that reaches every member, once they have met."""
        return self._own or job

    def processes(self, job: Communicator) -> tuple[str, ...]:
        """A name for each member, under which its acceptance of an entry is noted. The same on all of them."""
        if self._own is not None:
            return self._own.processes
        if (places := self._places_in(job)) is not None:
            return tuple(job.processes[place] for place in places)
        # MPI may number the same processes otherwise than torch does, so only what holds for all holds for a member.
        return (job.everyone if job.world_size == self._world_size else "a stranger",) * len(self.ranks)

    def _places_in(self, job: Communicator) -> list[int] | None:
        known = job.torch_ranks() if isinstance(job, TorchDist) else ()
        return [known.index(rank) for rank in self.ranks] if set(self.ranks) <= set(known) else None

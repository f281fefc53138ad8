"""From an op's `group` argument to what its runners need to know of the group."""

import weakref
from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

import torch.distributed as dist

from disttune.comm import DistributedError, Peers
from disttune.comm.errors import list_by_state
from disttune.comm.launcher import detect_launch
from disttune.ops.ready_made import ReadyMadeRunner
from disttune.ops.served import can_repeat
from disttune.spec import TuningConfig
from disttune.tuner import AutoTuner, CallSite

Runner = TypeVar("Runner")

_peers: "weakref.WeakKeyDictionary[Any, Peers]" = weakref.WeakKeyDictionary()


def group_to_reduce_over(group: Any, op: str) -> Any:
    """The process group, or None where this rank is its only member."""
    if group is None:
        group = dist.group.WORLD if dist.is_available() else None
        if group is None:
            if (size := _job_size()) > 1:
                raise DistributedError(
                    f"{op} has no process group to sum over, in a job of {size} ranks: "
                    f"call torch.distributed.init_process_group() first"
                )
            return None
    elif not isinstance(group, dist.ProcessGroup):
        raise TypeError(f"{op} needs a torch.distributed group that this rank belongs to, not {group!r}")
    return group if group.size() > 1 else None


def _job_size() -> int:
    return max(detect_launch().world_size, AutoTuner.get().state.comm.world_size)


# What `torch.compiler.assume_constant_result` does, less the seconds that it takes to import the compiler.
vars(_job_size)["_dynamo_marked_constant"] = True


class GroupRunner(ReadyMadeRunner):
    """An op on one group, for one type of device."""

    def __init__(self, group: Any, device_type: str) -> None:
        pairs = (pair.split(":") for pair in dist.get_backend_config(group).split(","))
        self.backend = next((pair[1] for pair in pairs if pair[0] == device_type), None)
        self.waits_for_device = self.backend != "nccl"
        self.rank, self.size = group.rank(), group.size()
        if group not in _peers:
            _peers[group] = Peers(group)
        self.peers = _peers[group]
        self._group = weakref.ref(group)

    @property
    def group(self) -> Any:
        return self._group()

    def choose(
        self, site: CallSite, signature: Hashable, config: TuningConfig, inputs: list[Any], **kwargs: Any
    ) -> Any:
        if can_repeat(lookup := site.choose(self, config, inputs, **kwargs)):
            site.keep(signature, lookup, self)
        return lookup.tactic

    def unique_id(self) -> str:
        # With the ranks: if two groups shared an entry, a rank in both could replace it for only one of them.
        return f"{self.backend}, ranks {' '.join(map(str, self.peers.ranks))}"


class Runners(Generic[Runner]):
    """An op's runners. Each lasts as long as its group."""

    def __init__(self, make: Callable[[Any, str], Runner]) -> None:
        self._make = make
        self._by_group: weakref.WeakKeyDictionary[Any, dict[str, Runner]] = weakref.WeakKeyDictionary()

    def of(self, group: Any, device_type: str) -> Runner:
        try:
            return self._by_group[group][device_type]
        except KeyError:
            return self._by_group.setdefault(group, {}).setdefault(device_type, self._make(group, device_type))


def check_equal(descriptions: dict[int, str], op: str) -> None:
    if len(set(descriptions.values())) > 1:
        raise DistributedError(f"the ranks of {op!r} have different things to sum. {list_by_state(descriptions)}")

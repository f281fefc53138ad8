"""What the tuner sees of `all_reduce`.

It keeps its buckets to itself: `tuning_buckets` would replace those of a `DynamicTensorSpec`, and counts tokens.
"""

import weakref
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from disttune.ops.collectives import reductions
from disttune.ops.collectives.groups import GroupRunner, Runners, check_equal
from disttune.session.scope import Scope
from disttune.spec import FALLBACK, FakeTensor, TuningConfig, next_positive_power_of_2
from disttune.tuner import CallSite

OP_NAME = "disttune::all_reduce"
MIN_ELEMENTS = 1 << 10  # Up to here, only the latency counts.
MAX_ELEMENTS = 1 << 24  # From here, only the bandwidth.

_DTYPES = frozenset(
    (torch.float32, torch.bfloat16, torch.float16, torch.float64, torch.int64, torch.int32, torch.int8, torch.uint8)
)


class AllReduceRunner(GroupRunner):
    version = 2  # Raise it when a tactic's code changes, since stored times then no longer hold.

    def __init__(self, group: Any, device_type: str) -> None:
        super().__init__(group, device_type)
        self.config = TuningConfig(
            collective=True,
            uniform=True,  # the key has only what a sum needs to be equal anyway
            comm=self.peers,
            tensor_initializers=((0, _small_numbers),),
            key_ignore=("elements", "is_new"),
        )
        self._covered: weakref.WeakKeyDictionary[Scope, dict[torch.dtype, int]] = weakref.WeakKeyDictionary()
        self._is_new_to_some = False

    def run(self, x: Tensor, signature: Hashable = None) -> Tensor:
        count = x.numel()
        if not count:
            return x.new_empty(x.shape)
        tactic = self._pick(x, count, signature) if self.backend and x.dtype in _DTYPES else FALLBACK
        return reductions.reduced(tactic, x, self.group, self.backend, in_place=False)

    def get_valid_tactics(self, inputs: Sequence[Any], profile: Any, **kwargs: Any) -> list[reductions.Reduction]:
        nbytes = inputs[0].shape[0] * inputs[0].dtype.itemsize
        # NCCL runs a group's collectives one after the other, where gloo has threads for them.
        counts = [] if self.backend == "nccl" else reductions.chunk_counts(nbytes)
        return [FALLBACK, *reductions.algorithms(self.backend, self.size, nbytes), *map(reductions.Chunked, counts)]

    def forward(self, inputs: Sequence[Any], *, tactic: Any = FALLBACK, **kwargs: Any) -> Tensor:
        return reductions.reduced(tactic, inputs[0], self.group, self.backend, in_place=False)

    def inputs_for(self, inputs: Sequence[Any], key_shapes: tuple[tuple[int, ...], ...]) -> list[Any] | None:
        bucket = bucket_of(sum(map(sum, key_shapes)))
        return [inputs[0][:1].expand(bucket)] if key_shapes == ((bucket,),) else None

    def share_of(self, inputs: Sequence[Any], kwargs: dict[str, Any]) -> tuple[str, bool]:
        return f"{kwargs['elements']} elements of {inputs[0].dtype}", kwargs["is_new"]

    def check_shares(self, shares: dict[int, tuple[str, bool]]) -> None:
        check_equal({rank: description for rank, (description, _) in shares.items()}, OP_NAME)
        self._is_new_to_some = any(is_new for _, is_new in shares.values())

    def _pick(self, x: Tensor, count: int, signature: Hashable) -> Any:
        bucket = bucket_of(count)
        if (scope := SITE.tuning_scope()) is not None:
            self._tune_down_from(bucket, x, scope)
        # A mere description is looked up, and never tuned.
        return self.choose(SITE, signature, self.config, [FakeTensor(x.dtype, x.device, (bucket,))])

    def _tune_down_from(self, bucket: int, x: Tensor, scope: Scope) -> None:
        """Each bucket costs a rendezvous, so a repeated call leaves the smaller ones out."""
        covered = self._covered.setdefault(scope, {})
        element = x.as_strided((1,), (1,))  # lends its dtype and device
        share = {"elements": x.numel(), "is_new": bucket > covered.get(x.dtype, 0)}

        def tune(size: int) -> None:
            SITE.tune(self, self.config, [element.expand(size)], **share)

        stats, self._is_new_to_some = scope.state.stats.of(OP_NAME), False
        spent_s = stats.tuning_s
        tune(size := bucket)
        # All ranks worked on it, or none. The rendezvous tells the rest, as a rank may be in a block of its own.
        if stats.tuning_s == spent_s and not self._is_new_to_some:
            return
        while (size := size // 2) >= MIN_ELEMENTS:
            tune(size)
        covered[x.dtype] = max(bucket, covered.get(x.dtype, 0))


def bucket_of(count: int) -> int:
    return MIN_ELEMENTS if count <= MIN_ELEMENTS else min(next_positive_power_of_2(count), MAX_ELEMENTS)


def _small_numbers(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Their sums are exact, and unlike the zeros of a warm-up they show a misplaced part."""
    return torch.randint(8, shape, dtype=dtype, device=device)


SITE = CallSite(OP_NAME)
RUNNERS = Runners(AllReduceRunner)

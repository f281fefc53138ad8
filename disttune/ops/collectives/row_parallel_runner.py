"""What the tuner sees of `row_parallel_linear`: the ways in which its product and its reduction can overlap."""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from disttune.ops.collectives import reductions
from disttune.ops.collectives.groups import GroupRunner, Runners, check_equal
from disttune.ops.linear_op import SITE as LINEAR
from disttune.ops.linear_op import linear
from disttune.ops.linear_runner import bucket_of, buckets_up_to
from disttune.session.scope import Scope
from disttune.spec import FALLBACK, ConstraintSpec, DynamicTensorSpec, TuningConfig
from disttune.spec import DistributedTuningStrategy as Strategy
from disttune.tuner import CallSite, autotune, unrecorded

OP_NAME = "disttune::row_parallel_linear"

_MIN_CHUNK_ROWS = 128  # Each chunk of rows reads the whole weight again.
_DTYPES = frozenset((torch.float32, torch.bfloat16, torch.float16, torch.float64))


@dataclass(frozen=True)
class Whole:
    """The whole product, by the tuned `linear` where that pays, and then one of `all_reduce`'s tactics."""

    reduction: int | str


@dataclass(frozen=True)
class Overlapped:
    """The result in `count` chunks. Each is reduced while the next is multiplied."""

    over: str  # "rows" or "columns"
    count: int


Tactic = int | Whole | Overlapped


class RowParallelRunner(GroupRunner):
    """Takes `[x, weight]`, two matrices. Every tactic is right for any sizes.

    The key leaves out all that ranks may differ in: the shard's width, the bias, and the strides.
    """

    version = 3  # Raise it when a tactic's code changes, since stored times then no longer hold.

    def __init__(self, group: Any, device_type: str) -> None:
        super().__init__(group, device_type)
        self.config = TuningConfig(
            dynamic_tensor_specs=(DynamicTensorSpec(0, 0, buckets_up_to, bucket_of),),
            constraint_specs=(ConstraintSpec(0, 1, lambda shapes: shapes[1][1]),),
            use_cold_l2_cache=True,
            collective=True,
            uniform=True,
            comm=self.peers,
            key_ignore=(1,),
        )

    def run(self, x: Tensor, weight: Tensor, bias: Tensor | None, signature: Hashable = None) -> Tensor:
        (rows, _), columns = x.shape, weight.shape[0]
        if not rows or not columns:
            return x.new_empty(rows, columns)
        inputs = [x.contiguous(), weight]
        if not self.backend or x.dtype not in _DTYPES:
            return self.forward(inputs, bias=bias)
        if self._uses_linear(x) and (scope := LINEAR.tuning_scope()) and not scope.state.ops_in_progress:
            return self._run_while_tuning(inputs, bias, scope)
        return self.forward(inputs, tactic=self._pick(inputs, signature), bias=bias)

    def get_valid_tactics(self, inputs: Sequence[Any], profile: Any, **kwargs: Any) -> list[Tactic]:
        x, weight = inputs
        nbytes = len(x) * len(weight) * x.element_size()
        whole = (Whole(rival) for rival in reductions.algorithms(self.backend, self.size, nbytes))
        overlapped = (
            Overlapped("rows" if len(x) >= count * _MIN_CHUNK_ROWS else "columns", count)
            for count in reductions.chunk_counts(nbytes)
        )
        tuned_product = [Whole(FALLBACK)] if self._uses_linear(x) else []
        return [FALLBACK, *tuned_product, *whole, *overlapped]

    def forward(
        self,
        inputs: Sequence[Any],
        *,
        tactic: Any = FALLBACK,
        bias: Tensor | None = None,
        do_preparation: bool = False,
        **kwargs: Any,
    ) -> Tensor:
        x, weight = inputs
        if do_preparation:
            # Any tuning of `linear` comes now. In a launch, the other ranks would wait for it inside a collective.
            return self._product(x, weight, None)
        # Added before the sum, so that all ranks get the same bits whatever the others pass.
        bias = bias if self.rank == 0 else None
        if isinstance(tactic, Overlapped):
            return self._overlapped(tactic, x, weight, bias)
        if isinstance(tactic, Whole):
            y, reduction = self._product(x, weight, bias), tactic.reduction
        elif tactic == FALLBACK:
            y, reduction = F.linear(x, weight, bias), FALLBACK
        else:
            raise ValueError(f"row_parallel_linear has no tactic {tactic!r}")
        return reductions.reduced(reduction, y, self.group, self.backend, in_place=True)

    def share_of(self, inputs: Sequence[Any], kwargs: dict[str, Any]) -> str:
        x, weight = inputs
        return f"{len(x)} x {len(weight)} of {x.dtype}"

    def check_shares(self, shares: dict[int, str]) -> None:
        check_equal(shares, OP_NAME)

    def _pick(self, inputs: list[Tensor], signature: Hashable = None) -> Tactic:
        x, weight = inputs
        # A dimension of size 1 is contiguous with any stride, and the key would show which.
        if x.stride() != (strides := (x.shape[1] or 1, 1)):
            x = x.as_strided(x.shape, strides)
        return self.choose(SITE, signature, self.config, [x, weight], columns=weight.shape[0])

    def _run_while_tuning(self, inputs: list[Tensor], bias: Tensor | None, scope: Scope) -> Tensor:
        """Tunes `linear` first, since a layer that shares another's pick launches no trial that would."""
        settings, group = scope.settings, scope.state.group
        # `linear` meets the tuner's group, whose other ranks may not call it. Only PARALLEL forgives that.
        shares = settings.strategy is Strategy.PARALLEL and len(group) == self.size
        is_as_set = shares or settings.strategy is None or len(group) == 1
        with nullcontext() if is_as_set else autotune(strategy=Strategy.INDEPENDENT, strict=settings.strict):
            if not (inputs[0].is_cuda and torch.cuda.is_current_stream_capturing()):
                unrecorded(linear, *inputs)
            return self.forward(inputs, tactic=self._pick(inputs), bias=bias)

    def _overlapped(self, tactic: Overlapped, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        parts, works = [], []
        for part in self._products(tactic, x, weight, bias):
            parts.append(part)
            works.append(dist.all_reduce(part, group=self.group, async_op=True))
        for work in works:
            work.wait()
        return torch.cat(parts, 0 if tactic.over == "rows" else 1)

    def _products(self, tactic: Overlapped, x: Tensor, weight: Tensor, bias: Tensor | None) -> Iterator[Tensor]:
        if tactic.over == "rows":
            return (self._product(rows, weight, bias) for rows in x.chunk(tactic.count))
        # Torch's own product: each slice of the weight would be another shape for `linear` to tune.
        weights = weight.chunk(tactic.count)
        biases = [None] * len(weights) if bias is None else bias.chunk(tactic.count)
        return (F.linear(x, *part) for part in zip(weights, biases, strict=True))

    def _product(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if not self._uses_linear(x):
            return F.linear(x, weight, bias)
        # Without the bias, `linear` has the same entries on all ranks.
        y = unrecorded(linear, x, weight).contiguous()
        return y if bias is None else y.add_(bias)

    def _uses_linear(self, x: Tensor) -> bool:
        """Where the host waits for the GPU, launching a tile costs it more than the tile saves."""
        return not (x.is_cuda and self.waits_for_device)


SITE = CallSite(OP_NAME)
RUNNERS = Runners(RowParallelRunner)

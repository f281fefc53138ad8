"""What the tuner sees of `row_parallel_linear`: the ways in which its product and its reduction can overlap."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from disttune.comm import DistributedError
from disttune.ops.collectives import reductions
from disttune.ops.collectives.groups import GroupRunner, Runners, check_equal
from disttune.ops.linear_op import OP_NAME as LINEAR
from disttune.ops.linear_op import linear
from disttune.ops.linear_runner import bucket_of, buckets_up_to
from disttune.ops.served import Hits
from disttune.spec import FALLBACK, DynamicTensorSpec, TuningConfig
from disttune.spec import DistributedTuningStrategy as Strategy
from disttune.tuner import AutoTuner, autotune
from disttune.tuner.settings import Settings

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

    The key leaves out what ranks may differ in without noticing: the bias, and the strides.
    """

    version = 3  # Raise it when a tactic's code changes, since stored times then no longer hold.

    def __init__(self, group: Any, device_type: str) -> None:
        super().__init__(group, device_type)
        self.config = TuningConfig(
            dynamic_tensor_specs=(DynamicTensorSpec(0, 0, buckets_up_to, bucket_of),),
            use_cold_l2_cache=True,
            collective=True,
            comm=self.peers,
            key_ignore=(1,),
        )
        self._splits: dict[tuple[Any, ...], tuple[int, ...]] = {}

    def run(self, x: Tensor, weight: Tensor, bias: Tensor | None, signature: Hashable = None) -> Tensor:
        (rows, _), columns = x.shape, weight.shape[0]
        if not rows or not columns:
            return x.new_empty(rows, columns)
        inputs, tuner = [x.contiguous(), weight], AutoTuner.get()
        if not self.backend or x.dtype not in _DTYPES:
            return self.forward(inputs, bias=bias)
        tunes_linear = self._uses_linear(x) and tuner._is_tuning(LINEAR)
        if tunes_linear and not tuner._state.benches and len(tuner._state._group) > 1:
            return self._run_while_tuning(inputs, bias, tuner)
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

    def share_of(self, inputs: Sequence[Any], **kwargs: Any) -> tuple[int, int, int, str]:
        x, weight = inputs
        return len(x), x.shape[1], len(weight), str(x.dtype)

    def check_shares(self, shares: dict[int, tuple[int, int, int, str]]) -> None:
        check_equal({rank: f"{m} x {n} of {dtype}" for rank, (m, _, n, dtype) in shares.items()}, OP_NAME)
        # A rank finds its pick by its own shard alone, so that must tell which shards the others have.
        split = tuple(width for _, width, _, _ in shares.values())
        keys = [(width, columns, dtype) for _, width, columns, dtype in shares.values()]
        for key in keys:
            if (other := self._splits.get(key, split)) != split:
                raise DistributedError(
                    f"{OP_NAME!r} can't tune two layers of {key[1]} columns with the shards {other} and {split}: a "
                    f"rank with a shard of {key[0]} couldn't tell them apart. Split them otherwise, or use skip_ops"
                )
        self._splits.update(dict.fromkeys(keys, split))

    def _pick(self, inputs: list[Tensor], signature: Hashable = None) -> Tactic:
        return HITS.choose(signature, self, self.config, inputs, columns=inputs[1].shape[0])

    def _run_while_tuning(self, inputs: list[Tensor], bias: Tensor | None, tuner: AutoTuner) -> Tensor:
        """`linear` meets the tuner's group, which needn't be this op's, and whose other ranks may not call it."""
        context = tuner._context()
        settings = Settings() if context is None else context.settings
        is_captured = inputs[0].is_cuda and torch.cuda.is_current_stream_capturing()
        if settings.strategy is Strategy.PARALLEL and len(tuner._state._group) == self.size and not is_captured:
            # This strategy forgives absence, and deals the candidates only outside another op.
            tuner._unscripted(linear, *inputs)
        tactic = self._pick(inputs)
        if tactic == FALLBACK or settings.strategy not in (Strategy.BROADCAST, Strategy.MERGE):
            return self.forward(inputs, tactic=tactic, bias=bias)
        with autotune(False, strict=settings.strict):
            return self.forward(inputs, tactic=tactic, bias=bias)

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
        y = AutoTuner.get()._unscripted(linear, x, weight).contiguous()
        return y if bias is None else y.add_(bias)

    def _uses_linear(self, x: Tensor) -> bool:
        """Where the host waits for the GPU, launching a tile costs it more than the tile saves."""
        return not (x.is_cuda and self.waits_for_device)


HITS = Hits(OP_NAME)
RUNNERS = Runners(RowParallelRunner)

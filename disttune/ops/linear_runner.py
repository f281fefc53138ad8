"""What the tuner sees of `linear`: its runner and its buckets."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from disttune.ops import linear_cpu, native, tile_launch, tiles
from disttune.ops.ready_made import ReadyMadeRunner
from disttune.spec import (
    FALLBACK,
    DynamicTensorSpec,
    TuningConfig,
    get_power_of_2_num_tokens_buckets,
    next_positive_power_of_2,
)

MAX_ROWS = 4096  # By here the product is compute-bound, and more rows rarely change the winner.
_MEMORY_BOUND_ROWS = 64
_PADDED_ROWS = 32

Tactic = int | linear_cpu.Tactic | tiles.Tile


class LinearRunner(ReadyMadeRunner):
    """Takes `[x, weight, bias]`: two matrices, and a vector or None. Every tactic is right for any number of rows."""

    version = 5  # Raise it when a tactic's code changes, since stored times then no longer hold.
    is_repeatable = True
    default_equivalent = native.BLAS

    def get_valid_tactics(self, inputs: Sequence[Any], profile: Any, **kwargs: Any) -> list[Tactic]:
        x, weight, _ = inputs
        m, (n, k), transposed = x.shape[0], weight.shape, native.is_transposed(weight)
        if not x.is_cuda:
            return [FALLBACK, *native.tactics(m, weight), *linear_cpu.tactics(m, n, x.dtype, transposed=transposed)]
        gpu = tiles.describe_gpu(x.device)
        return [FALLBACK, *(tiles.tactics(m, n, k, x.element_size(), gpu, transposed=transposed) if gpu else ())]

    def forward(self, inputs: Sequence[Any], *, tactic: Any = FALLBACK, **kwargs: Any) -> Tensor:
        x, weight, bias = inputs
        if tactic in native.TACTICS:
            return native.linear(tactic, x, weight, bias)
        if isinstance(tactic, tiles.Tile):
            y = x.new_empty(x.shape[0], weight.shape[0])
            tile_launch.multiply(tactic, x, weight, y, bias=bias)
            return y
        if tactic == FALLBACK or linear_cpu.yields_to_torch(tactic, len(x)):
            return F.linear(x, weight, bias)
        return linear_cpu.run(tactic, x, weight, bias)

    def as_served(self, inputs: list[Any], tactic: Any) -> Callable[[], Tensor] | None:
        x, weight, bias = inputs
        if x.is_cuda:  # where the host's time isn't counted
            return None
        if tactic in (FALLBACK, *native.TACTICS):
            return functools.partial(prepare_pick(tactic, *inputs), *inputs)
        batch = x[None]  # as models pass it, which costs the others a reshape and a view
        return lambda: run_pick(tactic, batch, weight, bias)[0]

    def at_size(self, inputs: list[Any], tactic: Any, size: int) -> Callable[[], Tensor] | None:
        x, *others = inputs
        if linear_cpu.yields_to_torch(tactic, size):
            return None
        cut = [x[:size], *others]
        return self.as_served(cut, tactic) or functools.partial(self.forward, cut, tactic=tactic)

    def least_lead(self, bucket: tuple[int, ...], device_type: str) -> float:
        return least_lead_of_product(bucket[0], device_type)

    def host_flush(self, inputs: list[Any]) -> Callable[[], object] | None:
        return native.evictor(inputs[1])

    def is_valid(self, tactic: Any, shapes: tuple[tuple[int, ...], ...]) -> bool:
        return native.can_run(tactic)


def least_lead_of_product(rows: int, device_type: str) -> float:
    if device_type == "cuda":
        # A bucket is timed at its most rows. cuBLAS gains more from fewer than a tile does, which pads them.
        return 0.1 if rows > _PADDED_ROWS else 0.0
    # Once arithmetic bounds them, routines trade places with the load on a shared host, within seconds.
    return 0.2 if rows > _MEMORY_BOUND_ROWS else 0.0


def prepare_pick(tactic: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> native.Product:
    """The quickest way to run `tactic` on tensors like these. `x` needn't be a matrix."""
    if tactic == FALLBACK or linear_cpu.yields_to_torch(tactic, x.shape[:-1].numel()):
        return torch._C._nn.linear  # a patch of `F.linear` would outlive its removal
    if tactic in native.TACTICS:
        return native.prepare_linear(tactic, x, weight, bias)
    return functools.partial(run_pick, tactic)


def run_pick(tactic: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return unflattened(RUNNER.forward((flattened(x), weight, bias), tactic=tactic), x)


def flattened(x: Tensor) -> Tensor:
    return x if x.dim() == 2 else x.reshape(math.prod(x.shape[:-1]), x.shape[-1])  # -1 fails on an empty shard


def unflattened(y: Tensor, x: Tensor) -> Tensor:
    return y if x.dim() == 2 else y.view(*x.shape[:-1], y.shape[1])


def bucket_of(rows: int) -> int:
    return min(next_positive_power_of_2(rows), MAX_ROWS)


def buckets_up_to(rows: int) -> tuple[int, ...]:
    return tuple(get_power_of_2_num_tokens_buckets(bucket_of(rows)))


RUNNER = LinearRunner()
# The cap isn't `tune_max_num_tokens`, which would tune every bucket up to it even for a model that only decodes.
# L2 is cold because a model's other layers evict a weight before its next use.
CONFIG = TuningConfig(
    dynamic_tensor_specs=(DynamicTensorSpec(0, 0, buckets_up_to, bucket_of),),
    use_cold_l2_cache=True,
)

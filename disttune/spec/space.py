"""The buckets of one call, and the shapes that each stands for."""

import bisect
import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch

from disttune.spec.buckets import checked_sizes, round_up
from disttune.spec.config import DynamicTensorSpec, TuningConfig, linked_dims
from disttune.spec.profile import DynamicDim, FakeTensor, OptimizationProfile, StaticDim

Shapes = tuple[tuple[int, ...], ...]
Bucket = tuple[int, ...]  # one size for each dynamic spec

MAX_PROFILES = 100_000
CONSTRAINED = -1


def shapes_of(inputs: Sequence[Any]) -> Shapes:
    return tuple(tuple(value.shape) if isinstance(value, torch.Tensor | FakeTensor) else () for value in inputs)


class BucketSpace:
    """Applies a config's specs to a call's shapes. `round_up_to` replaces the specs' own buckets."""

    def __init__(self, config: TuningConfig, shapes: Shapes, round_up_to: tuple[int, ...] = ()) -> None:
        self._config = config
        self._shapes = shapes
        self._round_up_to = round_up_to
        self._dynamic = [[self._locate(*dim) for dim in linked_dims(spec)] for spec in config.dynamic_tensor_specs]
        self._constrained = [self._locate(spec.input_idx, spec.dim_idx) for spec in config.constraint_specs]
        self.sizes = tuple(shapes[index][dim] for (index, dim), *_ in self._dynamic)
        self._axes: list[tuple[int, ...]] | None = None
        self.current: Bucket = tuple(map(self._bucket_of, config.dynamic_tensor_specs, self.sizes))

    def buckets(self) -> list[Bucket]:
        count = math.prod(map(len, self.axes()))
        if count > MAX_PROFILES:
            raise ValueError(
                f"the dynamic_tensor_specs give {count:,} profiles, and the limit is {MAX_PROFILES:,}: "
                f"use fewer buckets, or link the dimensions that share a size"
            )
        return list(itertools.product(*self.axes()))

    def axes(self) -> list[tuple[int, ...]]:
        if self._axes is None:
            self._axes = list(map(self._axis, self._config.dynamic_tensor_specs, self.sizes, self.current))
        return self._axes

    def key_shapes(self, bucket: Bucket) -> Shapes:
        shapes = self._resized(bucket)
        for index, dim in self._constrained:
            shapes[index][dim] = CONSTRAINED
        ignored = self._config.key_ignore
        return tuple(
            () if index in ignored or index - len(shapes) in ignored else tuple(shape)
            for index, shape in enumerate(shapes)
        )

    def profile(self, bucket: Bucket) -> OptimizationProfile:
        profile = OptimizationProfile([[StaticDim(size) for size in shape] for shape in self._shapes])
        for dims, axis, size in zip(self._dynamic, self.axes(), bucket, strict=True):
            following = bisect.bisect_right(axis, size)
            for index, dim in dims:
                profile.shapes[index][dim] = DynamicDim(size, size, axis[following] if axis[following:] else math.inf)
        for spec, (index, dim) in zip(self._config.constraint_specs, self._constrained, strict=True):
            (size,) = checked_sizes((spec.infer_shape(list(profile.get_opt_shapes())),), "infer_shape")
            profile.shapes[index][dim] = DynamicDim(size, size, size)
        return profile

    def _resized(self, bucket: Bucket) -> list[list[int]]:
        shapes = list(map(list, self._shapes))
        for dims, size in zip(self._dynamic, bucket, strict=True):
            for index, dim in dims:
                shapes[index][dim] = size
        return shapes

    def _bucket_of(self, spec: DynamicTensorSpec, size: int) -> int:
        mapped = round_up(size, self._round_up_to) if self._round_up_to else spec.map_to_tuning_buckets(size)
        if type(mapped) is not int or mapped < 0:
            (mapped,) = checked_sizes((mapped,), "map_to_tuning_buckets")
        return self._clamped(mapped)

    def _axis(self, spec: DynamicTensorSpec, size: int, current: int) -> tuple[int, ...]:
        sizes = self._round_up_to or spec.gen_tuning_buckets
        if callable(sizes):
            sizes = sizes(self._config.tune_max_num_tokens or size)
        return tuple(sorted({current, *map(self._clamped, checked_sizes(sizes, "gen_tuning_buckets"))}))

    def _clamped(self, size: int) -> int:
        limit = self._config.tune_max_num_tokens
        return size if limit is None else min(size, limit)

    def _locate(self, index: int, dim: int) -> tuple[int, int]:
        if not -len(self._shapes) <= index < len(self._shapes):
            raise ValueError(f"a spec names input {index}, but the call has {len(self._shapes)} inputs")
        shape = self._shapes[index]
        if not -len(shape) <= dim < len(shape):
            raise ValueError(f"a spec names dimension {dim} of input {index}, whose shape is {shape}")
        return index % len(self._shapes), dim % len(shape)

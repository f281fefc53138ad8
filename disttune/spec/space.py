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


class _ScalarShape(tuple[int, ...]):
    """Equal to `()`, which is left to mean an optional input that is None."""


_SCALAR = _ScalarShape()


def shapes_of(inputs: Sequence[Any]) -> Shapes:
    return tuple(
        () if value is None else (isinstance(value, torch.Tensor | FakeTensor) and tuple(value.shape)) or _SCALAR
        for value in inputs
    )


class BucketSpace:
    """Applies a config's specs to a call's shapes. `round_up_to` replaces the specs' own buckets."""

    def __init__(self, config: TuningConfig, shapes: Shapes, round_up_to: tuple[int, ...] = ()) -> None:
        self._config = config
        self._shapes = shapes
        self._round_up_to = round_up_to
        self._dynamic = [self._locate_linked(spec) for spec in config.dynamic_tensor_specs]
        self._constrained = [
            (spec, *self._locate(spec.input_idx, spec.dim_idx))
            for spec in config.constraint_specs
            if not self._is_none(spec.input_idx)
        ]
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
            specs = zip(self._config.dynamic_tensor_specs, self.sizes, self.current, strict=True)
            self._axes = [tuple(sorted({current, *self._listed(spec, size)})) for spec, size, current in specs]
        return self._axes

    def key_shapes(self, bucket: Bucket) -> Shapes:
        shapes = self._resized(bucket)
        for _, index, dim in self._constrained:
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
        for spec, index, dim in self._constrained:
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
        mapped, limit = self._mapped(spec, size), self._config.tune_max_num_tokens
        if limit is None or mapped <= limit:
            return mapped
        # Where sizes round down, the limit itself may not be a bucket.
        last = self._mapped(spec, limit)
        return limit if last >= limit or limit in self._listed(spec, size) else last

    def _mapped(self, spec: DynamicTensorSpec, size: int) -> int:
        mapped = round_up(size, self._round_up_to) if self._round_up_to else spec.map_to_tuning_buckets(size)
        if type(mapped) is not int or mapped < 0:
            (mapped,) = checked_sizes((mapped,), "map_to_tuning_buckets")
        return mapped

    def _listed(self, spec: DynamicTensorSpec, size: int) -> set[int]:
        sizes, limit = self._round_up_to or spec.gen_tuning_buckets, self._config.tune_max_num_tokens
        checked = checked_sizes(sizes(limit or size) if callable(sizes) else sizes, "gen_tuning_buckets")
        return {bucket if limit is None else min(bucket, limit) for bucket in checked}

    def _locate_linked(self, spec: DynamicTensorSpec) -> list[tuple[int, int]]:
        driver, *followers = linked_dims(spec)
        return [self._locate(*driver), *(self._locate(*dim) for dim in followers if not self._is_none(dim[0]))]

    def _is_none(self, index: int) -> bool:
        shape = self._shape_of(index)
        return not shape and not isinstance(shape, _ScalarShape)

    def _locate(self, index: int, dim: int) -> tuple[int, int]:
        shape = self._shape_of(index)
        if not -len(shape) <= dim < len(shape):
            raise ValueError(f"a spec names dimension {dim} of input {index}, whose shape is {shape}")
        return index % len(self._shapes), dim % len(shape)

    def _shape_of(self, index: int) -> tuple[int, ...]:
        if not -len(self._shapes) <= index < len(self._shapes):
            raise ValueError(f"a spec names input {index}, but the call has {len(self._shapes)} inputs")
        return self._shapes[index]

"""The buckets of one call, and the shapes that each stands for."""

import bisect
import functools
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
        self._specs = [spec for spec in config.dynamic_tensor_specs if not self._is_absent(linked_dims(spec)[0][0])]
        self._dynamic = [self._locate_linked(spec) for spec in self._specs]
        self._constrained = [
            (spec, *self._locate(spec.input_idx, spec.dim_idx))
            for spec in config.constraint_specs
            if not self._is_none(spec.input_idx)
        ]
        self.sizes = tuple(shapes[index][dim] for (index, dim), *_ in self._dynamic)
        self._axes: list[tuple[int, ...]] | None = None
        self.current: Bucket = tuple(map(self._bucket_of, self._specs, self.sizes))

    def is_beyond(self, round_up_to: tuple[int, ...]) -> bool:
        """Whether a size is above the largest of these buckets, and the op's own limit doesn't bring it back."""
        limit = self._config.tune_max_num_tokens or math.inf
        return bool(round_up_to) and any(min(size, limit) > round_up_to[-1] for size in self.sizes)

    def extent(self, bucket: Bucket) -> list[tuple[int, int]]:
        """For each spec, the least and greatest size in `bucket`, up to the largest that the op is known to take."""
        extent = []
        for spec, axis, size in zip(self._specs, self.axes(), bucket, strict=True):
            below, above = range(size - 1, 0, -1), range(size + 1, axis[-1] + 1)
            is_outside = functools.partial(self._is_outside, spec, size)
            fewer, more = (bisect.bisect_left(sizes, True, key=is_outside) for sizes in (below, above))
            extent.append((size - fewer, size + more))
        return extent

    def odd_sizes(self, bucket: Bucket) -> Bucket:
        """Sizes that no tile divides, for the dimensions in which `bucket` stands for more than one size."""
        sizes = []
        for spec, (least, greatest), size in zip(self._specs, self.extent(bucket), bucket, strict=True):
            # The largest bucket, if sizes round down, has only larger ones.
            is_open = size < (self._config.tune_max_num_tokens or math.inf) and not self._is_outside(
                spec, size, size + 1
            )
            sizes.append(greatest - 1 + greatest % 2 if greatest > least else size + 1 if is_open else size)
        return tuple(sizes)

    def _is_outside(self, spec: DynamicTensorSpec, bucket: int, size: int) -> bool:
        try:
            return self._bucket_of(spec, size) != bucket
        except Exception:  # the op's mapping needn't know a size that it is never called with
            return True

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
            specs = zip(self._specs, self.sizes, self.current, strict=True)
            self._axes = [tuple(sorted({current, *self._listed(spec, size)})) for spec, size, current in specs]
        return self._axes

    def key_shapes(self, bucket: Bucket) -> Shapes:
        shapes = list(map(list, self._shapes))
        for dims, size in zip(self._dynamic, bucket, strict=True):
            for index, dim in dims:
                shapes[index][dim] = size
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

    def _is_absent(self, index: int) -> bool:
        return not -len(self._shapes) <= index < len(self._shapes)

    def _is_none(self, index: int) -> bool:
        shape = () if self._is_absent(index) else self._shapes[index]
        return not shape and not isinstance(shape, _ScalarShape)

    def _locate(self, index: int, dim: int) -> tuple[int, int]:
        shape = self._shapes[index]
        if not -len(shape) <= dim < len(shape):
            raise ValueError(f"a spec names dimension {dim} of input {index}, whose shape is {shape}")
        return index % len(self._shapes), dim % len(shape)

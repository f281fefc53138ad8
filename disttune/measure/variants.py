"""The other arguments that a bucket's pick will be served for, and on which it is therefore checked too."""

import contextlib
import types
from collections.abc import Sequence
from typing import Any, NamedTuple

from disttune.serving.call import Call, Candidate
from disttune.serving.listing import Listing
from disttune.serving.relisting import listed_candidates
from disttune.spec.inputs import build_inputs
from disttune.spec.signature import extras_of
from disttune.spec.space import Bucket, BucketSpace, Shapes, shapes_of
from disttune.verify.guard import Arguments
from disttune.verify.randomness import without_draws
from disttune.verify.walk import replaced

_OTHER_FLOAT = 0.75  # as a factor, which keeps a sign, and a probability below 1
_FAR_FLOATS = (1e-12, 1e12)  # beyond any threshold that a list may have


class Variant(NamedTuple):
    sizes: Bucket
    shapes: Shapes | None = None  # the caller's, where its sizes are
    float_factor: float = 1.0
    is_launched: bool = True  # or only listed


class Variants:
    """By names that mean the same on every rank, and that a message can use."""

    def __init__(self, call: Call, space: BucketSpace, bucket: Bucket) -> None:
        self.call, self._space = call, space
        self.own = Variant(space.sizes, shapes_of(call.inputs))  # `call.shapes` may be those of a logged miss
        shapes = space.profile(bucket).get_opt_shapes()
        self.is_own = shapes == self.own.shapes
        least, odd = tuple(low for low, _ in space.extent(bucket)), space.odd_sizes(bucket)
        # A bucket that spans many sizes also holds some that are smaller than a tile.
        is_wide = any(2 * low < size for low, size in zip(least, bucket, strict=True))
        by_sizes = {least: Variant(least, is_launched=is_wide), odd: Variant(odd)}
        # One at a time too, as a tactic may need two sizes to be equal.
        for index in range(len(bucket)):
            alone = (*bucket[:index], odd[index], *bucket[index + 1 :])
            by_sizes[alone] = Variant(alone)
        by_sizes.pop(bucket, None)
        if bucket == space.current and shapes != call.shapes:
            by_sizes[space.sizes] = Variant(space.sizes, call.shapes)
        self.named = {f"at size {'x'.join(map(str, sizes))}": variant for sizes, variant in by_sizes.items()}
        if call.keyed.floats:
            self.named["with other float arguments"] = Variant(bucket, float_factor=_OTHER_FLOAT)
            for factor in _FAR_FLOATS:
                self.named[f"with floats times {factor}"] = Variant(bucket, float_factor=factor, is_launched=False)

    def build(self, variant: Variant) -> Arguments | None:
        """None if it can't be built, or if a call with it would have another key."""
        call = self.call
        with contextlib.suppress(Exception):
            given = Arguments(list(call.inputs), call.kwargs)
            if variant.float_factor != 1:
                others = {id(value): value * variant.float_factor for value in call.keyed.floats}
                for method in call.keyed.methods:  # which `replaced` doesn't enter
                    others[id(method)] = types.MethodType(method.__func__, replaced(method.__self__, others))
                given = Arguments(*replaced(tuple(given), others))
            if extras_of(call.runners, given.inputs) == extras_of(call.runners, call.inputs):
                shapes = variant.shapes or self._space.profile(variant.sizes).get_opt_shapes()
                return given._replace(inputs=built_inputs(call, given.inputs, shapes))
        return None

    def listed(self, variant: Variant, arguments: Arguments) -> Listing | None:
        """None for a ready-made op, whose lists don't bind."""
        if self.call.traits.is_ready_made:
            return None
        with contextlib.suppress(Exception):
            return listed_candidates(self.call, arguments, self._space.profile(variant.sizes))
        return Listing()

    def is_valid(self, candidate: Candidate, tactic: Any, arguments: Arguments) -> bool:
        runner = self.call.runners[self.call.names.index(candidate.runner)]
        with contextlib.suppress(Exception):
            inputs = arguments.inputs
            return bool(runner.is_valid(tactic, shapes_of(inputs)) and runner.validate_tactic(list(inputs), tactic))
        return False


def built_inputs(call: Call, inputs: Sequence[Any], shapes: Shapes) -> list[Any]:
    return without_draws(call.device, lambda: build_inputs(call.config, inputs, shapes))

"""Recording a pass's choices, and running it again with each combination of candidates."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from disttune.search import Space
from disttune.search.space import listed
from disttune.serving.call import Call
from disttune.serving.listing import refuse_dict
from disttune.serving.relisting import own_inputs
from disttune.spec import FALLBACK, TunableRunner
from disttune.spec.runner import listing_kwargs

Choice = tuple[TunableRunner, Any]

_MOST_POINTS = 10_000


class Combination(tuple[Choice, ...]):
    """One choice for each call. It remembers which ops they were for."""

    ops: tuple[str, ...]
    labels: tuple[str, ...]

    def __repr__(self) -> str:
        return ", ".join(f"{op}: {label}" for op, label in zip(self.ops, self.labels, strict=True)) or "no calls"


class Capture:
    """Iterates lazily over the product of the recorded calls' candidates."""

    def __init__(self) -> None:
        self.ops: list[str] = []
        self._choices: list[list[tuple[Choice, str]]] = []  # with their labels

    def record(self, call: Call) -> None:
        space = call.space()
        profile = space.profile(space.sizes)
        inputs = own_inputs(call)
        choices = [
            (runner, tactic)
            for runner in call.runners
            for tactic in _each(
                call, runner.get_valid_tactics(list(inputs), profile, **listing_kwargs(runner, call.kwargs))
            )
        ]
        self.ops.append(call.op)
        self._choices.append([(choice, _label(call, *choice)) for choice in choices or [(call.runners[0], FALLBACK)]])

    def __iter__(self) -> Iterator[Combination]:
        ops = tuple(self.ops)
        for choices in itertools.product(*self._choices):
            combination = Combination(choice for choice, _ in choices)
            combination.ops, combination.labels = ops, tuple(label for _, label in choices)
            yield combination


def _label(call: Call, runner: TunableRunner, tactic: Any) -> str:
    if type(tactic) is int and tactic == FALLBACK:
        (tactic,) = call.traits.named_default(call.inputs, call.kwargs) or (tactic,)
    return repr(tactic) if len(call.runners) == 1 else f"{tactic!r} of {type(runner).__qualname__}"


def _each(call: Call, tactics: Any) -> Iterator[Any]:
    refuse_dict(tactics, "get_valid_tactics must return")
    for item in [tactics] if isinstance(tactics, Space) else tactics:
        if not isinstance(item, Space):
            yield item
        elif (points := listed(item, _MOST_POINTS)) is None:
            raise ValueError(f"{call.op!r} can't be captured: its space is too large to list ({_MOST_POINTS:,} points)")
        else:
            yield from points[call.traits.names_its_default :]


class Replay:
    def __init__(self, item: Sequence[Choice], captured_ops: Sequence[str] | None) -> None:
        if not isinstance(item, tuple | list) or not all(isinstance(c, tuple | list) and len(c) == 2 for c in item):
            raise TypeError(f"replay needs an item of capture(), one (runner, tactic) for each call, not {item!r}")
        ops = item.ops if isinstance(item, Combination) else captured_ops
        if ops is None:
            raise RuntimeError("nothing has been captured, so there is nothing to replay")
        if len(ops) != len(item):
            raise RuntimeError(f"{len(ops)} calls were captured, but the item has {len(item)} choices")
        self._steps = list(zip(ops, item, strict=True))
        self._done = 0

    def next_choice(self, op: str) -> Choice:
        if self._done == len(self._steps):
            raise RuntimeError(f"Too many calls in replay: {self._done} were captured, and {op!r} came after them")
        expected, (runner, tactic) = self._steps[self._done]
        if op != expected:
            raise RuntimeError(f"Custom op mismatch at call {self._done + 1}: expected {expected!r}, got {op!r}")
        self._done += 1
        return runner, tactic

    def check_finished(self) -> None:
        if self._done < len(self._steps):
            raise RuntimeError(f"Too few calls in replay: {len(self._steps)} were captured, and {self._done} came")

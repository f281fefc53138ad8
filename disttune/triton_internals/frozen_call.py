"""A launch that can be repeated later, when the variables that its grid and its heuristics read have changed."""

import enum
import sys
from typing import Any

from disttune.triton_internals.autotuner import KernelCall, Pick, layers_of, plain, source_function

_PLAIN = (type(None), bool, int, float, str, enum.Enum)


class CannotFreeze(Exception):
    """The launch runs code of the program's, which may touch anything."""


class FrozenCall(KernelCall):
    """The grid and the heuristics are worked out now, for each of `picks`. It launches no other configuration."""

    def __init__(self, call: KernelCall, picks: list[Pick]) -> None:
        # The grid's closure would keep the program's tensors alive.
        super().__init__(call.tuner, call.args, call.kwargs | {"grid": None})
        triton, tuner = sys.modules["triton"], call.tuner
        _, *heuristics, self._function, _ = layers_of(tuner)
        is_plain = all(type(layer) is triton.runtime.Heuristics for layer in heuristics)
        if not is_plain or not isinstance(self._function, triton.JITFunction) or self._function.pre_run_hooks:
            raise CannotFreeze
        if tuner.user_defined_pre_hook or tuner.user_defined_post_hook or any(p.config.pre_hook for p in picks):
            raise CannotFreeze
        self._fixed = {id(pick.config): self._work_out(pick, heuristics, call.kwargs["grid"]) for pick in picks}

    def warm_up(self, pick: Pick) -> Any:
        """Compiles, and returns the compiled kernel."""
        return self._function.run(*self.args, **self.kwargs | self._fixed[id(pick.config)] | {"warmup": True})

    def _launch(self, pick: Pick) -> None:
        self._function.run(*self.args, **self.kwargs | self._fixed[id(pick.config)])

    def _work_out(self, pick: Pick, heuristics: list[Any], grid: Any) -> dict[str, Any]:
        positional = dict(zip(self.tuner.arg_names, self.args, strict=False))
        fixed = dict(pick.options)
        for layer in heuristics:
            for name, heuristic in layer.values.items():
                fixed[name] = heuristic(positional | self.kwargs | {"grid": grid} | fixed)
        if callable(grid):
            named = {name: value for name, value in (self.kwargs | fixed).items() if name in self.tuner.arg_names}
            bound = self._function.signature.bind(*self.args, **named)
            bound.apply_defaults()
            grid = grid(bound.arguments)
        fixed["grid"] = tuple(map(int, grid))
        if not all(map(is_constant, fixed.values())):
            raise CannotFreeze
        return fixed


def is_constant(value: Any) -> bool:
    value = plain(value)
    if isinstance(value, tuple):
        return all(map(is_constant, value))
    return isinstance(value, _PLAIN) or source_function(value) is not None

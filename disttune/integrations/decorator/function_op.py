"""A call of a tunable function: from its arguments to a tactic, and to the way of running that."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from disttune.integrations.compiler import LOOK_UP, Op, is_tracing, is_transformed, needs_grad, trace, with_gradients
from disttune.integrations.compiler.modes import autocast_state, may_be_recomputed, without_guards
from disttune.integrations.compiler.op import Formula
from disttune.integrations.decorator.options import adapted
from disttune.integrations.decorator.parameters import Parameters
from disttune.integrations.decorator.runner import Lists, Tactics, spread
from disttune.spec import TuningConfig
from disttune.spec.config import linked_dims
from disttune.tuner import AutoTuner
from disttune.tuner.memo import remember


class FunctionOp(Op):
    def __init__(self, name: str, parameters: Parameters, runner: Tactics, config: TuningConfig) -> None:
        super().__init__(name, runner.version, parameters.names, parameters.positional)
        self.mutates, self.scratch = config.mutates, config.scratch
        self._parameters, self._runner, self._config = parameters, runner, config
        self._dynamic = [dim for spec in config.dynamic_tensor_specs for dim in linked_dims(spec)]
        self._configs: dict[Any, TuningConfig] = {}
        self._fake: Callable[..., Any] | None = None

    def register_fake(self, fake: Callable[..., Any], /) -> Callable[..., Any]:
        if not callable(fake):
            raise TypeError(f"register_fake takes a function, not {fake!r}")
        self._fake = fake
        return fake

    def register_autograd(
        self, backward: Callable[..., Any], /, *, setup_context: Callable[..., Any] | None = None
    ) -> None:
        if not callable(backward) or not (setup_context is None or callable(setup_context)):
            raise TypeError("register_autograd takes the functions backward and setup_context")
        if self.mutates:
            raise RuntimeError(f"{self.name!r} writes to its arguments, so it can't have a formula: return the results")
        self.formula = Formula(backward, setup_context)

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        tactic = kwargs.pop("tactic", LOOK_UP)
        values = self._parameters.bind(args, kwargs)
        fixed = self._runner.fixed
        if tactic is not LOOK_UP and fixed is not None and tactic not in fixed:
            raise ValueError(f"{self.name!r} has no tactic {tactic!r}: use one of {fixed}")
        if is_transformed():
            return self.run_default(values) if tactic is LOOK_UP else self._runner.launch(values, tactic)
        if is_tracing():
            return trace(self, values, tactic)
        if tactic is LOOK_UP:
            tactic, default = self._choose(values)
            # Even where no argument needs a gradient, a tensor that the function closes over may.
            if may_be_recomputed() and torch.is_grad_enabled() and not (self.formula and needs_grad(values)):
                tactic = default
        else:
            default = self._runner.listed_for(values)[0]
        # Autograd can follow the default as it runs, which saves running it again.
        if (self.formula is None and tactic == default) or not needs_grad(values):
            return self._runner.launch(values, tactic)
        return with_gradients(self, values, functools.partial(self._runner.launch, tactic=tactic))

    def run(self, values: Sequence[Any], tactic: Any) -> Any:
        return self._runner.launch(values, self._choose(values)[0] if tactic is LOOK_UP else tactic)

    def run_default(self, values: Sequence[Any]) -> Any:
        # A list that depends on a size mustn't cost a compilation for each bucket.
        with without_guards():
            default = self._runner.listed_for(values)[0]
        return self._runner.launch(values, default)

    def run_fake(self, values: Sequence[Any]) -> Any:
        return self.run_default(values) if self._fake is None else self._parameters.apply(self._fake, values)

    def _choose(self, values: Sequence[Any]) -> tuple[Any, Any]:
        """The tactic to run, and the default."""
        config, runner = self._config, self._runner
        inputs, lists, forms = spread(values)
        options: dict[str, Any] = {}
        absent: tuple[int, ...] = ()
        for index, dim in self._dynamic:
            value = values[index]
            if not isinstance(value, Tensor) or not -value.dim() <= dim < value.dim():
                absent += self._absent(index, dim, value)
        if lists or absent:
            config = self._config_for(values, lists, absent)
            if lists:
                options["lists"] = lists
            if forms:
                options["forms"] = forms
        if autocast := autocast_state():
            options["autocast"] = autocast
        _, pick = AutoTuner.get().choose_one(self.name, (runner,), config, inputs, **options)
        listed = runner.remembered_for(inputs, values)
        return listed[runner.position_of(pick, listed)], listed[0]

    def _absent(self, index: int, dim: int, value: Any) -> tuple[int, ...]:
        """For a dynamic argument that isn't a tensor with that dimension: its index, if it holds no tensor."""
        items = [item for item in (value if isinstance(value, list | tuple) else (value,)) if item is not None]
        for item in items:
            if not isinstance(item, Tensor) or not -item.dim() <= dim < item.dim():
                found = f"has shape {list(item.shape)}" if isinstance(item, Tensor) else f"is {type(item).__name__}"
                raise ValueError(
                    f"{self.name!r} has dimension {dim} of {self.parameter_names[index]!r} as dynamic, but that {found}"
                )
        return () if items else (index,)

    def _config_for(self, values: Sequence[Any], lists: Lists, absent: tuple[int, ...]) -> TuningConfig:
        config = self._configs.get((lists, absent))
        if config is None:
            places = [[] if index in absent else [index] for index in range(len(values))]
            end = len(values)
            for index, length, _ in lists:
                places[index] += range(end, end + length - 1)
                end += length - 1
            remember(self._configs, (lists, absent), config := adapted(self._config, places))
        return config

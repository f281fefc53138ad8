"""A call of a tunable function: from its arguments to a tactic, and to the way of running that."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torch import Tensor, is_grad_enabled

from disttune.comm.traffic import has_other_ranks
from disttune.integrations.compiler import LOOK_UP, Op, is_tracing, is_transformed, trace
from disttune.integrations.compiler.gradients import (
    formula_applies,
    report_default,
    run_with_autograd,
    run_with_formula,
    uncovered,
)
from disttune.integrations.compiler.modes import autocast_state, without_guards
from disttune.integrations.compiler.op import Formula
from disttune.integrations.decorator.grad_search import GradSearch
from disttune.integrations.decorator.options import adapted
from disttune.integrations.decorator.parameters import Parameters
from disttune.integrations.decorator.runner import Lists, Tactics, spread
from disttune.integrations.decorator.variables import names_communication
from disttune.serving.memo import remember
from disttune.session.agreement import running_default
from disttune.spec import DistributedTuningStrategy, TuningConfig
from disttune.spec.config import linked_dims
from disttune.tuner import AutoTuner


class FunctionOp(Op):
    def __init__(
        self, name: str, parameters: Parameters, runner: Tactics, config: TuningConfig, search: GradSearch
    ) -> None:
        super().__init__(name, runner.version, parameters.names, parameters.positional)
        self.mutates, self.scratch = config.mutates, config.scratch
        self.parameters, self._runner, self._config, self._search = parameters, runner, config, search
        self._dynamic = [dim for spec in config.dynamic_tensor_specs for dim in linked_dims(spec)]
        self.compares_picks = config.collective and not config.uniform
        self._configs: dict[Any, TuningConfig] = {}
        self._may_communicate: bool | None = None  # found by the first call, when the function's helpers exist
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
        values = self.parameters.bind(args, kwargs)
        if tactic is not LOOK_UP:
            self.check_forced(tactic)
        if is_transformed():
            self.note_recording()
            return self.run_default(values) if tactic is LOOK_UP else self._runner.launch(values, tactic)
        if is_tracing():
            return trace(self, values, tactic)
        # This is `needs_default`, with fewer calls on the way to a hit.
        if is_grad_enabled() and self._search.finds(values if self.formula is None else uncovered(self, values)):
            return self.run_plain(values, tactic)
        tactic = self._choose(values) if tactic is LOOK_UP else self._without_lookup(tactic)
        if self.formula is not None and formula_applies(self, values):
            return run_with_formula(self, values, functools.partial(self._runner.launch, tactic=tactic))
        return self._runner.launch(values, tactic)

    def check_forced(self, tactic: Any) -> None:
        if (fixed := self._runner.fixed) is not None and tactic not in fixed:
            raise ValueError(f"{self.name!r} has no tactic {tactic!r}: use one of {fixed}")

    def default_for(self, values: Sequence[Any]) -> Any:
        return self._runner.default_for(values)

    def run(self, values: Sequence[Any], tactic: Any) -> Any:
        return self._runner.launch(values, self._choose(values) if tactic is LOOK_UP else self._without_lookup(tactic))

    def run_default(self, values: Sequence[Any]) -> Any:
        self.note_recording()
        return self._runner.launch(values, self.default_for(values))

    def run_fake(self, values: Sequence[Any]) -> Any:
        if self._fake is not None:
            return self.parameters.apply(self._fake, values)
        # All tactics have the same outputs, so a list that depends on a size needn't cost a compilation for each.
        with without_guards():
            default = self.default_for(values)
        return self._runner.launch(values, default)

    def run_plain(self, values: Sequence[Any], tactic: Any) -> Any:
        if tactic is LOOK_UP:
            report_default(self)
        if is_tracing():
            self.note_recording()
            tactic = self.default_for(values) if tactic is LOOK_UP else tactic
        elif tactic is not LOOK_UP:
            self._without_lookup(tactic)
        else:
            tactic = self._runner.remembered_default(spread(values)[0], values)
            if AutoTuner.get().is_tuning_mode:  # a warm-up with gradients on still serves later calls without
                with running_default(self.name):
                    self._choose(values)
            else:
                self._without_lookup(tactic)
        return run_with_autograd(self, values, functools.partial(self._runner.launch, tactic=tactic))

    def reaches_grad(self, arguments: Iterable[Any]) -> bool:
        return self._search.finds(arguments)

    def may_be_random(self) -> bool:
        return self._fake is not None

    def note_recording(self) -> None:
        if self.compares_picks:
            AutoTuner.get().state.agreement.note_recording(self.name)

    def attribute_names(self) -> tuple[str, ...]:
        return tuple(sorted(name for name in self._search.own().names if not hasattr(Tensor, name)))

    def _without_lookup(self, tactic: Any) -> Any:
        if self.compares_picks:
            AutoTuner.get().state.decline_pick(self.name, self._config)
        return tactic

    def _choose(self, values: Sequence[Any]) -> Any:
        tuner, config, runner = AutoTuner.get(), self._config, self._runner
        inputs, lists, forms = spread(values)
        options: dict[str, Any] = {}
        absent: tuple[int, ...] = ()
        for index, dim in self._dynamic:
            value = values[index]
            if not isinstance(value, Tensor) or not -(ndim := value.ndim) <= dim < ndim:
                absent += self._absent(index, dim, value)
        scope = tuner.scopes.innermost() if tuner.scopes.entered else None
        if lists or absent or scope is not None:
            names_none = scope is not None and not (config.distributed_tuning_strategy or scope.settings.strategy)
            config = self._config_for(values, lists, absent, parallel=names_none)
            if lists:
                options["lists"] = lists
            if forms:
                options["forms"] = forms
        if autocast := autocast_state():
            options["autocast"] = autocast
        if self._may_communicate is None:
            self._may_communicate = not config.collective and names_communication(self._search.own())
        # A process that tuned alone can't have seen what the tactics do among ranks.
        if self._may_communicate and has_other_ranks():
            options["among_ranks"] = True
        _, pick = tuner.choose_one(self.name, (runner,), config, inputs, **options)
        listed = runner.fixed or runner.remembered_for(inputs, values)
        return runner.tactic_for(pick, listed)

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

    def _config_for(
        self, values: Sequence[Any], lists: Lists, absent: tuple[int, ...], *, parallel: bool
    ) -> TuningConfig:
        """`parallel` gives it the strategy that holds where neither the function nor `autotune` names one."""
        config = self._configs.get((lists, absent, parallel))
        if config is None:
            places = [[] if index in absent else [index] for index in range(len(values))]
            end = len(values)
            for index, length, _ in lists:
                places[index] += range(end, end + length - 1)
                end += length - 1
            config = adapted(self._config, places)
            config.key_ignore = (*config.key_ignore, "forms")  # `lists` says the same in plain values
            if parallel:
                config.distributed_tuning_strategy = DistributedTuningStrategy.PARALLEL
            remember(self._configs, (lists, absent, parallel), config)
        return config

"""`check_tactics`: the tuner's check, for every tactic and not only the fastest."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any


def check_tactics(op: Any, /, *args: Any, max_trials: int | None = None, **kwargs: Any) -> dict[str, int]:
    """Call `op`, and compare every tactic of each tuned op that it runs with that op's default.

    The comparison is the one that a tuning makes of its winner, in every bucket and at odd sizes. Nothing is timed,
    and no pick changes. In a job of several ranks, all of them must make the call.

    Args:
        op: A tunable function, a ready-made op, a `@triton.autotune` kernel with its grid (`kernel[grid]`, or the
            kernel and `grid=`), a runner or a list of runners, or any function or model that calls such ops.
        *args: The arguments of the call. For runners, their inputs.
        max_trials: How many points of a large `Space` are checked: by default 128. Lists are always checked whole.
        **kwargs: The call's keyword arguments. For runners, `tuning_config` is their `TuningConfig`.

    Returns:
        The number of tactics that were checked, with the default, by the op's name.

    Raises:
        AssertionError: A tactic differs from the default, raises, or can't be compared, or no tuned op was called.

    >>> @disttune.tunable(["mul", "add"], dynamic={"x": 0}, name="double")
    ... def double(x, *, tactic):
    ...     return x + x if tactic == "add" else x * 2
    >>> disttune.testing.check_tactics(double, torch.randn(8, 4))
    {'double': 2}
    """
    __tracebackhide__ = True
    from disttune.log import logger
    from disttune.search.guided import check_int
    from disttune.session.findings import CheckAll, Verdict, counts, describe
    from disttune.tuner import AutoTuner, autotune

    if max_trials is not None:
        check_int(max_trials, "max_trials", 1)
    call, state, check = _call_of(op, args, kwargs), AutoTuner.get().state, CheckAll(set(), max_trials, tunes=False)
    state.run_deferred()
    outer, state.check_all = state.check_all, check
    try:
        with _triton_taken_over(), autotune():
            call()
    except Exception as error:
        # An op without a default may just have run a tactic that was found to raise.
        if not describe(check.findings, Verdict.FAILED):
            raise
        raise AssertionError(describe(check.findings, Verdict.FAILED)) from error
    finally:
        state.check_all = outer
    if not check.findings:
        raise AssertionError(f"nothing was checked: {getattr(op, '__name__', op)} called no op that has tactics")
    if problems := describe(check.findings, Verdict.FAILED, Verdict.UNCHECKED):
        raise AssertionError(problems)
    if refused := describe(check.findings, Verdict.REFUSED):
        logger.warning("%s", refused)
    return counts(check.findings)


def _call_of(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Callable[[], object]:
    from disttune.spec import TunableRunner, TuningConfig
    from disttune.tuner import AutoTuner

    runners = list(op) if isinstance(op, list | tuple) else [op]
    if runners and all(isinstance(runner, TunableRunner) for runner in runners):
        inputs = args[0] if len(args) == 1 and isinstance(args[0], list) else list(args)
        name, config = type(runners[0]).__name__, kwargs.pop("tuning_config", None) or TuningConfig()
        return functools.partial(AutoTuner.get().choose_one, name, runners, config, inputs, **kwargs)
    if any(kind.__module__.startswith("triton.") for kind in type(op).__mro__):
        if "grid" not in kwargs:
            raise TypeError("a Triton kernel needs its grid: write check_tactics(kernel[grid], ...)")
        op = op[kwargs.pop("grid")]
    if not callable(op):
        raise TypeError(f"check_tactics takes an op, a Triton kernel with its grid, or runners, not {op!r}")
    return functools.partial(op, *args, **kwargs)


@contextlib.contextmanager
def _triton_taken_over() -> Iterator[None]:
    from disttune.integrations.triton import switch

    was_on = switch.is_on
    switch.install()
    try:
        yield
    finally:
        switch.is_on = was_on
        if was_on is False:
            switch.uninstall()

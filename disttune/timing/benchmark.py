"""`bench`: comparing implementations side by side."""

import math
import statistics
import time
from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any

from disttune.log import logger
from disttune.timing.base import Launch
from disttune.timing.bench_local import LocalBench
from disttune.timing.bench_ranks import DistributedBenchContext, RankBench, Ranks, is_int
from disttune.timing.messages import brief


def bench(
    funcs: Mapping[str, Launch],
    *,
    warmup: float | None = None,
    repeat: float | None = None,
    cudagraph_rep: float | None = None,
    timer: str | None = None,
    references: Mapping[str, Callable[[], Launch]] | None = None,
    cooldown_s: float = 1.0,
    rounds: int = 1,
    distributed: DistributedBenchContext | Ranks | None = None,
    prepare: Mapping[str, Launch] | None = None,
) -> dict[str, Any]:
    """Time closures, in µs. Each round times all of them in the given order, each after a sleep of `cooldown_s`.

    Args:
        funcs: The closures, by name. An exception from one is raised.
        warmup: Budget for the warm-up, in ms; 25 by default.
        repeat: Budget for the samples, in ms; 100 by default.
        cudagraph_rep: Takes the place of `repeat` for "cudagraph_proton"; 20 by default.
        timer: "proton" (the default on CUDA), "event", "cudagraph_proton" or "host" (the default without CUDA).
            With `distributed` it is "kineto" on CUDA, and "host" on the CPU.
        references: Builders of further closures, by name. One that fails is reported in "errors", and left out.
        cooldown_s: The sleep ahead of each measurement.
        rounds: How often everything is measured.
        distributed: A `Communicator` or a `DistributedBenchContext`. All its ranks must make the same call. The
            result is then the median of 30 sample-wise maxima, and there are no budgets.
        prepare: With `distributed`, closures that run untimed ahead of each launch of the same name.

    Returns:
        A dict of "impls" (the mean over rounds), "round_samples", "errors", "timer" and "benchmark_protocol".

    >>> x = torch.ones(64)
    >>> funcs = {"mul": lambda: x * 2, "add": lambda: x + x}
    >>> result = disttune.bench(funcs, timer="host", warmup=1, repeat=5, cooldown_s=0)
    >>> list(result["impls"])
    ['mul', 'add']
    """
    references = {} if references is None else references
    given = {"warmup": warmup, "repeat": repeat, "cudagraph_rep": cudagraph_rep}
    budgets_ms = {name: value for name, value in given.items() if value is not None}
    _check_closures(funcs, references, prepare)
    _check_amounts(rounds, {"cooldown_s": cooldown_s, **budgets_ms})

    method: LocalBench | RankBench
    if distributed is None:
        if prepare is not None:
            raise ValueError("prepare is supported only with distributed")
        method = LocalBench(timer, budgets_ms)
    else:
        if budgets_ms:
            raise ValueError(f"{', '.join(budgets_ms)} can't be set with distributed, whose protocol is fixed")
        method = RankBench(distributed, timer, prepare or {})

    built, errors = _build(references, method)
    launches = {**funcs, **built}
    round_samples: dict[str, list[float]] = {name: [] for name in launches}
    for _ in range(rounds):
        for name, launch in launches.items():
            if cooldown_s > 0:
                time.sleep(cooldown_s)
            round_samples[name].append(method.measure(name, launch))

    return {
        "impls": {name: statistics.fmean(samples) for name, samples in round_samples.items()},
        "round_samples": round_samples,
        "errors": errors,
        "timer": method.timer,
        "benchmark_protocol": {
            **method.protocol(),
            "cooldown_s": cooldown_s,
            "rounds": rounds,
            "round_aggregate": "mean",
            "order": list(launches),
        },
    }


def _check_closures(
    funcs: Mapping[str, object], references: Mapping[str, object], prepare: Mapping[str, object] | None
) -> None:
    prepare = {} if prepare is None else prepare
    for argument, closures in (("funcs", funcs), ("references", references), ("prepare", prepare)):
        if not isinstance(closures, Mapping):
            raise TypeError(f"{argument} must map names to callables, got {closures!r}")
        for name, closure in closures.items():
            if not callable(closure):
                raise TypeError(f"{argument}[{name!r}] must be callable, got {closure!r}")
    if not funcs and not references:
        raise ValueError("funcs is empty, so there is nothing to time")
    if shared := [name for name in references if name in funcs]:
        raise ValueError(f"references and funcs share the names {shared}")
    if unknown := [name for name in prepare if name not in funcs and name not in references]:
        raise ValueError(f"prepare names {unknown}, which aren't being timed")


def _check_amounts(rounds: int, durations: Mapping[str, float]) -> None:
    if not is_int(rounds) or rounds < 1:
        raise ValueError(f"rounds must be a positive int, got {rounds!r}")
    for name, value in durations.items():
        if not isinstance(value, Real) or not 0 <= value < math.inf:
            raise ValueError(f"{name} must be a finite number that isn't negative, got {value!r}")


def _build(
    references: Mapping[str, Callable[[], Launch]], method: LocalBench | RankBench
) -> tuple[dict[str, Launch], dict[str, str]]:
    built, errors = {}, {}
    for name, builder in references.items():
        try:
            built[name] = builder()
            if not callable(built[name]):
                raise TypeError(f"the builder returned {built[name]!r}, which isn't callable")
        except Exception as error:
            errors[name] = brief(error)
    for name, failed in zip(references, method.agree_on_failures([name in errors for name in references]), strict=True):
        if failed:
            built.pop(name, None)
            logger.warning("Reference %r is left out: %s", name, errors.setdefault(name, "it failed on another rank"))
    return built, errors

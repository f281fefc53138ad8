"""`exhaustive_search`: the tuner's race for kernel authors, with no runner, key or cache."""

import contextlib
import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from disttune.comm import Channel, Communicator
from disttune.comm.channel import blame
from disttune.comm.communicator import check_seconds
from disttune.comm.mapping import check_count
from disttune.log import logger
from disttune.measure.budget import Deadline
from disttune.measure.evaluator import Evaluator, Launcher
from disttune.measure.isolated_launcher import IsolatedKernelLauncher
from disttune.measure.kernel_launcher import Invocation, KernelLauncher, KernelSpec, is_triton_kernel
from disttune.measure.reports import Failure
from disttune.search import Measurement, TuningResult
from disttune.selection.acceptance import Acceptance
from disttune.selection.group_race import GroupRace
from disttune.selection.member import Member
from disttune.selection.rank_group import RankGroup
from disttune.selection.scheduler import ParallelScheduler
from disttune.serving.call import Candidate
from disttune.timing.delay import StreamLike, as_torch_stream
from disttune.verify.randomness import random_state_kept

_DOING = "in exhaustive_search()"


@dataclasses.dataclass(frozen=True)
class _Config(Candidate):
    """Its tactic is its place in the space. Its label may differ between ranks, as an address does."""

    label: str = dataclasses.field(compare=False)

    def __str__(self) -> str:
        return f"config {self.label}"


class _Standings(NamedTuple):
    """By each config's place in the space, because configs needn't be picklable or comparable."""

    successes: list[Measurement]
    failures: dict[int, Failure]


def exhaustive_search(
    search_space: Iterable[Any],
    stream: StreamLike | None,
    grid_fn: Callable[[Any], Any] | None,
    kernel: Any,
    args_fn: Callable[[Any], Sequence[Any]],
    hints_fn: Callable[[Any], dict[str, Any]] | None = None,
    *,
    quiet: bool = False,
    single_run_timeout_sec: float | None = None,
    flush_l2: bool = True,
    top_k: int = 5,
    comm: Communicator | None = None,
) -> TuningResult:
    """Launch a kernel with every config, and find the fastest. Nothing is cached, verified or restored.

    Args:
        search_space: The configs, which may be any objects.
        stream: The CUDA stream to launch on, or None for the current one.
        grid_fn: Gives a config's launch grid. With None, `kernel` is run as `kernel(*args_fn(config))`.
        kernel: A Triton kernel, or a function from a config to one. Without `grid_fn`, any callable.
        args_fn: Gives a config's tuple of arguments. It is called for every launch, and isn't timed.
        hints_fn: Gives a config's keyword arguments, such as `num_warps`. It is ignored without `grid_fn`.
        quiet: Don't print the summary, which rank 0 does otherwise.
        single_run_timeout_sec: Launch in a worker process, with this limit on each launch.
        flush_l2: Start each CUDA sample with a cold L2 cache.
        top_k: This many of the best are measured until their order is clear or doesn't matter.
        comm: A `Communicator` whose ranks share the work. All must make the call, with the same configs in order.

    Returns:
        A `TuningResult`, which is the same on every rank. A config that raises is among its `failures`.

    Raises:
        ValueError: There are no configs, or all of them failed.

    >>> x = torch.ones(64)
    >>> result = disttune.exhaustive_search([0, 8, 32], None, None, torch.split, lambda size: (x, size), quiet=True)
    >>> sorted(measurement.config for measurement in result.successes)
    [8, 32]
    >>> [config for config, error_class, message in result.failures]
    [0]
    """
    configs = list(search_space)
    if not configs:
        raise ValueError("Search space is empty")
    _check_arguments(stream, grid_fn, kernel, args_fn, hints_fn, comm)
    check_count(top_k, "top_k")
    if single_run_timeout_sec is not None:
        check_seconds(single_run_timeout_sec, "single_run_timeout_sec")
    comm = comm or Communicator()
    makes_kernels = grid_fn is not None and not is_triton_kernel(kernel)

    def make_invocation(candidate: Candidate) -> Invocation:
        config = configs[candidate.tactic]
        grid, hints = (None, None) if grid_fn is None else (_grid(grid_fn(config)), hints_fn and hints_fn(config))
        arguments = args_fn(config)
        if not isinstance(arguments, list | tuple):
            raise TypeError(f"args_fn must return a tuple of arguments, not {type(arguments).__name__}")
        return Invocation(config if makes_kernels else None, grid, tuple(arguments), dict(hints or {}))

    spec = KernelSpec(kernel, grid_fn is not None, stream is not None, flush_l2, comm.rank)
    local = KernelLauncher(spec)
    local.make_invocation = make_invocation
    timeout_s = single_run_timeout_sec
    launcher: Launcher = local if timeout_s is None else IsolatedKernelLauncher(local, spec, timeout_s)
    evaluator = Evaluator(launcher, "a search space", comm.mailbox.note_work)
    candidates: list[Candidate] = [_Config("", str(n), n, repr(config)) for n, config in enumerate(configs)]
    with contextlib.closing(evaluator), _on_stream(stream), random_state_kept(torch.device("cpu")) as randomness:
        standings = _together(comm, evaluator, candidates, top_k)
        for best in standings.successes[:1]:
            repeat = functools.partial(evaluator.sample, [candidates[best.config]], False)
            randomness.attribute(repeat, keeps_stream=True)
    result = _result(standings, configs)
    if not quiet and comm.rank == 0:
        print(result)
    return result


def _together(comm: Communicator, evaluator: Evaluator, candidates: list[Candidate], top_k: int) -> _Standings:
    mailbox, ranks = comm.mailbox, range(comm.world_size)
    # A rank with another space is at another step, which the exchange reports.
    comm.channel.exchange(f"{_DOING} over {len(candidates)} configs", None, list)
    scope = "search", comm.channel.rounds
    channel = Channel(mailbox, ranks, scope)
    rank_group, standings = RankGroup(Member(comm.rank, evaluator), comm.rank, channel, _DOING), None
    earlier = mailbox.note_work(_DOING)
    try:
        with mailbox.answering():
            if rank_group.leads:
                standings = _lead(rank_group, candidates, top_k)
                rank_group.dismiss()
            else:
                rank_group.follow()
            return channel.exchange(f"{_DOING} (result)", standings, operator.itemgetter(0))
    except BaseException as error:
        mailbox.abort(ranks, scope, blame(comm.rank, _DOING, error))
        raise
    finally:
        mailbox.note_work(earlier)
        mailbox.forget(scope)


def _lead(rank_group: RankGroup, candidates: list[Candidate], top_k: int) -> _Standings:
    timed_by = dict.fromkeys(candidates, rank_group.ranks)
    race = GroupRace(rank_group, Deadline(math.inf), top_k=top_k)
    screened, failures = [], {}
    if len(rank_group.ranks) == 1:
        race.enter(timed_by)
    else:
        search = ParallelScheduler(Acceptance(race), timed_by, {})
        search.run()
        failures = search.failures
        screened = sorted((m for c, m in search.screened.items() if c not in race.timed_by), key=lambda m: m.median_us)
    race.run()
    return _Standings(
        [dataclasses.replace(m, config=m.config.tactic) for m in (*race.measurements(), *screened)],
        {candidate.tactic: failure for candidate, failure in (failures | race.failures).items()},
    )


def _result(standings: _Standings, configs: list[Any]) -> TuningResult:
    class_of = functools.cache(lambda lineage: Failure(0, "", "", lineage).exception_class())
    failures = sorted(standings.failures.items())
    if not standings.successes:
        number, cause = failures[0]
        raise ValueError(
            f"No valid config found: all {len(configs)} failed. "
            f"The first, {configs[number]!r}, with {cause.kind}: {cause.message}"
        )
    successes = tuple(dataclasses.replace(m, config=configs[m.config]) for m in standings.successes)
    return TuningResult(
        successes[0], successes, tuple((configs[n], class_of(f.lineage), f.message) for n, f in failures)
    )


def _grid(grid: Any) -> Any:
    return (grid,) if isinstance(grid, int) else grid


@contextlib.contextmanager
def _on_stream(stream: StreamLike | None) -> Iterator[None]:
    if stream is None or not torch.cuda.is_available():
        yield
        return
    current = as_torch_stream(stream)
    current.wait_stream(torch.cuda.current_stream())  # where the caller has made the arguments
    with torch.cuda.stream(current):
        yield


def _check_arguments(stream: Any, grid_fn: Any, kernel: Any, args_fn: Any, hints_fn: Any, comm: Any) -> None:
    if stream is not None and not isinstance(stream, StreamLike):
        raise TypeError(f"stream must be None or have cuda_stream and synchronize(), not {stream!r}")
    for name, function in (("grid_fn", grid_fn), ("hints_fn", hints_fn), ("args_fn", args_fn)):
        if not callable(function) and (function is not None or name == "args_fn"):
            raise TypeError(f"{name} must be a function of a config, not {function!r}")
    if not callable(kernel) and not is_triton_kernel(kernel):
        raise TypeError(f"kernel must be a Triton kernel or a function, not {kernel!r}")
    if grid_fn is None and type(kernel).__module__.startswith("triton."):
        raise TypeError("a Triton kernel needs a grid_fn")
    if grid_fn is None and hints_fn is not None:
        logger.warning("exhaustive_search ignores hints_fn without a grid_fn: a plain callable gets only its args")
    if comm is not None and not isinstance(comm, Communicator):
        raise TypeError(f"comm must be what init(), MPIDist or TorchDist gives, not {type(comm).__name__}")

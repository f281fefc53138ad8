"""The two calls that most programs need."""

import contextlib
import os
from collections.abc import Iterable, Iterator

from disttune.cache import CacheError
from disttune.comm import Communicator, connect
from disttune.comm.communicator import DEFAULT_TIMEOUT_S
from disttune.comm.gpus import bind_gpu
from disttune.log import logger
from disttune.session.settings import checked_settings
from disttune.session.shipping import shipping
from disttune.spec import DistributedTuningStrategy
from disttune.tuner.autotuner import CACHE_VARIABLE, AutoTuner

_communicator: Communicator | None = None


@contextlib.contextmanager
def autotune(
    tune_mode: bool = True,
    cache_path: str | os.PathLike[str] | None = None,
    *,
    strategy: DistributedTuningStrategy | str | None = None,
    budget_s: float | None = None,
    max_trials: int | None = None,
    skip_ops: Iterable[str] = (),
    retune: bool = False,
    tuning_buckets: Iterable[int] | None = None,
    strict: bool = False,
    kernels: str | os.PathLike[str] | None = None,
    cache: str | os.PathLike[str] | None = None,
) -> Iterator[None]:
    """A context manager that tunes the ops that are called in its block, on any thread.

    The picks stay in memory after the block. In a job of several ranks, all of them must enter it.

    Args:
        tune_mode: False only loads the file, and tunes nothing.
        cache_path: The cache file. It is loaded on entry, and saved during tuning and on exit.
        strategy: The `DistributedTuningStrategy`, or its name, for ops that set none.
        budget_s: The tuning time for the whole block. The next run goes on where it stopped.
        max_trials: The most distinct candidates that an op tries, over all its buckets and ranks.
        skip_ops: Names of ops that aren't tuned. They use the picks that exist, and their misses are silent.
        retune: Measure each bucket again, once, unless it is pinned.
        tuning_buckets: Sizes to tune in place of the ops' own buckets. A call's size rounds up to one of them.
        strict: Raise a `RuntimeError` on a miss, instead of running the fallback.
        kernels: A folder of compiled Triton kernels, which the process loads from now on in place of compiling them.
            A block that tunes also stores there the kernels that it launches, and those of its picks.
        cache: Another name for `cache_path`.

    >>> @disttune.tunable(tactics=["mul", "add"])
    ... def double(x, *, tactic):
    ...     return x + x if tactic == "add" else x * 2
    >>> with disttune.autotune(cache_path="cache.json"):  # tunes and saves
    ...     double(torch.ones(2))
    tensor([2., 2.])
    >>> with disttune.autotune(False, "cache.json", strict=True):  # as a later process would
    ...     double(torch.ones(2))
    tensor([2., 2.])
    """
    if cache is not None and cache_path is not None:
        raise TypeError("autotune takes cache_path or cache, not both")
    path = cache if cache_path is None else cache_path
    for name, given in (("cache_path", path), ("kernels", kernels)):
        if given is not None and not (isinstance(given, str | os.PathLike) and os.fspath(given)):
            raise TypeError(f"{name} must be a path, not {given!r}")
    settings = checked_settings(tune_mode, strategy, budget_s, skip_ops, retune, tuning_buckets, strict, max_trials)
    with shipping(kernels, path, tunes=settings.tune) as obstacle, AutoTuner.get().scopes.open(settings, path):
        if obstacle is not None:  # in here, so that the other ranks hear of it
            raise CacheError(obstacle)
        yield


def init(
    backend: str | None = None,
    *,
    tp_size: int | None = None,
    pp_size: int = 1,
    timeout_s: float = DEFAULT_TIMEOUT_S,
    grace_s: float | None = None,
) -> Communicator:
    """Find the job's other ranks, bind this rank's GPU, and have the process's tuner tune with them.

    Every rank must call it. A process that no launcher started is a job of one rank. A rank that has chosen or used
    a GPU already keeps it.

    Args:
        backend: "mpi", "gloo" or "nccl". By default it follows the launcher.
        tp_size: How many consecutive ranks form a group that tunes together. By default, the ranks of one stage.
        pp_size: The number of pipeline stages.
        timeout_s: How long a rank may stay silent before the others raise `DistributedError`.
        grace_s: How long the members of a collective op wait to compare their picks: by default 10, or half of
            `timeout_s` if that is less. If it is given, a `PARALLEL` miss also waits that long for the whole group.

    Returns:
        The job's `Communicator`. Later calls return the same one, and only pass over the steps at which the other
        ranks have timed out waiting for this one.

    >>> comm = disttune.init()
    >>> comm.rank, comm.world_size
    (0, 1)
    """
    if _communicator is not None:
        mapping = _communicator.mapping
        if tp_size not in (None, mapping.tp_size) or pp_size not in (1, mapping.pp_size):
            logger.warning("init() has been called already, so the groups stay as they are: %s", mapping)
        tuner = AutoTuner.get()
        if tuner.state.comm is _communicator and not tuner.scopes.entered:  # a forked child has left the job
            _communicator.catch_up()
        return _communicator
    comm = join_ranks(backend, tp_size, pp_size, timeout_s, grace_s)
    bind_gpu(comm)
    return comm


def join_ranks(
    backend: str | None = None,
    tp_size: int | None = None,
    pp_size: int = 1,
    timeout_s: float = DEFAULT_TIMEOUT_S,
    grace_s: float | None = None,
) -> Communicator:
    """All of `init` but the GPU."""
    global _communicator
    comm = _communicator = connect(backend, tp_size, pp_size, timeout_s, grace_s)
    AutoTuner.get().setup_distributed_state(comm.mapping, comm)
    # Each rank has read the file if it could see it. Loading together serves the other hosts, and collective ops.
    path = os.environ.get(CACHE_VARIABLE, "")
    if comm.world_size > 1 and (path := comm.broadcast(path if os.path.isfile(path) else None)):
        with autotune(False, path):
            pass
    return comm


def start_over() -> None:
    """The process forgets its tuner and its job, as it should between two tests."""
    global _communicator
    if AutoTuner._instance is not None:
        AutoTuner._instance.state.table.invalidate()
    AutoTuner._instance = _communicator = None


def _forget_group_of_one() -> None:
    """A process that had no peers may fork the ranks of a job. A rank's child must never join the job again."""
    global _communicator
    if _communicator is not None and _communicator.world_size == 1:
        _communicator = None


os.register_at_fork(after_in_child=_forget_group_of_one)

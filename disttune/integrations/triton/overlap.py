"""A key's first launch goes on with the default, while other processes compile the candidates.

The race runs on a copy of that launch's arguments: before the key's next launch, before a CUDA graph is captured, or
when the block ends. All ranks come to those points in the same order, which they wouldn't to "when it is compiled".
"""

import contextlib
import functools
import inspect
import traceback
from collections.abc import Iterator
from typing import Any

import torch

from disttune.integrations.triton.kernel import CacheItem, Kernel
from disttune.integrations.triton.naming import tactics_of
from disttune.integrations.triton.runner import Triton
from disttune.integrations.triton.snapshot import Snapshot
from disttune.kernels import unrecorded
from disttune.selection.deferral import extremes
from disttune.session.scope import Scope
from disttune.timing.compile_pool import CompilePool, Job
from disttune.timing.compiling import has_own_compiler, needed_compilation
from disttune.timing.forks import may_fork
from disttune.triton_internals import allocator, compiler
from disttune.triton_internals import autotuner as internals
from disttune.triton_internals.autotuner import KernelCall, Pick
from disttune.triton_internals.compiler import Compilation
from disttune.triton_internals.frozen_call import FrozenCall
from disttune.tuner import AutoTuner
from disttune.verify.scope import apart_from_caller

_RESULTS_OF_TUNING = {"best_config", "configs_timings", "bench_time"}
_NO_ROOM = "%r is left untuned, because the GPU had no room for the arguments when its candidates were compiled"


class DeferredRace:
    def __init__(
        self, kernel: Kernel, runner: Triton, snapshot: Snapshot, default: Pick, pool: CompilePool, scope: Scope
    ) -> None:
        self.owner: object = scope
        self.nbytes = snapshot.nbytes
        self._kernel, self._site, self._runner = kernel, kernel.site, runner.of(snapshot.call)
        self._runner.went_on_with = tactics_of(runner.picks)[runner.picks.index(default)]
        self._snapshot, self._default, self._pool, self._scope = snapshot, default, pool, scope
        self._scratch_allocator, kind = allocator.current(), snapshot.device.type
        self._autocast = kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)  # the check reads it
        self._item: CacheItem | None = None

    def launch_default(self, call: KernelCall) -> Any:
        call.reset(self._default)
        with unrecorded():  # it is shipped only if it wins
            result = self._default.serve(call.tuner, call.args, call.kwargs)
        self._item = self._kernel.store(call.tuner, call.key, self._default.config)
        internals.report_timings(call.tuner, [], 0)
        return result

    def run(self) -> None:
        with self._as_at_launch():
            try:
                call = self._snapshot.restored()
            except torch.OutOfMemoryError:  # a next launch is tuned on its own arguments
                self._site.warn("no room", _NO_ROOM)
                return
            runner = self._runner.of(call)
            lookup = runner.look_up(self._site, self._scope)
        self._site.count(lookup)
        if lookup.has_pick:
            pick = runner.pick_for(lookup.tactic)
            runner.report_timings(lookup)
            if self._item is not None and self._item.matches(internals.own_picks(call.tuner).get(call.key)):
                self._kernel.store(call.tuner, call.key, pick.config, self._item)
                call.replace_best(self._default, pick)
            call.announce(pick, was_tuned=True)

    def close(self) -> None:
        self._pool.close()

    @contextlib.contextmanager
    def _as_at_launch(self) -> Iterator[None]:
        device = self._snapshot.device
        with contextlib.ExitStack() as exits:
            if device.type == "cuda":
                exits.enter_context(torch.cuda.device(device))
                if mode := torch.cuda.get_sync_debug_mode():  # a program may forbid syncs once it has warmed up
                    exits.callback(torch.cuda.set_sync_debug_mode, mode)
                    torch.cuda.set_sync_debug_mode(0)
                torch.cuda.synchronize()  # the program's launches on other streams would be timed too
            exits.enter_context(torch.autocast(*self._autocast))
            if self._scratch_allocator is not None:
                exits.enter_context(allocator.using(self._scratch_allocator))
            exits.enter_context(apart_from_caller(device))
            yield


@contextlib.contextmanager
def deferring(kernel: Kernel, call: KernelCall, runner: Triton, scope: Scope | None) -> Iterator[DeferredRace | None]:
    """For a new key. With None, the block tunes it as usual, and a pool that has been started works for that."""
    with contextlib.ExitStack() as pools:
        race = None if scope is None or not _can_fork(call) else _defer(kernel, call, runner, scope, pools)
        if race is not None:
            pools.pop_all()
        yield race


def _can_fork(call: KernelCall) -> bool:
    return may_fork() and not (call.is_interpreted or has_own_compiler() or compiler.ignores_cache())


def _defer(
    kernel: Kernel, call: KernelCall, runner: Triton, scope: Scope, pools: contextlib.ExitStack
) -> DeferredRace | None:
    kwargs, picks, tactics = runner.kwargs(), runner.picks, tactics_of(runner.picks)
    device = kwargs["device"].device
    with kernel.site.deferring(runner, runner.config(scope), kwargs, scope) as deferral:
        if deferral is None or _needs_one_pick_throughout():
            return None
        try:
            with apart_from_caller(device):
                frozen = FrozenCall(call, picks)
                snapshot = Snapshot(frozen, device)
            needed = [needed_compilation(functools.partial(frozen.warm_up, pick)) for pick in picks]
        except Exception:  # if it is a fault of the kernel's, its trials will report it
            return None
        sample = extremes(dict(enumerate(tactics)))
        has_others = any(compilation for index, compilation in enumerate(needed) if index not in sample)
        if not has_others or snapshot.nbytes > scope.state.deferred.room:
            return None
        later = (index for index in deferral.share_of_host(len(picks)) if index not in sample)
        pool = _start_pool([needed[index] for index in sample], [needed[index] for index in later])
        pools.callback(pool.close)
        try:
            with apart_from_caller(device):
                snapshot.take()
            agreeing = deferral.agreeing_sample(tactics)
        except (torch.OutOfMemoryError, OSError):
            return None
    if not agreeing or not all(compiler.stays_within_arguments(frozen.warm_up(picks[index])) for index in agreeing):
        return None
    race = DeferredRace(kernel, runner, snapshot, picks[agreeing[0]], pool, scope)
    _run_before_captures()
    scope.state.deferred.add((kernel, call.key), race)
    return race


def _start_pool(first: list[Compilation | None], later: list[Compilation | None]) -> CompilePool:
    urgent, others = ([Job(each.name, each.run) for each in part if each] for part in (first, later))
    launchers = [Job(each.launcher_name, each.build_launcher) for each in first if each]
    return CompilePool(urgent + launchers[:1], others, compiler.prepare_to_fork())


def _needs_one_pick_throughout() -> bool:
    """The program wants equal bits from equal launches, or a caller is about to read what was picked."""
    callers = (frame.f_code for frame, _ in traceback.walk_stack(inspect.currentframe()))
    return torch.are_deterministic_algorithms_enabled() or any(_RESULTS_OF_TUNING & {*c.co_names} for c in callers)


@functools.cache
def _run_before_captures() -> None:
    """A graph keeps the configurations that it was captured with."""
    original = torch.cuda.CUDAGraph.capture_begin

    @functools.wraps(original)
    def capture_begin(*args: Any, **kwargs: Any) -> None:
        if AutoTuner.get().state.run_deferred():
            torch.cuda.empty_cache()  # as `torch.cuda.graph` has just done, since a capture can't free that memory
        original(*args, **kwargs)

    torch.cuda.CUDAGraph.capture_begin = capture_begin  # type: ignore[method-assign]

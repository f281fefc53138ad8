"""First launches, with Triton's compilations spread over the idle cores.

Triton offers its compilations to a hook. A launch that needs one is abandoned there, and repeated once a thread has
compiled the kernel.
"""

import ast
import contextlib
import functools
import itertools
import sys
from collections import deque
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import Any, Generic, TypeVar

import torch

from disttune.collector import gc_paused
from disttune.timing.claims import claimed
from disttune.timing.compile_workers import CompileWorkers
from disttune.timing.cores import compile_threads
from disttune.timing.forks import may_fork
from disttune.timing.messages import warn_once
from disttune.triton_internals import compiler as triton_compiler
from disttune.triton_internals.compiler import Compilation

Item = TypeVar("Item", bound=Hashable)
Result = TypeVar("Result")

_MAX_DEFERRALS = 4  # a tactic that tunes a kernel of its own would otherwise start over for each configuration
_MAX_THREADS = 16  # the front end holds the GIL, so more don't help
_CHECK_EVERY_S = 0.05
_KEPT_MEMORY = (
    "The first launch of %s was cut short for a compilation, and repeated, but it had stored a tensor. "
    "Store such a tensor only once it is filled, or set it up in do_preparation."
)


class _Deferred(BaseException):
    """Not an `Exception`, so that a runner's own handlers let it through."""


def first_launches(
    items: Iterable[Item],
    launch: Callable[[Item], Result],
    should_stop: Callable[[], bool] = lambda: False,
    family: Callable[[Item], Hashable] = lambda item: None,
    stateless: Collection[Hashable] = (),
) -> dict[Item, Result]:
    """`launch` each item, or as many as `should_stop` allows, and at least one.

    An iterator is asked for an item only while a thread is free, since other ranks may be taking from it too.
    """
    given, more = (items, None) if isinstance(items, Sequence) else ((), iter(items))
    launches = Launches(min(most_threads(), len(given) or _MAX_THREADS), family, stateless)
    ready, waiting, results = deque(given), list[Item](), dict[Item, Result]()
    with contextlib.closing(launches):
        while (ready or waiting or more) and not (results and should_stop()):
            if more and not ready and sum(map(launches.is_compiling, waiting)) < launches.threads:
                ready.extend(itertools.islice(more, 1))
                more = more if ready else None
            if not ready:
                launches.wait()
                ready.extend(item for item in waiting if not launches.is_compiling(item))
                waiting = [item for item in waiting if item not in ready]
            elif outcome := launches.attempt(item := ready.popleft(), launch):
                results[item] = outcome[0]
            else:
                waiting.append(item)
    return results


def most_threads() -> int:
    return min(compile_threads(), _MAX_THREADS)


class Launches(Generic[Item]):
    """Launches that leave their compilations to threads, which with `forks` hand them on to other processes.

    Abandoning a launch could leave a buffer that it keeps half filled. So unless a family is `stateless`, its launches
    are abandoned only after one has compiled and kept no device memory, and no longer once one has kept some.
    """

    def __init__(
        self, threads: int, family: Callable[[Item], Hashable], stateless: Collection[Hashable], *, forks: bool = False
    ) -> None:
        self.threads, self._family, self._stateless = threads, family, stateless
        self.has_deferred = False
        self._compiler, self._keeps_nothing = _Compiler(threads, forks), set(stateless)
        self._abandoned: dict[Item, tuple[Future[Any], int]] = {}  # with how often
        self.note_memory()

    def note_memory(self) -> None:
        """What has been allocated so far isn't the next launch's doing."""
        self._allocated = _allocated_bytes()

    def is_compiling(self, item: Item) -> bool:
        return item in self._abandoned and not self._abandoned[item][0].done()

    def wait(self) -> None:
        """Until an abandoned launch can be repeated, or for a moment."""
        wait([future for future, _ in self._abandoned.values()], _CHECK_EVERY_S, FIRST_COMPLETED)

    def attempt(self, item: Item, launch: Callable[[Item], Result], *, may_defer: bool = True) -> list[Result]:
        """The result, or nothing if the launch was abandoned."""
        compiler, family, results = self._compiler, self._family(item), []
        _, deferrals = self._abandoned.pop(item, (None, 0))
        compiler.defers = (
            may_defer and self.threads > 1 and family in self._keeps_nothing and deferrals < _MAX_DEFERRALS
        )
        compiler.was_asked = False
        if compiler.defers:
            self.note_memory()
        try:
            with _offering_to(compiler):
                results.append(launch(item))
        except _Deferred as deferred:
            self._abandoned[item], self.has_deferred = (deferred.args[0], deferrals + 1), True
        if compiler.was_asked:
            before, self._allocated = self._allocated, _allocated_bytes()
            if self._allocated <= before or family in self._stateless:
                self._keeps_nothing.add(family)
            else:
                self._keeps_nothing.discard(family)
                if not results:
                    warn_once(_KEPT_MEMORY, item)
        elif triton_compiler.is_nested_hook_error(str(results[0])):  # the tactic has a pool of its own
            return [launch(item)]
        return results

    def forget(self, item: Item) -> None:
        """It won't be attempted again."""
        self._abandoned.pop(item, None)

    def close(self) -> None:
        self._compiler.close()


def needed_compilation(warm_up: Callable[[], object]) -> Compilation | None:
    """What `warm_up` would have Triton compile, which is left undone. None if that is in memory or on disk."""
    try:
        with _offering_to(_Collector()):
            warm_up()
    except _Deferred as deferred:
        compilation: Compilation = deferred.args[0]
        return None if compilation.is_cached() else compilation
    return None


def has_own_compiler() -> bool:
    """Whether Triton offers nothing, as the program has taken the hook."""
    active = triton_compiler.compile_hook()
    return active is None or not isinstance(active.get(), _Compiler | _Collector | None)


def _compile(compilation: Compilation) -> Any:
    """If another process of this host is at it, this waits, and then finds the result in Triton's cache."""
    with claimed(compilation.name):
        kernel = compilation.run()
    with contextlib.suppress(Exception), claimed(compilation.launcher_name):  # the launch tries again, and reports it
        compilation.build_launcher(kernel)
    return kernel


@functools.cache
def _make_parsing_thread_safe() -> None:
    """Triton's compiler parses, and that can raise if a garbage collection inside it lets another thread parse."""
    if sys.version_info < (3, 11, 8):
        ast.parse = gc_paused()(ast.parse)


def _allocated_bytes() -> int:
    return torch.cuda.memory_allocated() if torch.cuda.is_initialized() else 0


def compiling_in_place() -> contextlib.AbstractContextManager[None]:
    """For an op that is tuned inside another's first launch, and mustn't be abandoned with it."""
    return _offering_to(None)


class _Compiler:
    def __init__(self, threads: int, forks: bool) -> None:
        self._threads, self._forks, self._is_closed = threads, forks and may_fork(), False
        self._workers: CompileWorkers | None = None
        self._pool = ThreadPoolExecutor(max(threads, 1), "disttune-compile")
        self._futures: dict[Any, Future[Any]] = {}
        self.defers = self.was_asked = False

    def submit(self, key: Any, compile_kernel: Callable[[], Any], register: Callable[[Any], None], *_: Any) -> Any:
        self.was_asked = True
        if key not in self._futures and self.defers:
            compilation = Compilation(key, compile_kernel)
            # Before any of these threads runs, and could hold a lock. A kernel that is on disk needs no workers.
            if self._forks and not triton_compiler.ignores_cache() and not compilation.is_cached():
                wait(self._futures.values())
                self._forks = False
                with contextlib.suppress(OSError):
                    self._workers = CompileWorkers(self._threads, compilation)
            _make_parsing_thread_safe()
            self._futures[key] = self._pool.submit(self._compile_aside, compilation)
        future = self._futures.get(key)
        if future is not None and not future.done() and self.defers:
            raise _Deferred(future)
        kernel = _compile(Compilation(key, compile_kernel)) if future is None else future.result()
        register(kernel)
        return kernel

    def close(self) -> None:
        self._is_closed = True
        self._pool.shutdown(wait=False, cancel_futures=True)
        if self._workers is not None:
            self._workers.close()

    def _compile_aside(self, compilation: Compilation) -> Any:
        if self._workers is not None:
            with claimed(compilation.name):
                self._workers.compile(compilation)
        return None if self._is_closed else _compile(compilation)


class _Collector:
    def submit(self, key: Any, compile_kernel: Callable[[], Any], *_: Any) -> Any:
        raise _Deferred(Compilation(key, compile_kernel))


@contextlib.contextmanager
def _offering_to(compiler: _Compiler | _Collector | None) -> Iterator[None]:
    if (active := triton_compiler.compile_hook()) is None or has_own_compiler():
        yield
        return
    token = active.set(compiler)
    try:
        yield
    finally:
        active.reset(token)

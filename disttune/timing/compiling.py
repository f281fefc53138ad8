"""First launches, with Triton's compilations spread over the idle cores.

Triton offers its compilations to a hook. A launch that needs one is abandoned there, and repeated once a thread has
compiled the kernel.
"""

import contextlib
import itertools
from collections import deque
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import Any, TypeVar

import torch

from disttune.timing.claims import claimed
from disttune.timing.cores import compile_threads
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

    Abandoning a launch could leave a buffer that it keeps half filled. So unless a family is `stateless`, its launches
    are abandoned only after one has compiled and kept no device memory, and no longer once one has kept some.
    """
    given, more = (items, None) if isinstance(items, Sequence) else ((), iter(items))
    threads = min(compile_threads(), _MAX_THREADS, len(given) or _MAX_THREADS)
    compiler, results = _Compiler(threads), dict[Item, Result]()
    ready = deque((item, 0) for item in given)
    waiting: list[tuple[Future[Any], Item, int]] = []
    keeps_nothing = set(stateless)
    allocated = _allocated_bytes()
    try:
        while (ready or waiting or more) and not (results and should_stop()):
            if more and not ready and sum(not future.done() for future, *_ in waiting) < threads:
                ready.extend((item, 0) for item in itertools.islice(more, 1))
                more = more if ready else None
            if not ready:
                done, _ = wait([future for future, *_ in waiting], _CHECK_EVERY_S, FIRST_COMPLETED)
                ready.extend((item, deferrals) for future, item, deferrals in waiting if future in done)
                waiting = [entry for entry in waiting if entry[0] not in done]
                continue
            item, deferrals = ready.popleft()
            compiler.defers = threads > 1 and family(item) in keeps_nothing and deferrals < _MAX_DEFERRALS
            compiler.was_asked = False
            if compiler.defers:
                allocated = _allocated_bytes()
            try:
                with _offering_to(compiler):
                    results[item] = launch(item)
            except _Deferred as deferred:
                waiting.append((deferred.args[0], item, deferrals + 1))
            if compiler.was_asked:
                before, allocated = allocated, _allocated_bytes()
                if allocated <= before or family(item) in stateless:
                    keeps_nothing.add(family(item))
                    continue
                keeps_nothing.discard(family(item))
                if item not in results:
                    warn_once(_KEPT_MEMORY, item)
            elif triton_compiler.is_nested_hook_error(str(results[item])):  # the tactic has a pool of its own
                results[item] = launch(item)
    finally:
        compiler.close()
    return results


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


def _allocated_bytes() -> int:
    return torch.cuda.memory_allocated() if torch.cuda.is_initialized() else 0


def compiling_in_place() -> contextlib.AbstractContextManager[None]:
    """For an op that is tuned inside another's first launch, and mustn't be abandoned with it."""
    return _offering_to(None)


class _Compiler:
    def __init__(self, threads: int) -> None:
        self._pool = ThreadPoolExecutor(max(threads, 1), "disttune-compile")
        self._futures: dict[Any, Future[Any]] = {}
        self.defers = self.was_asked = False

    def submit(self, key: Any, compile_kernel: Callable[[], Any], register: Callable[[Any], None], *_: Any) -> Any:
        self.was_asked = True
        if key not in self._futures and self.defers:
            self._futures[key] = self._pool.submit(_compile, Compilation(key, compile_kernel))
        future = self._futures.get(key)
        if future is not None and not future.done() and self.defers:
            raise _Deferred(future)
        kernel = _compile(Compilation(key, compile_kernel)) if future is None else future.result()
        register(kernel)
        return kernel

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)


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

"""Putting into a folder what serving will load: the kernels that the program launches, and those of the picks.

Each is written at once, since an engine may kill its workers at any time.
"""

import contextlib
import functools
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar

from disttune.kernels import facts
from disttune.kernels.claims import Claim, Pick, Source, digest
from disttune.kernels.loading import say_once, use
from disttune.log import describe_error
from disttune.triton_internals import cache_manager
from disttune.triton_internals.cache_manager import CompiledKernel

Launched = dict[str, CompiledKernel]  # by key

_recorders: list["Recorder"] = []
_trial: ContextVar[Launched | None] = ContextVar("trial", default=None)
_trials: dict[object, Launched] = {}  # of all threads, the newest last


class Recorder:
    def __init__(self, path: str | os.PathLike[str], cache: str | os.PathLike[str] | None) -> None:
        self.folder = use(path, fills=True)
        self.cache = None if cache is None else os.path.realpath(os.path.expanduser(cache))
        self._keys: set[str] = set()
        _watch_launches()

    @property
    def has_failed(self) -> bool:
        return facts.is_noted(f"write {self.folder.path}")

    def add_launched(self, kernel: CompiledKernel) -> None:
        """The program launches a pick's kernel because it is the pick, so that is no further reason to keep it."""
        if cache_manager.key_of(kernel) not in self._keys:
            self.add(kernel, None)

    def add(self, kernel: CompiledKernel, pick: Pick | None) -> None:
        with self._surviving():
            is_first = not self._keys
            self._keys.add(cache_manager.key_of(kernel))
            binaries, definition = cache_manager.binaries_of(kernel), cache_manager.definition_of(kernel)
            claim = Claim(digest(repr(binaries[-1].stack)), definition and Source.of(definition), self.cache, pick)
            facts.note(claim.stack)
            if is_first:
                self._add_driver()
            for binary in binaries:
                self.folder.add(binary, claim)

    def finish(self, read_picks: Callable[[str], Iterable[Pick]]) -> None:
        """Once the cache is saved, remove what has been superseded."""
        with self._surviving():
            self._add_driver()  # a library may ask it about the GPU, and launch nothing
            picks = {} if self.cache is None else {pick.entry: pick for pick in read_picks(self.cache)}
            self.folder.prune(
                lambda claim: claim.has_ended(self.cache, picks, is_our_stack=facts.is_noted(claim.stack))
            )

    def _add_driver(self) -> None:
        for binary in cache_manager.driver_binaries():
            self.folder.add(binary, Claim())

    @contextlib.contextmanager
    def _surviving(self) -> Iterator[None]:
        """A full disk mustn't fail the program's launch."""
        try:
            yield
        except Exception as error:
            say_once(self.folder, "write", f"{self.folder.path} is left incomplete: {describe_error(error)}")


@contextlib.contextmanager
def recording(path: str | os.PathLike[str], cache: str | os.PathLike[str] | None) -> Iterator[Recorder]:
    """For all threads. `cache` is the file that the picks go to."""
    recorder = Recorder(path, cache)
    _recorders.append(recorder)
    try:
        yield recorder
    finally:
        _recorders.remove(recorder)


@functools.cache
def recorder_of(path: str, cache: str) -> Recorder:
    """As `recording`, for the rest of the process."""
    _recorders.append(recorder := Recorder(path, cache))
    return recorder


def is_recording() -> bool:
    return bool(_recorders)


@contextlib.contextmanager
def unrecorded(launched: Launched | None = None) -> Iterator[None]:
    """This thread's launches aren't recorded, nor those of a backward pass that it runs. They go into `launched`."""
    name = object()
    _trials[name] = launched = {} if launched is None else launched
    token = _trial.set(launched)
    try:
        yield
    finally:
        _trial.reset(token)
        del _trials[name]


def record_pick(launched: Launched, pick: Pick | None) -> None:
    """What a tactic has launched, now that it has won. A pin has no `pick`."""
    for recorder in _recorders[:]:
        for kernel in launched.values():
            recorder.add(kernel, pick)


@functools.cache
def _watch_launches() -> None:
    cache_manager.watch_launches(_on_launch)


def _on_launch(kernel: CompiledKernel) -> None:
    if not _recorders:
        return
    launched = _trial.get()
    if launched is None and _trials and _is_in_backward():  # on CUDA, autograd has threads of its own
        launched = next(reversed([*_trials.values()]), None)
    if launched is None:
        for recorder in _recorders[:]:
            recorder.add_launched(kernel)
    else:
        launched[cache_manager.key_of(kernel)] = kernel


def _is_in_backward() -> bool:
    return "torch" in sys.modules and bool(sys.modules["torch"]._C._current_graph_task_id() != -1)

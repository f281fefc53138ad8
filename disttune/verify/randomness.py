"""The global random generators: trials draw from one seed and leave no trace, and other threads' draws stay drawn."""

import contextlib
import random
import time
import zlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch

from disttune.verify.threads import OtherThreads, pause

Result = TypeVar("Result")


class _Generator(NamedTuple):
    get: Callable[[], Any]
    set: Callable[[Any], object]
    seed: Callable[[int], object]
    mark: Callable[[Any], Any]  # a form of the state that `==` can compare

    def now(self) -> Any:
        return self.mark(self.get())


class RandomState:
    """A generator is set back only once it is known that trials moved it, and not another thread."""

    def __init__(self, device: torch.device) -> None:
        self._others = OtherThreads()  # first, or a draw of theirs just after the states are read would go unseen
        self._generators = _generators(device)
        self._before = {name: generator.get() for name, generator in self._generators.items()}
        self._undecided = {name: self._generators[name].mark(state) for name, state in self._before.items()}
        self._seeds: dict[str, Any] = {}  # of the generators that trials draw from

    def attribute(self, repeat: Callable[[], object] | None, *, keeps_stream: bool = False) -> None:
        """After a launch, find out who has drawn. `repeat` launches it again, where a rank may do that by itself.

        `keeps_stream` is for a launch that later ones must repeat, or that is the last.
        """
        for name, mark in list(self._undecided.items()):
            generator = self._generators[name]
            if generator.now() == mark:
                continue
            del self._undecided[name]
            if self._others.have_run() and not _follows(generator, repeat):
                continue
            self._seeds[name] = self._before[name]
            if self._others.exist() and not keeps_stream:
                # What another thread draws from now on then isn't drawn again after the tuning.
                generator.seed(zlib.crc32(repr(mark).encode()))
                self._seeds[name] = generator.get()

    def reseed(self) -> None:
        for name, state in self._seeds.items():
            self._generators[name].set(state)

    def drawn(self) -> dict[str, Any]:
        """Equal after two launches from `reseed` that drew the same."""
        generators = ((name, self._generators[name], seed) for name, seed in self._seeds.items())
        return {name: now for name, generator, seed in generators if (now := generator.now()) != generator.mark(seed)}

    def restore(self) -> None:
        moved = [name for name, mark in self._undecided.items() if self._generators[name].now() != mark]
        for name in [*self._seeds, *(() if self._others.have_run() else moved)]:
            self._generators[name].set(self._before[name])


@contextlib.contextmanager
def random_state_kept(device: torch.device) -> Iterator[RandomState]:
    state = RandomState(device)
    try:
        yield state
    finally:
        state.restore()


def without_draws(device: torch.device, action: Callable[[], Result]) -> Result:
    """Runs the op's own code, such as an initializer, and takes back what it draws. It may run again to show that."""
    with random_state_kept(device) as state:
        result = action()
        state.attribute(action, keeps_stream=True)
        return result


def _follows(generator: _Generator, repeat: Callable[[], object] | None) -> bool:
    """Whether the generator moves in each launch, and stands still for as long between them."""
    for _ in range(2):
        before, started = generator.now(), time.monotonic()
        if repeat is not None:
            repeat()
            if generator.now() == before:
                return False
        before = generator.now()
        pause(time.monotonic() - started)
        if generator.now() != before:
            return False
    return True


def _generators(device: torch.device) -> dict[str, _Generator]:
    found = {
        "random": _Generator(random.getstate, random.setstate, random.seed, lambda state: state),
        "numpy": _Generator(lambda: np.random.get_state(legacy=False), np.random.set_state, np.random.seed, _plain),
        "torch": _of_torch(torch.default_generator),
    }
    if torch.cuda.is_initialized():
        index = device.index if device.type == "cuda" and device.index is not None else torch.cuda.current_device()
        found["cuda"] = _of_torch(torch.cuda.default_generators[index])
    return found


def _of_torch(generator: torch.Generator) -> _Generator:
    return _Generator(generator.get_state, generator.set_state, generator.manual_seed, lambda s: s.numpy().tobytes())


def _plain(state: Any) -> Any:
    if isinstance(state, dict):
        return [_plain(item) for item in state.values()]
    return state.tobytes() if isinstance(state, np.ndarray) else state

"""The races that wait for their candidates to be compiled, while the program goes on."""

import contextlib
from collections.abc import Hashable
from typing import Protocol

import torch

from disttune.timing.cores import ranks_on_this_host

MOST_BYTES, MOST_BYTES_OF_HOST = 4 << 30, 16 << 30


class Race(Protocol):
    owner: object  # the scope that it must not outlast
    nbytes: int

    def run(self) -> None: ...

    def close(self) -> None: ...


class DeferredRaces:
    """In the order of their calls, which ranks that make the same calls share."""

    def __init__(self) -> None:
        self._races: dict[Hashable, Race] = {}

    @property
    def room(self) -> int:
        """In bytes."""
        limit = min(MOST_BYTES, MOST_BYTES_OF_HOST // ranks_on_this_host())
        return limit - sum(race.nbytes for race in list(self._races.values()))

    def add(self, key: Hashable, race: Race) -> None:
        if self._races.setdefault(key, race) is not race:  # another thread has had the same miss
            race.close()

    def run(self, key: Hashable) -> None:
        if key not in self._races or (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()):
            return
        if (race := self._races.pop(key, None)) is not None:
            with contextlib.closing(race):
                race.run()

    def run_all(self, owner: object = None) -> bool:
        for key in (keys := self._keys_of(owner)):
            self.run(key)
        return bool(keys)

    def drop_all(self, owner: object = None) -> None:
        for key in self._keys_of(owner):
            if (race := self._races.pop(key, None)) is not None:
                race.close()

    def _keys_of(self, owner: object) -> list[Hashable]:
        return [key for key, race in list(self._races.items()) if owner is None or race.owner is owner]

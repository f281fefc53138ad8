"""The public view of a tuner's entries."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from disttune.cache import Entry, Key, Shapes, Stored, read_stored, save_entries
from disttune.log import logger
from disttune.serving.call import check_arguments
from disttune.serving.environment import is_local
from disttune.serving.table import INDEPENDENT, EntryTable, lookup_key_of
from disttune.spec import TunableRunner, TuningConfig
from disttune.spec.runner_identity import identity_of
from disttune.spec.space import BucketSpace


def as_shapes(input_shapes: Sequence[Any]) -> Shapes:
    return tuple(() if shape is None else tuple(map(int, shape)) for shape in input_shapes)


class ProfilingCache:
    """One rank's entries, found as `AutoTuner.profiling_cache`. Nothing here communicates.

    >>> double = disttune.tunable(["mul", "add"])(lambda x, tactic: x + x if tactic == "add" else x * 2)
    >>> with disttune.autotune():
    ...     y = double(torch.ones(2))
    >>> cache = disttune.AutoTuner.get().profiling_cache
    >>> cache.save_cache("cache.json")
    >>> cache.clear()
    >>> cache.load_cache("cache.json")
    >>> len(cache.get_specific_custom_op(double.name))
    1
    """

    def __init__(self, table: EntryTable) -> None:
        self._table = table

    def get_cache_key(
        self, custom_op: str, runner: TunableRunner, input_shapes: Sequence[Any], tuning_config: TuningConfig
    ) -> Key:
        """Return the part of a key that shapes decide. It is equal for all the sizes of a bucket.

        Args:
            custom_op: The op's name.
            runner: One of its runners.
            input_shapes: A shape for each input, or None for one that isn't a tensor.
            tuning_config: The op's config, which decides the buckets.
        """
        check_arguments(custom_op, [runner], tuning_config)
        space = BucketSpace(tuning_config, as_shapes(input_shapes))
        return Key(custom_op, (identity_of(runner),), space.key_shapes(space.current), "", "")

    def get_specific_custom_op(self, name: str) -> Mapping[Key, Entry]:
        """Return the entries of the op called `name`, by key. There is one for each tuned bucket."""
        entries = [entry for entry in self._table.in_use() if entry.key.op == name]
        if len({entry.environment for entry in entries}) > 1:
            entries.sort(key=lambda entry: is_local(entry.environment))  # the local one takes a shared key
        return _EntriesByKey((entry.key, entry) for entry in entries)

    def clear(self) -> None:
        """Forget the entries in memory, except those that a group of ranks has agreed on. No file changes."""
        self._table.clear()

    def load_cache(self, path: str | os.PathLike[str], rank: int = 0) -> None:
        """Load the entries at `path` that are for all ranks or for `rank`. Each replaces the one with its key."""
        _check_rank(rank)
        stored = read_existing(path)
        entries = [entry for entry in stored.entries if entry.rank in (None, rank)]
        # One rank alone must not part with a pick that its group runs together.
        self._table.put([entry for entry in entries if not self._table.has_agreed_entry(lookup_key_of(entry))])
        self._table.put_pins(stored.pins)

    def save_cache(self, path: str | os.PathLike[str], rank: int = 0) -> None:
        """Merge the entries into the file at `path`. Those tuned under `INDEPENDENT` are stored for `rank`."""
        _check_rank(rank)

        def stored(entry: Entry) -> Entry:
            is_own = entry.rank is not None or (rank != 0 and entry.strategy == INDEPENDENT)
            return entry._replace(rank=rank) if is_own else entry

        save_entries(path, map(stored, self._table.in_use()), pins=self._table.pins.own)

    def __len__(self) -> int:
        return len(self._table.in_use())


def read_existing(path: str | os.PathLike[str]) -> Stored:
    stored = read_stored(path)
    if not stored.entries and not stored.pins and not os.path.exists(path):
        logger.warning("%s: there is no such cache file, so nothing was loaded", path)
    return stored


def _check_rank(rank: int) -> None:
    if type(rank) is not int or rank < 0:
        raise ValueError(f"rank must be an int from 0 up, not {rank!r}")


class _EntriesByKey(dict[Key, Entry]):
    """Also finds an entry by what `get_cache_key` returns, where only one fits."""

    def __missing__(self, key: Any) -> Entry:
        if isinstance(key, Key) and not key.inputs:
            fits = [e for k, e in self.items() if k.shapes == key.shapes and set(key.runners) <= set(k.runners)]
            if len(fits) == 1 and fits[0].key.op == key.op:
                return fits[0]
        raise KeyError(key)

    def get(self, key: Any, default: Any = None) -> Any:
        try:
            return self[key]
        except KeyError:
            return default

    def __contains__(self, key: object) -> bool:
        return self.get(key) is not None

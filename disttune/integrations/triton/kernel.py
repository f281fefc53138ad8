"""What is kept between the launches of one `@triton.autotune`."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import torch

from disttune.integrations.triton import naming
from disttune.triton_internals import autotuner as internals
from disttune.triton_internals.autotuner import Autotuner, Config, KernelCall, Pick
from disttune.tuner import CallSite


class CacheItem:
    """An item of the kernel's `cache` as it was last seen, so that the program's edits show."""

    def __init__(self, config: Config, *, is_preset: bool) -> None:
        self.pick = Pick.of(config)
        self.config = config
        self.is_preset = is_preset  # the program put it there, and no tuner did
        self.pruned: dict[int | None, list[Pick]] = {}  # by GPU; as in Triton, a key's first launch decides

    def matches(self, config: Config | None) -> bool:
        return config is self.config and Pick.of(config) == self.pick


class Choice(NamedTuple):
    """What a launch ran, and all that must be unchanged for the next one to run the same."""

    pick: Pick
    fields: dict[str, Any]  # those of the pick's configuration, which can be edited in place
    key: Hashable
    item: CacheItem
    is_counted: bool  # not if the choice wasn't disttune's to make


class Kernel:
    def __init__(self) -> None:
        self._items: dict[Hashable, CacheItem] = {}
        self.site = CallSite("")  # each of its hits has a `Choice`
        self.configs: list[Config] = []
        self.version = self.variant = ""
        self.has_unlike_gpus = False

    def follow_configs(self, tuner: Autotuner) -> None:
        """Name the kernel, at first and whenever its list of configurations has changed."""
        if self.configs != (configs := internals.configs_of(tuner)):
            function = internals.source_function(tuner)
            assert function is not None
            self.site, self.version = CallSite(naming.op_name(function)), naming.source_digest(tuner)
            self.variant = naming.variant(function, list(map(Pick.of, configs)))
            self.has_unlike_gpus = len(set(map(torch.cuda.get_device_name, range(torch.cuda.device_count())))) > 1
            for item in list(self._items.values()):
                item.pruned.clear()
            self.configs = list(configs)

    def gpu(self) -> int | None:
        """Triton's key has no device, but an entry is for one model of GPU."""
        return torch.cuda.current_device() if self.has_unlike_gpus else None

    def item_for(self, call: KernelCall) -> CacheItem | None:
        """None if Triton would tune this launch."""
        config = internals.own_picks(call.tuner).get(call.key)
        if config is None:
            return None
        item = self._items.get(call.key)
        if item is None or not item.matches(config):
            item = self._items[call.key] = CacheItem(config, is_preset=True)
        return item

    def store(self, tuner: Autotuner, key: Hashable, config: Config, earlier: CacheItem | None = None) -> CacheItem:
        """Put a tuner's pick in the kernel's `cache`. An `earlier` item is updated, as other GPUs' choices hold it."""
        picks = internals.own_picks(tuner)
        if len(self._items) > 2 * len(picks):  # the program clears the cache to bound its memory
            self._items = {kept: item for kept, item in list(self._items.items()) if kept in picks}
        item = self._items[key] = earlier or CacheItem(config, is_preset=False)
        item.pick, item.config = Pick.of(config), config
        picks[key] = config
        return item

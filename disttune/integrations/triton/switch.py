"""Turning the takeover on and off, whether or not Triton has been imported yet."""

import importlib
from types import ModuleType

from disttune.imports import ImportWatch
from disttune.triton_internals.autotuner import MODULE as _AUTOTUNER
from disttune.triton_internals.autotuner import Method, Patch

is_on: bool | None = None  # None until the program says, or a cache with Triton picks is loaded

_patches: dict[ModuleType, Patch] = {}


def install() -> None:
    """From now on disttune picks the configuration of every `@triton.autotune` kernel, those defined earlier too.

    A kernel is tuned when it is launched inside `autotune()`. This call doesn't import Triton.

    >>> from disttune.integrations.triton import install
    >>> install()
    >>> with disttune.autotune(cache_path="cache.json"):
    ...     pass  # launch the kernels here
    """
    global is_on
    is_on = True
    stand_by()


def uninstall() -> None:
    """Hand the kernels back to Triton's tuner until `install` is called, whatever caches are loaded.

    The keys that have been launched keep their picks in the kernel's `cache`.

    >>> from disttune.integrations.triton import install, uninstall
    >>> install()
    >>> uninstall()
    """
    global is_on
    is_on = False
    _WATCH.stop()
    for patch in _patches.values():
        patch.undo()


def stand_by() -> None:
    """Get in front of Triton's tuner, which goes on as before unless a cache with Triton picks is loaded."""
    if is_on is not False:
        _WATCH.start()


def _patch(autotuner: ModuleType) -> None:
    _patches.setdefault(autotuner, Patch(autotuner, _load_takeover)).apply()


def _load_takeover() -> Method:
    """At the first launch, as it imports torch."""
    return importlib.import_module("disttune.integrations.triton.takeover").run


_WATCH = ImportWatch(_AUTOTUNER, _patch)

"""Turning the takeover on and off, whether or not FlashInfer has been imported yet."""

import functools
import importlib
from types import ModuleType
from typing import Any

from disttune.imports import ImportWatch
from disttune.log import logger

RELEASES = ("0.7.8",)  # those whose insides `internals` was written for

_patches: dict[ModuleType, Any] = {}


def install() -> None:
    """From now on disttune picks the tactics of FlashInfer's ops. This call doesn't import FlashInfer.

    An op is tuned when it is called inside both disttune's `autotune()` and FlashInfer's.

    >>> from disttune.integrations.flashinfer import install, uninstall
    >>> install()
    >>> uninstall()
    """
    _WATCH.start()


def uninstall() -> None:
    """Hand the ops back to FlashInfer's tuner, which keeps the picks that have entered its cache.

    >>> from disttune.integrations.flashinfer import uninstall
    >>> uninstall()
    """
    _WATCH.stop()
    for patch in _patches.values():
        patch.undo()


def _patch(flashinfer: ModuleType) -> None:
    if not _is_known(str(getattr(flashinfer, "__version__", "of an unknown release"))):
        return
    if flashinfer not in _patches:
        _patches[flashinfer] = importlib.import_module("disttune.integrations.flashinfer.takeover").patch()
    _patches[flashinfer].apply()


@functools.cache
def _is_known(version: str) -> bool:
    if not (is_known := version.partition("+")[0] in RELEASES):
        logger.warning("FlashInfer %s is left to its own tuner: disttune knows only %s", version, ", ".join(RELEASES))
    return is_known


_WATCH = ImportWatch("flashinfer", _patch)

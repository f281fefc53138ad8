"""Turning the takeover on and off, whether or not Triton has been imported yet."""

import importlib.abc
import importlib.machinery
import sys
from types import ModuleType
from typing import Any

from disttune.triton_internals.autotuner import MODULE as _AUTOTUNER

_TAKEOVER = "disttune.integrations.triton.takeover"


def install() -> None:
    """From now on disttune picks the configuration of every `@triton.autotune` kernel, those defined earlier too."""
    if _AUTOTUNER in sys.modules:
        _take_over(sys.modules[_AUTOTUNER])
    elif _WATCH not in sys.meta_path:
        # Triton reads its environment variables on import, and a script may be about to set them.
        sys.meta_path.insert(0, _WATCH)


def uninstall() -> None:
    """Hand the kernels back to Triton's tuner. The entries stay in disttune's cache."""
    if _WATCH in sys.meta_path:
        sys.meta_path.remove(_WATCH)
    if _TAKEOVER in sys.modules:
        sys.modules[_TAKEOVER].end()


def _take_over(autotuner: ModuleType) -> None:
    importlib.import_module(_TAKEOVER).begin(autotuner)


class _ImportWatch(importlib.abc.MetaPathFinder):
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> importlib.machinery.ModuleSpec | None:
        if name != _AUTOTUNER:
            return None
        specs = (finder.find_spec(name, path, target) for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, specs), None)
        if spec is not None and spec.loader is not None:
            spec.loader = _ThenTakeOver(spec.loader)
        return spec


class _ThenTakeOver(importlib.abc.Loader):
    def __init__(self, loader: importlib.abc.Loader) -> None:
        self._loader = loader

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        _take_over(module)


_WATCH = _ImportWatch()

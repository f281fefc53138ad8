"""Acting on a module as soon as the program has imported it, and on the end of torch's process groups."""

import importlib.abc
import importlib.machinery
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any


class ImportWatch(importlib.abc.MetaPathFinder):
    """Modules read their environment variables on import, and a script may be about to set them."""

    def __init__(self, name: str, then: Callable[[ModuleType], None]) -> None:
        self._name, self._then = name, then

    def start(self) -> None:
        if self._name in sys.modules:
            self._then(sys.modules[self._name])
        elif self not in sys.meta_path:
            sys.meta_path.insert(0, self)

    def stop(self) -> None:
        if self in sys.meta_path:
            sys.meta_path.remove(self)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> importlib.machinery.ModuleSpec | None:
        if name != self._name:
            return None
        specs = (finder.find_spec(name, path, target) for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, specs), None)
        if spec is not None and spec.loader is not None:
            spec.loader = _Loader(spec.loader, self._then)
        return spec


class _Loader(importlib.abc.Loader):
    def __init__(self, loader: importlib.abc.Loader, then: Callable[[ModuleType], None]) -> None:
        self._loader, self._then = loader, then

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        self._then(module)


def on_destroying_groups(c10d: Any, action: Callable[[], object]) -> None:
    """While the default group still exists. The program may hold `destroy_process_group` itself by now."""
    update = c10d._update_default_pg

    def updated(group: Any) -> None:
        if group is None and c10d.is_initialized():
            action()
        update(group)

    c10d._update_default_pg = updated

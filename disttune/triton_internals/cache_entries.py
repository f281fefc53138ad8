"""Copying a compiled kernel from one Triton cache to another."""

import contextlib
import socket
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

Files = dict[str, bytes]  # a kernel's entry in the cache, by each file's extension

_COMPILER, _CACHE, _JIT = "triton.compiler.compiler", "triton.runtime.cache", "triton.runtime.jit"


def cache_place() -> tuple[str, str] | None:
    """Equal for processes that use one folder of one host. None for one that hasn't imported Triton."""
    if _COMPILER not in sys.modules:
        return None
    return socket.gethostname(), str(_folder().resolve())


def kernels_launched_by(launch: Callable[[], object]) -> dict[str, list[str]]:
    """The paths of their files, by Triton's key."""
    kernels: dict[str, list[str]] = {}
    jit_function = sys.modules[_JIT].JITFunction
    original = jit_function.run

    def run(*args: Any, **kwargs: Any) -> Any:
        kernel = original(*args, **kwargs)
        if isinstance(kernel, sys.modules[_COMPILER].CompiledKernel):
            kernels[kernel.hash] = list(kernel.metadata_group.values())
        return kernel

    with _replaced(jit_function, "run", run):
        launch()
    return kernels


def is_cached(key: str) -> bool:
    """A cache manager would make a folder for the key, which this process may have no use for."""
    return any((_folder() / sys.modules[_CACHE]._base32(key)).glob("__grp__*"))


def read_files(paths: list[str]) -> Files:
    return {Path(path).suffix[1:]: Path(path).read_bytes() for path in paths}


@contextlib.contextmanager
def offering(entries: Mapping[str, Files]) -> Iterator[None]:
    """Meanwhile an entry is put in the cache if Triton itself looks its key up, and under the name that it asks for."""
    compiler = sys.modules[_COMPILER]
    original = compiler.get_cache_manager

    def get_cache_manager(key: str) -> Any:
        return _Filling(original(key), entries[key]) if key in entries else original(key)

    with _replaced(compiler, "get_cache_manager", get_cache_manager):
        yield


class _Filling:
    """In front of the cache manager for one key."""

    def __init__(self, manager: Any, files: Files) -> None:
        self._manager, self._files = manager, files

    def get_group(self, filename: str) -> Any:
        is_sound = "json" in self._files and all(extension.isalnum() for extension in self._files)
        if is_sound and not self._manager.get_group(filename):
            named = {f"{filename.removesuffix('.json')}.{extension}": data for extension, data in self._files.items()}
            self._manager.put_group(filename, {name: self._manager.put(data, name) for name, data in named.items()})
        return self._manager.get_group(filename)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._manager, name)


def _folder() -> Path:
    return Path(sys.modules["triton"].knobs.cache.dir)


@contextlib.contextmanager
def _replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)

"""Giving Triton the binaries in the folders that this process was told to use."""

import ctypes
import functools
import os
from pathlib import Path

from disttune.kernels import facts
from disttune.kernels.folder import DamageError, KernelFolder
from disttune.log import logger
from disttune.triton_internals import cache_manager

_AS_USUAL = "Triton compiles as usual"

_folders: dict[Path, KernelFolder] = {}
_filled: set[Path] = set()


def use(path: str | os.PathLike[str], *, fills: bool = False) -> KernelFolder:
    """For the rest of the process, since Triton loads a kernel only at its first launch.

    A process that `fills` the folder expects it to lack kernels.
    """
    _intercept()
    folder = KernelFolder(path)
    if fills:
        _filled.add(folder.path)
    return _folders.setdefault(folder.path, folder)


def say_once(folder: KernelFolder, topic: str, message: str) -> None:
    if facts.note(f"{topic} {folder.path}"):
        logger.warning("%s", message)


@functools.cache
def _intercept() -> None:
    cache_manager.intercept(_find)


def _find(key: str, name: str) -> dict[str, str] | None:
    lacking = []
    for folder in list(_folders.values()):
        try:
            if (paths := folder.find(key, name)) is None:
                lacking.append(folder)
            elif not cache_manager.is_module(name) or _can_load(folder, paths[name]):
                return paths
        except DamageError as damage:
            say_once(folder, "damage", f"{damage}, so {_AS_USUAL}. disttune tune --kernels repairs the folder")
    if not _filled and (cache_manager.is_module(name) or cache_manager.has_driver()):
        for folder in lacking:
            if not facts.is_noted(f"miss {folder.path}"):  # finding the reason reads every manifest
                say_once(folder, "miss", _why_it_lacks(folder, name))
    return None


def _can_load(folder: KernelFolder, path: str) -> bool:
    """It may need a newer libc, or lie on a `noexec` mount. Triton would then pass over its own cache too."""
    try:
        ctypes.CDLL(path)
    except OSError as error:
        say_once(folder, "load", f"a module in {folder.path} can't be loaded here, so {_AS_USUAL}: {error}")
        return False
    return True


def _why_it_lacks(folder: KernelFolder, name: str) -> str:
    if (obstacle := folder.obstacle(writes=False)) is not None:
        return f"{obstacle}. {_AS_USUAL}"
    ours, name = cache_manager.stack_for(name), name.partition(".")[0]
    alike = (stack for stack in folder.stacks() if stack.keys() == ours.keys())  # of kernels, or of modules
    differences = ({part: stack[part] for part in ours if stack[part] != ours[part]} for stack in alike)
    if theirs := min(differences, key=len, default=None):
        parts = "; ".join(f"{part} {value}, not {ours[part]}" for part, value in theirs.items())
        return f"the kernels in {folder.path} were built for another stack ({parts}), so {_AS_USUAL}"
    return f"{folder.path} doesn't have {name} as it is launched here, so {_AS_USUAL}. Further ones aren't reported"

"""Building the Python modules of `csrc/`. A build is kept under a digest of all that went into it."""

import contextlib
import hashlib
import importlib.machinery
import importlib.util
import os
import shlex
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

from disttune.cache.atomic import write_atomically
from disttune.log import describe_error, logger
from disttune.sources import source_path

BUILD_ERRORS = (OSError, ValueError, ImportError, subprocess.SubprocessError)

_COMPILERS = {"c": ("CC", "cc"), "c++": ("CXX", "c++")}
_TIMEOUT_S = 120
_SEAL_BYTES = hashlib.sha256().digest_size


class Recipe(NamedTuple):
    name: str
    language: str
    files: Sequence[str]  # of csrc/, headers too
    flags: Sequence[str]
    outside: str = ""  # changes when anything that the flags point to does


def warn_unbuilt(recipe: Recipe, loss: str, error: Exception) -> None:
    """`loss` names the module to users, and says what they get instead."""
    variable, compiler = _COMPILERS[recipe.language]
    message = "Could not build %s (%s). It needs Python's headers, and GCC or Clang as `%s` on the PATH or named by %s."
    logger.warning(message, loss, describe_error(error), compiler, variable)


def load(recipe: Recipe) -> ModuleType:
    """Raises one of `BUILD_ERRORS`."""
    variable, default = _COMPILERS[recipe.language]
    compiler = shlex.split(os.environ.get(variable, "")) or [default]
    # Debian's own scheme would look under /usr/local.
    headers = [f"-I{sysconfig.get_path(kind, 'posix_prefix')}" for kind in ("include", "platinclude")]
    flags = [*recipe.flags, "-DNDEBUG", "-fPIC", *headers]
    files = [source_path(name) for name in recipe.files]
    # The predefined macros name the compiler's version, and the CPU that -march=native stands for.
    macros = _run([*compiler, *flags, "-dM", "-E", "-x", recipe.language, os.devnull])
    inputs = recipe.outside, sys.version, compiler, flags, sorted(macros.splitlines()), [f.read_bytes() for f in files]
    name = f"{recipe.name}-{hashlib.sha256(repr(inputs).encode()).hexdigest()[:32]}.so"

    linking = ["-shared", *(["-undefined", "dynamic_lookup"] if sys.platform == "darwin" else [])]
    command = [*compiler, *(str(file) for file in files if file.suffix != ".h"), *flags, *linking]
    kept = None if (store := _store()) is None else store / name
    with contextlib.suppress(OSError, ImportError):
        # Loading a damaged library could crash, so a kept one ends with its digest.
        if kept is not None and (data := kept.read_bytes()) == _sealed(data[:-_SEAL_BYTES]):
            return _load_copy(recipe.name, data[:-_SEAL_BYTES], store)
    with _temporary_folder() as folder:
        _run([*command, "-o", str(library := Path(folder) / name)])
        data = library.read_bytes()
    module = _load_copy(recipe.name, data, store)
    if kept is not None:
        with contextlib.suppress(OSError):
            write_atomically(kept, kept, _sealed(data), None)
    return module


def _load_copy(name: str, data: bytes, store: Path | None) -> ModuleType:
    """On a network file system, replacing a kept file could crash a process that has it mapped."""

    def load_in(parent: Path | None) -> ModuleType:
        with _temporary_folder(parent) as folder:
            (library := Path(folder) / f"{name}.so").write_bytes(data)
            return _import(name, library)

    try:
        return load_in(None)
    except ImportError:  # as when the temporary folder is mounted noexec
        if store is None:
            raise
        return load_in(store)


def _temporary_folder(parent: Path | None = None) -> contextlib.AbstractContextManager[str]:
    return tempfile.TemporaryDirectory(prefix="disttune-", dir=parent, ignore_cleanup_errors=True)


def _sealed(data: bytes) -> bytes:
    return data + hashlib.sha256(data).digest()


def _store() -> Path | None:
    """The folder of kept builds. None unless it is this user's alone, since what is in it will run."""
    with contextlib.suppress(OSError, RuntimeError):
        base = Path(os.environ.get("XDG_CACHE_HOME", ""))
        folder = (base if base.is_absolute() else Path.home() / ".cache") / "disttune"
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if (status := folder.stat()).st_uid == os.geteuid() and not status.st_mode & 0o022:
            return folder
    return None


def _run(command: Sequence[str]) -> bytes:
    done = subprocess.run(command, input=b"", capture_output=True, timeout=_TIMEOUT_S, check=False)
    if done.returncode:
        raise ChildProcessError(f"{command[0]} exited with {done.returncode}. {done.stderr.decode(errors='replace')}")
    return done.stdout


def _import(name: str, library: Path) -> ModuleType:
    loader = importlib.machinery.ExtensionFileLoader(name, str(library))
    module = importlib.util.module_from_spec(importlib.machinery.ModuleSpec(name, loader, origin=str(library)))
    loader.exec_module(module)
    return module

"""How Triton finds compiled code in its cache, and which files a compiled kernel is loaded from.

Triton asks a cache manager for two things: a kernel, which is a group of files, and a Python extension module that it
builds with a C compiler. The modules are `cuda_utils`, and up to Triton 3.6 a launcher for each kernel signature.
"""

import functools
import hashlib
import importlib.machinery
import json
import sys
from collections.abc import Callable
from contextvars import ContextVar
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from disttune.imports import ImportWatch

CompiledKernel = Any
Finder = Callable[[str, str], dict[str, str] | None]  # from a key and a name, to the path of each file

_COMPILER, _BUILD, _DRIVER = "triton.compiler.compiler", "triton.runtime.build", "triton.runtime.driver"
_SUFFIX = importlib.machinery.EXTENSION_SUFFIXES[0]
_UTILS = f"cuda_utils{_SUFFIX}"


class Binary(NamedTuple):
    """A kernel or a module, under the key and the name that Triton asks for."""

    key: str
    name: str
    files: dict[str, bytes]
    stack: dict[str, str]  # what it depends on, besides its source and options


class Definition(NamedTuple):
    """Where a kernel's function was read from."""

    path: str
    line: int
    text: str


_loaded: ContextVar[list[tuple[str, str, str]] | None] = ContextVar("loaded", default=None)  # key, name and path
_on_launch: Callable[[CompiledKernel], None] | None = None
_target: Any = None  # of the latest compilation. Asking the driver would fail in a forked child


class _Manager:
    """In front of the manager that Triton would use, which is made only if needed, since that creates a folder."""

    def __init__(self, find: Finder, make: Callable[[str], Any], key: str) -> None:
        self._find, self._make, self._key = find, make, key

    @functools.cached_property
    def _usual(self) -> Any:
        return self._make(self._key)

    def get_group(self, filename: str) -> Any:
        return self._find(self._key, filename) or self._usual.get_group(filename)

    def get_file(self, filename: str) -> Any:
        found = is_module(filename) and self._find(_utils_key() if filename == _UTILS else self._key, filename)
        return self._note(filename, found[filename] if found else self._usual.get_file(filename))

    def put(self, data: Any, filename: str, *args: Any, **kwargs: Any) -> Any:
        return self._note(filename, self._usual.put(data, filename, *args, **kwargs))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._usual, name)

    def _note(self, filename: str, path: str | None) -> str | None:
        if path is not None and (loaded := _loaded.get()) is not None:
            loaded.append((self._key, filename, path))
        return path


def intercept(find: Finder) -> None:
    """From now on `find` is asked before Triton's cache. Call it once.

    This leaves `TRITON_CACHE_MANAGER` to the program, which may set it at any time.
    """

    def patch(module: Any) -> None:
        module.get_cache_manager = functools.partial(_Manager, find, module.get_cache_manager)
        if module.__name__ == _COMPILER:
            module.make_backend = functools.partial(_note_target, module.make_backend)
            if _on_launch is not None:
                _report_launches(module)

    for name in (_COMPILER, _BUILD):
        ImportWatch(name, patch).start()


def _note_target(make_backend: Callable[[Any], Any], target: Any) -> Any:
    global _target
    _target = target
    return make_backend(target)


def watch_launches(on_launch: Callable[[CompiledKernel], None]) -> None:
    """Call it once, after `intercept`. It is apart from that, so that serving pays nothing at a launch."""
    global _on_launch
    _on_launch = on_launch
    if _COMPILER in sys.modules:
        _report_launches(sys.modules[_COMPILER])


def _report_launches(compiler: ModuleType) -> None:
    """Triton's own launch hook isn't given the kernel. Every way to launch one reads its `run`."""
    original, on_launch = compiler.CompiledKernel.run, _on_launch
    assert on_launch is not None

    def run(kernel: CompiledKernel) -> Any:
        launcher = original.__get__(kernel)
        on_launch(kernel)
        return launcher

    compiler.CompiledKernel.run = property(run)


def is_module(name: str) -> bool:
    return name.endswith(_SUFFIX)


def key_of(kernel: CompiledKernel) -> str:
    key: str = kernel.hash
    return key


def binaries_of(kernel: CompiledKernel) -> list[Binary]:
    """Its launcher if it has one, and then the kernel. That is taken from memory, as its files may be gone by now."""
    metadata = json.dumps(kernel.metadata._asdict(), default=vars)
    (name,) = (name for name in kernel.metadata_group if name.endswith(".json"))
    contents = {file: metadata if file == name else kernel.asm[Path(file).suffix[1:]] for file in kernel.metadata_group}
    files = {file: data.encode() if isinstance(data, str) else data for file, data in contents.items()}
    return [*_launchers_of(kernel), Binary(kernel.hash, name, files, _kernel_stack(kernel.metadata.target))]


def _launchers_of(kernel: CompiledKernel) -> list[Binary]:
    """Only making the launcher tells its key. For a kernel that has been launched, that compiles nothing."""
    driver, loaded = _drivers().active, list[tuple[str, str, str]]()
    token = _loaded.set(loaded)
    try:
        driver.launcher_cls(kernel.src, kernel.metadata)
    finally:
        _loaded.reset(token)
    paths = {(key, name): path for key, name, path in loaded}  # the last, if one failed to load and was built again
    return [_module(key, name, path) for (key, name), path in paths.items()]


def driver_binaries() -> list[Binary]:
    """What the driver has loaded, perhaps before `intercept`."""
    module: Any = _drivers().active.utils.load_binary.__self__ if has_driver() else None
    return [_module(_utils_key(), _UTILS, module.__file__)] if getattr(module, "__name__", "") == "cuda_utils" else []


def _module(key: str, name: str, path: str) -> Binary:
    return Binary(key, name, {name: Path(path).read_bytes()}, _module_stack())


@functools.cache
def _utils_key() -> str:
    """As in Triton 3.6. The key of later versions also changes with the folder that Triton is installed in."""
    source = Path(str(sys.modules["triton"].__file__)).with_name("backends") / "nvidia" / "driver.c"
    return hashlib.sha256(source.read_bytes()).hexdigest()


def definition_of(kernel: CompiledKernel) -> Definition | None:
    """None for a kernel that was compiled from a file of IR."""
    if (function := getattr(kernel.src, "fn", None)) is None:
        return None
    return Definition(function.fn.__code__.co_filename, function.starting_line_number, "".join(function.raw_src))


def has_driver() -> bool:
    """A process that only compiles for another has none."""
    return _DRIVER in sys.modules and _drivers()._active is not None


def stack_for(name: str) -> dict[str, str]:
    """That of the binary which Triton is asking for."""
    return _module_stack() if is_module(name) else _kernel_stack(_target)


def _module_stack() -> dict[str, str]:
    return {"Triton": sys.modules["triton"].__version__, "Python": _SUFFIX.removesuffix(".so").lstrip(".")}


def _kernel_stack(target: Any) -> dict[str, str]:
    triton, arch = sys.modules["triton"], str(target.arch)
    build = triton.runtime.cache.triton_key() + sys.modules[_COMPILER].make_backend(target).hash().removesuffix(arch)
    return {
        "Triton": triton.__version__,
        "GPU": f"sm_{arch}" if target.backend == "cuda" else arch,
        "build of Triton and ptxas": hashlib.sha256(build.encode()).hexdigest()[:8],
    }


def _drivers() -> Any:
    return sys.modules[_DRIVER].driver

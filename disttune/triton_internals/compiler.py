"""How Triton compiles a kernel at its first launch."""

import hashlib
import importlib
import inspect
import io
import pickle
import re
import sys
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

COMPILER_FILES = ("/triton/compiler/", "/triton/runtime/build.py")
PASS_FAILURE = "PassManager::run failed"
# In Triton's IR: an address in a number, a tensor or a descriptor; assembly with a memory operand; foreign code.
_OTHER_MEMORY = re.compile(r"int_to_ptr|ptr<!tt\.ptr|reinterpret_tensor_descriptor|inline_asm.*\[|pure = false")


def compile_hook() -> ContextVar[Any] | None:
    """Triton offers each compilation to this variable's value: `submit(key, compile_kernel, register, ...)`."""
    return getattr(sys.modules.get("triton.runtime._async_compile"), "active_mode", None)


def is_nested_hook_error(message: str) -> bool:
    return "AsyncCompileMode" in message


class Compilation:
    """One that Triton has offered to the hook."""

    def __init__(self, key: str, run: Callable[[], Any]) -> None:
        self._key, self.run = key, run
        self._variables = inspect.getclosurevars(run).nonlocals
        self._source: Any = self._variables.get("src")
        folder = _triton().knobs.cache.dir
        # These are equal for two compilations that would put the same kernel, or the same launcher, in one cache.
        self.name = f"{folder} {key}"
        self.launcher_name = f"{folder} {getattr(self._source, 'signature', key)}"

    def is_cached(self) -> bool:
        manager = _triton().runtime.cache.get_cache_manager(hashlib.sha256(self._key.encode()).hexdigest())
        return bool(manager.get_group(f"{self._source.name[:150]}.json"))

    def build_launcher(self, kernel: Any = None) -> None:
        """Triton 3.6 runs a C compiler for each signature. It gets that far without the kernel, and then raises."""
        source, metadata = (self._source, None) if kernel is None else (kernel.src, kernel.metadata)
        _triton().runtime.driver.active.launcher_cls(source, metadata)


class Recipes:
    """Compilations of one function as bytes, for a process that is forked after this has been made."""

    def __init__(self, first: Compilation) -> None:
        self._function = first._variables["self"]
        self._known = {id(value): value for value in (self._function, *first._source.constants.values())}

    def write(self, compilation: Compilation) -> bytes | None:
        """None for another function, or for a constant that can't be sent."""
        known, variables, stream = self._known, compilation._variables, io.BytesIO()

        class Pickler(pickle.Pickler):
            def persistent_id(self, value: Any) -> int | None:
                return id(value) if id(value) in known else None

        if variables["self"] is not self._function:
            return None
        try:
            Pickler(stream).dump(
                (variables["src"], variables["target"], vars(variables["options"]), variables["env_vars"])
            )
        except Exception:
            return None
        return stream.getvalue()

    def run(self, recipe: bytes) -> None:
        known = self._known

        class Unpickler(pickle.Unpickler):
            def persistent_load(self, address: int) -> Any:
                return known[address]

        source, target, options, variables = Unpickler(io.BytesIO(recipe)).load()
        self._function.compile(source, target=target, options=options, _env_vars=variables)


def ignores_cache() -> bool:
    return bool(_triton().knobs.compilation.always_compile)


def prepare_to_fork() -> Callable[[], None]:
    """Returns what a forked process must call before it compiles, since it can't ask CUDA for the GPU."""
    importlib.import_module("triton.compiler.code_generator")  # once, not in each process
    driver = _triton().runtime.driver.active
    target, device = driver.get_current_target(), driver.get_current_device()
    _triton().compiler.make_backend(target).get_module_map()
    return lambda: vars(driver).update(get_current_target=lambda: target, get_current_device=lambda: device)


def stays_within_arguments(kernel: Any) -> bool:
    """Whether a compiled kernel reaches memory only through its pointer arguments."""
    code = kernel.asm.get("source") or kernel.asm.get("ttir")
    return bool(code) and not _OTHER_MEMORY.search(code)


def _triton() -> Any:
    return sys.modules["triton"]

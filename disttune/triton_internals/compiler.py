"""How Triton compiles a kernel at its first launch."""

import sys
from contextvars import ContextVar
from pathlib import Path
from typing import Any

COMPILER_FILES = ("/triton/compiler/", "/triton/runtime/build.py")


def compile_hook() -> ContextVar[Any] | None:
    """Triton offers each compilation to this variable's value: `submit(key, compile_kernel, register, ...)`."""
    return getattr(sys.modules.get("triton.runtime._async_compile"), "active_mode", None)


def is_nested_hook_error(message: str) -> bool:
    return "AsyncCompileMode" in message


def cache_folder() -> Path:
    return Path(sys.modules["triton"].knobs.cache.dir)


def launcher_key(kernel: Any) -> str:
    """Equal for compiled kernels that share a launcher."""
    return repr(kernel.src.signature)


def build_launcher(kernel: Any) -> None:
    sys.modules["triton"].runtime.driver.active.launcher_cls(kernel.src, kernel.metadata)

"""Building `csrc/product.c` for this CPU. It takes a fraction of a second, so no binary is kept that could go stale."""

import ctypes
import functools
import os
import shlex
import subprocess
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import torch

from disttune.log import describe_error, logger
from disttune.sources import source_path

_FLAGS = ("-O3", "-ffp-contract=fast", "-shared", "-fPIC")  # GCC's -O2 gives little more than half the speed
_TIMEOUT_S = 60


class Kernel(NamedTuple):
    product: Any
    evict: Any
    team: int  # the address of the function that runs work on torch's threads, or 0


@functools.cache
def load_kernel() -> Kernel | None:
    """Builds it once. Where that fails it warns, and returns None."""
    try:
        return build("-march=native")
    except (OSError, ValueError, AttributeError, subprocess.SubprocessError) as error:
        logger.warning(
            "Could not build the native CPU tactic of disttune.ops, so torch's routines are used (%s). "
            "It needs GCC or Clang, as `cc` on the PATH or named by CC.",
            describe_error(error),
        )
        return None


def build(*target_flags: str) -> Kernel:
    compiler = shlex.split(os.environ.get("CC", "")) or ["cc"]
    with tempfile.TemporaryDirectory(prefix="disttune-", ignore_cleanup_errors=True) as folder:
        library = Path(folder) / "product.so"
        command = [*compiler, *_FLAGS, *target_flags, str(source_path("product.c")), "-o", str(library)]
        done = subprocess.run(command, input=b"", capture_output=True, timeout=_TIMEOUT_S, check=False)
        if done.returncode:
            said = done.stderr.decode(errors="replace")
            raise ChildProcessError(f"{compiler[0]} exited with {done.returncode}. {said}")
        loaded = ctypes.CDLL(str(library))
    loaded.disttune_evict.argtypes = ctypes.c_void_p, ctypes.c_int64
    return Kernel(loaded.disttune_product, loaded.disttune_evict, _find_team())


def _find_team() -> int:
    """From the OpenMP that torch has loaded. A second pool of threads would fight torch's for the cores."""
    function = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    return 0 if function is None else ctypes.cast(function, ctypes.c_void_p).value or 0

"""An op whose tactics each compile a real Triton kernel, for a GPU that isn't there."""

import os
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.runtime import jit

from tests.ranks.scripted import Op, favouring

TACTICS, FINALISTS = 6, {0, 1, 5}


def fill(out, value: tl.constexpr):
    tl.store(out, value)


@contextmanager
def compiling_op(cache, arch=90):
    """The op's `compiled` has the tactics that Triton compiled in this process, and `binaries` what each one loaded."""
    target = GPUTarget("cuda", arch, 32)
    device = SimpleNamespace(
        get_current_device=lambda: 0, get_current_stream=lambda _: 0, get_current_target=lambda: target
    )
    kernel = jit.JITFunction(fill)

    def launch(tactic, x):
        if tactic >= 0:
            op.binaries[tactic] = kernel.warmup(x.dtype, tactic, grid=(1,)).kernel

    def listen(src, cache_hit, **_):
        if not cache_hit:
            op.compiled.update(src.constants.values())

    op = Op(favouring(5, TACTICS), hook=launch)
    op.compiled, op.binaries = set(), {}
    with (
        mock.patch.object(jit, "driver", SimpleNamespace(active=device)),
        mock.patch.dict(os.environ, TRITON_CACHE_DIR=str(cache)),
        triton.knobs.compilation.scope(),
    ):
        triton.knobs.compilation.listener = listen
        yield op

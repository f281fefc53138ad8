"""An op's shortest path: `csrc/shortcut.cpp` recognises a call that is like an earlier hit, and runs it."""

import threading
import weakref
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from disttune.ops import extensions
from disttune.ops.served import REAL
from disttune.serving.lookup import Lookup
from disttune.serving.stats import OpStats
from disttune.serving.table import ON_INVALIDATE
from disttune.tuner import AutoTuner

Call = Callable[..., Tensor]


class Shortcut:
    def __init__(self, op: str, long_way: Call) -> None:
        self._op, self._long_way = op, long_way
        self._module: ModuleType | None = None
        self._building = threading.Lock()
        self._references: dict[int, object] = {}  # a hit knows them by address, which no other may then get
        self.has_failed = False
        self.serve = long_way

    def prepare(self, sample: Tensor) -> bool:
        """Builds it once, and says whether it is there. `sample` is any real tensor."""
        if self._module is None and self._building.acquire(blocking=False):
            try:
                if self._module is None and not self.has_failed:
                    self._build(sample)
            finally:
                self._building.release()
        return self._module is not None

    def prepare_in_warm_up(self, sample: Tensor) -> None:
        """So that the first request doesn't wait for a compiler."""
        if (tuner := AutoTuner.get()).is_tuning_mode and not tuner.state.ops_in_progress:
            self.prepare(sample)

    def keep(self, operands: tuple[Any, ...], hit: Lookup, run: Call, veto: Callable[[], bool] | None = None) -> None:
        """Calls like this one go to `run` for as long as `hit` holds, except while `veto` returns True."""
        assert self._module is not None
        tuner = AutoTuner.get()
        self._references.update({id(value): value for value in operands if type(value) is weakref.ref})
        self._module.keep(operands, run, veto, tuner.stats.of(self._op))
        if hit.generation is not tuner.state.table.generation:  # another thread was quicker
            self._module.forget()

    def _build(self, sample: Tensor) -> None:
        recipe = _recipe()
        try:
            module = extensions.load(recipe)
            module.start(self._long_way, vars(OpStats)["hits"], *REAL, torch.dtype, sample, sample._cdata)
        except extensions.BUILD_ERRORS as error:
            self.has_failed = True
            loss = f"the shortcut of {self._op}, so each call takes some microseconds longer"
            extensions.warn_unbuilt(recipe, loss, error)
        else:
            ON_INVALIDATE.append(module.forget)
            self._module, self.serve = module, module.serve


def _recipe() -> extensions.Recipe:
    root = Path(torch.__file__).parent
    abi = f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}"
    flags = "-std=c++20", "-O2", "-fvisibility=hidden", abi, f"-I{root / 'include'}", f"-L{root / 'lib'}", "-lc10"
    # A build from source keeps its version while its code changes.
    changed_at = [library.stat().st_mtime_ns for library in root.glob("lib/libc10.*")]
    torch_build = f"{torch.__version__} {torch.version.git_version} {changed_at}"
    return extensions.Recipe("shortcut", "c++", ("shortcut.cpp", "references.h"), flags, torch_build)

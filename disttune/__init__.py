"""Tune GPU and CPU kernels with every rank of a job."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from disttune import ops as ops
    from disttune import testing as testing
    from disttune.cache import CacheError
    from disttune.comm import Communicator, DistributedError, Mapping, MPIDist, TorchDist
    from disttune.integrations.decorator import tunable
    from disttune.isolation import LaunchTimeoutError, WorkerCrashError
    from disttune.ops.module import tune_module
    from disttune.search import Measurement, Space, TuningResult, explore, race
    from disttune.spec import (
        ConstraintSpec,
        DistributedTuningStrategy,
        DynamicDim,
        DynamicTensorSpec,
        FakeTensor,
        OptimizationProfile,
        StaticDim,
        TunableRunner,
        TuningConfig,
        get_power_of_2_num_tokens_buckets,
        last_positive_power_of_2,
        next_positive_power_of_2,
    )
    from disttune.timing import (
        DeviceLostError,
        DistributedBenchContext,
        bench,
        delay_kernel,
    )
    from disttune.tuner import AutoTuner, autotune, exhaustive_search, init

__all__ = [
    "AutoTuner",
    "CacheError",
    "Communicator",
    "ConstraintSpec",
    "DeviceLostError",
    "DistributedBenchContext",
    "DistributedError",
    "DistributedTuningStrategy",
    "DynamicDim",
    "DynamicTensorSpec",
    "FakeTensor",
    "LaunchTimeoutError",
    "MPIDist",
    "Mapping",
    "Measurement",
    "OptimizationProfile",
    "Space",
    "StaticDim",
    "TorchDist",
    "TunableRunner",
    "TuningConfig",
    "TuningResult",
    "WorkerCrashError",
    "autotune",
    "bench",
    "delay_kernel",
    "exhaustive_search",
    "explore",
    "get_power_of_2_num_tokens_buckets",
    "init",
    "last_positive_power_of_2",
    "next_positive_power_of_2",
    "race",
    "tunable",
    "tune_module",
]

# Searched in this order, so that a name that doesn't need torch never imports it.
_PACKAGES = ("search", "cache", "comm", "spec", "timing", "isolation", "tuner", "integrations.decorator", "ops.module")


importlib.import_module("disttune.startup").stand_by()


def __getattr__(name: str) -> Any:
    if name in ("ops", "testing"):
        return importlib.import_module(f"disttune.{name}")
    if name in __all__:
        for package in _PACKAGES:
            module = importlib.import_module(f"disttune.{package}")
            if name in module.__all__:
                globals()[name] = getattr(module, name)
                return globals()[name]
    raise AttributeError(f"module 'disttune' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "ops", "testing"]

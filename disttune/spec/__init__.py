"""What is tuned: runners, their configuration, buckets and the inputs built for them."""

from disttune.spec.buckets import (
    get_power_of_2_num_tokens_buckets,
    last_positive_power_of_2,
    next_positive_power_of_2,
)
from disttune.spec.config import ConstraintSpec, DistributedTuningStrategy, DynamicTensorSpec, TuningConfig
from disttune.spec.profile import DynamicDim, FakeTensor, OptimizationProfile, StaticDim
from disttune.spec.runner import FALLBACK, TunableRunner

__all__ = [
    "FALLBACK",
    "ConstraintSpec",
    "DistributedTuningStrategy",
    "DynamicDim",
    "DynamicTensorSpec",
    "FakeTensor",
    "OptimizationProfile",
    "StaticDim",
    "TunableRunner",
    "TuningConfig",
    "get_power_of_2_num_tokens_buckets",
    "last_positive_power_of_2",
    "next_positive_power_of_2",
]

"""The front: what programs, and disttune's own ops and integrations, call."""

from disttune.tuner.autotuner import AutoTuner
from disttune.tuner.call_site import CallSite, unrecorded
from disttune.tuner.exhaustive import exhaustive_search
from disttune.tuner.fronts import autotune, init

__all__ = ["AutoTuner", "CallSite", "autotune", "exhaustive_search", "init", "unrecorded"]

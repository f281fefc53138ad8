"""Folders of compiled Triton kernels, which spare the next machine its compilations. It imports no Triton or torch."""

from disttune.kernels.claims import Pick
from disttune.kernels.folder import KernelFolder
from disttune.kernels.loading import use
from disttune.kernels.recorder import (
    Launched,
    Recorder,
    is_recording,
    record_pick,
    recorder_of,
    recording,
    unrecorded,
)

__all__ = [
    "KernelFolder",
    "Launched",
    "Pick",
    "Recorder",
    "is_recording",
    "record_pick",
    "recorder_of",
    "recording",
    "unrecorded",
    "use",
]

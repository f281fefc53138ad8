"""Entries and tactic classes for the cache's tests."""

import enum
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from disttune.cache import Entry, Environment, Evidence, Key, encode_tactic

ROOT = Path(__file__).parents[2]
RUNNER = "GemmRunner(block=4)"
LFS_POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 3456\n"


# The format 1 fixture names these four classes, so they must keep their names and their module.
class Layout(enum.Enum):
    ROW = "row"
    COLUMN = "column"


class Feature(enum.IntFlag):
    TMA = 1
    PERSISTENT = 2
    SWIZZLE = 4


class Tile(NamedTuple):
    m: Any
    n: Any


@dataclass(frozen=True)
class Config:
    tile: Any
    warps: Any = 4


def make_entry(size: int = 16, op: str = "linear", tactic: Any = 1, **changes: Any) -> Entry:
    return Entry(
        key=Key(op, (RUNNER,), ((size, 4096), (4096, 4096), ()), "float16, float16, None", ""),
        environment=Environment("cuda: NVIDIA H100 80GB HBM3", "torch 2.11.0, cuda 13.0"),
        rank=None,
        group_size=None,
        runner=RUNNER,
        tactic=encode_tactic(tactic),
        runner_versions=("1",),
        candidates={"0": "5f1d7c2a"},
        strategy="parallel",
        complete=True,
        round_up_to=(),
        tuned_at_us=1_790_000_000_000_000,
        tuning_id=f"{op}-{size}",
        parts=1,
        evidence=Evidence({"time_us": 12.5, "failures": [{"kind": "ValueError", "message": 'no "tile" in {[\\'}]}),
    )._replace(**changes)


def names_in(folder: Path) -> list[str]:
    return sorted(os.listdir(folder))

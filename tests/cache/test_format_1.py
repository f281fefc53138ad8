"""Every release must read this file. Never regenerate it: a new format gets a fixture of its own."""

import json
import math
from pathlib import Path

import pytest

from disttune.cache import (
    Entry,
    Environment,
    Evidence,
    Key,
    Pin,
    decode_tactic,
    read_cache,
    read_stored,
    save_entries,
    tactic_text,
)
from tests.cache.samples import Config, Feature, Layout, Tile

FIXTURE = Path(__file__).parent / "fixtures" / "format_1.json"
TACTICS = {
    "none": None,
    "bool": True,
    "fallback": -1,
    "big_int": 2**70,
    "floats": [1.0, 0.1, math.inf, -math.inf],
    "nan": math.nan,
    "str": "split_k \u00d7 2",
    "tuple": (64, (1,), ()),
    "list": [1, [2, "3"]],
    "dict": {"BLOCK_M": 64, "BLOCK_K": 32},
    "keyed_dict": {1: "a", (2, 3): None},
    "enum": Layout.COLUMN,
    "flag": Feature.TMA | Feature.SWIZZLE,
    "namedtuple": Tile(64, 128),
    "dataclass": Config(Tile(16, 32), warps=8),
}


def test_every_tactic_type():
    stored = {entry.key.op: repr(decode_tactic(entry.tactic)) for entry in read_cache(FIXTURE, strict=True)}
    assert stored == {"all_reduce": "2"} | {op: repr(tactic) for op, tactic in TACTICS.items()}


def test_every_field():
    plain, fused = "AllReduceRunner()", "FusedRunner(stages=2)"
    timing = {"time_us": 41.25, "margin_us": 0.5, "samples": 24}
    assert read_cache(FIXTURE)[0] == Entry(
        key=Key("all_reduce", (plain, fused), ((128, -1), ()), "bfloat16, 2", "fuse=True"),
        environment=Environment("cuda: NVIDIA H200", "torch 2.11.0, cuda 13.0, triton 3.6.0"),
        rank=1,
        group_size=2,
        runner=fused,
        tactic=2,
        runner_versions=("", "7"),
        candidates={"0": "5f1d7c2a", "1": "90be44c1"},
        strategy="merge",
        complete=False,
        round_up_to=(32, 128),
        tuned_at_us=1_790_000_000_123_456,
        tuning_id="c3a1f09e",
        parts=2,
        evidence=Evidence(
            {
                **timing,
                "default_us": None,
                "ranks": [0, 1],
                "tried": 3,
                "listed": 4,
                "tuning_s": 1.5,
                "timer": {"name": "cuda_event", "cold_l2": True},
                "verified": False,
                "unverified_because": "the fallback raised",
                "finalists": [{"runner": fused, "tactic": 2, **timing, "rank_us": {"0": 40.5, "1": 41.25}}],
                "failures": [
                    {"runner": plain, "tactic": 0, "rank": 1, "kind": "RuntimeError", "message": "out of memory"}
                ],
            }
        ),
    )


def test_every_field_of_a_pin():
    bucket = ((128, -1), ()), "bfloat16, 2", "fuse=True"
    assert list(read_stored(FIXTURE).pins) == [
        Pin("all_reduce", None, None, None, -1, (), 1_790_000_000_200_000, active=False),
        Pin(
            "all_reduce",
            bucket,
            "cuda: NVIDIA H200",
            "FusedRunner",
            {"tuple": [1, 2]},
            (32, 128),
            1_790_000_000_300_000,
        ),
    ]


def test_saving_its_entries_in_any_order_adds_only_the_order_of_its_dict(tmp_path):
    save_entries(tmp_path / "cache.json", reversed(read_cache(FIXTURE)), pins=list(read_stored(FIXTURE).pins)[::-1])
    tactic = '{"dict": {"BLOCK_M": 64, "BLOCK_K": 32}},'
    expected = FIXTURE.read_text().replace(tactic, tactic + ' "key_order": [["BLOCK_M", "BLOCK_K"]],')
    assert (tmp_path / "cache.json").read_text() == expected


EDITS = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-be without a bom": lambda text: text.encode("utf-16-be"),
    "sorted keys": lambda text: json.dumps(json.loads(text), indent="\t", sort_keys=True).encode(),
    "16.0 for 16": lambda text: json.dumps(json.loads(text, parse_int=float)).encode(),
    "one line of utf-8": lambda text: json.dumps(json.loads(text), separators=(",", ":"), ensure_ascii=False).encode(),
}


@pytest.mark.parametrize("edit", EDITS)
def test_an_edited_file_reads_the_same(tmp_path, edit):
    path = tmp_path / "cache.json"
    path.write_bytes(EDITS[edit](FIXTURE.read_text()))
    edited, original = read_cache(path, strict=True), read_cache(FIXTURE)
    assert edited == original and read_stored(path).pins == read_stored(FIXTURE).pins
    assert [tactic_text(entry.tactic) for entry in edited] == [tactic_text(entry.tactic) for entry in original]

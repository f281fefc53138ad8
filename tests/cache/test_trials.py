import json
import math

import pytest

from disttune.cache import Evidence, encode_tactic
from disttune.cache.trials import MAX_ROWS, Row, Trials, pack

TACTICS = [-1, None, {"BM": 16, "f": 0.5}, {"BM": (1, True)}, {}, {"": 1}, {1: 2}, "a b;c", {"BM": True}, {"BM": 1}]


def read(packed):
    return Evidence(json.loads(json.dumps({"trials": packed}, sort_keys=True))).trials


def test_any_tactics_come_back_with_their_times_and_failures():
    times_us = [math.inf, 0.0, *range(2, len(TACTICS))]
    rows = [Row(n, f"R{n % 2}", encode_tactic(tactic), times_us[n]) for n, tactic in enumerate(TACTICS)]
    done = [True, False, True] * 3
    back = read(pack(Trials(rows, 12, "digest", done)))
    assert repr(back[:3]) == repr(([row._replace(time_us=float(row.time_us)) for row in rows], 12, "digest"))
    assert back.done[:9] == done and not any(back.done[9:])


def test_a_long_search_keeps_its_best_and_a_sample_in_bounded_space():
    rows = [Row(n, "R", encode_tactic({"a": n % 8, "b": n // 8 % 8, "c": n // 64}), 9000.0 - n) for n in range(5000)]
    back = read(packed := pack(Trials(rows, 5000)))
    assert len(back.rows) == MAX_ROWS and back.total == 5000 and len(json.dumps(packed)) < 12_000
    assert back.rows[-256:] == rows[-256:] and back.rows[0] == rows[0]


@pytest.mark.parametrize(
    "damage",
    [{"rows": 3}, {"rows": "0 nan 0 0"}, {"rows": "0 1 0 9"}, {"rows": "0 1 0"}, {"rows": "-1 1 0 0"}, {"names": [[]]},
     {"names": [3]}, {"values": [[{"what": 1}]]}, {"runners": [None]}, {"total": None}, {"done": "a"}, {"values": 1}],
)  # fmt: skip
def test_a_damaged_table_reads_as_an_empty_one(damage):
    sound = pack(Trials([Row(0, "R", encode_tactic({"a": 1}), 1.0)], 1))
    assert read(sound).rows and read(sound | damage) == read([1]) == read(None) == Trials()
